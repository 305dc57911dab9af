"""The dense path: all scores at once. It is the fastest for short inputs, and gives weights."""

from typing import Any

from keras import ops

from keras_attention.core import backend, dropout
from keras_attention.core.checks import dtype_of
from keras_attention.core.problem import Problem, grouped
from keras_attention.core.tensors import fill, swap_heads, widen
from keras_attention.core.types import Tensor


def softmax(scores: Tensor, allowed: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Weights over the last axis, and which rows have a key; the caller zeroes the others.

    Zeroing a row of the context is cheaper than zeroing a row of weights.
    """
    if allowed is None:
        return backend.softmax(scores), None
    has_keys = ops.any(allowed, axis=-1, keepdims=True)
    # A row of only -inf would give NaN, so a row without keys gets zeros.
    hidden = fill(~has_keys, ops.zeros((), dtype_of(scores)), float("-inf"))
    return backend.softmax(ops.where(allowed, scores, hidden)), has_keys


def normalize(scores: Tensor, allowed: Tensor | None) -> Tensor:
    """Ready scores as weights over the last axis. A score of -inf counts as masked."""
    scores = widen(scores)
    finite = ops.not_equal(scores, float("-inf"))
    weights, has_keys = softmax(scores, finite if allowed is None else finite & allowed)
    return fill(has_keys, weights)


def _weights(problem: Problem, operands: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    query = swap_heads(problem.score.prepare(widen(problem.query)))
    key = widen(problem.by_head(problem.key))
    scores = problem.scores(query, key, problem.tables(), operands)  # [B, N, F, T]
    if problem.bias is not None:
        scores = scores + problem.bias
    allowed = None if problem.mask is None else problem.mask.allows(*operands["mask"])
    weights, has_keys = softmax(scores, allowed)
    if problem.dropout:
        rows, columns = operands["hashes"]
        weights = fill(dropout.kept(rows, columns, problem.dropout), weights)
    return weights, has_keys


def _finish(x: Tensor, has_keys: Tensor | None, problem: Problem) -> Tensor:
    x = x * (1 / (1 - problem.dropout)) if problem.dropout else x
    return x if has_keys is None else fill(has_keys, x)


def weights(problem: Problem) -> Tensor:
    """`[B,N,F,T]`, in at least float32."""
    return _finish(*_weights(problem, problem.operands()), problem)


def context(problem: Problem) -> Tensor:
    """`[B,F,N,V]`."""
    value = problem.by_head(problem.value)
    weights, has_keys = _weights(problem, problem.operands())
    weights = ops.cast(weights, dtype_of(value))
    context = grouped(lambda rows: backend.matmul(rows, value), weights, value.shape[1])
    return swap_heads(_finish(context, has_keys, problem))
