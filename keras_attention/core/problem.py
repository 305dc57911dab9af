"""One use of attention, checked and ready for any of the paths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras import ops

from keras_attention.core import dropout
from keras_attention.core.checks import dtype_of
from keras_attention.core.layout import Layout
from keras_attention.core.masks import Mask, along_keys, along_queries
from keras_attention.core.scores import Dot, Score
from keras_attention.core.tensors import swap_heads, wide_dtype
from keras_attention.core.types import Tensor


@dataclass(frozen=True)
class PositionBias:
    """A bias that is worked out from positions, tile by tile.

    `function(query_positions, key_positions, table)` takes `[B,1,F,1]`, `[B,1,1,T]` and the table.
    """

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    table: Tensor


@dataclass(frozen=True)
class Problem:
    query: Tensor  # [B, F, N, H]
    key: Tensor  # [B, T, K, H]
    value: Tensor  # [B, T, K, V]
    layout: Layout
    mask: Mask | None = None
    bias: Tensor | None = None  # broadcasts to [B, N, F, T]
    score: Score = field(default_factory=Dot)
    position_bias: PositionBias | None = None
    dropout: float = 0.0
    seed: Any = None
    heads_first: bool = False  # key and value are [B, K, T, ·], as a cache holds them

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

    def tables(self) -> list[Tensor]:
        """The weights of the score, then the table of the position bias."""
        tables = list(self.score.operands(self.query.shape[-1]))
        if self.position_bias:
            tables.append(self.position_bias.table)
        return [ops.cast(ops.convert_to_tensor(table), self.dtype) for table in tables]

    def operands(self) -> dict[str, Any]:
        """The tensors without gradients that pairs depend on. Each broadcasts to `[B,N,F,T]`."""
        layout = self.layout
        operands: dict[str, Any] = {}
        if self.mask is not None:
            operands["mask"] = self.mask.operands(layout)
        if self.position_bias:
            queries, keys = layout.query_positions, layout.key_positions
            operands["positions"] = along_queries(queries), along_keys(keys)
        if self.dropout:
            batch, _, heads, _ = ops.shape(self.query)
            shape = batch, heads, layout.source_length, layout.target_length
            operands["hashes"] = dropout.hashes(dropout.draw_key(self.seed), shape)
        return operands

    def scores(
        self, query: Tensor, key: Tensor, tables: Sequence[Tensor], operands: dict[str, Any]
    ) -> Tensor:
        """Scores with the position bias, `[B,N,F,T]`, of all pairs or of one tile.

        It reads no tensor of `self`: a custom gradient sees only what it is handed.
        """
        weights = tables[:-1] if self.position_bias else tables
        scores = grouped(lambda rows: self.score.pairs(rows, key, *weights), query, key.shape[1])
        if self.position_bias:
            query_positions, key_positions = operands["positions"]
            scores = scores + self.position_bias.function(
                query_positions, key_positions, tables[-1]
            )
        return scores


def stack_groups(x: Tensor, group_count: int) -> Tensor:
    """`[B,N,F,·]` as `[B,K,N/K·F,·]`: the heads that share a key become more rows against it."""
    if x.shape[1] == group_count:
        return x
    batch, heads, length, size = ops.shape(x)
    return ops.reshape(x, (batch, group_count, heads // group_count * length, size))


def grouped(function: Callable[[Tensor], Tensor], x: Tensor, group_count: int) -> Tensor:
    """Apply a function of `[B,K,rows,·]` to `x`, which is `[B,N,F,·]`, without copying a key."""
    result = function(stack_groups(x, group_count))
    if x.shape[1] == group_count:
        return result
    return ops.reshape(result, (*ops.shape(x)[:3], ops.shape(result)[3]))
