"""Cutting tensors into tiles, and finding the tiles that a mask hides."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks import Mask, Pairs, Range
from keras_attention.core.paths import sizes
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
        """The length, padded to whole tiles."""
        return self.count * self.size

    @property
    def is_exact(self) -> bool:
        """Whether the tiles are known to end where the tokens do."""
        return isinstance(self.length, int) and self.width == self.length

    def split(self, x: Tensor) -> Tensor:
        """`[B,L,N,H]` as `[count,B,N,size,H]`, padded with zeros."""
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

    def pad(self, x: Tensor, axis: int) -> Tensor:
        """An operand, with its last entry along `axis` repeated up to `width`, unless that is 1."""
        if x.shape[axis] == 1 or (isinstance(self.length, int) and x.shape[axis] == self.width):
            return x
        # This also broadcasts an axis that turns out to be 1 only at run time.
        last = ops.shape(x)[axis] - 1
        return ops.take(x, ops.minimum(indices(self.width), last), axis=axis)


class Tiling(NamedTuple):
    """How a call's pairs are cut into I×J tiles, and its mask over them."""

    queries: Axis
    keys: Axis
    mask: Mask | None  # It also hides the keys that only pad the last tile.
    operands: Any  # of the mask

    @classmethod
    def of(cls, scope: Scope, queries: Axis, keys: Axis) -> "Tiling":
        return cls.over(scope.mask, scope.mask_operands, queries, keys)

    @classmethod
    def over(cls, mask: Mask | None, operands: Any, queries: Axis, keys: Axis) -> "Tiling":
        if not keys.is_exact:
            inside = Pairs(ops.reshape(indices(keys.width) < keys.length, (1, 1, 1, -1)))
            own = (inside.allowed,)
            mask, operands = both(mask, inside), own if mask is None else (operands, own)
        return cls(queries, keys, mask, operands)

    @classmethod
    def in_blocks(cls, call: AttentionCall) -> "Tiling":
        """Tiles of `sizes.BLOCK`, with padded operands, for a call whose lengths are known."""

        def compute() -> Tiling:
            axes = (Axis.cut(x, sizes.BLOCK, sizes.BLOCK) for x in call.static_lengths)
            tiling = cls.of(call.scope, *axes)
            return tiling._replace(operands=tiling.pad(tiling.operands))

        return call.scope.shared("blocks", compute)

    def pad(self, operands: Any) -> Any:
        """Each tensor of a nest, which broadcasts to `[B,N,F,T]`, padded to whole tiles."""
        queries, keys = self.queries, self.keys
        return keras.tree.map_structure(lambda x: keys.pad(queries.pad(x, 2), 3), operands)

    def split(self, operands: Any) -> Any:
        """Each such tensor as `[I,J,B,N,f,t]`. An axis of 1 stays 1."""

        def split_one(x: Tensor) -> Tensor:
            rows, columns = (
                (1, 1) if length == 1 else (axis.count, axis.size)
                for length, axis in zip(x.shape[2:], (self.queries, self.keys), strict=True)
            )
            x = self.pad(x)
            x = ops.reshape(x, (*ops.shape(x)[:2], *rows, *columns))
            return ops.transpose(x, (2, 4, 0, 1, 3, 5))

        return keras.tree.map_structure(split_one, operands)

    def classify(self, tiles: Any, for_each_row: bool = False) -> Tensor:
        """`[I,J]`: 0 where a tile allows every pair, 1 where it may allow some, 2 where none.

        `tiles` are the `split` operands. `for_each_row` gives `[I,J,B,N]`, where B and N may be 1.
        """

        def range_of(x: Tensor) -> Range:
            low, high = (ops.all, ops.any) if dtype_of(x) == "bool" else (ops.amin, ops.amax)
            return Range(low(x, axis=(4, 5)), high(x, axis=(4, 5)))  # [I, J, B, N]

        assert self.mask is not None
        some, every = self.mask.bounds(*keras.tree.map_structure(range_of, tiles))
        grid = ops.ones((self.queries.count, self.keys.count, 1, 1), "bool")
        some, every = ops.logical_and(some, grid), ops.logical_and(every, grid)
        if not for_each_row:
            some, every = ops.any(some, axis=(2, 3)), ops.all(every, axis=(2, 3))
        return 2 - ops.cast(some, "int32") - ops.cast(some & every, "int32")
