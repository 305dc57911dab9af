"""The tiled path: exact attention in memory that is linear in the lengths."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.mask_analysis import window_width
from keras_attention.core.masks import Mask, Pairs
from keras_attention.core.paths import sizes, tile_grid
from keras_attention.core.paths.tile_passes import Passes
from keras_attention.core.paths.tile_rules import Rules
from keras_attention.core.scope import Scope
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import both, indices, widen

TILE_SIZE = 256  # Measured with `python -m benchmarks.attention --only crossover`.


def objection(call: AttentionCall) -> str | None:
    return sizes.size_objection(call)


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    scope, limits = call.scope, _tile_limits(call)
    grid = scope.shared("tile grid", lambda: _Grid.of(scope, *limits), given=limits)
    inputs = [
        grid.queries.split(call.score.prepare(widen(call.query))),
        grid.keys.split(widen(call.by_token(call.key))),
        grid.keys.split(widen(call.by_token(call.value))),
        *call.score_weights(),
    ]
    constants = dict(grid.constants)
    if call.position_bias:
        inputs.append(call.widened(call.position_bias.table))
        constants["positions"] = scope.shared(
            "tiled positions", lambda: grid.split(call.position_operands()), given=limits
        )
    if scope.bias is not None:
        inputs.append(scope.shared("tiled bias", lambda: grid.split(scope.bias), given=limits))
    if call.dropout:
        constants["hashes"] = grid.split(call.draw_hashes())
    result = backend.with_gradient(*_passes(call, grid.mask), inputs, constants)
    return ops.cast(grid.queries.join(result), dtype_of(call.value))


def _tile_limits(call: AttentionCall) -> tuple[int, int]:
    """The most queries and keys in a tile."""
    # Full tiles would lie half outside a narrow window.
    side = TILE_SIZE // 2 if window_width(call.scope.mask) <= TILE_SIZE + 1 else TILE_SIZE
    width = call.score.width(call.query.shape[-1])
    rows = max(int(TILE_SIZE / width**0.5), 1)  # A wide score gets fewer pairs in a tile.
    return min(rows, side), min(2 * rows, side)


class _Grid(NamedTuple):
    """How a scope's pairs are cut into tiles, and which of the tiles its mask leaves to visit."""

    queries: tile_grid.Axis
    keys: tile_grid.Axis
    mask: Mask | None
    constants: dict[str, Any]

    @classmethod
    def of(cls, scope: Scope, query_limit: int, key_limit: int) -> "_Grid":
        queries = tile_grid.Axis.cut(scope.source_length, query_limit)
        keys = tile_grid.Axis.cut(scope.target_length, key_limit)
        mask, operands = scope.mask, scope.mask_operands
        if not keys.is_exact:  # Hide the zeros that fill up the last tile.
            is_key = indices(keys.count * keys.size) < keys.length
            inside = Pairs(ops.reshape(is_key, (1, 1, 1, -1)))
            own = inside.operands(scope)
            mask, operands = both(mask, inside), own if mask is None else (operands, own)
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


def _passes(call: AttentionCall, mask: Mask | None) -> tuple[Callable[..., Any], ...]:
    """The forward and the backward pass. Tracing their loops is slow, so layers share them."""
    rules = Rules.of(call, mask)
    if rules.are_ours:
        return _lasting_passes(rules)
    return call.scope.shared("tile passes", lambda: _new_passes(rules), given=rules)


def _new_passes(rules: Rules) -> tuple[Callable[..., Any], ...]:
    def forward(inputs: list[Tensor], constants: Any) -> Any:
        return Passes(rules, inputs, constants).forward()

    def backward(inputs: list[Tensor], constants: Any, saved: Any, upstream: Tensor) -> Any:
        return Passes(rules, inputs, constants).backward(saved, upstream)

    return backend.traced_once(forward), backend.traced_once(backward)


_lasting_passes = functools.lru_cache(maxsize=64)(_new_passes)
