"""torch's FlexAttention: a kernel that is compiled for a mask and for the changes to a score."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks.analysis import conjuncts
from keras_attention.core.paths.kernels import common, trial
from keras_attention.core.paths.tiling import Tiling
from keras_attention.core.position_bias import ContentBias
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import pad_to, swap_heads


def objection(call: AttentionCall) -> str | None:
    if reason := common.product_objection(call):
        return reason
    if call.dropout:
        return common.NO_DROPOUT
    bias = call.position_bias
    if isinstance(bias, ContentBias):
        return "a position bias that depends on content"
    if bias and bias.for_pairs is None:
        return "a position bias of your own"
    if bias and call.scope.coordinates is not None:
        return "a position bias from coordinates"
    tables = [x for x in (call.scope.bias, bias and call.widened(bias.table)) if x is not None]
    if reason := backend.kernels.flex_objection(call.query, call.key, call.value, *tables):
        return reason
    if Tiling.in_blocks(call).mask is not None and _predicate(call) is None:
        return "a mask whose `allows` is not made of elementwise ops"
    return _failure(call, tables)


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    return _run(call)


def _failure(call: AttentionCall, tables: list[Tensor]) -> str | None:
    """A kernel is compiled for each shape and mask, so its sample is this call with other heads."""
    heads = call.query, call.key, call.value

    def sample() -> AttentionCall:
        query, key, value = trial.noise([x.shape for x in heads], dtype_of(call.query))
        return dataclasses.replace(call, query=query, key=key, value=value)

    differentiated = backend.kernels.differentiated(*heads)
    tiling = Tiling.in_blocks(call)
    kernel = (
        (len(call.query), tiling.queries.width, tiling.keys.width),
        (call.query.shape[2:], call.key.shape[2], call.query.dtype),
        tuple(map(type, conjuncts(tiling.mask))),
        (common.soft_cap(call), call.position_bias and call.position_bias.for_pairs),
        tuple((tuple(size > 1 for size in x.shape), x.requires_grad) for x in tables),
        differentiated,
    )
    most, names = backend.kernels.TRIED_KERNEL_COUNT, (name for name, _ in trial.verdicts)
    if ("flex", kernel) not in trial.verdicts and [*names].count("flex") >= most:
        return f"{most} kernels are compiled already; pad to fewer shapes"
    return trial.failure("flex", kernel, _run, sample, differentiated)


def _run(call: AttentionCall) -> Tensor:
    """In whole blocks, which means few shapes: a kernel is compiled for each."""
    tiling = Tiling.in_blocks(call)
    context = backend.kernels.flex(
        swap_heads(pad_to(call.query, tiling.queries.width)),
        *(swap_heads(pad_to(x, tiling.keys.width)) for x in (call.key, call.value)),
        blocks=call.scope.shared("flex blocks", lambda: _block_mask(call)),
        change_score=_score_change(call),
        scale=common.scale(call),
    )
    return swap_heads(context)[:, : tiling.queries.length]


def _predicate(call: AttentionCall) -> Callable[..., Tensor] | None:
    tiling = Tiling.in_blocks(call)

    def allows(*leaves: Tensor) -> Tensor:
        assert tiling.mask is not None
        return tiling.mask.allows(*keras.tree.pack_sequence_as(tiling.operands, leaves))

    leaves = keras.tree.flatten(tiling.operands)
    return call.scope.shared("flex mask", lambda: backend.kernels.pair_predicate(allows, leaves))


def _block_mask(call: AttentionCall) -> Any:
    """From the mask's `bounds`, so that nothing of size F×T is made."""
    tiling = Tiling.in_blocks(call)
    if tiling.mask is None:
        return None
    kinds = tiling.classify(tiling.split(tiling.operands), for_each_row=True)
    kinds = ops.transpose(kinds, (2, 3, 0, 1))
    return backend.kernels.block_mask(kinds, tiling.keys.size, _predicate(call))


def _score_change(call: AttentionCall) -> Callable[..., Tensor] | None:
    """The soft cap and both biases, as a function of a score and its four indices."""
    soft_cap, tiling = common.soft_cap(call), Tiling.in_blocks(call)
    bias = of_pair = None
    if call.scope.bias is not None:
        bias = backend.kernels.pair_reader(tiling.pad(call.scope.bias))
    if call.position_bias and call.position_bias.for_pairs:
        of_pair = call.position_bias.for_pairs(call.widened(call.position_bias.table))
        positions = tiling.pad(call.position_operands())
        query_position, key_position = map(backend.kernels.pair_reader, positions)

    def change(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        pair = row, head, query, key
        if soft_cap is not None:
            score = (score / soft_cap).tanh() * soft_cap
        if of_pair is not None:
            score = score + of_pair(query_position(*pair), key_position(*pair), head)
        return score if bias is None else score + bias(*pair)

    return change if soft_cap or bias or of_pair else None
