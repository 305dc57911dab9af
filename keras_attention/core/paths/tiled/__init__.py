"""The tiled path: exact attention in memory that is linear in the lengths."""

from typing import Any

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks.analysis import window_sides
from keras_attention.core.paths import sizes
from keras_attention.core.paths.passes import run
from keras_attention.core.paths.tiled.loops import TilePasses, schedule
from keras_attention.core.paths.tiled.single_tile import LoopingIfNeeded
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
    limits = _tile_limits(call)
    tiling, constants = call.scope.shared("tiling", lambda: _tiling(call, *limits), given=limits)
    query = tiling.queries.split((call.narrow_score or call.score).prepare(widen(call.query)))
    heads = query, *(tiling.keys.split(widen(call.by_token(x))) for x in (call.key, call.value))
    kind = LoopingIfNeeded if call.on_accelerator and None in call.static_lengths else TilePasses
    result = run(call, tiling.mask, (kind,), heads, constants, tiling.split, limits)
    return ops.cast(tiling.queries.join(result), dtype_of(call.value))


def _tile_limits(call: AttentionCall) -> tuple[int, int]:
    """The most queries and keys in a tile."""
    size = ACCELERATOR_TILE_SIZE if call.on_accelerator else TILE_SIZE
    left, right = window_sides(call.scope.mask)
    # Full tiles would lie half outside a narrow window.
    side = size // 2 if left is not None and right is not None and left + right <= size else size
    width = call.score.width(call.query.shape[-1])
    rows = max(int(size / width**0.5), 1)  # A wide score gets fewer pairs in a tile.
    return min(rows, side), min(2 * rows, side)


def _tiling(call: AttentionCall, query_limit: int, key_limit: int) -> tuple[Tiling, dict[str, Any]]:
    """The tiling, and the constants that tell the passes which tiles to visit."""
    unit = sizes.BLOCK if call.on_accelerator and query_limit >= sizes.BLOCK else 1
    queries = Axis.cut(call.scope.source_length, query_limit, unit)
    tiling = Tiling.of(call.scope, queries, Axis.cut(call.scope.target_length, key_limit, unit))
    if tiling.mask is None:
        return tiling, {}
    operands = tiling.split(tiling.operands)
    kinds = tiling.classify(operands)
    by_queries, by_keys = schedule(kinds), schedule(ops.transpose(kinds))
    return tiling, {"mask": operands, "by_queries": by_queries, "by_keys": by_keys}
