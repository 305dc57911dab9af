"""One call of attention, checked and ready for any of the paths."""

from dataclasses import dataclass, field
from typing import Any

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core import dropout
from keras_attention.core.masks import along_keys, along_queries
from keras_attention.core.position_bias import (
    ContentBias,
    PlacedBias,
    PositionBias,
    is_builtin_bias,
)
from keras_attention.core.scope import Scope
from keras_attention.core.scores import Dot, NarrowDot, Score
from keras_attention.support.checks import dtype_of
from keras_attention.support.target_device import on_device
from keras_attention.support.tensors import swap_heads, transposed, wide_dtype, with_axes


@dataclass(frozen=True)
class AttentionCall:
    """One layer's tensors and settings, and the `scope` that it shares with other layers.

    The rows that the scope does not use must be finite: see `Scope.tokens_in_use`.
    """

    query: Tensor  # [B, F, N, H]
    key: Tensor  # [B, T, K, H]
    value: Tensor  # [B, T, K, V]
    scope: Scope
    score: Score = field(default_factory=Dot)
    position_bias: PositionBias | None = None
    dropout: float = 0.0
    seed: Any = None
    sink: Tensor | None = None  # [N]
    heads_first: bool = False  # key and value are [B, K, T, ·], as a cache holds them
    on_accelerator: bool = False  # set by `choose.tuned`

    @property
    def dtype(self) -> str:
        """The dtype of the scores."""
        return wide_dtype(dtype_of(self.query))

    @property
    def static_lengths(self) -> tuple[int | None, int | None]:
        return self.query.shape[1], self.key.shape[2 if self.heads_first else 1]

    def by_head(self, x: Tensor) -> Tensor:
        """The key or the value as `[B,K,T,·]`."""
        return x if self.heads_first else swap_heads(x)

    def by_token(self, x: Tensor) -> Tensor:
        """The key or the value as `[B,T,K,·]`."""
        return swap_heads(x) if self.heads_first else x

    @property
    def narrow_score(self) -> NarrowDot | None:
        """The score as one that takes the query and the key as they are, where that is faster."""
        score, dtype = self.score, dtype_of(self.query)
        if not (self.on_accelerator and type(score) is Dot and dtype in ("float16", "bfloat16")):
            return None
        return NarrowDot(score.scale_for(self.query.shape[-1]), score.soft_cap, dtype)

    def score_weights(self) -> list[Tensor]:
        return [self.widened(x) for x in self.score.operands(self.query.shape[-1])]

    def tables(self) -> list[Tensor]:
        """The score's weights, and then the position bias's table if there is one."""
        return [*self.score_weights(), *([self.position_table()] if self.position_bias else [])]

    def position_table(self) -> Tensor:
        """For a `ContentBias`, scaled so that its function can take the query as the score does."""
        bias, score = self.position_bias, self.score
        assert bias is not None
        if not isinstance(bias, ContentBias):
            return self.widened(bias.table)
        assert isinstance(score, Dot)
        scale = score.scale_for(self.query.shape[-1])
        factors = {"query": scale if self.narrow_score else score.soft_cap or 1, "key": scale}
        factors = ops.convert_to_tensor([factors[x] for x in bias.terms], self.dtype)
        return self.widened(bias.table) * with_axes(factors, 1, 2, 3)

    def widened(self, weight: Tensor) -> Tensor:
        """A variable or a tensor as a tensor in the dtype of the scores."""
        return ops.cast(ops.convert_to_tensor(weight), self.dtype)

    def sinks(self) -> list[Tensor]:
        """The sink as `[1,N,1,1]`, if there is one."""
        return [] if self.sink is None else [with_axes(self.widened(self.sink), 0, 2, 3)]

    @property
    def position_kind(self) -> tuple[bool, Any]:
        """Equal for the calls in one scope that have the same `position_operands`."""
        bias = self.position_bias
        is_builtin = bias is not None and is_builtin_bias(bias.function)
        return is_builtin, bias.read if isinstance(bias, PlacedBias) else None

    def position_operands(self) -> tuple[Tensor, Tensor]:
        """What a position bias reads, `[B,·,F,1]` and `[B,·,1,T]`."""
        is_builtin, read = self.position_kind
        if read is not None:
            query, key = (transposed(x, (0, 2, 1)) for x in read(self.scope))
            return with_axes(query, 3), with_axes(key, 2)
        query, key = self.scope.query_positions, self.scope.key_positions
        if is_builtin:  # A user's own function expects int32.
            query, key = on_device(query), on_device(key)
        return along_queries(query), along_keys(key)

    def draw_hashes(self) -> tuple[Tensor, Tensor]:
        """The hashes of the rows and the columns for a new dropout mask."""
        batch, _, heads, _ = ops.shape(self.query)
        shape = batch, heads, self.scope.source_length, self.scope.target_length
        return dropout.hashes(dropout.draw_key(self.seed), shape)
