"""All that differs between TensorFlow, JAX and torch, behind one set of names.

is_concrete(x)                     whether Python can read the values of `x` now
has_dynamic_shapes(x)              whether a shape may follow from the values of `x`
densify(x)                         a ragged batch as `(dense, mask)`; anything else as `(x, None)`
assert_in_graph(condition, text)   fail at run time, where the backend can
untransformed(function)            keep AutoGraph from rewriting `function`
matmul(a, b, ...)                  a batched product that transposes without a copy
wide_matmul(a, b, dtype, ...)      that product in float32, with factors in `dtype` where it can
softmax(x)                         over the last axis, without Keras's warning when that is 1
argmax(x)                          over the last axis, as int64 on TensorFlow, and on the device
true_select(condition)             the same flags, in a form that ONNX's converter selects by
loop(start, stop, body, state)     `state = body(i, state)`; the bounds may be tensors
switch(index, branches)            `branches[index]()`; the index may be a tensor
true_indices(flags)                where `flags` is True; like the next three, for dynamic shapes
take_rows(x, rows)                 `x[rows]`
spread_rows(x, rows, count)        `count` rows of zeros, but for `x[n]` at `rows[n]`
split_rows(x, sizes)               `x` cut along its first axis into parts of these sizes
add_rows(x, rows, updates, ...)    `x` with `updates[n]` added to `x[rows[n]]`; it may `overwrite`
fresh_zeros(shape, dtype)          zeros that nothing else shares, for `add_rows` to overwrite
zero_tiles(shape, dtype)           a buffer of zeros that a loop can add to without copying it
add_tile(buffer, index, update)    the buffer with `update` added at `index`; may overwrite it
read_tiles(buffer, shape, dtype)   the buffer as a tensor
vjp(function, inputs)              the result, and a function from its gradient to the inputs'
with_gradient(forward, backward, inputs, constants)   a function with a gradient of its own
after(previous, tensors)           the same tensors, which a compiler has only after `previous`
traces_apart(key)                  a context whose traces the backend does not reuse in another
trace(function, training, ...)     run `function()` for its Python effects, computing the least
run_apart(function)                `function()`, computed now, outside any trace or gradient
traced_once(function)              a function that is traced once for all calls with like shapes
recompute(function, inputs)        `function(*inputs)`, a pair, which the gradient computes again
recomputation_of(frame)            which call of `keras.remat` a Python frame is running, if any
read_variable(variable)            a variable's value of the moment, as a tensor
device_of(x)                       where work on `x` runs: "cpu", "gpu" or "tpu"; `x` may be None
may_be_replica_thread()            whether this may be a thread that a strategy has started
replica_id(), replica_count()      this replica's index, and how many there are
replica_sum(x)                     the sum of `x` over all replicas
strategy_for_keras(strategy)       a `tf.distribute` strategy in a form that Keras's `fit` can use
without_gradients()                a context in which nothing is kept for a backward pass
variable_scope_of(model)           a context in which new variables follow the model's strategy
keeping_variables(model)           a context in which a failed first step loses no variable
HASH_DTYPE                         a 32-bit integer type whose products wrap around
GPU_INTEGER                        a signed integer type whose arithmetic stays on a GPU

Each is defined in `on_<backend>.py`, or else in `defaults.py`.
The vendors' kernels are in `kernels`, which is `on_<backend>_kernels.py`.
"""

# ruff: noqa: E402, F403, F405
import importlib
import os
from typing import Any

import keras

from keras_attention.backend.types import Tensor

# The package imports this first, so that Keras 2 fails here and not on some missing attribute.
if int(keras.__version__.split(".")[0]) < 3:
    raise ImportError(f"keras_attention needs Keras 3. Found Keras {keras.__version__}.")
if os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
    raise ImportError(
        "keras_attention needs Keras 3, but TF_USE_LEGACY_KERAS makes tf.keras the legacy Keras 2, "
        "whose models cannot hold its layers. Unset TF_USE_LEGACY_KERAS."
    )

NAME = keras.backend.backend()
if NAME not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        f"keras_attention needs Keras's tensorflow, jax or torch backend. Received {NAME!r}: "
        "set KERAS_BACKEND to one of those."
    )

EXPORTS_SAVED_MODELS = TAKES_TF_TENSORS = NAME == "tensorflow"
KEEPS_64_BITS = NAME == "tensorflow"  # Elsewhere Keras cuts int64 and float64 to 32 bits.
TENSORS_TAKE_ATTRIBUTES = NAME != "jax"
TRAINS_STATELESSLY = NAME == "jax"  # A training step can assign only the variables passed to it.
KERNEL_NAMES = ("sdpa", "flex") if NAME == "torch" else ("cudnn",)

from keras_attention.backend.defaults import *

if NAME == "tensorflow":
    from keras_attention.backend.on_tensorflow import *  # type: ignore[assignment]
elif NAME == "jax":
    from keras_attention.backend.on_jax import *  # type: ignore[assignment]
else:
    from keras_attention.backend.on_torch import *  # type: ignore[assignment]

kernels: Any = importlib.import_module(f"{__name__}.on_{NAME}_kernels")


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
