"""Small tensor operations that several folders use."""

from collections.abc import Sequence

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support.checks import dtype_of
from keras_attention.support.target_device import device_integer, is_portable


def wide_dtype(dtype: str) -> str:
    """The dtype for scores, statistics and angles: `dtype`, but at least float32."""
    return "float64" if dtype == "float64" else "float32"


def widen(x: Tensor) -> Tensor:
    return ops.cast(x, wide_dtype(dtype_of(x)))


def fill(keep: Tensor, x: Tensor, value: float = 0.0) -> Tensor:
    """`x` where `keep`, else `value`. Unlike a product, this removes NaN."""
    keep = backend.true_select(keep) if is_portable() else keep
    return ops.where(keep, x, ops.convert_to_tensor(value, dtype_of(x)))


def zero_rows(x: Tensor, real: Tensor | None) -> Tensor:
    """`x` with zeros where `real`, a mask over its leading axes, is False."""
    if real is None:
        return x
    for _ in range(len(x.shape) - len(real.shape)):
        real = ops.expand_dims(real, -1)
    return fill(real, x)


def for_batch(x: Tensor, like: Tensor | None) -> Tensor:
    """`x`, whose one row serves the whole batch of `like`, with a copy for each; else `x`."""
    if x is None or like is None or not (len(x.shape) and len(like.shape)):
        return x
    if x.shape[0] != 1 or like.shape[0] == 1:
        return x
    if isinstance(x, keras.KerasTensor) or isinstance(like, keras.KerasTensor):
        return keras.KerasTensor((like.shape[0], *x.shape[1:]), dtype_of(x))
    rows = ops.shape(like)[0], *[1] * (len(x.shape) - 1)
    # In a loop under TensorFlow's XLA a sum has a gradient, and `broadcast_to` has none.
    return x | ops.zeros(rows, "bool") if dtype_of(x) == "bool" else x + ops.zeros(rows, x.dtype)


def both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The conjunction of two masks, tensors or objects, of which either may be missing."""
    if a is None or b is None:
        return b if a is None else a
    return a & b


def with_axes(x: Tensor, *axes: int) -> Tensor:
    """`x` with new axes of size 1, in this order. LiteRT has no built-in op for `x[:, None]`."""
    for axis in axes:
        x = ops.expand_dims(x, axis)
    return x


def indices(length: Tensor) -> Tensor:
    """0 … length-1 as int32."""
    return ops.arange(length, dtype="int32")


def device_indices(length: Tensor) -> Tensor:
    """The same for long runs, in a dtype that stays on the device."""
    return ops.arange(length, dtype=device_integer())


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    """`ops.transpose`. tf2onnx gets one wrong that only moves axes of size 1, at unknown sizes."""
    if is_portable():
        kept = [axis for axis in order if x.shape[axis] != 1]
        if kept == sorted(kept):
            for axis in sorted(set(order) - set(kept), reverse=True):
                x = ops.squeeze(x, axis)
            return with_axes(x, *(place for place, axis in enumerate(order) if axis not in kept))
    return ops.transpose(x, order)


def swap_heads(x: Tensor) -> Tensor:
    """`[B,L,N,H]` as `[B,N,L,H]`, or back."""
    return transposed(x, (0, 2, 1, 3))


def leading_sizes(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """The first sizes of `x`, for a reshape. A lone unknown one is -1, which needs no op."""
    sizes = tuple(x.shape[:count])
    if sum(size is None for size in sizes) == 1 and 0 not in sizes:
        return tuple(-1 if size is None else size for size in sizes)
    return ops.shape(x)[:count]


def pad_to(x: Tensor, length: int, axis: int = 1) -> Tensor:
    """`x`, padded with zeros at the end of `axis` to `length`."""
    widths = [[0, length - size if index == axis else 0] for index, size in enumerate(x.shape)]
    return x if x.shape[axis] == length else ops.pad(x, widths)
