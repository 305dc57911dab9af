"""torch's `scaled_dot_product_attention`."""

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.mask_analysis import conjuncts
from keras_attention.core.masks import Padding
from keras_attention.core.paths import kernels, sizes
from keras_attention.core.scope import Scope
from keras_attention.support.tensors import fill, swap_heads


def objection(call: AttentionCall) -> str | None:
    if backend.NAME != "torch":
        return "needs the torch backend"
    if reason := kernels.kernel_objection(call):
        return reason
    scope, causal = call.scope, kernels.is_plain_causal(call.scope)
    keys_only = all(type(x) is Padding and x.query_mask is None for x in conjuncts(scope.mask))
    if sizes.is_long(call) and not (causal or keys_only):
        return "a mask over all pairs of a long input"
    return backend.active.sdpa_objection(*_heads_first(call), _mask(scope)[0], causal)


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    (allowed, has_keys), causal = _mask(call.scope), kernels.is_plain_causal(call.scope)
    context = backend.active.sdpa(*_heads_first(call), allowed, causal, kernels.scale(call))
    return swap_heads(context if has_keys is None else fill(has_keys, context))


def _heads_first(call: AttentionCall) -> list[Tensor]:
    return [swap_heads(x) for x in (call.query, call.key, call.value)]


def _mask(scope: Scope) -> tuple[Tensor | None, Tensor | None]:
    """The mask tensor for the kernel, and which of its rows have a key."""
    rule = scope.mask
    if rule is None or kernels.is_plain_causal(scope):
        return None, None

    def compute() -> tuple[Tensor, Tensor]:
        allowed = rule.allows(*scope.mask_operands)
        has_keys = ops.any(allowed, axis=-1, keepdims=True)
        return allowed | ~has_keys, has_keys  # A kernel may give NaN for a row without keys.

    return scope.shared("sdpa mask", compute)
