"""The `Layout` of a call: where each query and each key stands."""

from functools import cached_property

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.token_positions import real_first, take_columns, token_positions


class Layout:
    """The positions of F queries and T keys. Masks read them in `Mask.operands`.

    Args:
        source_length, target_length: F and T.
        query_mask, key_mask: `[B,F]` and `[B,T]`, True at real tokens.
        document_ids: `[B,T]`. Each document counts its positions from 0.
        positions: `[B,T]`, to use instead of counting.
        query_positions: `[B,F]`, where they are known already, as they are in a cache.
        same: the queries are the keys, as in self-attention.
        compares_positions: something compares the two sides' positions. Unless they have
            `query_positions`, the queries are then the last of the real keys.
    """

    def __init__(
        self,
        source_length: Tensor,
        target_length: Tensor,
        query_mask: Tensor | None,
        key_mask: Tensor | None,
        *,
        document_ids: Tensor | None,
        positions: Tensor | None,
        query_positions: Tensor | None,
        same: bool,
        compares_positions: bool,
    ) -> None:
        self.source_length, self.target_length = source_length, target_length
        self.query_mask, self.key_mask, self.document_ids = query_mask, key_mask, document_ids
        self.positions, self._given_query_positions = positions, query_positions
        self._queries_are_last = compares_positions and query_positions is None
        known = isinstance(source_length, int) and isinstance(target_length, int)
        slot_for_slot = known and source_length == target_length and query_mask is None
        self.same = same or (self._queries_are_last and slot_for_slot)
        is_symbolic = source_length is None or target_length is None
        if self._queries_are_last and not (self.same or is_symbolic):
            backend.check(
                source_length <= target_length,
                "With a pattern, documents, positions or coordinates, the queries are the last of "
                "the keys, so there cannot be more queries (F) than keys (T)."
                + (f" Received F={source_length}, T={target_length}." if known else ""),
            )

    @property
    def queries_are_keys(self) -> bool:
        """Whether each query is known to stand on the key in its own slot."""
        has_one_padding = self.key_mask is not None and self.query_mask is self.key_mask
        return self.same or (has_one_padding and self._queries_are_last)

    @property
    def counts_slots(self) -> bool:
        """Whether each key's position is its index in the tensor."""
        others = self.key_mask, self.document_ids, self.positions
        return all(x is None for x in others)

    @property
    def counts_positions(self) -> bool:
        """Whether no positions were given, so that each is below its sequence's length."""
        return self.positions is None and self._given_query_positions is None

    @cached_property
    def key_positions(self) -> Tensor:
        """`[B,T]` or `[1,T]`."""
        if self.positions is not None:
            return self.positions
        return token_positions(self.target_length, self.key_mask, self.document_ids)

    @cached_property
    def query_positions(self) -> Tensor:
        """`[B,F]` or `[1,F]`."""
        if self._given_query_positions is not None:
            return self._given_query_positions
        if self.same:
            return self.key_positions
        if not self._queries_are_last:
            return token_positions(self.source_length, self.query_mask)
        # A query with no key to stand on comes before them all.
        return self.of_queries(self.key_positions) + ops.minimum(self._query_slots, 0)

    def of_queries(self, x: Tensor) -> Tensor:
        """Read `x`, which is `[B,T]`, at the keys where the queries stand: `[B,F]`."""
        return x if self.same else take_columns(x, ops.maximum(self._query_slots, 0))

    @cached_property
    def _query_slots(self) -> Tensor:
        """The key that each query stands on; negative where the real keys are too few."""
        own = token_positions(self.source_length, self.query_mask)
        keys = token_positions(self.target_length, self.key_mask)
        rank = own + keys[:, -1:] - own[:, -1:]  # among the real keys
        if self.key_mask is None:
            return rank
        slots = take_columns(real_first(self.key_mask), ops.maximum(rank, 0))
        slots = ops.where(rank < 0, rank, slots)
        if self.query_mask is None:  # Equal lengths pair up slot for slot, padding included.
            slots = ops.where(ops.equal(self.source_length, self.target_length), own, slots)
        return slots
