"""Reading tokens and their lengths from a request.

A server that batches pads tokens with arbitrary ones, so only `lengths` says which are real.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_attention.models.prompts import Rule
from keras_attention.models.stepping import Rows
from keras_attention.serving.limits import Limits, checked, row_rule
from keras_attention.support.tensors import zero_rows

Specs = dict[str, tf.TensorSpec]


def specs_for(prefixes: Sequence[str]) -> Specs:
    shapes = {"tokens": [None, None], "lengths": [None]}
    return {
        prefix + name: tf.TensorSpec(shape, tf.int32)
        for prefix in prefixes
        for name, shape in shapes.items()
    }


def as_request(inputs: Any, prefixes: Sequence[str], limits: Limits) -> dict[str, tf.Tensor]:
    """Return a signature's own inputs from what `preprocess` gave, which may be ragged."""
    request = dict(inputs) if isinstance(inputs, Mapping) else {"tokens": inputs}
    for prefix in prefixes:
        name = f"{prefix}tokens"
        tokens = request.get(name)
        if isinstance(tokens, tf.RaggedTensor):  # Checked first, since padding may multiply it.
            lengths = tokens.row_lengths()
            tokens = checked(
                limits.length_rules(name, lengths) + limits.token_rules(lengths), tokens
            )
            request = {f"{prefix}lengths": lengths} | request | {name: tokens.to_tensor()}
        elif limits.takes_tokens:  # A server pads a row with its first element.
            width, advice = tf.shape(tokens)[1], "give an empty row a length of 0"
            rule = Rule(width > 0, f"{name} must have a width of 1 or more: {advice}.", width)
            request[name] = checked([rule], tokens)
    specs = specs_for(prefixes)
    if set(request) != set(specs) or not all(
        tf.is_tensor(x) and x.dtype.is_integer and specs[name].shape.is_compatible_with(x.shape)
        for name, x in request.items()
    ):
        raise ValueError(
            f"preprocess must return integer tensors named {sorted(specs)}, with tokens [B, T] and "
            f"lengths [B]. Ragged tokens need no lengths, and alone no dict. Received {inputs!r}."
        )
    return {name: tf.saturate_cast(x, tf.int32) for name, x in request.items()}


def read(
    request: Mapping[str, tf.Tensor], name: str, lengths_name: str, limits: Limits | None
) -> Rows:
    """Return tokens and their mask, as wide as the longest row and at least 1.

    The samples of a sound are no tokens, and are read without `limits`.
    """
    tokens, lengths = request[name], request[lengths_name]
    fits = (lengths >= 0) & (lengths <= tf.shape(tokens)[1])
    expected = f"{lengths_name} must be from 0 to the width of {name}."
    rules = [
        row_rule(lengths_name, lengths, tf.shape(tokens)[0]),
        Rule(tf.reduce_all(fits), expected, lengths),
    ]
    tokens, lengths = checked(rules, (tokens, lengths))
    if limits is not None:
        lengths = checked(limits.length_rules(name, lengths), lengths)
        tokens, lengths = checked(limits.token_rules(lengths), (tokens, lengths))
    width = tf.maximum(tf.reduce_max(lengths), 1)
    mask = tf.sequence_mask(lengths, width)
    return Rows(zero_rows(fit(tokens, width), mask), mask)


def lengths_of(rows: Rows) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(rows.real, tf.int32), axis=1)


def narrowed(rows: Rows) -> Rows:
    """The rows without the last columns that are padding in all of them."""
    ends = tf.where(tf.reduce_any(rows.real, axis=0), tf.range(tf.shape(rows.real)[1]) + 1, 0)
    width = tf.maximum(tf.reduce_max(ends), 1)
    return Rows(rows.tokens[:, :width], rows.real[:, :width])


def fit(x: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    """Cut axis 1 to `width`, or pad it with zeros."""
    missing = tf.maximum(width - tf.shape(x)[1], 0)
    fitted = tf.pad(x[:, :width], [[0, 0], [0, missing]] + [[0, 0]] * (x.shape.rank - 2))
    return tf.ensure_shape(fitted, [None, None, *x.shape[2:]])
