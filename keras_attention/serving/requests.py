"""Reading a model's inputs from a request, or from what `preprocess` made of one.

A server that batches pads rows with arbitrary values, so only `lengths` says which are real.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from keras_attention.backend.types import Shape
from keras_attention.generation.conditions import Condition
from keras_attention.generation.inputs import Input
from keras_attention.generation.rows import Rows
from keras_attention.serving.limits import Limits, checked, one_for_each_row
from keras_attention.support.tensors import zero_rows

Specs = dict[str, tf.TensorSpec]
Inputs = Mapping[str, Input]


class Received(NamedTuple):
    """One input of a request."""

    rows: Rows  # As wide as the longest row, and at least 1.
    cost: tf.Tensor  # [B], in tokens
    width: tf.Tensor  # Of the request, and so of an answer for each token.


def specs_for(inputs: Inputs) -> Specs:
    specs = {}
    for name, kind in inputs.items():
        prefix, (form, shape) = name.removesuffix(kind.name), [*kind.request_shapes.items()][0]
        specs[prefix + form] = tf.TensorSpec(shape, kind.dtype)
        if kind.mask_name is not None:
            specs[f"{prefix}lengths"] = tf.TensorSpec([None], tf.int32)
    return specs


def float_specs(shapes: Mapping[str, Shape]) -> Specs:
    return {name: tf.TensorSpec(shape, tf.float32) for name, shape in shapes.items()}


def read(inputs: Inputs, request: Any, limits: Limits) -> dict[str, Received]:
    """Each input by its name, once its lengths and the limits have been checked."""
    specs, found = specs_for(inputs), {}
    given = dict(request) if isinstance(request, Mapping) else {next(iter(specs)): request}
    for name, kind in inputs.items():
        if kind.mask_name is None:
            given = kind.with_our_names(given)
            if name in given:
                rows = kind.read(name, given.pop(name), None)
                cost = kind.cost(rows.values, None)
                rows, cost = checked(limits.of_input(name, kind, cost), (rows, cost))
                found[name] = Received(rows, cost, tf.reduce_max(cost))
            continue
        prefix = name.removesuffix(kind.name)
        for form, shape in kind.request_shapes.items():
            values, lengths = given.get(prefix + form), given.get(f"{prefix}lengths")
            if isinstance(values, tf.RaggedTensor) and _fits(values, shape, kind.dtype):
                lengths = values.row_lengths() if lengths is None else lengths
            if _fits(values, shape, kind.dtype) and _fits(lengths, [None], "int32"):
                names = prefix + form, f"{prefix}lengths"
                found[name] = read_rows(*names, values, lengths, kind, limits)
                given = {key: x for key, x in given.items() if key not in names}
    if given or len(found) < len(inputs):
        described = (
            f"{'integer' if x.dtype.is_integer else 'float'} {name} {x.shape.as_list()}"
            for name, x in specs.items()
        )
        raise ValueError(
            f"preprocess must return {', '.join(described)}, by name. Ragged rows need no lengths, "
            f"and a lone input no dict. Received {request!r}."
        )
    return found


def _fits(x: Any, shape: Any, dtype: str) -> bool:
    is_kind = tf.is_tensor(x) and (x.dtype.is_integer if dtype == "int32" else x.dtype.is_floating)
    return is_kind and x.shape.is_compatible_with(shape)


def read_rows(
    name: str, lengths_name: str, values: Any, lengths: tf.Tensor, kind: Input, limits: Limits
) -> Received:
    if isinstance(values, tf.RaggedTensor):  # Checked first, since padding may multiply its size.
        cost = kind.cost(values, values.row_lengths())
        values = checked(limits.of_input(name, kind, cost), values).to_tensor()
    elif limits.takes_tokens and kind.is_text:  # A server pads a row with its first element.
        width, advice = tf.shape(values)[1], "give an empty row a length of 0"
        expected = f"{name} must have a width of 1 or more: {advice}."
        values = checked([Condition(width > 0, expected, width)], values)
    values = (tf.saturate_cast if kind.is_text else tf.cast)(values, kind.dtype)
    lengths = tf.saturate_cast(lengths, tf.int32)
    row_count, width = tf.unstack(tf.shape(values)[:2])
    fits = tf.reduce_all((lengths >= 0) & (lengths <= width))
    conditions = [
        one_for_each_row(lengths_name, lengths, row_count),
        Condition(fits, f"{lengths_name} must be from 0 to the width of {name}.", lengths),
    ]
    lengths = checked(conditions, lengths)
    cost = kind.cost(values, lengths)
    values, lengths, cost = checked(limits.of_input(name, kind, cost), (values, lengths, cost))
    longest = tf.maximum(tf.reduce_max(lengths), 1)
    mask = tf.sequence_mask(lengths, longest)
    return Received(Rows(zero_rows(to_width(values, longest), mask), mask), cost, width)


def narrowed(rows: Rows) -> Rows:
    """The rows without the last columns that are padding in all of them."""
    if rows.mask is None:
        return rows
    ends = tf.where(tf.reduce_any(rows.mask, axis=0), tf.range(tf.shape(rows.mask)[1]) + 1, 0)
    width = tf.maximum(tf.reduce_max(ends), 1)
    return Rows(rows.values[:, :width], rows.mask[:, :width])


def to_width(x: tf.Tensor, width: tf.Tensor, axis: int = 1, padding: Any = 0) -> tf.Tensor:
    """Cut `axis` to `width`, or pad it."""
    axes, missing = range(x.shape.rank), tf.maximum(width - tf.shape(x)[axis], 0)
    cut = x[(*[slice(None)] * axis, slice(width))]
    paddings = [[0, missing if i == axis else 0] for i in axes]
    fitted = tf.pad(cut, paddings, constant_values=tf.cast(padding, x.dtype))
    return tf.ensure_shape(fitted, [None if i in (0, axis) else x.shape[i] for i in axes])
