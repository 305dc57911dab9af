"""The dense path: all scores at once. It is the fastest for short inputs, and gives weights."""

from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core import dropout
from keras_attention.core.call import AttentionCall
from keras_attention.core.grouped_heads import grouped_matmul, grouped_scores
from keras_attention.core.position_bias import ContentBias
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import fill, swap_heads, widen


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    value = call.by_head(call.value)
    weights, mask = _raw_weights(call)
    context = grouped_matmul(ops.cast(weights, dtype_of(value)), value)
    return swap_heads(_finish(context, mask, call.dropout))


def weights(call: AttentionCall) -> Tensor:
    """`[B,N,F,T]`, in at least float32."""
    return _finish(*_raw_weights(call), call.dropout)


def scores(call: AttentionCall) -> Tensor:
    """`[B,N,F,T]`, with both biases, before the mask."""
    query, key = call.query, call.by_head(call.key)
    if (score := call.narrow_score) is None:
        query, key = call.score.prepare(widen(query)), widen(key)
    query, bias = swap_heads(query), call.position_bias
    scores = grouped_scores(score or call.score, query, key, call.score_weights())
    if isinstance(bias, ContentBias):
        scores = scores + bias.function(
            *call.position_operands(), call.position_table(), query, key
        )
    elif bias is not None:
        scores = scores + call.scope.shared(
            "position bias",
            lambda: bias.function(*call.position_operands(), call.position_table()),
            given=(bias, call.dtype),
        )
    return scores if call.scope.bias is None else scores + call.scope.bias


def normalize(scores: Tensor, allowed: Tensor | None) -> Tensor:
    """Finished scores as weights over the last axis. A score of -inf counts as masked."""
    scores = widen(scores)
    finite = ops.not_equal(scores, float("-inf"))
    mask = PairMask.of(finite if allowed is None else finite & allowed, dtype_of(scores))
    return fill(mask.has_keys, backend.softmax(mask.onnx_safe().applied(scores)))


class PairMask(NamedTuple):
    """A mask tensor, ready for a softmax."""

    allowed: Tensor  # [B, N, F, T]
    has_keys: Tensor  # [B, N, F, 1]
    hidden_score: Tensor  # [B, N, F, 1]

    @classmethod
    def of(cls, allowed: Tensor, dtype: str) -> "PairMask":
        has_keys = ops.any(allowed, axis=-1, keepdims=True)
        # A row of only -inf would give NaN, so a row without keys gets scores of 0.
        return cls(allowed, has_keys, fill(~has_keys, ops.zeros((), dtype), float("-inf")))

    def onnx_safe(self) -> "PairMask":
        """A short model may be converted to ONNX as it is, without `tuned_for`."""
        return self._replace(allowed=backend.true_select(self.allowed))

    def applied(self, scores: Tensor) -> Tensor:
        """Rows without keys are left to the caller, for whom a row of the context is cheaper."""
        return ops.where(self.allowed, scores, self.hidden_score)


def softmax_with_sink(scores: Tensor, sinks: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The keys' weights, and for the sink, if there is one, its own `[B,N,F,1]`."""
    if not sinks:
        return backend.softmax(scores), []
    column = ops.zeros((*ops.shape(scores)[:-1], 1), dtype_of(scores)) + sinks[0]
    weights = backend.softmax(ops.concatenate([scores, column], axis=-1))
    return weights[:, :, :, :-1], [weights[:, :, :, -1:]]


def _raw_weights(call: AttentionCall) -> tuple[Tensor, PairMask | None]:
    """The weights before `_finish`."""
    scope, mask = call.scope, None
    if (given := scope.mask) is not None:
        mask = scope.shared(
            "pair mask",
            lambda: PairMask.of(given.allows(*scope.mask_operands), call.dtype).onnx_safe(),
            given=call.dtype,
        )
    masked = mask.applied(scores(call)) if mask else scores(call)
    weights, _ = softmax_with_sink(masked, call.sinks())
    if call.dropout:
        weights = fill(dropout.kept(*call.draw_hashes(), call.dropout), weights)
    return weights, mask


def _finish(x: Tensor, mask: PairMask | None, rate: float) -> Tensor:
    """Scale for dropout, and zero the rows without keys."""
    x = x * (1 / (1 - rate)) if rate else x
    return x if mask is None else fill(mask.has_keys, x)
