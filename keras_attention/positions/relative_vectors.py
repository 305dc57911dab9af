"""A bias that depends on content as well as on distance. It is computed for one tile at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.dropout import dropout as drop
from keras_attention.core.grouped_heads import repeat_heads
from keras_attention.core.position_bias import BiasFunction, ContentBias, builtin_bias
from keras_attention.core.scope import Scope
from keras_attention.core.scores import Dot
from keras_attention.positions.relative import TrainedBias
from keras_attention.positions.scheme import Attending
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.templates import clone
from keras_attention.support.tensors import with_axes

_MEETS = {"query": "key", "key": "query"}  # A term's vectors stand in for the other side.


@register
class RelativeVectors(TrainedBias):
    """Adds `query · vector` to each score, with a trained vector for each distance.

    From https://arxiv.org/abs/1803.02155, without its term for the values. With `"key"` it adds
    `key · vector`, as DeBERTa does (https://arxiv.org/abs/2006.03654). The terms have the scale of
    the layer's `Dot` score. The vectors are the rows of `embeddings`, in the order of the query's
    position minus the key's.

    Args:
        max_distance: all from here on, in one direction, share the last vector.
        terms: `"query"`, `"key"`, or both.
        bucket_count: the number of vectors, a multiple of 4, if far distances are to share them.
            Half of a direction's then hold one distance each, and the rest grow geometrically.
            `2 * max_distance` gives each distance its own, up to `max_distance - 1` keys back.
        projections: with None, a vector has the size of a head, and all heads share it. Otherwise
            it is as wide as the input, and each layer projects it into its heads: `"shared"` with
            its key and query projections, and `"own"` with a second pair of them.
        norm: a template, applied to the vectors.
        dropout: on the vectors, drawn anew for each layer.
        initializer: by default truncated normal with stddev 0.02.
        seed: for the initial weights and for dropout.

    Example:
        >>> layer = ka.MultiHeadAttention(2, 4, position=ka.positions.RelativeVectors(16))
        >>> _ = layer(np.ones((1, 5, 8), "float32"))
        >>> tuple(layer.position.embeddings.shape)
        (33, 4)
    """

    def __init__(
        self,
        max_distance: int,
        *,
        terms: Sequence[str] = ("query",),
        bucket_count: int | None = None,
        projections: str | None = None,
        norm: keras.Layer | None = None,
        dropout: float = 0.0,
        initializer: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(initializer, seed, **kwargs)
        self.max_distance = checks.count("max_distance", max_distance)
        given = list(terms) if isinstance(terms, list | tuple) else [terms]
        self.terms = tuple(x for x in _MEETS if x in given)
        if not given or len(self.terms) != len(given):
            raise ValueError(f'terms must hold "query", "key" or both. Received {terms!r}.')
        self.bucket_count = count = checks.optional_count("bucket_count", bucket_count)
        most = 2 * max_distance
        if count not in (None, most) and count not in range(8, most, 4):
            raise ValueError(
                f"bucket_count must be 2 * max_distance = {most}, or a multiple of 4 from 8 up to "
                f"that. Received {count}."
            )
        self.projections = checks.choice("projections", projections, None, "shared", "own")
        self.norm = None if norm is None else clone(norm, self, "norm")
        self.dropout = checks.probability("dropout", dropout)
        if self.dropout:
            self.seed_generator = keras.random.SeedGenerator(self.seed)

    def _table_shape(self) -> tuple[int, ...]:
        return (self.bucket_count or 2 * self.max_distance + 1,)

    def build_for(self, size: int, head_count: int, head_size: int) -> None:
        width = size if self.projections else head_size
        if not self.built:
            if self.norm is not None:
                self.norm(keras.KerasTensor((None, width), self.compute_dtype))
            self.build((width,))
        checks.shape("RelativeVectors's embeddings", self.embeddings, "R, size", (None, width))

    def _new_projections(self) -> tuple[str, ...]:
        return tuple(_MEETS[x] for x in self.terms) if self.projections == "own" else ()

    def _bias_in(self, scope: Scope, layer: Attending, training: bool | None) -> ContentBias:
        if type(layer.score) is not Dot:
            kind = type(layer.score).__name__
            raise ValueError(f"RelativeVectors needs the score ka.scores.Dot. Received {kind}.")
        vectors = self._within_reach(scope)
        vectors = vectors if self.norm is None else self.norm(vectors)
        if training and self.dropout:
            vectors = drop(vectors, self.dropout, self.seed_generator)
        if self.projections:
            tables = [layer._position_heads(_MEETS[x], vectors) for x in self.terms]
        else:
            tables = [with_axes(vectors, 0)] * len(self.terms)
        terms = tuple(self.terms)
        function = _scores_function(self.max_distance, self.bucket_count, terms)
        return ContentBias(function, ops.stack(tables), terms)

    def _within_reach(self, scope: Scope) -> Tensor:
        """The vectors around distance 0 that the call can need. Short texts then cost less."""
        table = ops.convert_to_tensor(self.embeddings)
        lengths, count = (scope.source_length, scope.target_length), table.shape[0]
        is_known = all(isinstance(x, int) for x in lengths)
        if not (scope.counts_positions and (is_known or any(map(ops.is_tensor, lengths)))):
            return table
        buckets, library = _buckets(self.max_distance, self.bucket_count), np if is_known else ops
        farthest = library.clip(library.maximum(*lengths) - 1, 0, len(buckets) // 2)
        reach = library.take(buckets, farthest + len(buckets) // 2)
        reach = int(reach) if is_known else reach
        return table[count // 2 - reach : count // 2 + reach + 1]


@functools.cache
def _buckets(max_distance: int, bucket_count: int | None) -> np.ndarray:
    """For each distance from -max_distance to max_distance, its row's from the middle one."""
    distances = np.arange(-max_distance, max_distance + 1, dtype="int32")
    if bucket_count is None or bucket_count == 2 * max_distance:
        return distances
    exact, size = bucket_count // 4, np.maximum(np.abs(distances), 1)
    share = np.log(size / exact) / np.log((max_distance - 1) / exact)
    far = np.minimum(exact + np.ceil(share * (exact - 1) - 1e-9), 2 * exact)
    return np.where(size <= exact, distances, np.sign(distances) * far).astype("int32")


@functools.cache  # Equal functions share their traces.
def _scores_function(
    max_distance: int, bucket_count: int | None, terms: tuple[str, ...]
) -> BiasFunction:
    @builtin_bias(for_pairs=None)
    def scores(
        query_at: Tensor, key_at: Tensor, table: Tensor, query: Tensor, key: Tensor
    ) -> Tensor:
        """`table` is `[terms, N or 1, R, H]`, with distance 0 in row R // 2."""
        dtype, count = checks.dtype_of(query_at), ops.shape(table)[2]
        rows = ops.clip(ops.squeeze(query_at - key_at, 1), -max_distance, max_distance)  # [B, F, T]
        if bucket_count not in (None, 2 * max_distance):
            buckets = ops.convert_to_tensor(_buckets(max_distance, bucket_count), dtype)
            rows = ops.take(buckets, rows + max_distance, axis=0)
        count = ops.cast(count, dtype)
        rows = ops.minimum(ops.maximum(rows + count // 2, 0), count - 1)
        sides = {"query": (query, 2), "key": (repeat_heads(key, query.shape[1], axis=1), 1)}
        found = [_term(*sides[x], table[index], rows) for index, x in enumerate(terms)]
        return sum(found[1:], found[0])

    return scores


def _term(heads: Tensor, other_axis: int, vectors: Tensor, rows: Tensor) -> Tensor:
    """`[B,N,F,T]`: each of the `heads` `[B,N,L,H]` times the `vectors` `[N,R,H]` of its pairs.

    `rows` `[B,F,T]` says which vector a pair has. Its `other_axis` is not that of `heads`.
    """
    (batch, head_count, length, size), count = ops.shape(heads), ops.shape(vectors)[1]
    heads = ops.cast(ops.transpose(heads, (1, 0, 2, 3)), checks.dtype_of(vectors))
    if rows.shape[other_axis] == 1:  # In a decoding step, each key needs only one of the vectors.
        own = ops.take(vectors, rows, axis=1)
        return ops.swapaxes(ops.sum(with_axes(heads, other_axis + 1) * own, axis=-1), 0, 1)
    groups = vectors.shape[0]
    flat = ops.reshape(heads, (groups, head_count // groups * batch * length, size))
    products = ops.reshape(backend.matmul(flat, vectors, transpose_b=True), (-1,))
    dtype = checks.dtype_of(rows)
    starts = ops.arange(head_count * batch * length, dtype=dtype) * ops.cast(count, dtype)
    starts = ops.swapaxes(ops.reshape(starts, (head_count, batch, length)), 0, 1)
    return ops.take(products, with_axes(starts, other_axis + 1) + with_axes(rows, 1), axis=0)
