"""What `serving_default` computes for a model that is called on its own inputs as they come.

Nothing says which of its inputs are padding, so the limits count them all.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_attention import backend
from keras_attention.generation.conditions import Condition
from keras_attention.models.signature import Signature
from keras_attention.serving.forward import named_outputs
from keras_attention.serving.limits import Limits, asserts

_PROBE = 256  # A length, at which to ask a model for the shapes of its outputs.


def forward(
    model: keras.Model, signature: Signature | None, jit_compile: bool, limits: Limits
) -> Callable[[Any], Any]:
    def call(inputs: Any) -> Any:
        result = model(inputs, training=False)
        return result if signature is None else named_outputs(signature, result)

    compiled = tf.function(call, jit_compile=True) if jit_compile else call

    def run(inputs: Any) -> Any:
        with tf.control_dependencies(asserts(_conditions(model, inputs, limits))):
            return compiled(inputs)

    return run


@backend.untransformed
def _conditions(model: keras.Model, inputs: Any, limits: Limits) -> list[Condition]:
    conditions, row_counts = [], []
    free_sizes: dict[tuple[int, int], tf.Tensor] = {}
    for index, (path, x) in enumerate(keras.tree.flatten_with_path(inputs)):
        if not (isinstance(x, tf.Tensor | tf.RaggedTensor) and x.shape.rank):
            continue
        name = "_".join(map(str, path)) if path and isinstance(path[0], str) else "an input"
        is_ragged = isinstance(x, tf.RaggedTensor)
        shape = x.bounding_shape(out_type=tf.int64) if is_ragged else tf.shape(x, tf.int64)
        free = {(index, i): shape[i] for i in range(1, x.shape.rank) if x.shape[i] is None}
        conditions += limits.of_request(name, x)
        if free:
            length = tf.reduce_max([*free.values()])
            conditions += limits.of_lengths(name, length, "tokens")
            conditions += limits.of_tokens(shape[0] * length, "tokens and padding")
        elif x.shape.rank > 2 or (x.shape.rank == 2 and not x.dtype.is_floating):  # No features.
            if limits.max_tokens is not None and x.shape[1] > limits.max_tokens:
                raise ValueError(
                    f"One row of {name} counts as {x.shape[1]} tokens, so max_tokens="
                    f"{limits.max_tokens} would refuse every request. Raise max_tokens."
                )
            conditions += limits.of_tokens(shape[0] * shape[1], "tokens and padding")
        free_sizes |= free
        row_counts.append(shape[0])
    if row_counts:
        conditions += limits.of_answer(_output_sizes(model, inputs, row_counts[0], free_sizes))
    return conditions


def _output_sizes(
    model: keras.Model, inputs: Any, row_count: tf.Tensor, free_sizes: dict[tuple[int, int], Any]
) -> list[tuple[Any, list[Any]]]:
    """Each output's dtype and sizes. `free_sizes` are those of inputs, by the input and its axis.

    An output's free axis grows in proportion to the input's axis that fixes it.
    """
    outputs = getattr(model, "outputs", None) or _output_specs(model, inputs, None)
    sizes = [[row_count, *x.shape[1:]] for x in outputs]
    for axis, size in free_sizes.items():
        if any(n is None for row in sizes for n in row):
            for row, probed in zip(sizes, _output_specs(model, inputs, axis), strict=False):
                for i, n in enumerate(probed.shape[: len(row)]):
                    if row[i] is None and n is not None:
                        row[i] = size * n // _PROBE
    # Where no single axis fixes it, it may be as long as any. The answer itself is checked too.
    longest = tf.reduce_max([*free_sizes.values()]) if free_sizes else 1
    return [
        (x.dtype, [longest if n is None else n for n in row])
        for x, row in zip(outputs, sizes, strict=True)
    ]


def _output_specs(model: keras.Model, inputs: Any, probed: tuple[int, int] | None) -> list[Any]:
    """The symbolic outputs, if one axis of one input has the size `_PROBE`; none if unknown."""

    def symbolic(index: int, x: Any) -> Any:
        if not isinstance(x, tf.Tensor | tf.RaggedTensor):
            return x
        shape = [_PROBE if (index, axis) == probed else n for axis, n in enumerate(x.shape)]
        return keras.KerasTensor(shape, x.dtype.name, ragged=isinstance(x, tf.RaggedTensor))

    try:
        specs = [symbolic(*each) for each in enumerate(keras.tree.flatten(inputs))]
        outputs = model.compute_output_spec(keras.tree.pack_sequence_as(inputs, specs))
    except Exception:  # A model may refuse that size in any way, and still serve others.
        return []
    return [x for x in keras.tree.flatten(outputs) if isinstance(x, keras.KerasTensor)]
