"""Compiled functions and loops for inference, on each backend."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_attention.backend.types import Tensor

BACKEND = keras.backend.backend()

TRACES = BACKEND != "torch"
"""Whether `compile_function` pays for each new shape of its arguments."""


def has_dynamic_shapes(jit_compile: bool) -> bool:
    """Whether the program is a TensorFlow graph without XLA, where shapes may depend on values."""
    return BACKEND == "tensorflow" and not jit_compile


def compile_function(
    function: Callable[..., Any],
    variables: Sequence[keras.Variable],
    jit_compile: bool,
    donates: bool = False,
) -> Callable[..., Any]:
    """Make an inference function, from nests of tensors to a nest of tensors, fast.

    TensorFlow builds a graph, which goes through XLA if `jit_compile`. JAX compiles the whole
    function if `jit_compile`, and otherwise only its loops. torch runs it without gradients.

    Args:
        function: The function. It must not assign to a variable.
        variables: Those that it reads. Each call sees their values of the moment.
        jit_compile: Whether to use XLA, which torch does not have.
        donates: Whether JAX may overwrite the first argument.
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

    @functools.partial(jax.jit, donate_argnums=(1,) if donates else ())
    def stateless(values: list[Tensor], *arguments: Any) -> Any:
        # A value that is not an argument would be baked in as a constant, and go stale.
        with keras.StatelessScope(state_mapping=list(zip(variables, values, strict=True))):
            return function(*arguments)

    return lambda *arguments: stateless([variable.value for variable in variables], *arguments)


class State:
    """A nest of tensors that a function from `compile_update` replaces, without copying the large.

    XLA overwrites only what is a variable to TensorFlow, or is donated by JAX.
    """

    def __init__(self, nest: Any, jit_compile: bool) -> None:
        leaves = keras.tree.flatten(nest)
        self._is_large = [x is not None and len(x.shape) == 4 for x in leaves]
        self.layout = keras.tree.pack_sequence_as(nest, self._is_large)
        self.large, self.small = _apart(self._is_large, leaves)
        if BACKEND == "tensorflow" and jit_compile:
            import tensorflow as tf

            if not tf.distribute.has_strategy():  # A strategy would mirror them.
                self.large = [tf.Variable(x, trainable=False) for x in self.large]

    def specs(self) -> tuple[Any, ...]:
        leaves = *self.large, *self.small
        return tuple(None if x is None else (type(x), tuple(x.shape), str(x.dtype)) for x in leaves)

    def read(self) -> Any:
        """The tensors of the moment, which the next update may overwrite."""
        return _together(self.layout, self.large, self.small)


def _apart(is_large: Sequence[bool], leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    pairs = list(zip(is_large, leaves, strict=True))
    return [x for large, x in pairs if large], [x for large, x in pairs if not large]


def _together(layout: Any, large: Sequence[Any], small: Sequence[Any]) -> Any:
    parts = iter(small), map(keras.ops.convert_to_tensor, large)
    return keras.tree.map_structure(lambda is_large: next(parts[is_large]), layout)


def compile_update(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit_compile: bool
) -> Callable[..., Any]:
    """As `compile_function`, for `function(nest, *arguments) -> (nest, results)` at one shape.

    The compiled one takes a `State` for the nest, changes it, and returns the results.
    """
    compiled: Any = None

    def compile_for(layout: Any, *example: Any) -> Callable[..., Any]:
        def update(large: list[Any], small: list[Any], *arguments: Any) -> Any:
            nest, results = function(_together(layout, large, small), *arguments)
            new, small = _apart(keras.tree.flatten(layout), keras.tree.flatten(nest))
            if large and hasattr(large[0], "assign"):
                for variable, value in zip(large, new, strict=True):
                    variable.assign(value)
                new = []
            return new, small, results

        found: Any = compile_function(update, variables, jit_compile, donates=True)
        return found.get_concrete_function(*example) if BACKEND == "tensorflow" else found

    def run(state: State, *arguments: Any) -> Any:
        nonlocal compiled
        compiled = compiled or compile_for(state.layout, state.large, state.small, *arguments)
        large, state.small, results = compiled(state.large, state.small, *arguments)
        state.large = large or state.large
        return results

    return run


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

    tensors = tuple(unpack(state))
    return pack(keras.ops.while_loop(lambda *x: condition(pack(x)), flat_body, tensors))
