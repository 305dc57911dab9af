"""What the vendors' fused kernels have in common: the one function that they compute."""

from keras_attention.core.call import AttentionCall
from keras_attention.core.mask_analysis import conjuncts
from keras_attention.core.masks import Causal
from keras_attention.core.paths.sizes import size_objection
from keras_attention.core.scope import Scope
from keras_attention.core.scores import Dot


def kernel_objection(call: AttentionCall) -> str | None:
    """Why no kernel computes this call, whatever its mask, or None."""
    score, head_size = call.score, call.query.shape[-1]
    if type(score) is not Dot or score.soft_cap:
        return "a score other than the dot product"
    if scale(call) <= 0:
        return "a scale that is not positive"  # A kernel may scale the -inf of its mask.
    if call.dropout:
        return "dropout"  # A kernel would drop other weights than the other paths do.
    if call.position_bias or call.scope.bias is not None:
        return "a bias"
    if call.heads_first:
        return "a cache"  # Its empty slots would need a mask.
    if call.value.shape[-1] != head_size:
        return "value heads of another size"
    return size_objection(call)


def scale(call: AttentionCall) -> float:
    assert isinstance(call.score, Dot)
    return call.score.scale_for(call.query.shape[-1])


def is_plain_causal(scope: Scope) -> bool:
    """Whether the mask is a kernel's own causal one, which goes by slots and not by positions."""
    kinds = {type(part) for part in conjuncts(scope.mask)}
    return scope.same and scope.counts_slots and kinds == {Causal}
