"""Compiled functions and loops for inference, on each backend."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_attention.backend.types import Tensor

BACKEND = keras.backend.backend()

TRACES = BACKEND != "torch"
"""Whether `compile_function` pays for each new shape of its arguments."""


def compile_function(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit_compile: bool
) -> Callable[..., Any]:
    """Make an inference function, from nests of tensors to a nest of tensors, fast.

    TensorFlow builds a graph, which goes through XLA if `jit_compile`. JAX compiles the whole
    function if `jit_compile`, and otherwise only its loops. torch runs it without gradients.

    Args:
        function: The function. It must not assign to a variable.
        variables: Those that it reads. Each call sees their values of the moment.
        jit_compile: Whether to use XLA, which torch does not have.
    """
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=jit_compile, autograph=False)
    if BACKEND == "torch":
        import torch

        return torch.no_grad()(function)
    if not jit_compile:
        return function

    import jax

    @jax.jit
    def stateless(values: list[Tensor], *arguments: Any) -> Any:
        # A value that is not an argument would be baked in as a constant, and go stale.
        with keras.StatelessScope(state_mapping=list(zip(variables, values, strict=True))):
            return function(*arguments)

    return lambda *arguments: stateless([variable.value for variable in variables], *arguments)


def loop_while(condition: Callable[[Any], Tensor], body: Callable[[Any], Any], state: Any) -> Any:
    """Replace `state`, a nest of tensors and `None`s, by `body(state)` while `condition(state)`.

    `body` must keep every shape and dtype.
    """
    template = keras.tree.flatten(state)

    def pack(tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [None if leaf is None else next(remaining) for leaf in template]
        return keras.tree.pack_sequence_as(state, leaves)

    def unpack(nest: Any) -> list[Tensor]:
        return [leaf for leaf in keras.tree.flatten(nest) if leaf is not None]

    def flat_body(*tensors: Tensor) -> tuple[Tensor, ...]:
        results = unpack(body(pack(tensors)))
        if BACKEND == "tensorflow":
            for before, after in zip(tensors, results, strict=True):
                after.set_shape(before.shape)  # Shape inference loses sizes that the loop needs.
        return tuple(results)

    return pack(
        keras.ops.while_loop(
            lambda *tensors: condition(pack(tensors)), flat_body, tuple(unpack(state))
        )
    )
