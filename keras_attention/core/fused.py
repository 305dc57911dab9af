"""The fused path: the backend's own kernel, where it computes the same function."""

from keras_attention.core import backend
from keras_attention.core.mask_analysis import conjuncts
from keras_attention.core.masks import Causal, Padding
from keras_attention.core.problem import Problem
from keras_attention.core.scores import Dot
from keras_attention.core.types import Tensor


def context(problem: Problem, long: bool) -> Tensor | None:
    """`[B,F,N,V]`, or None if no kernel fits. If `long`, nothing of size F×T may be built."""
    score, mask, layout = problem.score, problem.mask, problem.layout
    head_size = problem.query.shape[-1]
    if (
        type(score) is not Dot
        or score.soft_cap
        or score.scale_for(head_size) <= 0  # A kernel may scale the -inf of its mask.
        or problem.dropout  # A kernel would drop other weights than the other paths do.
        or problem.position_bias
        or problem.bias is not None
        or problem.heads_first  # The unused part of a cache needs a mask.
        or problem.value.shape[-1] != head_size
        or 0 in (*problem.query.shape, *problem.key.shape)
    ):
        return None
    parts = conjuncts(mask)
    # Kernels align their causal mask to the first slot, and know nothing of our positions.
    causal = layout.same and layout.counts_slots and {type(part) for part in parts} == {Causal}
    keys_only = all(isinstance(part, Padding) and part.query_mask is None for part in parts)
    if long and not (causal or keys_only):
        return None
    return backend.fused_attention(
        problem.query,
        problem.key,
        problem.value,
        scale=score.scale_for(head_size),
        causal=causal,
        allowed=None if causal or mask is None else lambda: mask.allows(*mask.operands(layout)),
        long=long,
    )
