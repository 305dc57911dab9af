"""The TensorFlow ops behind `pack`. A side is the encoder's or the decoder's part of an example."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from keras_attention import backend

RUN = 1024  # The examples that are packed together. Each run leaves about one row partly empty.
NO_LABEL = -100
_LABELS, _WEIGHT = "the labels", "sample_weight"
_FOR_A_WHOLE_ROW = "With one for a whole example, use bucket_by_sequence_length instead."

Sides = dict[str, dict[str, Any]]  # For each prefix of the inputs' names, its tensors by name.


def packed(dataset: tf.data.Dataset, lengths: dict[str, int]) -> tf.data.Dataset:
    """`dataset` gives `(dict of inputs, labels)`, and perhaps weights."""
    examples = mapped(dataset, partial(_sides, lengths))
    return mapped(examples.ragged_batch(RUN), partial(_rows, lengths)).unbatch()


def mapped(dataset: tf.data.Dataset, function: Callable[..., Any]) -> tf.data.Dataset:
    return dataset.map(backend.untransformed(function))


def _sides(
    lengths: dict[str, int], inputs: dict[str, Any], labels: Any, weight: Any = None
) -> Sides:
    """One example's checked tensors, without their padding."""
    sides = {p: {k: x for k, x in inputs.items() if k.startswith(p)} for p in lengths}
    prefix = [*lengths][-1]
    if not (isinstance(labels, tf.Tensor) and labels.dtype.is_integer):
        raise ValueError(f"The labels must be integers, one for each token. Received {labels}.")
    sides[prefix][_LABELS] = labels if labels.dtype == tf.int64 else tf.cast(labels, tf.int32)
    if weight is not None:
        is_scalar = weight.shape.rank == 0
        sides[prefix][_WEIGHT] = tf.fill(tf.shape(labels), weight) if is_scalar else weight
    return {prefix: _real_tokens(prefix, side, lengths[prefix]) for prefix, side in sides.items()}


def _real_tokens(prefix: str, side: dict[str, Any], length: int) -> dict[str, tf.Tensor]:
    name = f"{prefix}tokens"
    for key, x in side.items():
        if not isinstance(x, tf.Tensor) or x.shape.rank not in (1, None):
            is_scalar = isinstance(x, tf.Tensor) and x.shape.rank == 0
            advice = _FOR_A_WHOLE_ROW if is_scalar else "Pack before you batch."
            raise ValueError(
                f"pack takes single examples, in which {key} must have an entry for each token, "
                f"[L]. {advice} Received {getattr(x, 'shape', type(x).__name__)}."
            )
    side = {key: tf.ensure_shape(x, [None]) for key, x in side.items()}
    count = tf.size(side[name])
    for key, x in side.items():
        message = f"{key} and {name} must have one length. They have:"
        tf.debugging.Assert(tf.equal(tf.size(x), count), [message, tf.size(x), count])
    mask = side.get(f"{prefix}padding_mask", tf.ones([count], tf.bool))
    slots = tf.where(tf.cast(mask, tf.bool))[:, 0]
    argument = "encoder_length" if prefix == "encoder_" else "length"
    message = f"An example does not fit in {argument}={length}. Cut or split it. Its length:"
    start = f"Its {name} begin:", side[name][:8]
    tf.debugging.Assert(tf.size(slots) <= length, [message, tf.size(slots), *start], summarize=8)
    return {key: tf.gather(x, slots) for key, x in side.items()}


def _rows(lengths: dict[str, int], sides: Sides) -> tuple[Any, ...]:
    """A run of examples, whose tensors are ragged, as rows."""
    counts = tf.stack([sides[p][f"{p}tokens"].row_lengths() for p in lengths], axis=1)
    rows, starts = _places(counts, tf.constant([*lengths.values()], tf.int64))
    row_count, found = tf.reduce_max(rows) + 1, {}
    for index, (prefix, side) in enumerate(sides.items()):
        tokens = side[f"{prefix}tokens"]
        example = tokens.value_rowids()
        shift = tf.gather(starts[:, index] - tokens.row_starts(), example)
        slots = tf.stack(
            [tf.gather(rows, example), tf.range(tf.size(example, tf.int64)) + shift], 1
        )
        values = {name: x.values for name, x in side.items()}
        values[f"{prefix}document_ids"] = tf.cast(example + 1, tf.int32)
        for name, x in values.items():
            empty = tf.cast(NO_LABEL if name == _LABELS else 0, x.dtype)
            filled = tf.tensor_scatter_nd_update(
                tf.fill([row_count, lengths[prefix]], empty), slots, x
            )
            found[name] = tf.ensure_shape(filled, [None, lengths[prefix]])
    others = [found.pop(name) for name in (_LABELS, _WEIGHT) if name in found]
    return found, *others


def _places(counts: tf.Tensor, capacity: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For E examples of `counts` `[E,sides]`: each one's row `[E]`, and its starts `[E,sides]`.

    Each row begins with the earliest example that is left, so rows keep to the dataset's order, and
    is filled up with whichever example fills it best.
    """
    shares = tf.cast(counts / capacity, tf.float32)

    def place(row: tf.Tensor, used: tf.Tensor, rows: tf.Tensor, starts: tf.Tensor) -> Any:
        is_left = rows < 0
        fits = is_left & tf.reduce_all(used + counts <= capacity, axis=1)
        # The least room on the emptier side, and then on the other.
        room = 1 - tf.cast(used / capacity, tf.float32) - shares
        waste = tf.where(fits, 2 * tf.reduce_max(room, axis=1) - tf.reduce_min(room, axis=1), 9.0)
        goes_on = tf.reduce_any(fits) & (row >= 0)
        chosen = tf.where(goes_on, tf.argmin(waste), tf.argmax(is_left))
        row, used = tf.where(goes_on, row, row + 1), tf.where(goes_on, used, 0)
        rows = tf.tensor_scatter_nd_update(rows, [[chosen]], [row])
        starts = tf.tensor_scatter_nd_update(starts, [[chosen]], [used])
        return row, used + counts[chosen], rows, starts

    nowhere = tf.constant(-1, tf.int64)
    start = nowhere, capacity, tf.fill(tf.shape(counts)[:1], nowhere), counts
    return tf.while_loop(lambda *_: True, place, start, maximum_iterations=tf.shape(counts)[0])[2:]
