"""The path of a large cache on a CPU: a loop over only the tiles of keys that are filled.

Under XLA a shape cannot follow the cache's length, but a loop's trip count can.
"""

import dataclasses
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.grouped_heads import grouped_matmul
from keras_attention.core.paths.online_softmax import OnlineSoftmax
from keras_attention.core.paths.passes import PassConfig
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import fill, indices, swap_heads, widen

SMALL_CACHE = 128  # Up to this many slots, reading all of them costs less than a loop.
STEP_TILE = 64
MAX_QUERIES = 256


def objection(call: AttentionCall) -> str | None:
    queries, keys = call.static_lengths
    if call.scope.filled_length is None:
        return "no cache"
    if keys is not None and keys <= SMALL_CACHE:
        return "a small cache"
    return "many queries" if queries is None or queries > MAX_QUERIES else None


def trim(call: AttentionCall) -> AttentionCall:
    """`call` without the cache's spare capacity, wherever a shape may follow a value."""
    scope, capacity = call.scope, call.static_lengths[1]
    filled = scope.filled_length
    if filled is None or (isinstance(capacity, int) and capacity <= SMALL_CACHE):
        return call
    is_known = backend.is_concrete(filled) and backend.is_concrete(call.key)
    if not (is_known or scope.dynamic_shapes):
        return call

    def trimmed_scope() -> Any:
        # In steps, since eager JAX compiles for each shape and a slice of everything is free.
        count = (int(filled) if is_known else filled) // SMALL_CACHE * SMALL_CACHE + SMALL_CACHE
        return scope.of_first_keys((min if is_known else ops.minimum)(count, scope.target_length))

    short = scope.shared("filled part", trimmed_scope)
    key, value = (x[:, :, : short.target_length] for x in (call.key, call.value))
    return dataclasses.replace(call, key=key, value=value, scope=short)


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    config, tables = PassConfig.of(call, call.scope.mask), [*call.tables(), *call.sinks()]
    positions = call.position_operands() if call.position_bias else ()
    constants = call.scope.mask_operands, positions, call.scope.filled_length
    size = STEP_TILE if call.query.shape[1] < STEP_TILE else SMALL_CACHE

    def empty(inputs: Any) -> OnlineSoftmax:
        sinks = inputs[-1:] if config.has_sink else []
        return OnlineSoftmax.start(inputs[0], inputs[2].shape[-1], sinks)

    def forward(inputs: list[Tensor], constants: Any) -> tuple[Tensor, tuple[()]]:
        capacity = ops.shape(inputs[1])[2]
        width = min(size, capacity) if isinstance(capacity, int) else ops.minimum(size, capacity)

        def visit(tile: Tensor, state: Any) -> Any:
            start = ops.minimum(tile * width, capacity - width)  # The last tile may overlap.

            def part(x: Tensor, axis: int) -> Tensor:
                if x.shape[axis] == 1:
                    return x
                sizes = [width if index == axis else n for index, n in enumerate(ops.shape(x))]
                return ops.slice(x, [start if index == axis else 0 for index in range(4)], sizes)

            operands = keras.tree.map_structure(lambda x: part(x, 3), constants[:2])
            own = [inputs[0], part(inputs[1], 2), part(inputs[2], 2), *inputs[3:]]
            return _add_keys(config, own, operands, start + indices(width) >= tile * width, state)

        count = (ops.minimum(constants[2], capacity) + width - 1) // width
        return _finish(backend.loop(0, count, visit, empty(inputs))), ()

    def backward(inputs: list[Tensor], constants: Any, saved: Any, upstream: Tensor) -> Any:
        def at_once(*inputs: Tensor) -> Tensor:
            return _finish(_add_keys(config, inputs, constants[:2], True, empty(inputs)))

        return list(backend.vjp(at_once, inputs)[1](upstream))

    inputs = [swap_heads(call.score.prepare(widen(call.query))), call.key, call.value, *tables]
    found = backend.with_gradient(forward, backward, inputs, constants)
    return ops.cast(swap_heads(found), dtype_of(call.value))


def _add_keys(
    config: PassConfig, inputs: Any, operands: Any, is_new: Any, state: OnlineSoftmax
) -> OnlineSoftmax:
    """`operands` are those of the mask and of the position bias."""
    query, key, value, *tables = inputs
    assert config.mask is not None  # A cache hides its free slots.
    scores = config.scores(query, widen(key), tables[: len(tables) - config.has_sink], operands[1])
    scores = fill(ops.logical_and(config.mask.allows(*operands[0]), is_new), scores, float("-inf"))
    return state.add(scores, lambda weights: grouped_matmul(weights, widen(value)))


def _finish(state: OnlineSoftmax) -> Tensor:
    return state.context / fill(ops.not_equal(state.total, 0), state.total, 1.0)
