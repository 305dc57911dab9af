"""One vector for each row, from the states of its real tokens."""

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.token_positions import token_positions
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import fill, widen, with_axes, zero_rows

POOLINGS = ("first", "mean", "last", "max")


def pool(states: Tensor, real: Tensor | None, pooling: str) -> Tensor:
    """`[B,L,D]` to `[B,D]` in at least float32, wherever the padding is. An empty row gives 0."""
    states = widen(states)
    real = ops.ones(ops.shape(states)[:2], "bool") if real is None else real
    if pooling == "first_and_mean":
        others = real & (token_positions(ops.shape(states)[1], real) > 0)
        return ops.concatenate([pool(states, real, "first"), pool(states, others, "mean")], axis=1)
    if pooling == "max":
        highest = ops.max(fill(with_axes(real, 2), states, float("-inf")), axis=1)
        return zero_rows(highest, ops.any(real, axis=1))
    if pooling != "mean":
        positions = token_positions(ops.shape(states)[1], real)
        chosen = 0 if pooling == "first" else ops.max(positions, axis=1, keepdims=True)
        real = real & ops.equal(positions, chosen)
    count = ops.sum(ops.cast(real, dtype_of(states)), axis=1, keepdims=True)
    return ops.sum(zero_rows(states, real), axis=1) / ops.maximum(count, 1)
