"""The `Scope` of a call: who may see whom, and where each token stands."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core import mask_analysis
from keras_attention.core.coordinates import Coordinates
from keras_attention.core.masks import Documents, Mask, Padding, Pairs, Prefix
from keras_attention.core.token_positions import restarts, take_columns, token_positions
from keras_attention.support.tensors import both, indices, with_axes

Value = TypeVar("Value")


class Scope:
    """The mask, bias and positions of F queries and T keys, and all that follows from them.

    The outermost layer of a call builds it and hands it down, so that the layers below work out
    nothing twice. It lives for that call alone. Inside a loop, a branch or a recomputed block, use
    a `replace`d copy: a tensor that is made there cannot be used outside.

    Args:
        source_length, target_length: F and T.
        mask: the padding, documents, pair masks and pattern, joined with `&`.
        bias: added to the scores; broadcasts to `[B,N,F,T]`.
        positions: `[B,T]`, to use instead of counting.
        query_positions: `[B,F]`, where they are known already, as they are in a cache.
        coordinates, query_coordinates: of the keys, and of the queries if they have their own.
        prefix_lengths: `[B]`; under a causal pattern, the tokens below it see each other.
        same: the queries are the keys, as in self-attention.
        filled_length: for the keys of a cache, a scalar: from this slot on, every key is padding.
        dynamic_shapes: the program is a TensorFlow graph without XLA, where a shape may follow
            `filled_length`.
        max_width: neither F nor T is above this, even where the shapes leave them open.
        cross: for a block with cross-attention, the scope of that attention.
    """

    def __init__(
        self,
        source_length: Tensor,
        target_length: Tensor,
        mask: Mask | None = None,
        *,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
        query_positions: Tensor | None = None,
        coordinates: Coordinates | None = None,
        query_coordinates: Coordinates | None = None,
        prefix_lengths: Tensor | None = None,
        same: bool = False,
        filled_length: Tensor | None = None,
        dynamic_shapes: bool = False,
        max_width: int | None = None,
        cross: "Scope | None" = None,
    ) -> None:
        self.filled_length, self.dynamic_shapes = filled_length, dynamic_shapes
        self.max_width = max_width
        self.source_length, self.target_length = source_length, target_length
        self.mask, self.bias, self.positions, self.cross = mask, bias, positions, cross
        self.query_mask, self.key_mask = mask_analysis.real_tokens(mask)
        self.document_ids = mask_analysis.document_ids(mask)
        self._given_query_positions = query_positions
        self.coordinates, self.given_query_coordinates = coordinates, query_coordinates
        self.prefix_lengths = prefix_lengths
        self._shared: dict[Hashable, tuple[Any, Any]] = {}

        # Whatever compares positions takes the queries to be the last of the real keys.
        compares_positions = positions is not None or mask_analysis.reads_positions(mask)
        compares_positions |= coordinates is not None and query_coordinates is None
        self._queries_are_last = compares_positions and query_positions is None
        known = isinstance(source_length, int) and isinstance(target_length, int)
        slot_for_slot = known and source_length == target_length and self.query_mask is None
        self.same = same or (self._queries_are_last and slot_for_slot)
        is_symbolic = source_length is None or target_length is None
        if self._queries_are_last and not (self.same or is_symbolic):
            backend.check(
                source_length <= target_length,
                "With a pattern, documents, positions or coordinates, the queries are the last of "
                "the keys, so there cannot be more queries (F) than keys (T)."
                + (f" Received F={source_length}, T={target_length}." if known else ""),
            )

    @classmethod
    def of_tokens(
        cls,
        length: Tensor,
        real: Tensor | None,
        positions: Tensor | None = None,
        coordinates: Coordinates | None = None,
    ) -> "Scope":
        """The scope of one sequence on its own, for projecting it."""
        mask = None if real is None else Padding(real, real)
        return cls(length, length, mask, positions=positions, coordinates=coordinates, same=True)

    def replace(self, **changes: Any) -> "Scope":
        """A scope with some arguments changed, which has worked out nothing yet."""
        arguments = {
            "mask": self.mask,
            "bias": self.bias,
            "positions": self.positions,
            "query_positions": self._given_query_positions,
            "coordinates": self.coordinates,
            "query_coordinates": self.given_query_coordinates,
            "prefix_lengths": self.prefix_lengths,
            "same": self.same,
            "filled_length": self.filled_length,
            "dynamic_shapes": self.dynamic_shapes,
            "max_width": self.max_width,
            "cross": self.cross and self.cross.replace(),
        }
        return Scope(self.source_length, self.target_length, **{**arguments, **changes})

    def of_first_keys(self, count: Tensor) -> "Scope":
        """A cache's scope over its first `count` slots."""
        assert self.key_mask is not None
        mask: Any = Padding(self.key_mask[:, :count], self.query_mask)
        for part in mask_analysis.conjuncts(self.mask):
            mask = mask if isinstance(part, Padding) else mask & part
        placed: dict[str, Any] = {
            "coordinates": self.coordinates and Coordinates(self.coordinates.parts[:, :count]),
            "query_coordinates": self.given_query_coordinates,
            "positions": self.key_positions[:, :count],
            "query_positions": self.query_positions,
        }
        return Scope(self.source_length, count, mask, **placed)

    def shared(self, name: Hashable, compute: Callable[[], Value], given: Any = None) -> Value:
        """`compute()`, worked out once for all layers that ask for `name` with an equal `given`.

        Only a name's latest value is kept, so that layers which differ do not pile theirs up.
        """
        if name not in self._shared or self._shared[name][0] != given:
            self._shared[name] = given, compute()
        return self._shared[name][1]

    # Who sees whom.

    def under(self, pattern: Mask | None) -> "Scope":
        """This scope with a layer's `pattern` added. Layers with equal patterns get the same."""
        if pattern is None:
            return self

        def add_pattern() -> Scope:
            has_prefix = pattern.is_causal and self.prefix_lengths is not None
            mask = both(pattern | Prefix(self.prefix_lengths) if has_prefix else pattern, self.mask)
            if pattern.is_causal and self._positions_may_mark_documents:
                # Else a token would see the lower positions of the documents after its own.
                starts = restarts(self.positions, self.key_mask)
                mask = both(mask, Documents(ops.cumsum(ops.cast(starts, "int32"), axis=1)))
            return self.replace(mask=mask)

        rule = mask_analysis.rule_of(pattern)
        return add_pattern() if rule is None else self.shared(rule, add_pattern)

    @property
    def _positions_may_mark_documents(self) -> bool:
        """Whether the caller gave positions, and no other way to keep packed documents apart."""
        others = self.document_ids, self.pair_mask, self.bias, self._given_query_positions
        return self.positions is not None and all(x is None for x in others)

    def with_bias_as_mask(self, dtype: str) -> "Scope":
        """This scope with -inf in the bias as a mask, so that a row of it gives zeros, not NaN."""

        def add_mask() -> Scope:
            bias = ops.cast(self.bias, dtype)
            finite = Pairs(ops.not_equal(bias, float("-inf")))
            return self.replace(bias=bias, mask=both(self.mask, finite))

        return self if self.bias is None else self.shared("bias as mask", add_mask, dtype)

    @property
    def pair_mask(self) -> Tensor | None:
        """The mask tensor, which broadcasts to `[B,N,F,T]`."""
        return mask_analysis.pair_mask(self.mask)

    @cached_property
    def tokens_in_use(self) -> tuple[Tensor | None, Tensor | None]:
        """Which queries `[B,F]` and keys `[B,T]` take part; None for all.

        The others must be zeroed before any product, since a weight of 0 does not remove their NaN.
        """
        return mask_analysis.tokens_in_use(self.mask)

    @cached_property
    def mask_operands(self) -> tuple[Any, ...]:
        """The tensors that the mask's rule reads. Each broadcasts to `[B,N,F,T]`."""
        return () if self.mask is None else self.mask.operands(self)

    # Where each token stands. Users' masks read these in `Mask.operands`.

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

    @cached_property
    def key_coordinates(self) -> Coordinates | None:
        """With zeros at the padding, which may hold NaN."""
        if self.coordinates is None:
            return None
        found, (queries, keys) = self.coordinates.without_padding(self.key_mask), self.tokens_in_use
        if self.pair_mask is None or self.given_query_coordinates is not None:
            return found if self.pair_mask is None else found.without_nan(keys)
        return found.without_nan(queries | keys) if self.same else found  # type: ignore[operator]

    @cached_property
    def query_coordinates(self) -> Coordinates | None:
        if self.given_query_coordinates is not None:
            return self.given_query_coordinates.without_padding(self.tokens_in_use[0])
        if self.same or self.key_coordinates is None:
            return self.key_coordinates
        return self.key_coordinates.at(self.of_queries(with_axes(indices(self.target_length), 0)))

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
        real_first = ops.argsort(ops.cast(~self.key_mask, "int32"), axis=1)
        slots = take_columns(ops.cast(real_first, "int32"), ops.maximum(rank, 0))
        slots = ops.where(rank < 0, rank, slots)
        if self.query_mask is None:  # Equal lengths pair up slot for slot, padding included.
            slots = ops.where(ops.equal(self.source_length, self.target_length), own, slots)
        return slots
