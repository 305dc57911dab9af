"""Small tensor operations that several folders use."""

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.support.checks import dtype_of
from keras_attention.support.target_device import device_integer


def wide_dtype(dtype: str) -> str:
    """The dtype for scores, statistics and angles: `dtype`, but at least float32."""
    return "float64" if dtype == "float64" else "float32"


def widen(x: Tensor) -> Tensor:
    return ops.cast(x, wide_dtype(dtype_of(x)))


def fill(keep: Tensor, x: Tensor, value: float = 0.0) -> Tensor:
    """`x` where `keep`, else `value`. Unlike a product, this removes NaN."""
    return ops.where(keep, x, ops.convert_to_tensor(value, dtype_of(x)))


def zero_rows(x: Tensor, real: Tensor | None) -> Tensor:
    """`x` with zeros where `real`, a mask over its leading axes, is False."""
    if real is None:
        return x
    for _ in range(len(x.shape) - len(real.shape)):
        real = ops.expand_dims(real, -1)
    return fill(real, x)


def both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The conjunction of two masks, tensors or objects, of which either may be missing."""
    if a is None or b is None:
        return b if a is None else a
    return a & b


def indices(length: Tensor) -> Tensor:
    """0 … length-1 as int32."""
    return ops.arange(length, dtype="int32")


def device_indices(length: Tensor) -> Tensor:
    """The same for long runs, in a dtype that stays on the device."""
    return ops.arange(length, dtype=device_integer())


def swap_heads(x: Tensor) -> Tensor:
    """`[B,L,N,H]` as `[B,N,L,H]`, or back."""
    return ops.transpose(x, (0, 2, 1, 3))


def fill_up(x: Tensor, length: int, axis: int = 1) -> Tensor:
    """`x` with zeros at the end of `axis`, up to `length`."""
    widths = [[0, length - size if index == axis else 0] for index, size in enumerate(x.shape)]
    return x if x.shape[axis] == length else ops.pad(x, widths)
