"""Helpers for tests that run on every backend."""

import keras
import numpy as np


def to_numpy(x):
    """A tensor or variable as a NumPy array; bfloat16, which NumPy lacks, becomes float32."""
    array = np.array(keras.ops.convert_to_numpy(x))
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def gradients(function, arguments, variables=()):
    """Gradients of the scalar `function(*arguments)`, as one flat list of NumPy arrays.

    The list has an entry for each float array in `arguments`, then one for each of the Keras
    `variables`. What the function does not depend on gets zeros.
    """
    differentiate = {"tensorflow": _on_tensorflow, "jax": _on_jax, "torch": _on_torch}
    tensors = [keras.ops.convert_to_tensor(argument) for argument in arguments]
    found = differentiate[keras.backend.backend()](function, tensors, list(variables))
    return [to_numpy(gradient) for gradient in found]


def _on_tensorflow(function, tensors, variables):
    import tensorflow as tf

    sources = tensors + [variable.value for variable in variables]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        result = function(*tensors)
    found = tape.gradient(result, sources, unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in found]  # A gather's is sparse.


def _on_jax(function, tensors, variables):
    import jax

    def stateless(tensors, values):
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*tensors)

    values = [variable.value for variable in variables]
    of_tensors, of_variables = jax.grad(stateless, argnums=(0, 1))(tensors, values)
    return of_tensors + of_variables


def _on_torch(function, tensors, variables):
    import torch

    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    sources = tensors + [variable.value for variable in variables]
    return torch.autograd.grad(function(*tensors), sources, materialize_grads=True)
