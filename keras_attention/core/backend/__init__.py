"""All that differs between TensorFlow, JAX and torch, behind one set of names.

is_concrete(x)                     whether Python can read the values of `x` now
densify(x)                         a ragged batch as `(dense, mask)`; anything else as `(x, None)`
assert_in_graph(condition, text)   fail at run time, where the backend can
untransformed(function)            keep AutoGraph from rewriting `function`
matmul(a, b, ...)                  a batched product that transposes without a copy
softmax(x)                         over the last axis, without Keras's warning when that is 1
loop(start, stop, body, state)     `state = body(i, state)`; the bounds may be tensors
add_rows(x, rows, updates)         `x` with `updates[n]` added to `x[rows[n]]`
zero_tiles(shape, dtype)           a buffer of zeros that a loop can add to without copying it
add_tile(buffer, index, update)    the buffer with `update` added at `index`; may overwrite it
read_tiles(buffer, shape, dtype)   the buffer as a tensor
vjp(function, inputs)              the result, and a function from its gradient to the inputs'
with_gradient(forward, backward, inputs, constants)   a function with a gradient of its own
fused_attention(...)               the vendor's kernel, or None where it does not apply
replica_id(), replica_count()      this replica's index, and how many there are
replica_sum(x)                     the sum of `x` over all replicas
strategy_for_keras(strategy)       a `tf.distribute` strategy in a form that Keras's `fit` can use
HASH_DTYPE                         a 32-bit integer type whose products wrap around
"""

import importlib

import keras

from keras_attention.core.types import Tensor

_NAME = keras.backend.backend()
if _NAME not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        f"keras_attention needs Keras's tensorflow, jax or torch backend. Received {_NAME!r}: "
        "set KERAS_BACKEND to one of those."
    )
_active = importlib.import_module(f"{__name__}.on_{_NAME}")

HASH_DTYPE = _active.HASH_DTYPE
add_rows = _active.add_rows
add_tile = _active.add_tile
assert_in_graph = _active.assert_in_graph
densify = _active.densify
fused_attention = _active.fused_attention
is_concrete = _active.is_concrete
loop = _active.loop
matmul = _active.matmul
read_tiles = _active.read_tiles
replica_count = _active.replica_count
replica_id = _active.replica_id
replica_sum = _active.replica_sum
softmax = _active.softmax
strategy_for_keras = _active.strategy_for_keras
untransformed = _active.untransformed
vjp = _active.vjp
with_gradient = _active.with_gradient
zero_tiles = _active.zero_tiles


def check(condition: Tensor, message: str) -> None:
    """Require all of `condition`: a `ValueError` if it is known now, else a graph assertion.

    Compiled code cannot fail: XLA drops the assertion, and JAX has none.
    """
    if isinstance(condition, bool):
        holds = condition
    else:
        holds = keras.ops.all(condition)
        if not is_concrete(holds):
            assert_in_graph(holds, message)
            return
    if not holds:
        raise ValueError(message)
