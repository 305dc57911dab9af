"""The forward and the backward pass of the tiled path.

The forward pass keeps a running maximum, total and context for each query (online softmax), and
the backward pass works each tile's weights out again (https://arxiv.org/abs/2205.14135). Both are
loops in the graph, so the program does not grow with the length. In the shapes, I and J count the
tiles of queries and keys, and f and t are their sizes. A strip is a row or a column of tiles.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core import dropout
from keras_attention.core.grouped_heads import grouped, stack_groups
from keras_attention.core.paths import tile_grid
from keras_attention.core.paths.rules import Rules
from keras_attention.core.scores import Dot
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import fill

_Visit = Callable[[Tensor, Any, bool], Any]


class Passes:
    """The two passes over tensors that are cut into tiles.

    Args:
        inputs: those with gradients. The query `[I,B,N,f,H]`, the key `[J,B,K,t,H]`, the value
            `[J,B,K,t,V]`, the score's weights, the position bias's table, the bias, and the sink.
        constants: the operands of the "mask", the "positions" and dropout's "hashes", and under a
            mask the `tile_grid.Schedule` "by_queries" and "by_keys".
    """

    loops: Any = backend  # Its `loop`, and its buffers of tiles.

    def __init__(self, rules: Rules, inputs: list[Tensor], constants: dict[str, Any]) -> None:
        self.rules, self.constants = rules, constants
        self.query, self.key, self.value, *self.tables = inputs
        self.sinks = [self.tables.pop()] if rules.has_sink else []
        self.bias = self.tables.pop() if rules.has_bias else None
        self.group_count, self.dtype = self.key.shape[2], dtype_of(self.query)

    def forward(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        visit_strip = self._visitor(by_keys=False)
        count, *rows = ops.shape(self.query)[:-1]
        dtype = self.dtype
        shapes = [(count, *rows, size) for size in (self.value.shape[-1], 1, 1)]

        def strip(row: Tensor, results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            query = self.query[row]

            def visit(column: Tensor, state: tuple[Tensor, ...], masked: bool) -> Any:
                context, total, old_peak = state
                scores = self._scores(row, column, query, self.key[column], *self.tables)
                scores = self._bias_and_mask(scores, row, column, masked)
                peak = ops.maximum(old_peak, ops.amax(scores, axis=-1, keepdims=True))
                weights, decay = ops.exp(scores - peak), ops.exp(old_peak - peak)
                total = total * decay + ops.sum(weights, axis=-1, keepdims=True)
                (weights,) = self._drop(row, column, weights)
                return context * decay + self._times(weights, self.value[column]), total, peak

            start = running_start(query, self.value.shape[-1], self.sinks)
            context, total, peak = visit_strip(row, visit, start)
            scale = 1 / fill(ops.not_equal(total, 0), total, float("inf"))
            done = context * (scale / (1 - self.rules.dropout)), scale, peak
            return tuple(self.loops.add_tile(x, row, y) for x, y in zip(results, done, strict=True))

        buffers = tuple(self.loops.zero_tiles(shape, dtype) for shape in shapes)
        saved = self._read(self.loops.loop(0, count, strip, buffers), shapes)
        return saved[0], saved

    def backward(self, saved: tuple[Tensor, ...], upstream: Tensor) -> list[Tensor]:
        visit_strip = self._visitor(by_keys=True)
        # A weight is exp(score - peak) * scale. The two are saved apart, since in the usual
        # peak - log(scale) a huge peak would round the scale away.
        context, scale, peak = saved
        # The softmax's gradient subtracts each row's weighted mean of the weights' gradients.
        row_mean = ops.sum(upstream * context, axis=-1, keepdims=True) * scale
        # A sink is a key whose value is zero.
        d_sinks = [-ops.sum(ops.exp(x - peak) * row_mean, (0, 1, 3)) for x in self.sinks]
        d_sinks = [ops.reshape(x, (1, -1, 1, 1)) for x in d_sinks]
        upstream = upstream * (scale / (1 - self.rules.dropout))

        def strip(column: Tensor, results: tuple[Any, ...]) -> tuple[Any, ...]:
            key, value = self.key[column], self.value[column]

            def visit(row: Tensor, state: tuple[Any, ...], masked: bool) -> Any:
                d_key, d_value, (d_query, d_tables, d_bias) = state
                scores, pull_back = self._scores_and_pull_back(row, column, key)
                weights = ops.exp(self._bias_and_mask(scores, row, column, masked) - peak[row])
                d_context = upstream[row]
                d_weights = self._times(d_context, value, transpose_b=True)
                kept, d_weights = self._drop(row, column, weights, d_weights)
                d_scores = weights * (d_weights - row_mean[row])
                to_query, to_key, *to_tables = pull_back(d_scores)
                to_value = self._onto_keys(kept, d_context)
                shared = (
                    self.loops.add_tile(d_query, row, to_query),
                    [x + y for x, y in zip(d_tables, to_tables, strict=True)],
                    [self._add_to_bias(x, row, column, d_scores) for x in d_bias],
                )
                return d_key + to_key, d_value + to_value, shared

            start = ops.zeros_like(_flip(key)), ops.zeros_like(_flip(value)), results[2]
            d_key, d_value, shared = visit_strip(column, visit, start)
            return (
                self.loops.add_tile(results[0], column, _flip(d_key)),
                self.loops.add_tile(results[1], column, _flip(d_value)),
                shared,
            )

        biases = [] if self.bias is None else [self.bias]
        shapes = [*map(ops.shape, (self.query, self.key, self.value)), *map(_flat_shape, biases)]
        d_query, d_key, d_value, *d_bias = (self.loops.zero_tiles(s, self.dtype) for s in shapes)
        start = d_key, d_value, (d_query, [ops.zeros_like(x) for x in self.tables], d_bias)
        d_key, d_value, (d_query, d_tables, d_bias) = self.loops.loop(0, shapes[1][0], strip, start)
        gradients = self._read([d_query, d_key, d_value, *d_bias], shapes)
        d_bias = [ops.reshape(x, ops.shape(self.bias)) for x in gradients[3:]]
        return [*gradients[:3], *d_tables, *d_bias, *d_sinks]

    def _read(self, buffers: Sequence[Tensor], shapes: Sequence[Any]) -> tuple[Tensor, ...]:
        pairs = zip(buffers, shapes, strict=True)
        return tuple(self.loops.read_tiles(x, shape, self.dtype) for x, shape in pairs)

    def _visitor(self, by_keys: bool) -> Callable[[Tensor, _Visit, Any], Any]:
        """A function that folds `visit(tile, state, masked)` over the tiles that a strip needs."""
        if self.rules.mask is None:
            count = ops.shape(self.query if by_keys else self.key)[0]
            return lambda _, visit, state: backend.loop(
                0, count, lambda tile, state: visit(tile, state, False), state
            )
        plan = self.constants["by_keys" if by_keys else "by_queries"]

        def visit_strip(strip: Tensor, visit: _Visit, state: Any) -> Any:
            order, clear, needed = (x[strip] for x in plan)

            # The order goes round with the state. TensorFlow's XLA makes a constant of an index
            # that a loop only reads, and of all that it comes from: it would compile for each mask.
            def turn(carried: Any, masked: bool) -> Any:
                order, state = carried
                return ops.roll(order, -1, axis=0), visit(order[0], state, masked)

            carried = backend.loop(0, clear, lambda _, x: turn(x, False), (order, state))
            return backend.loop(clear, needed, lambda _, x: turn(x, True), carried)[1]

        return visit_strip

    def _operands(self, name: str, row: Tensor, column: Tensor) -> Any:
        operands = self.constants.get(name, ())
        return keras.tree.map_structure(lambda x: tile_grid.operand_tile(x, row, column), operands)

    def _scores(
        self, row: Tensor, column: Tensor, query: Tensor, key: Tensor, *tables: Tensor
    ) -> Tensor:
        return self.rules.scores(query, key, tables, self._operands("positions", row, column))

    def _scores_and_pull_back(
        self, row: Tensor, column: Tensor, key: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
        """Scores, and a function from their gradient to the query's, flipped key's and tables'."""
        query, score = self.query[row], self.rules.score
        if type(score) is Dot and score.soft_cap is None and not self.tables:
            scores = self._scores(row, column, query, key)
            return scores, lambda d: (self._times(d, key), self._onto_keys(d, query))
        scores, pull_back = backend.vjp(
            lambda *inputs: self._scores(row, column, *inputs), [query, key, *self.tables]
        )

        def flipped(d_scores: Tensor) -> Sequence[Tensor]:
            to_query, to_key, *to_tables = pull_back(d_scores)
            return to_query, _flip(to_key), *to_tables

        return scores, flipped

    def _bias_and_mask(self, scores: Tensor, row: Tensor, column: Tensor, masked: bool) -> Tensor:
        if self.bias is not None:
            scores = scores + tile_grid.operand_tile(self.bias, row, column)
        if masked and self.rules.mask is not None:
            allowed = self.rules.mask.allows(*self._operands("mask", row, column))
            scores = fill(allowed, scores, float("-inf"))
        return scores

    def _add_to_bias(self, buffer: Tensor, row: Tensor, column: Tensor, d_scores: Tensor) -> Tensor:
        """Add one tile's gradient, summed over the axes along which the bias was broadcast."""
        tile = tile_grid.operand_tile(self.bias, row, column)
        _, pull_back = backend.vjp(lambda x: x + d_scores, [tile])
        row, column = tile_grid.operand_index(self.bias, row, column)
        index = row * ops.shape(self.bias)[1] + column
        return self.loops.add_tile(buffer, index, *pull_back(d_scores))

    def _drop(self, row: Tensor, column: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        if not self.rules.dropout:
            return tensors
        rows, columns = self._operands("hashes", row, column)
        keep = dropout.kept(rows, columns, self.rules.dropout)
        return tuple(fill(keep, x) for x in tensors)

    def _times(self, x: Tensor, value: Tensor, transpose_b: bool = False) -> Tensor:
        return grouped(lambda rows: self._matmul(rows, value, transpose_b), x, self.group_count)

    def _matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        if self.rules.product_dtype is None:
            return backend.matmul(a, b, transpose_b=transpose_b)
        return backend.wide_matmul(a, b, self.rules.product_dtype, transpose_b)

    def _onto_keys(self, pairs: Tensor, x: Tensor) -> Tensor:
        """`[B,N,f,t]` and `[B,N,f,H]`, summed over the queries, to `[B,K,H,t]`.

        It is flipped because XLA's fast CPU kernel does not take a transposed left factor, and `x`
        is the smaller one to copy.
        """
        pairs, x = (stack_groups(y, self.group_count) for y in (pairs, x))
        return self._matmul(_flip(x), pairs)


def running_start(
    query: Tensor, value_size: int, sinks: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted values, the weights' total and the highest score, before any key."""
    # Shaped after the query: XLA may not see that sizes from outside a loop are constant.
    zeros = ops.zeros_like(query[..., :1])
    dtype = dtype_of(zeros)
    # A finite peak keeps -inf - -inf, which is NaN, out of rows without keys.
    total, peak = zeros, zeros + float(np.finfo(dtype).min)
    for sink in sinks:
        peak = ops.maximum(peak, sink)
        total = ops.exp(sink - peak)
    return zeros + ops.zeros((value_size,), dtype), total, peak


def _flip(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, 1, 3, 2))


def _flat_shape(bias: Tensor) -> tuple[Tensor, ...]:
    rows, columns, *rest = ops.shape(bias)
    return rows * columns, *rest
