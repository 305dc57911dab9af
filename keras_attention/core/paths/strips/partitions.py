"""Cutting the queries into strips, each with the keys that it can reach.

Shapes are static, but how far a query reaches may depend on data, as it does with packed
documents. So a call gets a few partitions, the narrowest first, and picks one at run time.
"""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.masks import Causal, Documents, Padding, Window
from keras_attention.core.masks.analysis import conjuncts, window_sides
from keras_attention.core.paths import sizes
from keras_attention.core.paths.tiling import Tiling
from keras_attention.core.scope import Scope

STRIP_COUNT = 8  # Each strip is compiled apart. Narrow ones come in up to twice this number.
GUESSES = (2, 8)  # Reaches to try under a mask that does not state its own, in blocks.


class Strip(NamedTuple):
    queries: range
    keys: range

    def of(self, x: Tensor) -> Tensor:
        """This strip's part of `x`, which broadcasts to `[B,N,F,T]`."""
        rows, columns = (
            slice(None) if size == 1 else slice(part.start, part.stop)
            for size, part in zip(x.shape[2:], self, strict=True)
        )
        return x[:, :, rows, columns]


Partition = tuple[Strip, ...]


class Reach(NamedTuple):
    """How many slots before and after its own a query may see; None for all."""

    left: int | None
    right: int | None


def candidates(scope: Scope, query_count: int, key_count: int) -> tuple[Partition, ...]:
    """The partitions, of which the last is sure to hold every pair that the mask allows."""
    partitions = [_partition(reach, query_count, key_count) for reach in _reaches(scope)]
    kept = [partitions.pop()]
    for partition in reversed(partitions):  # Each costs compile time, so it has to save much.
        if _area(partition) <= 0.75 * _area(kept[0]):
            kept.insert(0, partition)
    return tuple(kept)


def _reaches(scope: Scope) -> list[Reach]:
    parts = conjuncts(scope.mask)
    left, right = window_sides(scope.mask)
    is_causal = any(type(part) in (Causal, Window) and part.is_causal for part in parts)
    # A subclass of these still moves the positions, but may let a query see what they would hide.
    moving = Padding, Documents
    has_subclass = any(isinstance(part, moving) and type(part) not in moving for part in parts)
    if has_subclass or scope.positions is not None or not scope.queries_are_keys:
        sure = Reach(None, None)
    elif scope.counts_slots:
        sure = Reach(left, 0 if is_causal else right)
    else:  # Padding and documents keep the order of positions, but may lie between neighbours.
        sure = Reach(None, 0 if is_causal else None)

    right = 0 if any(part.is_causal for part in parts) else right
    if left is not None or all(type(part) in (Causal, Padding) for part in parts):
        return [Reach(left, right), sure]
    sides = [blocks * sizes.BLOCK for blocks in GUESSES]
    guesses = [Reach(side, side if right is None else right) for side in sides]
    if sure.right is None and right is not None:  # Three partitions at most.
        guesses[-1] = Reach(None, right)
    return [*guesses, sure]


def _partition(reach: Reach, query_count: int, key_count: int) -> Partition:
    height, width = sizes.in_blocks(query_count), sizes.in_blocks(key_count)
    size = sizes.in_blocks(-(-height // (2 * STRIP_COUNT)))
    is_narrow = None not in reach and sum(reach) < key_count // 2  # type: ignore[arg-type]
    # A strip of one block would cost as much to compile as any other, and save little.
    size = max(size, 2 * sizes.BLOCK) if is_narrow else 2 * size
    offset = key_count - query_count  # The queries are the last of the keys.
    strips = []
    for start in range(0, height, size):
        stop = min(start + size, height)
        first = 0 if reach.left is None else start + offset - reach.left
        last = width if reach.right is None else min(stop, query_count) + offset + reach.right
        first = min(max(first, 0) // sizes.BLOCK * sizes.BLOCK, width - sizes.BLOCK)
        last = min(sizes.in_blocks(max(last, first + 1)), width)
        strips.append(Strip(range(start, stop), range(first, last)))
    return tuple(strips)


def _area(partition: Partition) -> int:
    return sum(len(strip.queries) * len(strip.keys) for strip in partition)


def first_that_fits(partitions: tuple[Partition, ...], tiling: Tiling) -> Tensor:
    """The index of the first partition that holds every allowed pair, by the mask itself."""
    assert tiling.mask is not None
    shape = tiling.queries.count, tiling.keys.count
    rows: list[Tensor] = []  # For each block of queries, the blocks of keys that it sees.
    for strip in partitions[-1]:
        operands = [strip.of(x) for x in keras.tree.flatten(tiling.operands)]
        operands = backend.after([x[None, None] for x in rows[-1:]], operands)
        allowed = tiling.mask.allows(*keras.tree.pack_sequence_as(tiling.operands, operands))
        allowed = ops.broadcast_to(ops.any(allowed, axis=(0, 1)), tuple(map(len, strip)))
        blocks = -1, sizes.BLOCK, len(strip.keys) // sizes.BLOCK, sizes.BLOCK
        seen = ops.cast(ops.any(ops.reshape(allowed, blocks), (1, 3)), "float32")
        before, after = strip.keys.start // sizes.BLOCK, shape[1] - strip.keys.stop // sizes.BLOCK
        rows.append(ops.pad(seen, [[0, 0], [before, after]]))

    outside = np.ones((len(partitions), *shape), "float32")
    for index, partition in enumerate(partitions):
        for strip in partition:
            down, across = (slice(x.start // sizes.BLOCK, x.stop // sizes.BLOCK) for x in strip)
            outside[index, down, across] = 0
    missed = ops.sum(ops.concatenate(rows) * ops.convert_to_tensor(outside), axis=(1, 2))
    return ops.cast(backend.argmax(ops.cast(ops.equal(missed, 0), "float32")), "int32")
