"""The tiled path: exact attention in memory that is linear in the lengths."""

from typing import Any, NamedTuple

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks.analysis import window_sides
from keras_attention.core.paths import sizes
from keras_attention.core.paths.passes import run
from keras_attention.core.paths.tiled.loops import TilePasses, schedule
from keras_attention.core.paths.tiling import Axis, Tiling
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import widen

TILE_SIZE = 256  # Measured with `python -m benchmarks.attention --only crossover`.
ACCELERATOR_TILE_SIZE = 1024  # Each iteration waits for the host, so it has to do much.


def objection(call: AttentionCall) -> str | None:
    """None: this path takes every call of ordinary sizes."""
    return None


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    scope, limits = call.scope, TileLimits.of(call)

    def new_tiling() -> tuple[Tiling, dict[str, Any]]:
        tiling = Tiling.of(scope, *limits.axes(scope.source_length, scope.target_length))
        return tiling, schedules(tiling)

    tiling, constants = scope.shared("tiling", new_tiling, given=limits)
    query = tiling.queries.split((call.narrow_score or call.score).prepare(widen(call.query)))
    heads = query, *(tiling.keys.split(widen(call.by_token(x))) for x in (call.key, call.value))
    result = run(call, tiling.mask, (TilePasses,), heads, constants, tiling.split, limits)
    return ops.cast(tiling.queries.join(result), dtype_of(call.value))


class TileLimits(NamedTuple):
    """The most queries and keys in a tile, and the unit to which its sides are rounded up."""

    queries: int
    keys: int
    unit: int

    @classmethod
    def of(cls, call: AttentionCall) -> "TileLimits":
        size = ACCELERATOR_TILE_SIZE if call.on_accelerator else TILE_SIZE
        left, right = window_sides(call.scope.mask)
        # Full tiles would lie half outside a narrow window.
        is_narrow = left is not None and right is not None and left + right <= size
        side = size // 2 if is_narrow else size
        width = call.score.width(call.query.shape[-1])
        rows = max(int(size / width**0.5), 1)  # A wide score gets fewer pairs in a tile.
        in_blocks = call.on_accelerator and min(rows, side) >= sizes.BLOCK
        return cls(min(rows, side), min(2 * rows, side), sizes.BLOCK if in_blocks else 1)

    def axes(self, source_length: Tensor, target_length: Tensor) -> tuple[Axis, Axis]:
        queries = Axis.cut(source_length, self.queries, self.unit)
        return queries, Axis.cut(target_length, self.keys, self.unit)


def schedules(tiling: Tiling) -> dict[str, Any]:
    """The constants that tell the passes which tiles to visit, and the mask on each."""
    if tiling.mask is None:
        return {}
    operands = tiling.split(tiling.operands)
    kinds = tiling.classify(operands)
    by_queries, by_keys = schedule(kinds), schedule(ops.transpose(kinds))
    return {"mask": operands, "by_queries": by_queries, "by_keys": by_keys}
