"""Refusing a request before it costs anything."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_attention.models.prompts import Rule

MOST_ANSWER_BYTES = 2**31 - 1  # protobuf's
BYTES_A_TOKEN = 100  # Far above any tokenizer's mean, since a long text is cut to its first tokens.


class Limits(NamedTuple):
    max_rows: int | None
    max_tokens: int | None
    answers_directly: bool  # False if a `postprocess` may shrink the model's outputs.
    takes_tokens: bool = True  # False if they are made in the server, which then pads none.

    def rules(self, name: str, x: tf.Tensor | tf.RaggedTensor) -> list[Rule]:
        """For one input. Only shapes and lengths are read."""
        if not x.shape.rank:
            return []
        is_ragged, rules = isinstance(x, tf.RaggedTensor), []
        shape = x.bounding_shape(out_type=tf.int64) if is_ragged else tf.shape(x, tf.int64)
        if self.max_rows is not None:
            expected = f"{name} must have at most max_rows={self.max_rows} rows."
            rules.append(Rule(shape[0] <= self.max_rows, expected, shape[0]))
        if self.max_tokens is not None and x.shape.rank > 1:
            expected = (
                f"The rows of {name} times its width must be at most max_tokens={self.max_tokens}."
            )
            rules.append(Rule(shape[0] * shape[1] <= self.max_tokens, expected, shape[:2]))
        if self.max_tokens is not None and x.dtype == tf.string:
            size = tf.reduce_sum(tf.cast(tf.strings.length(x), tf.int64))
            most = BYTES_A_TOKEN * self.max_tokens
            expected = f"{name} must have at most {most} bytes, given max_tokens={self.max_tokens}."
            rules.append(Rule(size <= most, expected, size))
        return rules

    def answer_rules(self, outputs: Iterable[Any], row_count: tf.Tensor, width: Any) -> list[Rule]:
        """`outputs` are symbolic. `width` is the size of each of their axes that is not known."""
        if not self.answers_directly:
            return []
        size = tf.constant(0, tf.float64)
        for x in outputs:
            sizes = [tf.cast(width, tf.float64) if n is None else n for n in x.shape[1:]]
            dtype = tf.as_dtype(x.dtype)  # Half precision is sent as float32.
            size += math.prod(sizes) * max(dtype.size, 4 * dtype.is_floating)
        size *= tf.cast(row_count, tf.float64)
        expected = "The answer must fit in the 2 GB of a protobuf: send fewer rows or tokens."
        return [Rule(size <= MOST_ANSWER_BYTES, expected, tf.cast(size, tf.int64))]


def row_rule(name: str, values: tf.Tensor, batch_size: tf.Tensor) -> Rule:
    count = tf.shape(values)[0]
    return Rule(tf.equal(count, batch_size), f"{name} must have one value for each row.", count)


def checked(rules: Sequence[Rule], tensors: Any) -> Any:
    """Return the tensors once the rules hold, so that a rule's message comes before any other."""
    asserts = [
        tf.debugging.Assert(holds, [f"{expected} Received", received], summarize=16)
        for holds, expected, received in rules
    ]
    with tf.control_dependencies(asserts):
        return tf.nest.map_structure(tf.identity, tensors)
