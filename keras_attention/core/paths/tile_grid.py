"""Cutting tensors into tiles, and listing the tiles that a mask leaves to visit."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.masks import Mask, Pairs, Range
from keras_attention.core.scope import Scope
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import both, indices


@dataclass(frozen=True)
class Axis:
    """`length` tokens as `count` tiles of `size`. Each is an int where the length is known."""

    length: Tensor
    count: Tensor
    size: Tensor

    @classmethod
    def cut(cls, length: Tensor, limit: int, unit: int = 1) -> "Axis":
        """Equal tiles of up to `limit`, rounded up to whole `unit`s, so that little is wasted."""
        maximum = max if isinstance(length, int) else ops.maximum
        count = (length + limit - 1) // limit
        size = maximum((length + count - 1) // maximum(count, 1), 1)
        return cls(length, count, size if unit == 1 else (size + unit - 1) // unit * unit)

    @property
    def width(self) -> Tensor:
        """The length with the filling."""
        return self.count * self.size

    def filled_up(self) -> "Axis":
        """The axis of tensors that have their filling already."""
        return Axis(self.width, self.count, self.size)

    @property
    def is_exact(self) -> bool:
        """Whether the tiles are known to end where the tokens do."""
        return isinstance(self.length, int) and self.width == self.length

    def split(self, x: Tensor) -> Tensor:
        """`[B,L,N,H]` as `[count,B,N,size,H]`, filled up with zeros."""
        batch, _, heads, width = ops.shape(x)
        if not self.is_exact:
            x = ops.pad(x, [[0, 0], [0, self.width - self.length], [0, 0], [0, 0]])
        x = ops.reshape(x, (batch, self.count, self.size, heads, width))
        return ops.transpose(x, (1, 0, 3, 2, 4))

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `split`."""
        _, batch, heads, _, width = ops.shape(x)
        x = ops.transpose(x, (1, 0, 3, 2, 4))
        x = ops.reshape(x, (batch, self.width, heads, width))
        return x if self.is_exact else x[:, : self.length]

    def spread(self, x: Tensor, axis: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Fill up an operand's `axis` with its last entry; also give its (count, size)."""
        if x.shape[axis] == 1:
            return x, (1, 1)
        if not (self.is_exact and x.shape[axis] is not None):
            # This also broadcasts an axis that turns out to be 1 only at run time.
            last = ops.shape(x)[axis] - 1
            x = ops.take(x, ops.minimum(indices(self.width), last), axis=axis)
        return x, (self.count, self.size)


def hiding_the_filling(scope: Scope, keys: Axis) -> tuple[Mask | None, Any]:
    """The scope's mask and its operands, made to hide the zeros that fill up the last tile."""
    mask, operands = scope.mask, scope.mask_operands
    if keys.is_exact:
        return mask, operands
    inside = Pairs(ops.reshape(indices(keys.width) < keys.length, (1, 1, 1, -1)))
    own = inside.operands(scope)
    return both(mask, inside), own if mask is None else (operands, own)


def split_operand(x: Tensor, queries: Axis, keys: Axis) -> Tensor:
    """`[B,N,F,T]` as `[I,J,B,N,f,t]`. An axis of 1 stays 1."""
    x, rows = queries.spread(x, 2)
    x, columns = keys.spread(x, 3)
    x = ops.reshape(x, (*ops.shape(x)[:2], *rows, *columns))
    return ops.transpose(x, (2, 4, 0, 1, 3, 5))


def operand_index(x: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    return 0 if x.shape[0] == 1 else row, 0 if x.shape[1] == 1 else column


def operand_tile(x: Tensor, row: Tensor, column: Tensor) -> Tensor:
    row, column = operand_index(x, row, column)
    return x[row][column]


class Schedule(NamedTuple):
    """For each strip of tiles: those that need no mask, then those that do, then the skipped."""

    order: Tensor  # [strips, tiles]
    clear_count: Tensor  # [strips]
    visit_count: Tensor  # [strips]


def classify(
    mask: Mask, operands: Any, queries: Axis, keys: Axis, for_each_row: bool = False
) -> Tensor:
    """`[I,J]`: 0 where a tile allows every pair, 1 where it may allow some, 2 where none.

    `for_each_row` gives `[I,J,B,N]`, in which B and N may be 1.
    """

    def range_of(x: Tensor) -> Range:
        low, high = (ops.all, ops.any) if dtype_of(x) == "bool" else (ops.amin, ops.amax)
        return Range(low(x, axis=(4, 5)), high(x, axis=(4, 5)))  # [I, J, B, N]

    some, every = mask.bounds(*keras.tree.map_structure(range_of, operands))
    grid = ops.ones((queries.count, keys.count, 1, 1), "bool")
    some, every = ops.logical_and(some, grid), ops.logical_and(every, grid)
    if not for_each_row:
        some, every = ops.any(some, axis=(2, 3)), ops.all(every, axis=(2, 3))
    return 2 - ops.cast(some, "int32") - ops.cast(some & every, "int32")


def schedule(kinds: Tensor) -> Schedule:
    """The visits for each row of `kinds`, a table from `classify` or its transpose."""
    clear, visit = (ops.sum(ops.cast(kinds < limit, "int32"), axis=1) for limit in (1, 2))
    return Schedule(ops.cast(ops.argsort(kinds, axis=1), "int32"), clear, visit)
