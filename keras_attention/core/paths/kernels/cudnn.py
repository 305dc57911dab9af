"""cuDNN's flash attention, through JAX.

It gets lengths and never a mask tensor. That would become a finite bias, through which a large
score leaks.
"""

from typing import Any

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks.analysis import window_sides
from keras_attention.core.paths import sizes
from keras_attention.core.paths.kernels import common
from keras_attention.core.paths.kernels.compaction import Compaction
from keras_attention.core.scope import Scope
from keras_attention.support.tensors import pad_to, zero_rows


def objection(call: AttentionCall) -> str | None:
    if "cudnn" not in backend.KERNEL_NAMES:
        return "needs the jax backend"
    if reason := common.plain_score_objection(call) or common.mask_objection(call.scope):
        return reason
    if call.dropout:  # JAX bakes the kernel's seed into the program: every step would drop alike.
        return "dropout on the weights; use attention_dropout_probability=0"
    tensors = call.query, call.key, call.value, call.scope.query_mask, call.scope.key_mask
    return backend.kernels.cudnn_objection(*tensors, **_pattern(call))


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    scope, causal = call.scope, common.has_pattern(call.scope)
    # Under a pattern the queries keep in step with the keys.
    queries = _Side(scope, call.query, scope.key_mask if causal else scope.query_mask)
    keys = _Side(scope, call.key, scope.key_mask)
    context = backend.kernels.cudnn_attention(
        queries.compact(call.query),
        keys.compact(call.key),
        keys.compact(call.value),
        () if queries.is_whole and keys.is_whole else (queries.lengths(), keys.lengths()),
        scale=common.scale(call),
        **_pattern(call),
    )
    context = queries.restore(context)
    if queries.real is not scope.query_mask:
        context = zero_rows(context, scope.query_mask)
    if keys.moves is not None and keys.real is not queries.real:
        context = zero_rows(context, keys.moves.lengths > 0)
    return context


def _pattern(call: AttentionCall) -> dict[str, Any]:
    left = window_sides(call.scope.mask)[0]
    hides_keys = left is not None and left < call.key.shape[1]
    return {"causal": common.has_pattern(call.scope), "left": left if hides_keys else None}


class _Side:
    """The queries or the keys as the kernel wants them: real ones first, in whole blocks."""

    def __init__(self, scope: Scope, x: Tensor, real: Tensor | None) -> None:
        self.real, (self.batch, self.length) = real, x.shape[:2]
        # JAX refuses some odd lengths in training, and cuDNN has had faults at half a block.
        self.width = sizes.in_blocks(self.length)
        self.moves = None if real is None else Compaction.of(scope, real, self.batch, self.width)
        self.is_whole = real is None and self.width == self.length

    def lengths(self) -> Tensor:
        if self.moves is None:
            return ops.full((self.batch,), self.length, "int32")
        return ops.maximum(self.moves.lengths, 1)  # A length of 0 gives NaN.

    def compact(self, x: Tensor) -> Tensor:
        return pad_to(x, self.width) if self.moves is None else self.moves.compact(x)

    def restore(self, x: Tensor) -> Tensor:
        return x[:, : self.length] if self.moves is None else self.moves.restore(x)
