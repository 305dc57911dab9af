"""Helpers for tests that run on every backend."""

from functools import partial

import keras
import numpy as np
import pytest

# JAX compiles each operation anew for each shape, so it leaves the long sweeps to the others.
NOT_ON_JAX = [pytest.mark.tensorflow, pytest.mark.torch]


def sweep(argument, values, on_jax):
    """Parametrize a test by `values`, of which JAX runs only those in `on_jax`."""
    cases = [
        pytest.param(
            x, marks=pytest.mark.also_on_jax(str(x)) if x in on_jax else NOT_ON_JAX, id=str(x)
        )
        for x in values
    ]
    return pytest.mark.parametrize(argument, cases)


def slow_on_every_backend(test):
    """Leave a test out of `make test`. With `slow` alone, CI would run it on TensorFlow only."""
    for name in ("slow", "tensorflow", "jax", "torch"):
        test = getattr(pytest.mark, name)(test)
    return test


@pytest.fixture(autouse=True, scope="module")
def compile_quickly():
    """On tiny inputs, JAX spends far longer optimizing than running. Import this to use it."""
    if keras.backend.backend() != "jax":
        yield
        return
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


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
