"""Working through a request in microbatches of rows that are alike in length.

So memory does not grow with the number of rows, and a long row makes no short one pay for padding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from keras_attention.decoding.progress import map_tensors
from keras_attention.serving.limits import Limits, checked


class MicrobatchSize(NamedTuple):
    tokens: int  # with the padding; one row may have more
    rows: int
    padding: int | None = None  # At most so many tokens of padding.


def in_microbatches(
    function: Callable[[Any], dict[str, tf.Tensor]],
    inputs: Any,
    lengths: tf.Tensor,
    most: MicrobatchSize,
    limits: Limits,
    answer_width: tf.Tensor,
    fit_together: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> dict[str, tf.Tensor]:
    """`function(inputs)`, where all tensors have the rows on axis 0, and rows are independent.

    `fit_together` takes the indices of rows, and says how many from the first may go together.
    """
    specs = map_tensors(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), inputs)
    traced = tf.function(function, autograph=False).get_concrete_function(specs)
    outputs, row_count = traced.structured_outputs, tf.size(lengths)
    sizes = [
        (x.dtype, [row_count, *(answer_width if n is None else n for n in x.shape[1:])])
        for x in outputs.values()
    ]
    lengths = checked(limits.of_answer(sizes), lengths)
    order = tf.argsort(lengths, direction="DESCENDING", stable=True)
    lengths = tf.pad(tf.maximum(tf.gather(lengths, order), 1), [[0, 1]], constant_values=1)

    def next_microbatch(start: tf.Tensor, answers: dict[str, tf.TensorArray]) -> tuple[Any, Any]:
        count = tf.clip_by_value(most.tokens // lengths[start], 1, most.rows)
        if most.padding is not None:
            padding = tf.cumsum(lengths[start] - lengths[start : start + count])
            count = tf.reduce_sum(tf.cast(padding <= most.padding, tf.int32))
        if fit_together is not None:
            count = tf.maximum(fit_together(order[start : start + count]), 1)
        rows = order[start : start + count]
        found = traced(map_tensors(lambda x: tf.gather(x, rows), inputs))
        return start + count, {name: x.write(x.size(), found[name]) for name, x in answers.items()}

    array = partial(tf.TensorArray, size=0, dynamic_size=True, infer_shape=False)
    answers = {name: array(x.dtype, element_shape=x.shape) for name, x in outputs.items()}
    # A request without rows still runs once, which gives the answers their shapes.
    _, answers = tf.while_loop(
        lambda start, _: start < tf.maximum(row_count, 1),
        next_microbatch,
        (0, answers),
        parallel_iterations=1,
    )
    places = tf.math.invert_permutation(order)
    return {
        name: tf.ensure_shape(tf.gather(x.concat(), places), outputs[name].shape)
        for name, x in answers.items()
    }
