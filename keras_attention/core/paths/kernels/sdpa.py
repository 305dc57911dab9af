"""torch's `scaled_dot_product_attention`."""

import itertools
from collections.abc import Iterator

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core import dropout
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks import along_keys
from keras_attention.core.masks.analysis import window_sides
from keras_attention.core.paths.kernels import common, trial
from keras_attention.core.paths.kernels.compaction import Compaction
from keras_attention.core.scope import Scope
from keras_attention.support.checks import dtype_of
from keras_attention.support.remat_draws import same_when_recomputed
from keras_attention.support.tensors import both, fill, swap_heads, zero_rows


def objection(call: AttentionCall) -> str | None:
    scope = call.scope
    if reason := common.plain_score_objection(call) or backend.kernels.sdpa_objection(
        swap_heads(call.query), swap_heads(call.key), _needs_mask(scope), call.dropout
    ):
        return reason
    features = scope.key_mask is not None, common.has_pattern(scope), needs_pair_mask(scope)
    return trial.objection("sdpa", context, call, trial.Variant.of(call, *features))


def needs_pair_mask(scope: Scope) -> bool:
    """Whether the mask is more than padding and the kernel's own causality."""
    return common.mask_objection(scope) is not None or window_sides(scope.mask)[0] is not None


def _needs_mask(scope: Scope) -> bool:
    pads_keys = scope.key_mask is not None and not common.has_pattern(scope)
    return pads_keys or needs_pair_mask(scope)


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    scope, inputs, dtype = call.scope, (call.query, call.key, call.value), dtype_of(call.query)
    if _needs_mask(scope):
        mask, has_keys = scope.shared("sdpa mask", lambda: _mask(call), given=dtype)
        return fill(swap_heads(has_keys), _kernel(call, *inputs, mask=mask))
    causal = common.has_pattern(scope)
    if scope.key_mask is None:
        return zero_rows(_kernel(call, *inputs, causal=causal), scope.query_mask)
    # With the padding last, causality alone hides it from the real queries.
    moves = Compaction.of(scope, scope.key_mask, call.key)
    return moves.restore(_kernel(call, *map(moves.compact, inputs), causal=True))


def _kernel(
    call: AttentionCall, *inputs: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    seed = same_when_recomputed(lambda: _seed(call)) if call.dropout else None
    options = {"scale": common.scale(call), "dropout": call.dropout, "seed": seed}
    heads = map(swap_heads, inputs)
    return swap_heads(backend.kernels.sdpa(*heads, mask=mask, causal=causal, **options))


def _seed(call: AttentionCall) -> int:
    """Reading a seed waits for the device, so a scope's first layer reads one for them all."""

    def seeds() -> Iterator[int]:
        first = int(dropout.hashed(dropout.new_key(call.seed), dropout.word(0)))
        return itertools.count(first)

    return next(call.scope.shared("sdpa seeds", seeds))


def _mask(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """The mask as 0 and -inf, which torch would make anew in each layer, and its rows in use."""
    scope, real_queries = call.scope, None
    if scope.mask is not None and needs_pair_mask(scope):
        allowed = scope.mask.allows(*scope.mask_operands)
    else:
        allowed = along_keys(scope.key_mask)
        real_queries = None if scope.query_mask is None else scope.query_mask[:, None, :, None]
    has_keys = ops.any(allowed, axis=-1, keepdims=True)
    # A kernel may give NaN for a row without keys, and does not broadcast a mask over the keys.
    zeros = ops.zeros((scope.target_length,), dtype_of(call.query))
    return fill(allowed | ~has_keys, zeros, float("-inf")), both(has_keys, real_queries)
