"""Masks that depend on positions."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.layout import Layout
from keras_attention.core.masks import grids
from keras_attention.core.masks.base import FlagMask, Mask, Range, bounds_of_equality
from keras_attention.support import checks
from keras_attention.support.checks import INT32_MAX
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.target_device import on_device
from keras_attention.support.tensors import with_axes


@register
class Causal(Mask):
    """A position sees itself and those before it.

    Example:
        >>> value = np.arange(3, dtype="float32").reshape(1, 3, 1, 1)
        >>> context = ka.attend(0 * value, value, value, mask=ka.masks.Causal())
        >>> keras.ops.convert_to_numpy(context).ravel().round(2).tolist()
        [0.0, 0.5, 1.0]
    """

    _takes_device_integers = Shortcut("operands", "allows", "bounds")

    @property
    def is_causal(self) -> bool:
        return True

    def allows(self, *operands: Tensor) -> Tensor:
        query, key = operands
        return key <= query

    def bounds(self, *ranges: Range) -> tuple[Tensor, Tensor]:
        query, key = ranges
        return key.low <= query.high, key.high <= query.low


@register
class Window(Mask):
    """Position i sees `i - left … i + right` (https://arxiv.org/abs/2004.05150).

    Args:
        left, right: how far back and ahead. `Window(255, 0)` is a causal window of 256.

    Example:
        >>> value = np.arange(3, dtype="float32").reshape(1, 3, 1, 1)
        >>> context = ka.attend(0 * value, value, value, mask=ka.masks.Window(1, 0))
        >>> keras.ops.convert_to_numpy(context).ravel().round(2).tolist()
        [0.0, 0.5, 1.5]
    """

    _config_names = ("left", "right")
    _takes_device_integers = Shortcut("operands", "allows", "bounds")

    def __init__(self, left: int, right: int) -> None:
        self.left = checks.count("left", left, minimum=0)
        self.right = checks.count("right", right, minimum=0)

    @property
    def is_causal(self) -> bool:
        return self.right == 0

    def _within(self, least: Tensor, most: Tensor) -> Tensor:
        return (least >= -min(self.left, INT32_MAX)) & (most <= min(self.right, INT32_MAX))

    def allows(self, *operands: Tensor) -> Tensor:
        query, key = operands
        ahead = key - query
        return self._within(ahead, ahead)

    def bounds(self, *ranges: Range) -> tuple[Tensor, Tensor]:
        query, key = ranges
        least, most = key.low - query.high, key.high - query.low
        return self._within(most, least), self._within(least, most)


@register
class First(Mask):
    """Every query sees the keys at positions below `count` (https://arxiv.org/abs/2309.17453).

    Join it to another pattern with `|`, as in `Causal() & (Window(255, 0) | First(4))`.

    Args:
        count: how many tokens, from the start of each document.

    Example:
        >>> value = np.arange(3, dtype="float32").reshape(1, 3, 1, 1)
        >>> mask = ka.masks.First(1) | ka.masks.Window(0, 0)
        >>> keras.ops.convert_to_numpy(ka.attend(0 * value, value, value, mask=mask)).ravel()
        array([0. , 0.5, 1. ], dtype=float32)
    """

    _config_names = ("count",)
    _takes_device_integers = Shortcut("operands", "allows", "bounds")

    def __init__(self, count: int) -> None:
        self.count = checks.count("count", count, minimum=0)

    def allows(self, *operands: Tensor) -> Tensor:
        return operands[1] < min(self.count, INT32_MAX)

    def bounds(self, *ranges: Range) -> tuple[Tensor, Tensor]:
        return self.allows(None, ranges[1].low), self.allows(None, ranges[1].high)


@register
class Blocks(Mask):
    """Tokens with the same `position // size` see each other.

    Args:
        size: the number of tokens in a block.

    Example:
        >>> value = np.arange(3, dtype="float32").reshape(1, 3, 1, 1)
        >>> context = ka.attend(0 * value, value, value, mask=ka.masks.Blocks(2))
        >>> keras.ops.convert_to_numpy(context).ravel().tolist()
        [0.5, 0.5, 2.0]
    """

    _config_names = ("size",)
    _takes_device_integers = Shortcut("operands", "allows", "bounds")

    def __init__(self, size: int) -> None:
        self.size = checks.count("size", size)

    @property
    def _reach(self) -> int:
        """The most positions between two tokens that see each other."""
        return self.size - 1

    def _block(self, position: Tensor) -> Tensor:
        return position // min(self.size, INT32_MAX)

    def allows(self, *operands: Tensor) -> Tensor:
        return ops.equal(*map(self._block, operands))

    def bounds(self, *ranges: Range) -> tuple[Tensor, Tensor]:
        return bounds_of_equality(*(Range(self._block(x.low), self._block(x.high)) for x in ranges))


@register
class Neighbourhood(Mask):
    """On a grid, a token sees those within `radius` on every axis. It is cut off at the edges.

    Positions number the cells in row-major order, as `reshape` does. A position outside the grid
    is an error; compiled code, which cannot raise one, goes on along the first axis.

    Args:
        grid_shape: the cells along each axis, such as `(height, width)`.
        radius: one for all axes, or one for each. 3 gives 7×7.

    Example:
        >>> value = np.arange(6, dtype="float32").reshape(1, 6, 1, 1)
        >>> mask = ka.masks.Neighbourhood((2, 3), radius=1)
        >>> context = ka.attend(0 * value, value, value, mask=mask)
        >>> keras.ops.convert_to_numpy(context).reshape(2, 3).round(2).tolist()
        [[2.0, 2.5, 3.0], [2.0, 2.5, 3.0]]
    """

    _config_names = ("grid_shape", "radius")
    _takes_device_integers = Shortcut("operands", "allows", "bounds")

    def __init__(self, grid_shape: Sequence[int], radius: int | Sequence[int]) -> None:
        self.grid_shape = grids.checked_shape("grid_shape", grid_shape)
        radii = radius if isinstance(radius, list | tuple) else [radius] * len(self.grid_shape)
        if len(radii) != len(self.grid_shape):
            raise ValueError(
                f"radius must be one integer, or one for each axis of {self.grid_shape}. "
                f"Received {radius!r}."
            )
        self.radius = tuple(min(checks.count("radius", x, minimum=0), INT32_MAX) for x in radii)

    @property
    def _reach(self) -> int:
        """The most positions between two tokens that see each other."""
        shape = self.grid_shape
        return sum(x * math.prod(shape[axis + 1 :]) for axis, x in enumerate(self.radius))

    def operands(self, layout: Layout) -> tuple[Any, ...]:
        """For each axis, the indices of the queries and of the keys."""
        grids.check_covers(self.grid_shape, layout)
        sides = (grids.unravel(x, self.grid_shape) for x in super().operands(layout))
        return tuple(zip(*sides, strict=True))

    def _within(self, spans: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        pairs = zip(spans, self.radius, strict=True)
        return reduce(ops.logical_and, ((x[0] >= -most) & (x[1] <= most) for x, most in pairs))

    def allows(self, *operands: Any) -> Tensor:
        return self._within([(key - query,) * 2 for query, key in operands])

    def bounds(self, *ranges: Any) -> tuple[Tensor, Tensor]:
        spans = [(key.low - query.high, key.high - query.low) for query, key in ranges]
        return self._within([span[::-1] for span in spans]), self._within(spans)


class Prefix(FlagMask):
    """The tokens at positions below a row's length, `[B]` or `[1]`, see each other."""

    _takes_device_integers = Shortcut("operands", "allows", "bounds")

    def __init__(self, lengths: Tensor) -> None:
        self.lengths = lengths

    def operands(self, layout: Layout) -> tuple[Any, ...]:
        lengths = with_axes(on_device(self.lengths), 1, 2, 3)
        return tuple(x < lengths for x in super().operands(layout))
