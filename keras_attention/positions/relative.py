"""Schemes that add a bias by distance to the scores. It is computed for one tile at a time."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.coordinates import PART_COUNT, joined
from keras_attention.core.position_bias import (
    PairFunction,
    PlacedBias,
    Places,
    PositionBias,
    builtin_bias,
)
from keras_attention.core.scope import Scope
from keras_attention.positions.scheme import PositionScheme
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.templates import checked_seed, fresh_initializer
from keras_attention.support.tensors import transposed, wide_dtype


def _times_distance_for_pairs(table: Tensor) -> PairFunction:
    slopes = table.flatten()
    return lambda query, key, head: (key - query).abs() * slopes[head]


@builtin_bias(for_pairs=_times_distance_for_pairs)
def _times_distance(query: Tensor, key: Tensor, slopes: Tensor) -> Tensor:
    return ops.cast(ops.abs(key - query), slopes.dtype) * slopes


@builtin_bias(for_pairs=None)
def _times_exact_distance(query: Tensor, key: Tensor, slopes: Tensor) -> Tensor:
    """From the parts of coordinates, with those of each axis side by side."""
    gaps = [key[:, n : n + 1] - query[:, n : n + 1] for n in range(query.shape[1])]
    gaps = [ops.cast(gap, slopes.dtype) for gap in gaps]
    axes = [joined(gaps[n : n + PART_COUNT]) for n in range(0, len(gaps), PART_COUNT)]
    distance = ops.abs(axes[0]) if len(axes) == 1 else ops.sqrt(sum(x * x for x in axes))
    return distance * slopes


def _parts(scope: Scope) -> Places:
    sides: Any = scope.query_coordinates, scope.key_coordinates
    query, key = (
        ops.reshape(x.parts, (*ops.shape(x.parts)[:2], x.axis_count * PART_COUNT)) for x in sides
    )
    return query, key


def _by_distance_for_pairs(table: Tensor) -> PairFunction:
    limit = table.shape[0] // 2
    return lambda query, key, head: table[(key - query).clip(-limit, limit) + limit, head]


@builtin_bias(for_pairs=_by_distance_for_pairs)
def by_distance(query: Tensor, key: Tensor, table: Tensor) -> Tensor:
    """`table` has a row `[N]` for each distance from -limit to limit."""
    limit = table.shape[0] // 2
    ahead = ops.clip(key - query, -limit, limit)[:, 0]  # [B, F, T]
    return transposed(ops.take(table, ahead + limit, axis=0), (0, 3, 1, 2))


@register
class Alibi(PositionScheme):
    """Lowers each score by its distance times a slope for the head; has no weights.

    From https://arxiv.org/abs/2108.12409. Between `coordinates` the distance is Euclidean.

    Example:
        >>> ka.positions.Alibi().slopes(4).tolist()
        [0.25, 0.0625, 0.015625, 0.00390625]
    """

    takes_coordinates = True
    _shares_bias = Shortcut("bias")

    def slopes(self, head_count: int) -> np.ndarray:
        """Geometric down to 2^-8. Heads past a power of two take the slopes in between."""
        whole = 2 ** (head_count.bit_length() - 1)
        steps = np.concatenate([np.arange(whole) + 1, np.arange(head_count - whole) + 0.5])
        return 2.0 ** (-8 * steps / whole)

    def bias(self, head_count: int, causal: bool) -> PositionBias:
        slopes = -self.slopes(head_count).reshape(1, -1, 1, 1)
        table = ops.convert_to_tensor(slopes, wide_dtype(self.compute_dtype))
        return PositionBias(_times_distance, table)

    def _over_coordinates(self, bias: PositionBias) -> PositionBias:
        if bias.function is not _times_distance:
            return super()._over_coordinates(bias)
        return PlacedBias(_times_exact_distance, bias.table, _parts)


class TrainedBias(PositionScheme):
    """A scheme whose variable `embeddings` holds a table of biases for each head."""

    def __init__(self, initializer: Any, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seed = checked_seed(seed)
        initializer = initializer or keras.initializers.TruncatedNormal(stddev=0.02)
        self.initializer = fresh_initializer(initializer, "embeddings", self.seed)

    def _table_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def build_for(self, size: int, head_count: int, head_size: int) -> None:
        if not self.built:
            self.build((head_count,))

    def build(self, input_shape: Shape) -> None:
        shape = *self._table_shape(), input_shape[-1]
        self.embeddings = self.add_weight(
            shape, self.initializer, name="embeddings", autocast=False
        )


@register
class RelativeBuckets(TrainedBias):
    """A trained bias for each head and bucket of distances (https://arxiv.org/abs/1910.10683).

    Half of a direction's buckets hold one distance each; the rest grow geometrically. The weights
    are the variable `embeddings`, `[bucket_count, N]`.

    Args:
        bucket_count: for both directions together.
        max_distance: all from here on share the last bucket.
        bidirectional: whether later keys have buckets of their own; by default, unless the
            attention is causal.
        initializer: by default truncated normal with stddev 0.02.
        seed: for the initial weights.

    Example:
        >>> encoder = ka.TransformerEncoder(8, 2, 3, position=ka.positions.RelativeBuckets())
        >>> _ = encoder(np.ones((1, 5, 8), "float32"))
        >>> tuple(encoder.position.embeddings.shape)
        (32, 2)
    """

    _shares_bias = Shortcut("bias")

    def __init__(
        self,
        bucket_count: int = 32,
        max_distance: int = 128,
        bidirectional: bool | None = None,
        *,
        initializer: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(initializer, seed, **kwargs)
        self.bidirectional = checks.choice("bidirectional", bidirectional, None, True, False)
        self.bucket_count = checks.count("bucket_count", bucket_count, minimum=4)
        self.max_distance = checks.count("max_distance", max_distance, bucket_count // 4 + 1)

    def _table_shape(self) -> tuple[int, ...]:
        return (self.bucket_count,)

    def _buckets(self, bidirectional: bool) -> np.ndarray:
        """The bucket of each key position minus query position, -max_distance … max_distance."""
        ahead = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.bucket_count // 2 if bidirectional else self.bucket_count
        distance = np.abs(ahead) if bidirectional else np.maximum(-ahead, 0)
        exact = count // 2
        if self.max_distance <= exact:
            raise ValueError(
                f"max_distance must exceed the {exact} distances that have a bucket each. "
                f"Received max_distance={self.max_distance}, bucket_count={self.bucket_count}."
            )
        share = np.log(np.maximum(distance, 1) / exact) / np.log(self.max_distance / exact)
        far = np.minimum(exact + np.floor(share * (count - exact) + 1e-9), count - 1)
        buckets = np.where(distance < exact, distance, far) + (bidirectional & (ahead > 0)) * count
        return buckets.astype("int32")

    def bias(self, head_count: int, causal: bool) -> PositionBias:
        buckets = self._buckets(not causal if self.bidirectional is None else self.bidirectional)
        table = ops.take(self.embeddings, buckets, axis=0)
        return PositionBias(by_distance, table)
