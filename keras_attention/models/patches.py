"""Images as sequences of patches."""

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.support.tensors import indices, with_axes

_CUBIC = -0.75  # torch's, with which published tables were resized. Keras's differs by backend.


def cut(images: Tensor, size: int) -> Tensor:
    """`[B,height,width,C]` as `[B,patches,C*size*size]`, in row-major order."""
    batch, height, width, channels = ops.shape(images)
    rows, columns = height // size, width // size
    x = ops.reshape(images, (batch * rows, size, columns, size, channels))
    x = ops.transpose(x, (0, 2, 4, 1, 3))
    return ops.reshape(x, (batch, rows * columns, channels * size * size))


def places(rows: Tensor, columns: Tensor) -> Tensor:
    """`[patches,2]`: each one's row and column."""
    numbers = indices(rows * columns)
    return ops.stack([numbers // columns, numbers % columns], axis=1)


def resized(table: Tensor, old: tuple[int, int], rows: Tensor, columns: Tensor) -> Tensor:
    """A vector for each patch of the grid `old`, interpolated to a grid of another size."""
    if isinstance(rows, int) and isinstance(columns, int) and (rows, columns) == old:
        return table
    size = table.shape[-1]
    down = ops.cast(_bicubic(old[0], rows), table.dtype)
    across = ops.cast(_bicubic(old[1], columns), table.dtype)
    table = ops.reshape(ops.matmul(down, ops.reshape(table, (old[0], -1))), (rows, old[1], size))
    return ops.reshape(ops.matmul(across, table), (rows * columns, size))


def _bicubic(old: int, new: Tensor) -> Tensor:
    """`[new,old]`: the share of each old cell in each new one."""
    centres = (ops.arange(new, dtype="float32") + 0.5) * (old / ops.cast(new, "float32")) - 0.5
    taps = with_axes(ops.floor(centres), 1) + ops.arange(-1, 3, dtype="float32")
    gap = ops.abs(with_axes(centres, 1) - taps)
    near = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1
    far = (((gap - 5) * gap + 8) * gap - 4) * _CUBIC
    cells = ops.one_hot(ops.cast(ops.clip(taps, 0, old - 1), "int32"), old, dtype="float32")
    return ops.sum(cells * with_axes(ops.where(gap <= 1, near, far), 2), axis=1)
