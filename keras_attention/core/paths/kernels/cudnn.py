"""cuDNN's flash attention, on TensorFlow and JAX.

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
from keras_attention.core.paths.kernels import common, trial
from keras_attention.core.paths.kernels.compaction import Compaction
from keras_attention.core.scope import Scope
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import pad_to, zero_rows


def objection(call: AttentionCall) -> str | None:
    if reason := _hardware_objection(call.query):
        return reason
    if reason := common.plain_score_objection(call) or common.mask_objection(call.scope):
        return reason
    if call.dropout:  # The kernel's seed is a constant of the program: every step would drop alike.
        return common.NO_DROPOUT
    scope, pattern = call.scope, _pattern(call)
    tensors = call.query, call.key, call.value, scope.query_mask, scope.key_mask
    if reason := backend.kernels.cudnn_objection(*tensors):
        return reason
    features = _needs_lengths(call), pattern["causal"], pattern["left"] is not None
    return trial.objection("cudnn", context, call, trial.Variant.of(call, *features))


def _hardware_objection(query: Tensor) -> str | None:
    if dtype_of(query) not in ("bfloat16", "float16"):
        return f"{dtype_of(query)}; use mixed_bfloat16 when you make the layer"
    # Without a card, a step can still be traced, for Ampere.
    generation = backend.kernels.compute_capability() if backend.kernels.has_card(query) else 8
    if generation < 8:
        return "needs an NVIDIA card from Ampere on"
    size = query.shape[-1]
    if size % 8 or (size > 128 and (size, generation) != (256, 9)):
        return f"a head size of {size}; use a multiple of 8 up to 128, or 256 on a Hopper card"
    return None


def _needs_lengths(call: AttentionCall) -> bool:
    is_whole = all(x is not None and x == sizes.in_blocks(x) for x in call.static_lengths)
    is_whole &= call.query.shape[0] is not None  # The backend may add rows.
    return not (is_whole and call.scope.query_mask is None and call.scope.key_mask is None)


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
        (queries.lengths(), keys.lengths()) if _needs_lengths(call) else (),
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
    hides_keys = left is not None and left < (call.key.shape[1] or 2**30)
    return {"causal": common.has_pattern(call.scope), "left": left if hides_keys else None}


class _Side:
    """The queries or the keys as the kernel wants them: real ones first, in whole blocks."""

    def __init__(self, scope: Scope, x: Tensor, real: Tensor | None) -> None:
        self.real, (self.batch, self.length) = real, ops.shape(x)[:2]
        # JAX refuses some odd lengths in training, and cuDNN has had faults at half a block. The
        # backend pads a length that is unknown.
        self.width = None if x.shape[1] is None else sizes.in_blocks(self.length)
        self.moves = None if real is None else Compaction.of(scope, real, x, self.width)

    def lengths(self) -> Tensor:
        if self.moves is None:
            return ops.maximum(ops.zeros((self.batch,), "int32") + self.length, 1)
        return ops.maximum(self.moves.lengths, 1)  # A length of 0 gives NaN.

    def compact(self, x: Tensor) -> Tensor:
        if self.moves is None:
            return x if self.width is None else pad_to(x, self.width)
        return self.moves.compact(x)

    def restore(self, x: Tensor) -> Tensor:
        return x[:, : self.length] if self.moves is None else self.moves.restore(x)
