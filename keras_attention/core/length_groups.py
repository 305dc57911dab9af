"""Attending in two groups of rows, so that short rows are not padded to the longest."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.masks import Causal, Documents, Mask, Padding, PairedDocuments, Window
from keras_attention.core.masks.analysis import conjuncts
from keras_attention.core.scope import Scope
from keras_attention.core.unpadding import Unpadding
from keras_attention.support.target_device import device_for
from keras_attention.support.tensors import both, fill, indices, swap_heads, with_axes

_SHARES = np.arange(1, 16, dtype="float32") / 16  # Of the longest row: where to split the batch.
LEAST_SAVED_PAIRS = 2**15  # Where the lengths can be read, a smaller saving is not worth the ops.


class _Side:
    """The queries or the keys in two groups `[G,N,width,·]`, each row with its real tokens first.

    Both groups lie in one flat tensor, and one place for padded tokens lies after them.
    """

    def __init__(self, unpadding: Unpadding, lengths: Tensor, is_short: Tensor) -> None:
        real, self._unpadding = unpadding.padding_mask, unpadding
        members = ~is_short, is_short
        # Sizes are rounded up to buckets, since oneDNN generates a kernel for each new shape.
        unit = ops.maximum(ops.shape(real)[0] // 16, 1)
        counts = [_rounded_up(ops.sum(ops.cast(x, "int32")), unit) for x in members]
        widths = [ops.max(fill(x, lengths, 0), initial=1) for x in members]
        widths = [_rounded_up(x, _rounded_up(x, 128) // 16) for x in widths]
        self._shapes = list(zip(counts, widths, strict=True))
        self._sizes = [count * width for count, width in self._shapes]
        ranks = [ops.cumsum(ops.cast(x, "int32")) - 1 for x in members]
        start = ops.where(is_short, self._sizes[0] + ranks[1] * widths[1], ranks[0] * widths[0])
        parts = (
            ops.where(real, start[:, None], sum(self._sizes)),
            fill(real, ops.cumsum(ops.cast(real, "int32"), axis=1) - 1, 0),
            ops.where(real, ops.where(is_short, widths[1], widths[0])[:, None], 1),
        )
        self._start, self._column, self._width = (unpadding.unpad(x)[0, :, None] for x in parts)
        self._places: dict[int, Tensor] = {}
        self.masks = [x > 0 for x in self.of_padded(ops.cast(real, "int32"))]

    def _places_for(self, head_count: int) -> Tensor:
        """`[R·N]`: where each head of each token lies."""
        if head_count not in self._places:
            places = self._start * head_count + self._column + self._width * indices(head_count)
            self._places[head_count] = ops.reshape(places, (-1,))
        return self._places[head_count]

    def split(self, heads: Tensor) -> list[Tensor]:
        """`[1,R,N,H]` as each group's `[G,N,width,H]`, with zeros for padding."""
        count, size = heads.shape[2:]
        sizes = [x * count for x in (*self._sizes, 1)]
        rows = ops.reshape(heads, (-1, size))
        parts = backend.split_rows(
            backend.spread_rows(rows, self._places_for(count), sum(sizes)), sizes
        )
        return [
            ops.reshape(x, (row_count, count, width, size))
            for x, (row_count, width) in zip(parts, self._shapes, strict=False)
        ]

    def join(self, groups: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`, with zeros for padded tokens."""
        count, size = groups[0].shape[1], groups[0].shape[3]
        parts = [
            *(ops.reshape(x, (-1, size)) for x in groups),
            ops.zeros((count, size), groups[0].dtype),
        ]
        rows = backend.take_rows(ops.concatenate(parts), self._places_for(count))
        return ops.reshape(rows, (1, -1, count, size))

    def of_padded(self, x: Tensor) -> list[Tensor]:
        """Integers `[B,L]` or `[1,L]` as each group's `[G,width]`."""
        groups = self.split(with_axes(self._unpadding.unpad_broadcast(x), 2, 3))
        return [ops.squeeze(x, (1, 3)) for x in groups]


class LengthGroups:
    """The long rows of an unpadded scope, and its short ones."""

    def __init__(self, scope: Scope, lengths: Sequence[Tensor], is_short: Tensor) -> None:
        assert scope.source_unpadding and scope.target_unpadding
        self._queries = self._keys = _Side(scope.source_unpadding, lengths[0], is_short)
        if not scope.same:
            self._keys = _Side(scope.target_unpadding, lengths[1], is_short)
        self._scopes = _scopes_of(scope, self._queries, self._keys)

    @classmethod
    def of(cls, scope: Scope) -> "LengthGroups | None":
        """None if the scope is not unpadded, cannot be split, or has little to gain."""
        source, target = scope.source_unpadding, scope.target_unpadding
        if not (source and target and _can_be_split(scope)):
            return None
        masks = source.padding_mask, target.padding_mask
        if device_for(masks[0]) != "cpu":  # An accelerator would wait for the groups' sizes.
            return None
        if backend.is_concrete(masks[0]):
            if math.prod(masks[0].shape) * masks[1].shape[1] < LEAST_SAVED_PAIRS:
                return None
        elif None not in (masks[0].shape[1], masks[1].shape[1]):
            return None
        lengths = [ops.sum(ops.cast(x, "int32"), axis=1) for x in masks]
        floats = (ops.cast(x, "float32") for x in lengths)
        shares = ops.maximum(*(x / ops.max(x, initial=1.0) for x in floats))
        is_within = shares <= ops.convert_to_tensor(_SHARES[:, None])
        saved = ops.sum(ops.cast(is_within, "float32"), axis=1) * ops.convert_to_tensor(
            1 - _SHARES**2
        )
        if backend.is_concrete(saved):
            pair_count = masks[0].shape[1] * masks[1].shape[1]
            if float(ops.max(saved)) * pair_count < LEAST_SAVED_PAIRS:
                return None
        return cls(scope, lengths, is_within[backend.argmax(saved)])

    def context(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """`[1,R,N,V]`, from `attend(query, key, value, scope)` on each group."""
        heads = self._queries.split(query), self._keys.split(key), self._keys.split(value)
        # The paths swap the heads back. A graph then drops both, and torch has copied nothing.
        contexts = [
            attend(*map(swap_heads, own), scope)
            for *own, scope in zip(*heads, self._scopes, strict=True)
        ]
        return self._queries.join([*map(swap_heads, contexts)])


def _rounded_up(x: Tensor, unit: Tensor) -> Tensor:
    return (x + unit - 1) // unit * unit


def _can_be_split(scope: Scope) -> bool:
    """Whether all that the scope holds is known to follow a token to another row and column."""
    kinds = (Padding, Documents, Causal, Window) if scope.same else (Padding, PairedDocuments)
    has_extras = any(x is not None for x in (scope.bias, scope.coordinates))
    return not has_extras and all(type(x) in kinds for x in conjuncts(scope.mask))


def _scopes_of(scope: Scope, queries: _Side, keys: _Side) -> list[Scope]:
    def moved(mask: Mask) -> Iterable[Mask]:
        if isinstance(mask, Padding):
            return map(Padding, keys.masks, queries.masks)
        if isinstance(mask, PairedDocuments):
            return map(
                PairedDocuments, queries.of_padded(mask.query_ids), keys.of_padded(mask.key_ids)
            )
        return (
            map(Documents, keys.of_padded(mask.ids)) if isinstance(mask, Documents) else [mask] * 2
        )

    masks = [
        functools.reduce(both, x) for x in zip(*map(moved, conjuncts(scope.mask)), strict=True)
    ]
    positions = [None] * 2 if scope.positions is None else keys.of_padded(scope.positions)
    heights, widths = ([ops.shape(x)[1] for x in side.masks] for side in (queries, keys))
    return [
        Scope(heights[i], widths[i], masks[i], positions=positions[i], same=scope.same)
        for i in range(2)
    ]
