"""The tiled path: exact attention in memory that is linear in the lengths."""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.mask_analysis import window_sides
from keras_attention.core.masks import Mask
from keras_attention.core.paths import rules, sizes, tile_grid
from keras_attention.core.paths.one_tile import LoopingIfNeeded
from keras_attention.core.paths.tile_passes import Passes
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import widen

TILE_SIZE = 256  # Measured with `python -m benchmarks.attention --only crossover`.
ACCELERATOR_TILE_SIZE = 1024  # Each turn of a loop waits for the host, so it has to do much.


def objection(call: AttentionCall) -> str | None:
    """None: this path takes every call of ordinary sizes."""
    return None


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    scope, limits = call.scope, _tile_limits(call)
    grid = scope.shared("tile grid", lambda: _Grid.of(call, *limits), given=limits)
    inputs = [
        grid.queries.split((call.narrow_score or call.score).prepare(widen(call.query))),
        grid.keys.split(widen(call.by_token(call.key))),
        grid.keys.split(widen(call.by_token(call.value))),
        *call.score_weights(),
    ]
    constants = dict(grid.constants)
    if call.position_bias:
        inputs.append(call.widened(call.position_bias.table))
        constants["positions"] = scope.shared(
            "tiled positions",
            lambda: grid.split(call.position_operands()),
            given=(limits, call.position_kind),
        )
    if scope.bias is not None:
        inputs.append(scope.shared("tiled bias", lambda: grid.split(scope.bias), given=limits))
    inputs += call.sinks()
    if call.dropout:
        constants["hashes"] = grid.split(call.draw_hashes())
    kind = LoopingIfNeeded if call.on_accelerator and None in call.static_lengths else Passes
    result = backend.with_gradient(*rules.passes_for(call, grid.mask, kind), inputs, constants)
    return ops.cast(grid.queries.join(result), dtype_of(call.value))


def _tile_limits(call: AttentionCall) -> tuple[int, int]:
    """The most queries and keys in a tile."""
    size = ACCELERATOR_TILE_SIZE if call.on_accelerator else TILE_SIZE
    left, right = window_sides(call.scope.mask)
    # Full tiles would lie half outside a narrow window.
    side = size // 2 if left is not None and right is not None and left + right <= size else size
    width = call.score.width(call.query.shape[-1])
    rows = max(int(size / width**0.5), 1)  # A wide score gets fewer pairs in a tile.
    return min(rows, side), min(2 * rows, side)


class _Grid(NamedTuple):
    """How a scope's pairs are cut into tiles, and which of the tiles its mask leaves to visit."""

    queries: tile_grid.Axis
    keys: tile_grid.Axis
    mask: Mask | None
    constants: dict[str, Any]

    @classmethod
    def of(cls, call: AttentionCall, query_limit: int, key_limit: int) -> "_Grid":
        unit = sizes.BLOCK if call.on_accelerator and query_limit >= sizes.BLOCK else 1
        queries = tile_grid.Axis.cut(call.scope.source_length, query_limit, unit)
        keys = tile_grid.Axis.cut(call.scope.target_length, key_limit, unit)
        mask, operands = tile_grid.hiding_the_filling(call.scope, keys)
        grid = cls(queries, keys, mask, {})
        if mask is None:
            return grid
        operands = grid.split(operands)
        kinds = tile_grid.classify(mask, operands, queries, keys)
        by_queries, by_keys = tile_grid.schedule(kinds), tile_grid.schedule(ops.transpose(kinds))
        return grid._replace(
            constants={"mask": operands, "by_queries": by_queries, "by_keys": by_keys}
        )

    def split(self, operands: Any) -> Any:
        """Each tensor of a nest, which broadcasts to `[B,N,F,T]`, cut into tiles."""
        return keras.tree.map_structure(
            lambda x: tile_grid.split_operand(x, self.queries, self.keys), operands
        )
