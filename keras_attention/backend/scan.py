"""A loop over time that can be differentiated, on each backend, with XLA and without.

`keras.ops.scan` falls short on TensorFlow, where its outputs must be shaped like its state and XLA
cannot differentiate it, and on JAX, where a step may not draw random numbers.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras
from keras import ops

from keras_attention.backend.types import Tensor

Tensors: TypeAlias = list[Tensor]
Body: TypeAlias = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def scan(
    step: Body,
    state: Tensors,
    sequences: Tensors,
    blanks: Tensors,
    seeds: Sequence[keras.Variable] = (),
) -> tuple[Tensors, Tensors]:
    """Run `state, outputs = step(state, slices)` along axis 1 of `sequences`.

    Args:
        step: gets one `[B, ...]` slice of each sequence. It keeps the state's shapes and dtypes.
        state: the first step's state.
        sequences: each `[B, F, ...]`. F may be 0, or unknown until run time.
        blanks: tensors with the shapes and dtypes of one step's outputs.
        seeds: the states of the seed generators that `step` draws from.

    Returns:
        The last state, and the outputs stacked on axis 1.
    """
    length = sequences[0].shape[1]
    if length == 0:
        return state, [ops.expand_dims(blank, 1)[:, :0] for blank in blanks]
    if length == 1:  # As in decoding, where a loop inside the loop would only cost time.
        state, outputs = step(state, [sequence[:, 0] for sequence in sequences])
        return state, [ops.expand_dims(output, 1) for output in outputs]

    if keras.backend.backend() == "tensorflow":
        state, outputs = _scan_on_tensorflow(step, state, _swap_batch_and_time(sequences), blanks)
    else:
        state, outputs = _scan_with_seeds(step, state, _swap_batch_and_time(sequences), seeds)
    return state, _swap_batch_and_time(outputs)


def _swap_batch_and_time(tensors: Tensors) -> Tensors:
    return [ops.transpose(x, (1, 0, *range(2, len(x.shape)))) for x in tensors]


def _scan_on_tensorflow(
    step: Body, state: Tensors, sequences: Tensors, blanks: Tensors
) -> tuple[Tensors, Tensors]:
    import tensorflow as tf

    length = ops.shape(sequences[0])[0]
    inputs = [tf.TensorArray(x.dtype, length).unstack(x) for x in sequences]
    # An array that is empty at run time cannot be stacked, so each starts with a dummy entry.
    arrays = [
        tf.TensorArray(x.dtype, length + 1, element_shape=x.shape).write(0, x) for x in blanks
    ]

    def body(time: Tensor, before: Tensors, arrays: Tensors) -> tuple[Tensor, Tensors, Tensors]:
        after, outputs = step(before, [array.read(time) for array in inputs])
        after = [tf.ensure_shape(new, old.shape) for new, old in zip(after, before, strict=True)]
        written = [array.write(time + 1, x) for array, x in zip(arrays, outputs, strict=True)]
        return time + 1, after, written

    _, state, arrays = tf.while_loop(
        lambda time, *_: time < length, body, (0, state, arrays), maximum_iterations=length
    )
    return state, [
        tf.ensure_shape(array.stack()[1:], [sequences[0].shape[0], *blank.shape])
        for array, blank in zip(arrays, blanks, strict=True)
    ]


def _scan_with_seeds(
    step: Body, state: Tensors, sequences: Tensors, seeds: Sequence[keras.Variable]
) -> tuple[Tensors, Tensors]:
    """JAX traces the step once, so whatever the step changes has to travel with the state."""

    def assign(values: Tensors) -> None:
        for seed, value in zip(seeds, values, strict=True):
            seed.assign(value)

    def body(carried: tuple[Tensors, Tensors], slices: Tensors) -> tuple[tuple, Tensors]:
        assign(carried[1])
        state, outputs = step(carried[0], slices)
        return (state, [seed.value for seed in seeds]), outputs

    values = [seed.value for seed in seeds]
    try:
        (state, values), outputs = ops.scan(body, (state, values), sequences)
    finally:
        assign(values)  # Even after an error, no traced value may stay in a variable.
    return state, outputs
