"""A softmax over keys that arrive one tile at a time (https://arxiv.org/abs/1805.02867)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.support.checks import dtype_of


class OnlineSoftmax(NamedTuple):
    """The state after some of the keys. A query's result is `context / total`, or 0 if both are."""

    context: Tensor  # [B, N, F, V], the sum of the values, each times exp(score - maximum)
    total: Tensor  # [B, N, F, 1], the sum of exp(score - maximum)
    maximum: Tensor  # [B, N, F, 1], the highest score

    @classmethod
    def start(cls, query: Tensor, value_size: int, sinks: Sequence[Tensor]) -> "OnlineSoftmax":
        """The state before any key. A sink counts as a key whose value is zero."""
        # Shaped after the query: XLA may not see that sizes from outside a loop are constant.
        zeros = ops.zeros_like(query[..., :1])
        dtype = dtype_of(zeros)
        # A finite maximum keeps -inf - -inf, which is NaN, out of rows without keys.
        total, maximum = zeros, zeros + float(np.finfo(dtype).min)
        for sink in sinks:
            maximum = ops.maximum(maximum, sink)
            total = ops.exp(sink - maximum)
        return cls(zeros + ops.zeros((value_size,), dtype), total, maximum)

    def add(self, scores: Tensor, times_values: Callable[[Tensor], Tensor]) -> "OnlineSoftmax":
        """The state after one more tile. `times_values` multiplies weights by the tile's values."""
        maximum = ops.maximum(self.maximum, ops.amax(scores, axis=-1, keepdims=True))
        weights, decay = ops.exp(scores - maximum), ops.exp(self.maximum - maximum)
        total = self.total * decay + ops.sum(weights, axis=-1, keepdims=True)
        return OnlineSoftmax(self.context * decay + times_values(weights), total, maximum)
