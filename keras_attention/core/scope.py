"""The `Scope` of a call: which queries may attend to which keys."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.coordinates import Coordinates
from keras_attention.core.layout import Layout
from keras_attention.core.masks import Documents, Mask, Padding, Pairs, Prefix, analysis
from keras_attention.core.token_positions import restarts
from keras_attention.core.unpadding import Unpadding
from keras_attention.support.tensors import both, indices, with_axes

Value = TypeVar("Value")


class Scope(Layout):
    """A `Layout` with its mask, bias and coordinates, and all that is computed from them.

    The outermost layer of a call builds it and passes it down, so that the layers below compute
    nothing twice. It lives for that call alone. Inside a loop, a branch or a recomputed block, use
    a `replace`d copy: a tensor that is made there cannot be used outside.

    Args:
        source_length, target_length, positions, query_positions, same: as for a `Layout`.
        mask: the padding, documents, pair masks and pattern, joined with `&`.
        bias: added to the scores; broadcasts to `[B,N,F,T]`.
        coordinates, query_coordinates: of the keys, and of the queries if they have their own.
        prefix_lengths: `[B]`; under a causal pattern, the tokens below it see each other.
        condition: `[B,C]` or `[1,C]`, for the templates of a block that take one.
        sequences_per_row: how many neighbouring sequences of the batch were one row of the input,
            as the windows of an image are.
        filled_length: for the keys of a cache, a scalar: from this slot on, every key is padding.
        dynamic_shapes: the program is a TensorFlow graph without XLA, where a shape may follow
            `filled_length`.
        max_width: neither F nor T is above this, even where the shapes leave them open.
        source_unpadding, target_unpadding: the layers' inputs and outputs on that side have had
            their padding taken out by this. Only the heads are padded again.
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
        condition: Tensor | None = None,
        sequences_per_row: Tensor = 1,
        same: bool = False,
        filled_length: Tensor | None = None,
        dynamic_shapes: bool = False,
        max_width: int | None = None,
        source_unpadding: Unpadding | None = None,
        target_unpadding: Unpadding | None = None,
        cross: "Scope | None" = None,
    ) -> None:
        compares = positions is not None or analysis.reads_positions(mask)
        super().__init__(
            source_length,
            target_length,
            *analysis.real_tokens(mask),
            document_ids=analysis.document_ids(mask),
            positions=positions,
            query_positions=query_positions,
            same=same,
            compares_positions=compares or (coordinates is not None and query_coordinates is None),
        )
        self.mask, self.bias, self.prefix_lengths, self.cross = mask, bias, prefix_lengths, cross
        self.coordinates, self.given_query_coordinates = coordinates, query_coordinates
        self.filled_length, self.dynamic_shapes = filled_length, dynamic_shapes
        self.condition, self.sequences_per_row = condition, sequences_per_row
        self.max_width = max_width
        self.source_unpadding, self.target_unpadding = source_unpadding, target_unpadding
        self._shared: dict[Hashable, tuple[Any, Any]] = {}

    @classmethod
    def of_tokens(
        cls,
        length: Tensor,
        real: Tensor | None,
        positions: Tensor | None = None,
        coordinates: Coordinates | None = None,
        condition: Tensor | None = None,
    ) -> "Scope":
        """The scope of one sequence on its own, for projecting it."""
        mask = None if real is None else Padding(real, real)
        given: dict[str, Any] = {
            "positions": positions,
            "coordinates": coordinates,
            "condition": condition,
        }
        return cls(length, length, mask, same=True, **given)

    def replace(self, **changes: Any) -> "Scope":
        """A scope with some arguments changed, which shares no computed tensor with this one."""
        arguments = {
            "mask": self.mask,
            "bias": self.bias,
            "positions": self.positions,
            "query_positions": self._given_query_positions,
            "coordinates": self.coordinates,
            "query_coordinates": self.given_query_coordinates,
            "prefix_lengths": self.prefix_lengths,
            "condition": self.condition,
            "sequences_per_row": self.sequences_per_row,
            "same": self.same,
            "filled_length": self.filled_length,
            "dynamic_shapes": self.dynamic_shapes,
            "max_width": self.max_width,
            "source_unpadding": self.source_unpadding,
            "target_unpadding": self.target_unpadding,
            "cross": self.cross and self.cross.replace(),
        }
        return Scope(self.source_length, self.target_length, **{**arguments, **changes})

    def of_first_keys(self, count: Tensor) -> "Scope":
        """A cache's scope over its first `count` slots."""
        assert self.key_mask is not None
        mask: Any = Padding(self.key_mask[:, :count], self.query_mask)
        for part in analysis.conjuncts(self.mask):
            mask = mask if isinstance(part, Padding) else mask & part
        return Scope(
            self.source_length,
            count,
            mask,
            positions=self.key_positions[:, :count],
            query_positions=self.query_positions,
            coordinates=self.coordinates and Coordinates(self.coordinates.parts[:, :count]),
            query_coordinates=self.given_query_coordinates,
        )

    def shared(self, name: Hashable, compute: Callable[[], Value], given: Any = None) -> Value:
        """`compute()`, run once for all layers that ask for `name` with an equal `given`.

        Only a name's latest value is kept, so that layers which differ do not pile theirs up.
        """
        if name not in self._shared or self._shared[name][0] != given:
            self._shared[name] = given, compute()
        return self._shared[name][1]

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

        key = analysis.sharing_key(pattern)
        return add_pattern() if key is None else self.shared(key, add_pattern)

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
        return analysis.pair_mask(self.mask)

    @cached_property
    def tokens_in_use(self) -> tuple[Tensor | None, Tensor | None]:
        """Which queries `[B,F]` and keys `[B,T]` take part; None for all.

        The others must be zeroed before any product, since a weight of 0 does not remove their NaN.
        """
        return analysis.tokens_in_use(self.mask)

    @cached_property
    def unpadded_in_use(self) -> tuple[Tensor | None, ...]:
        """`tokens_in_use` for inputs as the layers get them. An unpadded one has finite padding."""

        def of_side(in_use: Tensor | None, unpadding: Unpadding | None) -> Tensor | None:
            if unpadding is None:
                return in_use
            return None if self.pair_mask is None else unpadding.unpad_broadcast(in_use)

        unpaddings = self.source_unpadding, self.target_unpadding
        return tuple(map(of_side, self.tokens_in_use, unpaddings))

    @property
    def real_inputs(self) -> Tensor | None:
        """`query_mask` for the source as the layers get it."""
        return self.source_unpadding.real if self.source_unpadding else self.query_mask

    @property
    def is_unpadded(self) -> bool:
        return bool(self.source_unpadding or (self.cross and self.cross.target_unpadding))

    def unpadded(self, x: Tensor, encoder_output: Tensor | None) -> "Scope":
        """A block's scope for its two sequences without their padding, where it can be removed."""

        def compute() -> Scope:
            own, cross = Unpadding.of(x, self.query_mask), self.cross
            other = cross and Unpadding.of(encoder_output, cross.key_mask)
            if not (own or other):
                return self
            cross = cross and cross.replace(source_unpadding=own, target_unpadding=other)
            return self.replace(source_unpadding=own, target_unpadding=own, cross=cross)

        return self.shared("unpadded", compute)

    @cached_property
    def mask_operands(self) -> tuple[Any, ...]:
        """The tensors that the mask's `allows` reads. Each broadcasts to `[B,N,F,T]`."""
        return () if self.mask is None else self.mask.operands(self)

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
