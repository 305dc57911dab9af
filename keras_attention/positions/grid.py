"""A learned bias for each offset on a grid."""

import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.masks import grids
from keras_attention.core.position_bias import PlacedBias, Places, PositionBias
from keras_attention.core.scope import Scope
from keras_attention.positions.relative import TrainedBias, by_distance
from keras_attention.positions.scheme import as_coordinates
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.tensors import fill, with_axes, zero_rows


@register
class RelativeGrid(TrainedBias):
    """A trained bias for each head and each offset on a grid (https://arxiv.org/abs/2103.14030).

    Positions number the cells in row-major order; `coordinates` `[B,T,A]` name them directly, in
    whole numbers. A token outside the grid is an error. Compiled code cannot raise one, and gives
    NaN. The weights are the variable `embeddings`, `[2*height - 1, 2*width - 1, N]` for two axes.
    Its middle is the offset 0, and an offset is the key's place less the query's.

    Args:
        grid_shape: the cells along each axis.
        initializer: by default truncated normal with stddev 0.02.
        seed: for the initial weights.

    Example:
        >>> layer = ka.MultiHeadAttention(2, 4, position=ka.positions.RelativeGrid((2, 3)))
        >>> _ = layer(np.ones((1, 6, 8), "float32"))
        >>> tuple(layer.position.embeddings.shape)
        (3, 5, 2)
    """

    takes_coordinates = True
    _shares_bias = Shortcut("bias")

    def __init__(
        self,
        grid_shape: Sequence[int],
        *,
        initializer: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(initializer, seed, **kwargs)
        self.grid_shape = grids.checked_shape("grid_shape", grid_shape)
        self.axis_count = len(self.grid_shape)
        self.max_length = math.prod(self.grid_shape)

    def _table_shape(self) -> tuple[int, ...]:
        return tuple(2 * size - 1 for size in self.grid_shape)

    def bias(self, head_count: int, causal: bool) -> PositionBias:
        rows = ops.reshape(self.embeddings, (-1, head_count))
        beyond = ops.full((1, head_count), float("nan"), checks.dtype_of(rows))
        return PlacedBias(by_distance, ops.concatenate([beyond, rows, beyond]), self._numbers)

    def _numbers(self, scope: Scope) -> Places:
        """The tokens' numbers on the grid of offsets. Two differ by their row in the table."""
        if scope.coordinates is None:
            grids.check_covers(self.grid_shape, scope)
        far = math.prod(self.embeddings.shape[:-1])  # Any pair with such a token reads NaN.
        query = self._number(self._places(scope, "query"), scope.query_mask, -far)
        return query, self._number(self._places(scope, "key"), scope.key_mask, 2 * far)

    def _number(self, places: Any, real: Tensor | None, outside: int) -> Tensor:
        if ops.is_tensor(places):
            axes = grids.unravel(zero_rows(places, real), self.grid_shape)
        else:
            coordinates: Any = as_coordinates(self, places)
            axes = ops.unstack(coordinates.rounded(), axis=-1)
        number: Any = 0
        is_inside: Any = True
        for x, size in zip(axes, self.grid_shape, strict=True):
            cell = ops.cast(ops.clip(x, 0, size - 1), "int32")
            is_inside = ops.logical_and(is_inside, ops.equal(ops.cast(cell, x.dtype), x))
            number = number * (2 * size - 1) + cell
        backend.check(is_inside, f"Each token must be at a cell of the grid {self.grid_shape}.")
        return with_axes(fill(is_inside, number, outside), 2)
