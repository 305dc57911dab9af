"""Helpers for tests that run on every backend."""

from functools import partial

import keras
import numpy as np
import pytest


def sweep(argument, values, **marked):
    """Parametrize a test by `values`. Each keyword names a mark, and lists the values that get it.

    For example, `sweep("name", CASES, every_backend=["tiled"], slow=["xla"])`.
    """
    assert all(x in values for chosen in marked.values() for x in chosen)

    def case(x):
        marks = [getattr(pytest.mark, name) for name, chosen in marked.items() if x in chosen]
        return pytest.param(x, marks=marks, id=str(x))

    return pytest.mark.parametrize(argument, [*map(case, values)])


def to_numpy(x):
    """A tensor or variable as a NumPy array; bfloat16, which NumPy lacks, becomes float32."""
    array = np.array(keras.ops.convert_to_numpy(x))
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def gradients(function, arguments, variables=(), jit=False, xla=False):
    """Gradients of the scalar `function(*arguments)`, as one flat list of NumPy arrays.

    The list has an entry for each float array in `arguments`, then one for each of the Keras
    `variables`. What the function does not depend on gets zeros. On JAX, `jit` compiles one
    program, which costs less than compiling each operation alone. `xla` does so on TensorFlow.
    """
    differentiate = {
        "tensorflow": partial(_on_tensorflow, xla=xla),
        "jax": partial(_on_jax, jit=jit),
        "torch": _on_torch,
    }
    tensors = [keras.ops.convert_to_tensor(argument) for argument in arguments]
    found = differentiate[keras.backend.backend()](function, tensors, list(variables))
    return [to_numpy(gradient) for gradient in found]


def _on_tensorflow(function, tensors, variables, xla):
    import tensorflow as tf

    if xla:
        step = tf.function(_on_tensorflow, jit_compile=True, autograph=False)
        return step(function, tensors, variables, False)
    sources = tensors + [variable.value for variable in variables]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        result = function(*tensors)
    found = tape.gradient(result, sources, unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in found]  # A gather's is sparse.


def _on_jax(function, tensors, variables, jit):
    import jax

    def stateless(tensors, values):
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*tensors)

    values = [variable.value for variable in variables]
    gradient = jax.grad(stateless, argnums=(0, 1))
    of_tensors, of_variables = (jax.jit(gradient) if jit else gradient)(tensors, values)
    return of_tensors + of_variables


def _on_torch(function, tensors, variables):
    import torch

    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    sources = tensors + [variable.value for variable in variables]
    return torch.autograd.grad(function(*tensors), sources, materialize_grads=True)
