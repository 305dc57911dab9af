"""Taking the padding out of a batch, for the work that treats each token alone."""

import math
from collections.abc import Callable

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support.checks import dtype_of
from keras_attention.support.target_device import device_for, device_integer, is_portable, on_device
from keras_attention.support.tensors import with_axes

BUCKET = 32  # oneDNN generates a kernel for each new shape of a product, so R takes few values.


class Unpadding:
    """Moves tensors between `[B,L,...]` and one row of R tokens, `[1,R,...]`.

    That row holds the real tokens in order, and a few padded ones if there are any. All padding
    has the same output, so the first stands for the rest.

    Attributes:
        real: `[1,R]`, False at those padded tokens.
        padding_mask: `[B,L]`, True at real tokens.
    """

    def __init__(self, real: Tensor) -> None:
        self._shape, flat = ops.shape(real), ops.reshape(real, (-1,))
        dtype = device_integer()
        padded_so_far = ops.cumsum(ops.cast(~flat, dtype))
        spare = BUCKET - ops.sum(ops.cast(flat, dtype)) % BUCKET
        is_kept = flat | (padded_so_far <= spare)
        first_padded = ops.sum(ops.cast(ops.equal(padded_so_far, 0), dtype))
        self._slots = backend.true_indices(is_kept)
        self._rows = ops.where(flat, ops.cumsum(ops.cast(is_kept, dtype)) - 1, first_padded)
        self.real, self.padding_mask = self.unpad(real), real

    @classmethod
    def of(cls, x: Tensor, real: Tensor | None) -> "Unpadding | None":
        """For the sequences `x`; None if they have no padding mask, or need a static shape."""
        if real is None or is_portable() or not all(map(backend.has_dynamic_shapes, (x, real))):
            return None
        if x.shape[0] == 1 and not backend.is_concrete(x):
            return None  # It may be one example under `tf.vectorized_map`, which cannot be seen.
        return cls(ops.broadcast_to(real, ops.shape(x)[:2]))

    def unpad(self, x: Tensor) -> Tensor:
        """`[B,L,...]` as `[1,R,...]`."""
        sizes = tuple(x.shape[2:])
        rows = backend.take_rows(ops.reshape(x, (-1, *sizes)), self._slots)
        return ops.reshape(rows, (1, -1, *sizes))

    def unpad_broadcast(self, x: Tensor) -> Tensor:
        """The same for a tensor in which B or L may be 1."""
        whole = ops.broadcast_to(on_device(x), (*self._shape, *x.shape[2:]))
        return ops.cast(self.unpad(whole), dtype_of(x))

    def of_rows(self, x: Tensor) -> Tensor:
        """`[B,D]` or `[1,D]` as `[1,R,D]`, where each token has the values of its row."""
        rows = ops.reshape(x, (-1, x.shape[-1]))  # Its gradient is dense, unlike that of a gather.
        last = ops.cast(ops.shape(rows)[0] - 1, self._slots.dtype)
        own = self._slots // ops.cast(self._shape[1], self._slots.dtype)
        return with_axes(backend.take_rows(rows, ops.minimum(own, last)), 0)

    def pad(self, x: Tensor) -> Tensor:
        """`[1,R,...]` as `[B,L,...]`, with the first padded token's values at all padding."""
        return self._in_rows(x, lambda rows: backend.take_rows(rows, self._rows))

    def spread(self, x: Tensor) -> Tensor:
        """The same with any finite values at padding. On a CPU, zeros have a cheaper gradient."""
        if device_for(x) != "cpu":  # On a GPU, TensorFlow lacks that gradient's op for bfloat16.
            return self.pad(x)
        count = self._shape[0] * self._shape[1]
        return self._in_rows(x, lambda rows: backend.spread_rows(rows, self._slots, count))

    def _in_rows(self, x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
        sizes = tuple(x.shape[2:])
        return ops.reshape(move(ops.reshape(x, (-1, math.prod(sizes)))), (*self._shape, *sizes))


def unpadded(x: Tensor, unpadding: Unpadding | None) -> Tensor:
    return x if unpadding is None else unpadding.unpad(x)


def spread(x: Tensor, unpadding: Unpadding | None) -> Tensor:
    return x if unpadding is None else unpadding.spread(x)


def for_each_token(values: Tensor, x: Tensor, unpadding: Unpadding | None) -> Tensor:
    """Each row's `values`, `[B,D]`, in a shape that broadcasts against its tokens in `x`."""
    if unpadding is None:
        return with_axes(values, *[1] * (len(x.shape) - 2))
    return unpadding.of_rows(values)
