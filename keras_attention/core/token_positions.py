"""Counting each token's position from padding and documents."""

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support.checks import INT32_MAX
from keras_attention.support.target_device import device_integer, is_portable, on_device
from keras_attention.support.tensors import device_indices, fill, indices, with_axes


def token_positions(
    length: Tensor, real: Tensor | None = None, document_ids: Tensor | None = None
) -> Tensor:
    """Each token's index among the real tokens of its document, `[B,L]` or `[1,L]`.

    Padding repeats the position of the real token before it, or is -1, so it never sees ahead.
    """
    if document_ids is None:
        if real is None:
            return with_axes(indices(length), 0)
        return ops.cast(ops.cumsum(ops.cast(real, device_integer()), axis=1) - 1, "int32")

    dtype, document_ids = device_integer(), on_device(document_ids)
    counts = ops.ones_like(document_ids, dtype)
    counts = counts if real is None else counts * ops.cast(real, dtype)
    if is_portable():  # It has no scatter, and holds all pairs anyway.
        slots = indices(length)
        is_counted = ops.equal(with_axes(document_ids, 2), with_axes(document_ids, 1))
        is_counted = is_counted & (slots <= with_axes(slots, 1))
        return ops.sum(ops.cast(is_counted, dtype) * with_axes(counts, 1), axis=2) - 1
    # One row of ids may serve the whole batch.
    document_ids = ops.broadcast_to(document_ids, ops.shape(counts))
    # A stable sort brings each document together, even one that comes in pieces.
    order = _flat(ops.cast(ops.argsort(document_ids, axis=1), dtype), document_ids)
    ids, counts = _take(document_ids, order), _take(counts, order)
    starts = ops.cast(ops.not_equal(ids, ops.roll(ids, 1, axis=1)), dtype)
    starts = starts * ops.minimum(device_indices(length), 1)
    document = _flat(ops.cumsum(starts, axis=1), ids)
    seen = ops.cumsum(counts, axis=1)
    empty = ops.zeros_like(ops.reshape(counts, (-1,)))
    before = _take(backend.add_rows(empty, document, starts * (seen - counts)), document)
    positions = ops.reshape(backend.add_rows(empty, order, seen - before - 1), ops.shape(ids))
    return ops.cast(positions, "int32")


def restarts(positions: Tensor, real: Tensor | None) -> Tensor:
    """`[B,L]`: True at the first token of each document, in rows whose positions start again.

    They start again if the row's lowest position comes back after a higher one, as in 0,1,2,0,1.
    Positions that are only out of order, or that repeat side by side, mark no documents.
    """
    real = ops.ones_like(positions, "bool") if real is None else real
    lowest = ops.min(fill(real, positions, INT32_MAX), axis=1, keepdims=True, initial=INT32_MAX)
    is_lowest = real & ops.equal(positions, lowest)
    has_risen = _from_first(real & ~is_lowest & _from_first(is_lowest))
    return is_lowest & ops.any(is_lowest & has_risen, axis=1, keepdims=True)


def _from_first(flags: Tensor) -> Tensor:
    """True from each row's first True on."""
    return ops.cumsum(ops.cast(flags, "int32"), axis=1) > 0


def real_first(real: Tensor) -> Tensor:
    """`[B,L]`: each row's columns with the real tokens first, in their order, then the padding."""
    return ops.cast(ops.argsort(ops.cast(~real, "int32"), axis=1), "int32")


def take_columns(x: Tensor, columns: Tensor) -> Tensor:
    """`x[b, columns[b, i]]`. Either may have one row for the whole batch."""
    return _take(x, _flat(columns, x))


def _flat(columns: Tensor, x: Tensor) -> Tensor:
    """Column numbers in the rows of `x`, as indices into its first two axes joined."""
    rows, width = ops.shape(x)[:2]
    return columns + ops.cast(with_axes(indices(rows), 1) * width, columns.dtype)


def _take(x: Tensor, flat: Tensor) -> Tensor:
    return ops.take(ops.reshape(x, (-1, *x.shape[2:])), flat, axis=0)
