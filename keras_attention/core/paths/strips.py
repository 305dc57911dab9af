"""The strips path: a few large products of static shape, with no loop, for GPUs and TPUs."""

from typing import Any

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.paths import rules, strip_plans
from keras_attention.core.paths.blocks import Blocks
from keras_attention.core.paths.strip_passes import Passes
from keras_attention.support.tensors import fill_up, swap_heads

LONGEST = 8192  # A strip grows with the square of the length, so longer inputs need a loop.


def objection(call: AttentionCall) -> str | None:
    if None in call.static_lengths:
        return "a length that is unknown when tracing; pad batches to fixed lengths"
    pair_count = max(len(strip.queries) * len(strip.keys) for strip in _plans(call)[-1])
    if pair_count * call.score.width(call.query.shape[-1]) > LONGEST**2 // strip_plans.STRIP_COUNT:
        return "too long for a few strips"
    return None


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    scope, blocks, plans = call.scope, Blocks.of(call), _plans(call)
    inputs = [
        swap_heads(fill_up(call.query, blocks.queries.width)),
        *(fill_up(call.by_head(x), blocks.keys.width, axis=2) for x in (call.key, call.value)),
        *call.score_weights(),
    ]
    constants: dict[str, Any] = {} if blocks.mask is None else {"mask": blocks.operands}
    if len(plans) > 1:
        constants["plan"] = scope.shared("plan", lambda: strip_plans.first_that_fits(plans, blocks))
    if call.position_bias:
        inputs.append(call.widened(call.position_bias.table))
        constants["positions"] = scope.shared(
            "positions in blocks",
            lambda: blocks.spread(call.position_operands()),
            call.position_kind,
        )
    if scope.bias is not None:
        inputs.append(scope.shared("bias in blocks", lambda: blocks.spread(scope.bias)))
    inputs += call.sinks()
    if call.dropout:
        constants["hashes"] = blocks.spread(call.draw_hashes())
    passes = rules.passes_for(call, blocks.mask, Passes, plans)
    context = backend.with_gradient(*passes, inputs, constants)
    return swap_heads(context)[:, : blocks.queries.length]


def _plans(call: AttentionCall) -> tuple[strip_plans.Plan, ...]:
    lengths: Any = call.static_lengths
    return call.scope.shared("plans", lambda: strip_plans.plans_for(call.scope, *lengths))
