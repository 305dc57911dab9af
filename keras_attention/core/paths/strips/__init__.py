"""The strips path: a few large products of static shape, with no loop, for GPUs and TPUs."""

from typing import Any

from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.paths.passes import run
from keras_attention.core.paths.strips import partitions
from keras_attention.core.paths.strips.unrolled import StripPasses
from keras_attention.core.paths.tiling import Tiling
from keras_attention.support.tensors import pad_to, swap_heads

MAX_LENGTH = 8192  # A strip grows with the square of the length, so longer inputs need a loop.


def objection(call: AttentionCall) -> str | None:
    if None in call.static_lengths:
        return "a length that is unknown when tracing; pad batches to fixed lengths"
    pair_count = max(len(strip.queries) * len(strip.keys) for strip in _candidates(call)[-1])
    limit = MAX_LENGTH**2 // partitions.STRIP_COUNT
    is_too_long = pair_count * call.score.width(call.query.shape[-1]) > limit
    return "too long for a few strips" if is_too_long else None


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    tiling, candidates = Tiling.in_blocks(call), _candidates(call)
    heads = [swap_heads(pad_to(call.query, tiling.queries.width))]
    heads += [pad_to(call.by_head(x), tiling.keys.width, axis=2) for x in (call.key, call.value)]
    constants: dict[str, Any] = {} if tiling.mask is None else {"mask": tiling.operands}
    if len(candidates) > 1:
        constants["partition"] = call.scope.shared(
            "partition", lambda: partitions.first_that_fits(candidates, tiling)
        )
    passes = StripPasses, candidates
    context = run(call, tiling.mask, passes, heads, constants, tiling.pad, "blocks")
    return swap_heads(context)[:, : tiling.queries.length]


def _candidates(call: AttentionCall) -> tuple[partitions.Partition, ...]:
    lengths: Any = call.static_lengths
    return call.scope.shared("partitions", lambda: partitions.candidates(call.scope, *lengths))
