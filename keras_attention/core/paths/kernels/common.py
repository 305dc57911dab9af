"""What the vendors' fused kernels have in common: the score, and the masks that they know."""

from keras_attention.core.call import AttentionCall
from keras_attention.core.masks import Causal, Documents, Padding, Pairs, Window
from keras_attention.core.masks.analysis import conjuncts
from keras_attention.core.scope import Scope
from keras_attention.core.scores import Dot

NO_DROPOUT = (
    "dropout on the weights; make the attention without, or give a block, a stack or a model "
    "attention=ka.MultiHeadAttention()"
)


def product_objection(call: AttentionCall) -> str | None:
    """Why no kernel computes this call's two products, or None."""
    if type(call.score) is not Dot:
        return "a score other than the dot product"
    if scale(call) <= 0:
        return "a scale that is not positive"  # A kernel may scale the -inf of its mask.
    if call.sink is not None:
        return "a sink"
    if call.heads_first:
        return "a cache"
    if call.value.shape[-1] != call.query.shape[-1]:
        return "value heads of another size"
    return None


def plain_score_objection(call: AttentionCall) -> str | None:
    """The same, for a kernel that can do nothing to a score but scale it."""
    if reason := product_objection(call):
        return reason
    if soft_cap(call):
        return "a soft cap"
    if call.position_bias:
        return "a position bias; use Rotary or absolute positions"
    return None if call.scope.bias is None else "a bias"


def scale(call: AttentionCall) -> float:
    assert isinstance(call.score, Dot)
    return call.score.scale_for(call.query.shape[-1])


def soft_cap(call: AttentionCall) -> float | None:
    assert isinstance(call.score, Dot)
    return call.score.soft_cap


def has_pattern(scope: Scope) -> bool:
    return any(type(part) is not Padding for part in conjuncts(scope.mask))


def mask_objection(scope: Scope) -> str | None:
    """Why the mask is not lengths, causality and a left window, once the real tokens are first.

    It goes by exact types, since a subclass may allow anything.
    """
    parts = [part for part in conjuncts(scope.mask) if type(part) is not Padding]
    for part in parts:
        if type(part) not in (Causal, Window):
            known: dict[type, str] = {Documents: "packed documents", Pairs: "a mask tensor"}
            return known.get(type(part), f"a mask of the type {type(part).__name__}")
    if not parts:
        return None
    if not any(part.is_causal for part in parts):
        return "a window that looks ahead"
    if scope.positions is not None:
        return "a pattern over given positions"
    if scope.key_mask is not None and scope.query_mask is not scope.key_mask:
        return "a pattern with padding that the queries do not share; give both one mask"
    return None if scope.queries_are_keys else "a pattern over keys that are not the queries"
