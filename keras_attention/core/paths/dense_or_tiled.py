"""For lengths that are unknown when tracing: all scores at once if they turn out short, else tiles.

Both branches are inside the two passes, which are traced once for all layers. XLA knows the
lengths, and keeps only one branch.
"""

import dataclasses
from typing import Any

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.paths import sizes, tiled
from keras_attention.core.paths.dense_passes import DensePasses
from keras_attention.core.paths.passes import PassConfig, run
from keras_attention.core.paths.tiled.loops import TilePasses
from keras_attention.core.paths.tiling import Tiling
from keras_attention.support.tensors import swap_heads, wide_dtype, widen


def objection(call: AttentionCall) -> str | None:
    return None if None in call.static_lengths else "the lengths are known"


def context(call: AttentionCall) -> Tensor:
    """`[B,F,N,V]`."""
    scope = call.scope
    heads = swap_heads(call.query), call.by_head(call.key), call.by_head(call.value)
    constants = {} if scope.mask is None else {"mask": scope.mask_operands}
    passes = _Passes, sizes.DenseLimit.of(call), tiled.TileLimits.of(call)
    return swap_heads(run(call, scope.mask, passes, heads, constants, lambda x: x, "whole"))


class _Passes:
    """The passes over the query `[B,N,F,H]`, the key `[B,K,T,H]` and the value.

    The two branches must give tensors of equal shapes, so each gives zeros for what the other
    saves. Those for the dense branch have no rows if the input is long.
    """

    def __init__(
        self,
        limit: sizes.DenseLimit,
        tile_limits: tiled.TileLimits,
        config: PassConfig,
        inputs: list[Tensor],
        constants: dict[str, Any],
    ) -> None:
        self.limit, self.tile_limits, self.inputs = limit, tile_limits, inputs
        self.dense = DensePasses(config, inputs, constants)

    def _lengths(self) -> list[Tensor]:
        return [ops.shape(x)[2] for x in self.inputs[:2]]

    def _saved_rows(self) -> Tensor:
        return ops.shape(self.inputs[0])[0] * ops.cast(self._is_short(), "int32")

    def _is_short(self) -> Tensor:
        return self.limit.admits_at_run_time(*self._lengths())

    def forward(self) -> tuple[Tensor, Any]:
        saved = ops.cond(self._is_short(), self._dense_forward, self._tiled_forward)
        saved[0].set_shape((*self.inputs[0].shape[:3], self.inputs[2].shape[3]))
        return saved[0], saved

    def backward(self, saved: Any, upstream: Tensor) -> list[Tensor]:
        context, weights, statistics = saved
        return ops.cond(
            self._is_short(),
            lambda: self._dense_backward(context, weights, upstream),
            lambda: self._tiled_backward(context, statistics, upstream),
        )

    def _dense_forward(self) -> Any:
        context, saved = self.dense.forward()
        queries, _ = self.tile_limits.axes(*self._lengths())
        shape = queries.count, *ops.shape(context)[:2], queries.size, 1
        statistics = [ops.zeros(shape, wide_dtype(self.dense.dtype))] * 2
        rows = self._saved_rows()
        return context, {name: x[:rows] for name, x in saved.items()}, statistics

    def _dense_backward(self, context: Tensor, weights: Any, upstream: Tensor) -> list[Tensor]:
        # No row is missing when this runs, but XLA checks a branch's shapes before it drops it.
        missing = [[0, ops.shape(context)[0] - self._saved_rows()], *[[0, 0]] * 3]
        weights = {name: ops.pad(x, missing) for name, x in weights.items()}
        return self.dense.backward(weights, context, upstream)

    def _tiled_forward(self) -> Any:
        tiling, arguments = self._tiling()
        _, (context, *statistics) = TilePasses(
            *arguments(self._tiles(tiling, *self.inputs))
        ).forward()
        rows, (height, width) = self._saved_rows(), self._lengths()
        weights = {
            name: ops.zeros(
                (rows, self.inputs[0].shape[1], height, width if has_keys else 1), dtype
            )
            for name, (has_keys, dtype) in self.dense.saved_layout().items()
        }
        context = swap_heads(tiling.queries.join(context))
        return ops.cast(context, self.dense.dtype), weights, statistics

    def _tiled_backward(self, context: Tensor, statistics: Any, upstream: Tensor) -> list[Tensor]:
        tiling, arguments = self._tiling()
        tiles, pull_back = backend.vjp(lambda *x: self._tiles(tiling, *x), self.inputs)
        context, upstream = (
            tiling.queries.split(swap_heads(widen(x))) for x in (context, upstream)
        )
        gradients = TilePasses(*arguments(tiles)).backward((context, *statistics), upstream)
        return list(pull_back(gradients))

    def _tiling(self) -> tuple[Tiling, Any]:
        config, given = self.dense.config, self.dense.constants
        axes = self.tile_limits.axes(*self._lengths())
        tiling = Tiling.over(config.mask, given.get("mask", ()), *axes)
        constants = {name: tiling.split(x) for name, x in given.items() if name != "mask"}
        constants |= tiled.schedules(tiling)
        config = dataclasses.replace(config, mask=tiling.mask)
        return tiling, lambda tiles: (config, tiles, constants)

    def _tiles(
        self, tiling: Tiling, query: Tensor, key: Tensor, value: Tensor, *others: Tensor
    ) -> list[Tensor]:
        """The inputs as `TilePasses` takes them."""
        query = tiling.queries.split(self.dense.config.score.prepare(swap_heads(widen(query))))
        key, value = (tiling.keys.split(swap_heads(widen(x))) for x in (key, value))
        bias_index = len(self.dense.tables) if self.dense.biases else None
        rest = (tiling.split(x) if i == bias_index else x for i, x in enumerate(others))
        return [query, key, value, *rest]
