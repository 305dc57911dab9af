"""Products in which several query heads share one key head, with no copy of the keys."""

from collections.abc import Callable, Sequence

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.scores import Score


def stack_groups(x: Tensor, group_count: int) -> Tensor:
    """`[B,N,F,·]` as `[B,K,N/K·F,·]`: the heads that share a key become more rows against it."""
    if x.shape[1] == group_count:
        return x
    batch, heads, length, size = ops.shape(x)
    return ops.reshape(x, (batch, group_count, heads // group_count * length, size))


def grouped(function: Callable[[Tensor], Tensor], x: Tensor, group_count: int) -> Tensor:
    """Apply a function of `[B,K,rows,·]` to `x`, which is `[B,N,F,·]`."""
    result = function(stack_groups(x, group_count))
    if x.shape[1] == group_count:
        return result
    return ops.reshape(result, (*ops.shape(x)[:3], ops.shape(result)[3]))


def grouped_scores(score: Score, query: Tensor, key: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The scores `[B,N,F,T]` of the queries `[B,N,F,H]` and the keys `[B,K,T,H]`."""
    return grouped(lambda rows: score.pairs(rows, key, *weights), query, key.shape[1])


def grouped_matmul(x: Tensor, value: Tensor, transpose_b: bool = False) -> Tensor:
    """The product of `x`, which is `[B,N,F,·]`, and the values `[B,K,T,V]`."""
    return grouped(lambda rows: backend.matmul(rows, value, False, transpose_b), x, value.shape[1])


def repeat_heads(x: Tensor, head_count: int, axis: int) -> Tensor:
    """Where a copy cannot be avoided: `x`, whose K heads are on `axis`, with one for each of N."""
    group_size = head_count // x.shape[axis]
    if group_size == 1:
        return x
    heads = ops.split(x, x.shape[axis], axis)
    return ops.concatenate([head for head in heads for _ in range(group_size)], axis)
