"""Where each query and key stands: padding and documents turned into positions."""

from functools import cached_property

from keras import ops

from keras_attention.core import backend
from keras_attention.core.tensors import indices
from keras_attention.core.types import Tensor


def token_positions(
    length: Tensor, real: Tensor | None = None, document_ids: Tensor | None = None
) -> Tensor:
    """Each token's index among the real tokens of its document, `[B,L]` or `[1,L]`.

    Padding repeats the position of the real token before it, or is -1, so it never sees ahead.
    """
    if document_ids is None:
        if real is None:
            return indices(length)[None]
        return ops.cumsum(ops.cast(real, "int32"), axis=1) - 1

    counts = ops.ones_like(document_ids) if real is None else ops.cast(real, "int32")
    document_ids, counts = document_ids + 0 * counts, counts + 0 * document_ids  # one batch size
    # A stable sort brings each document together, even one that comes in pieces.
    order = _flat(ops.cast(ops.argsort(document_ids, axis=1), "int32"), document_ids)
    ids, counts = _take(document_ids, order), _take(counts, order)
    starts = ops.cast(ops.not_equal(ids, ops.roll(ids, 1, axis=1)), "int32")
    starts = starts * ops.minimum(indices(length), 1)
    document = _flat(ops.cumsum(starts, axis=1), ids)
    seen = ops.cumsum(counts, axis=1)
    empty = ops.zeros_like(ops.reshape(ids, (-1,)))
    before = _take(backend.add_rows(empty, document, starts * (seen - counts)), document)
    return ops.reshape(backend.add_rows(empty, order, seen - before - 1), ops.shape(ids))


def _flat(columns: Tensor, x: Tensor) -> Tensor:
    """Column numbers in the rows of the matrix `x`, as indices into its flattened form."""
    rows, width = ops.shape(x)
    return columns + indices(rows)[:, None] * width


def _take(x: Tensor, flat: Tensor) -> Tensor:
    return ops.take(ops.reshape(x, (-1,)), flat, axis=0)


def _take_columns(x: Tensor, columns: Tensor) -> Tensor:
    return _take(x, _flat(columns, x))


class Layout:
    """The positions of F queries and T keys, each worked out when first asked for.

    Args:
        source_length, target_length: F and T.
        query_mask, key_mask: `[B,F]` and `[B,T]`, True at real tokens.
        document_ids: `[B,T]`; positions restart in each document.
        positions: `[B,T]`, to use instead of counting.
        same: the queries are the keys, as in self-attention.
        aligned: the queries are the last real keys. Otherwise they are a sequence of their own.
    """

    def __init__(
        self,
        source_length: Tensor,
        target_length: Tensor,
        *,
        query_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        positions: Tensor | None = None,
        same: bool = False,
        aligned: bool = False,
    ) -> None:
        self.source_length, self.target_length = source_length, target_length
        self._query_mask, self._key_mask = query_mask, key_mask
        self._document_ids, self._positions = document_ids, positions
        self._aligned = aligned or document_ids is not None or positions is not None
        known = isinstance(source_length, int) and isinstance(target_length, int)
        slot_for_slot = known and source_length == target_length and query_mask is None
        self.same = same or (self._aligned and slot_for_slot)
        self.counts_slots = key_mask is None and document_ids is None and positions is None
        if self._aligned and not self.same:
            backend.check(
                source_length <= target_length,
                "With a pattern, documents or positions, the queries are the last of the keys, so "
                "there cannot be more queries (F) than keys (T)."
                + (f" Received F={source_length}, T={target_length}." if known else ""),
            )

    @classmethod
    def at(cls, query_positions: Tensor, key_positions: Tensor) -> "Layout":
        """A layout whose positions are known already, as a cache's are."""
        layout = cls(ops.shape(query_positions)[1], ops.shape(key_positions)[1])
        layout.query_positions, layout.key_positions = query_positions, key_positions
        layout.counts_slots = False
        return layout

    @cached_property
    def key_positions(self) -> Tensor:
        """`[B,T]` or `[1,T]`."""
        if self._positions is not None:
            return self._positions
        return token_positions(self.target_length, self._key_mask, self._document_ids)

    @cached_property
    def query_positions(self) -> Tensor:
        """`[B,F]` or `[1,F]`."""
        if self.same:
            return self.key_positions
        if not self._aligned:
            return token_positions(self.source_length, self._query_mask)
        # A query with no key to stand on comes before them all.
        return self.of_queries(self.key_positions) + ops.minimum(self._query_slots, 0)

    def of_queries(self, x: Tensor) -> Tensor:
        """Read `x`, which is `[B,T]`, at the keys where the queries stand: `[B,F]`."""
        return x if self.same else _take_columns(x, ops.maximum(self._query_slots, 0))

    @cached_property
    def _query_slots(self) -> Tensor:
        """The key that each query stands on; negative where the real keys are too few."""
        own = token_positions(self.source_length, self._query_mask)
        keys = token_positions(self.target_length, self._key_mask)
        rank = own + keys[:, -1:] - own[:, -1:]  # among the real keys
        if self._key_mask is None:
            return rank
        real_first = ops.argsort(ops.cast(~self._key_mask, "int32"), axis=1)
        slots = _take_columns(ops.cast(real_first, "int32"), ops.maximum(rank, 0))
        slots = ops.where(rank < 0, rank, slots)
        if self._query_mask is None:  # Equal lengths pair up slot for slot, padding included.
            slots = ops.where(ops.equal(self.source_length, self.target_length), own, slots)
        return slots
