"""A padded batch with its mask, on the host as NumPy arrays or in a graph as tensors."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.token_positions import token_positions
from keras_attention.decoding.progress import map_tensors
from keras_attention.support.checks import INT32_MAX
from keras_attention.support.tensors import fill


class Rows(NamedTuple):
    """A batch of prompts or of texts.

    Attributes:
        values: tokens `[B,P]`, features `[B,P,D]`, or images `[B,height,width,C]`.
        mask: `[B,P]`, true at real tokens or features; None for images.

    Example:
        >>> tokens, mask = ka.generation.Rows(np.array([[5, 0]]), np.array([[True, False]]))
    """

    values: Tensor
    mask: Tensor


def array_library(x: Any) -> Any:
    """NumPy for its own arrays, since JAX would compile each operation for each shape."""
    return np if isinstance(x, np.ndarray | int) else ops


def lengths_of(mask: Tensor) -> Tensor:
    library = array_library(mask)
    return library.sum(library.where(mask, 1, 0), axis=1)


def on_host(x: Any) -> Any:
    """`x` as a NumPy array, unless it is symbolic."""
    if isinstance(x, list | tuple | np.ndarray):
        return np.asarray(x)
    return ops.convert_to_numpy(x) if backend.is_concrete(x) else x


def stacked(rows: Any) -> Rows:
    """Rows of any lengths as one array, padded with zeros."""
    rows = [ops.convert_to_numpy(row) for row in rows]
    lengths = np.array([len(row) for row in rows], "int64")
    mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
    joined = np.concatenate([row for row in rows if len(row)] or [np.zeros(0, "int32")])
    values = np.zeros((*mask.shape, *joined.shape[1:]), joined.dtype)
    values[mask] = joined
    return Rows(values, mask)


def left_aligned(rows: Rows) -> Rows:
    """NumPy rows with their real entries first, as wide as the longest and at least 1."""
    if rows.mask is None:
        return rows
    lengths, real = lengths_of(rows.mask)[:, None], rows.values[rows.mask]
    if real.dtype.kind in "iu":  # Clipped, or a huge token would wrap around into the vocabulary.
        real = np.clip(real.astype("int64"), -(2**31), INT32_MAX).astype("int32")
    mask = np.arange(max(1, lengths.max())) < lengths
    values = np.zeros((*mask.shape, *real.shape[1:]), real.dtype)
    values[mask] = real
    return Rows(values, mask)


def padded(rows: Rows, row_count: int, width: int) -> Rows:
    """NumPy rows as tensors of this size."""
    missing = [(0, row_count - len(rows.values)), (0, width - rows.values.shape[1]), *[(0, 0)] * 2]
    return map_tensors(lambda x: ops.convert_to_tensor(np.pad(x, missing[: x.ndim])), rows)


def after_start_token(prompt: Rows, start_token: int) -> Rows:
    """The start token, then `prompt`. As in transformers, a prompt may already begin with it."""
    (tokens, mask), library = prompt, array_library(prompt.values)
    is_first = mask & (library.cumsum(library.where(mask, 1, 0), axis=1) == 1)
    mask = mask & ~(is_first & (tokens == start_token))
    before = [[0, 0], [1, 0]]
    tokens = library.pad(tokens, before, constant_values=start_token)
    return Rows(tokens, library.pad(library.where(mask, 1, 0), before, constant_values=1) > 0)


def split_last(text: Rows) -> tuple[Tensor, Rows]:
    """Each row's last real token `[B]`, and the text before it."""
    positions = token_positions(ops.shape(text.values)[1], text.mask)
    is_last = text.mask & ops.equal(positions, positions[:, -1:])
    return ops.sum(fill(is_last, text.values, 0), axis=1), Rows(text.values, text.mask & ~is_last)
