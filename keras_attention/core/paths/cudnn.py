"""cuDNN's flash attention, through JAX."""

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.paths import kernels


def objection(call: AttentionCall) -> str | None:
    if backend.NAME != "jax":
        return "needs the jax backend"
    if reason := kernels.kernel_objection(call):
        return reason
    if call.scope.mask is not None and not kernels.is_plain_causal(call.scope):
        # cuDNN turns a mask tensor into a finite bias, through which a large score would leak.
        return "a mask other than Causal"
    return backend.active.cudnn_objection(call.query, call.key, call.value, **_options(call))


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    return backend.active.cudnn_attention(call.query, call.key, call.value, **_options(call))


def _options(call: AttentionCall) -> dict[str, float | bool]:
    return {"scale": kernels.scale(call), "causal": call.scope.mask is not None}
