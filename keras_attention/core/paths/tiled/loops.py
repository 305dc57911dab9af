"""The forward and the backward pass of the tiled path.

The forward pass is an online softmax, and the backward pass recomputes each tile's weights
(https://arxiv.org/abs/2205.14135). Both are loops in the graph, so the program does not grow with
the length. In the shapes, I and J count the tiles of queries and keys, and f and t are their sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.grouped_heads import grouped, stack_groups
from keras_attention.core.paths.online_softmax import OnlineSoftmax
from keras_attention.core.paths.passes import Passes
from keras_attention.core.scores import Dot
from keras_attention.support.tensors import fill

_Visit = Callable[[Tensor, Any, bool], Any]


def schedule(kinds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of `Tiling.classify`'s table or of its transpose: the tiles to visit.

    Returns:
        The tiles in order: those that need no mask, those that do, and the skipped. Then how many
        need no mask, and how many are visited.
    """
    clear, visited = (ops.sum(ops.cast(kinds < limit, "int32"), axis=1) for limit in (1, 2))
    return ops.cast(ops.argsort(kinds, axis=1), "int32"), clear, visited


class TilePasses(Passes):
    """The two passes over the query `[I,B,N,f,H]`, the key `[J,B,K,t,H]` and the value.

    Under a mask, the constants hold a `schedule` "by_queries" and one "by_keys".
    """

    def forward(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        fold_tiles = self._visitor(by_keys=False)
        count, *rows = ops.shape(self.query)[:-1]
        shapes = [(count, *rows, size) for size in (self.value.shape[-1], 1, 1)]

        def query_tile(row: Tensor, results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            query = self.query[row]

            def visit(column: Tensor, state: OnlineSoftmax, masked: bool) -> OnlineSoftmax:
                scores = self._scores(row, column, query, self.key[column], *self.tables)
                hashes, value = self._operands("hashes", row, column), self.value[column]
                scores = self._bias_and_mask(scores, row, column, masked)
                return state.add(scores, lambda x: self._times(self._dropped(hashes, x)[0], value))

            start = OnlineSoftmax.start(query, self.value.shape[-1], self.sinks)
            context, total, maximum = fold_tiles(row, visit, start)
            scale = 1 / fill(ops.not_equal(total, 0), total, float("inf"))
            done = context * (scale / (1 - self.config.dropout)), scale, maximum
            return tuple(backend.add_tile(x, row, y) for x, y in zip(results, done, strict=True))

        buffers = tuple(backend.zero_tiles(shape, self.dtype) for shape in shapes)
        saved = self._read(backend.loop(0, count, query_tile, buffers), shapes)
        return saved[0], saved

    def backward(self, saved: tuple[Tensor, ...], upstream: Tensor) -> list[Tensor]:
        fold_tiles = self._visitor(by_keys=True)
        # A weight is exp(score - maximum) * scale. The two are saved apart, since in the usual
        # maximum - log(scale) a huge maximum would round the scale away.
        context, scale, maximum = saved
        # The softmax's gradient subtracts each row's weighted mean of the weights' gradients.
        row_mean = ops.sum(upstream * context, axis=-1, keepdims=True) * scale
        # A sink is a key whose value is zero.
        d_sinks = [-ops.sum(ops.exp(x - maximum) * row_mean, (0, 1, 3)) for x in self.sinks]
        d_sinks = [ops.reshape(x, (1, -1, 1, 1)) for x in d_sinks]
        upstream = upstream * (scale / (1 - self.config.dropout))

        def key_tile(column: Tensor, results: tuple[Any, ...]) -> tuple[Any, ...]:
            key, value = self.key[column], self.value[column]

            def visit(row: Tensor, state: tuple[Any, ...], masked: bool) -> Any:
                d_key, d_value, (d_query, d_tables, d_bias) = state
                scores, pull_back = self._scores_and_pull_back(row, column, key)
                weights = ops.exp(self._bias_and_mask(scores, row, column, masked) - maximum[row])
                d_context = upstream[row]
                d_weights = self._times(d_context, value, transpose_b=True)
                hashes = self._operands("hashes", row, column)
                kept, d_weights = self._dropped(hashes, weights, d_weights)
                d_scores = weights * (d_weights - row_mean[row])
                to_query, to_key, *to_tables = pull_back(d_scores)
                to_value = self._onto_keys(kept, d_context)
                shared = (
                    backend.add_tile(d_query, row, to_query),
                    [x + y for x, y in zip(d_tables, to_tables, strict=True)],
                    [self._add_to_bias(x, row, column, d_scores) for x in d_bias],
                )
                return d_key + to_key, d_value + to_value, shared

            start = ops.zeros_like(_flip(key)), ops.zeros_like(_flip(value)), results[2]
            d_key, d_value, shared = fold_tiles(column, visit, start)
            d_key = backend.add_tile(results[0], column, _flip(d_key))
            return d_key, backend.add_tile(results[1], column, _flip(d_value)), shared

        heads = self.query, self.key, self.value
        shapes = [*map(ops.shape, heads), *map(_flat_shape, self.biases)]
        d_query, d_key, d_value, *d_bias = (backend.zero_tiles(s, self.dtype) for s in shapes)
        start = d_key, d_value, (d_query, [ops.zeros_like(x) for x in self.tables], d_bias)
        d_key, d_value, shared = backend.loop(0, shapes[1][0], key_tile, start)
        d_query, d_tables, d_bias = shared
        gradients = self._read([d_query, d_key, d_value, *d_bias], shapes)
        d_bias = [ops.reshape(x, ops.shape(self.biases[0])) for x in gradients[3:]]
        return [*gradients[:3], *d_tables, *d_bias, *d_sinks]

    def _read(self, buffers: Sequence[Tensor], shapes: Sequence[Any]) -> tuple[Tensor, ...]:
        pairs = zip(buffers, shapes, strict=True)
        return tuple(backend.read_tiles(x, shape, self.dtype) for x, shape in pairs)

    def _visitor(self, by_keys: bool) -> Callable[[Tensor, _Visit, Any], Any]:
        """A function that folds `visit(tile, state, masked)` over one row or column of tiles."""
        if self.config.mask is None:
            count = ops.shape(self.query if by_keys else self.key)[0]
            return lambda _, visit, state: backend.loop(
                0, count, lambda tile, state: visit(tile, state, False), state
            )
        visits = self.constants["by_keys" if by_keys else "by_queries"]

        def fold_tiles(line: Tensor, visit: _Visit, state: Any) -> Any:
            order, clear, needed = (x[line] for x in visits)

            # The order is part of the loop's state. TensorFlow's XLA makes a constant of an index
            # that a loop only reads, and of all that it comes from: it would compile for each mask.
            def step(carried: Any, masked: bool) -> Any:
                order, state = carried
                return ops.roll(order, -1, axis=0), visit(order[0], state, masked)

            carried = backend.loop(0, clear, lambda _, x: step(x, False), (order, state))
            return backend.loop(clear, needed, lambda _, x: step(x, True), carried)[1]

        return fold_tiles

    def _operands(self, name: str, row: Tensor, column: Tensor) -> Any:
        operands = self.constants.get(name, ())
        return keras.tree.map_structure(lambda x: _tile(x, row, column), operands)

    def _scores(
        self, row: Tensor, column: Tensor, query: Tensor, key: Tensor, *tables: Tensor
    ) -> Tensor:
        return self.config.scores(query, key, tables, self._operands("positions", row, column))

    def _scores_and_pull_back(
        self, row: Tensor, column: Tensor, key: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
        """Scores, and a function from their gradient to the query's, flipped key's and tables'."""
        query, score = self.query[row], self.config.score
        if type(score) is Dot and score.soft_cap is None and not self.tables:
            scores = self._scores(row, column, query, key)
            return scores, lambda d: (self._times(d, key), self._onto_keys(d, query))
        inputs = [query, key, *self.tables]
        scores, pull_back = backend.vjp(lambda *x: self._scores(row, column, *x), inputs)

        def flipped(d_scores: Tensor) -> Sequence[Tensor]:
            to_query, to_key, *to_tables = pull_back(d_scores)
            return to_query, _flip(to_key), *to_tables

        return scores, flipped

    def _bias_and_mask(self, scores: Tensor, row: Tensor, column: Tensor, masked: bool) -> Tensor:
        for bias in self.biases:
            scores = scores + _tile(bias, row, column)
        if masked and self.config.mask is not None:
            allowed = self.config.mask.allows(*self._operands("mask", row, column))
            scores = fill(allowed, scores, float("-inf"))
        return scores

    def _add_to_bias(self, buffer: Tensor, row: Tensor, column: Tensor, d_scores: Tensor) -> Tensor:
        """Add one tile's gradient, summed over the axes along which the bias was broadcast."""
        (bias,) = self.biases
        _, pull_back = backend.vjp(lambda x: x + d_scores, [_tile(bias, row, column)])
        row, column = _tile_index(bias, row, column)
        index = row * ops.shape(bias)[1] + column
        return backend.add_tile(buffer, index, *pull_back(d_scores))

    def _times(self, x: Tensor, value: Tensor, transpose_b: bool = False) -> Tensor:
        return grouped(lambda rows: self._matmul(rows, value, transpose_b), x, self.group_count)

    def _matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        if self.config.product_dtype is None:
            return backend.matmul(a, b, transpose_b=transpose_b)
        return backend.wide_matmul(a, b, self.config.product_dtype, transpose_b)

    def _onto_keys(self, pairs: Tensor, x: Tensor) -> Tensor:
        """`[B,N,f,t]` and `[B,N,f,H]`, summed over the queries, to `[B,K,H,t]`.

        It is flipped because XLA's fast CPU kernel does not take a transposed left factor, and `x`
        is the smaller one to copy.
        """
        pairs, x = (stack_groups(y, self.group_count) for y in (pairs, x))
        return self._matmul(_flip(x), pairs)


def _tile_index(x: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    return 0 if x.shape[0] == 1 else row, 0 if x.shape[1] == 1 else column


def _tile(x: Tensor, row: Tensor, column: Tensor) -> Tensor:
    row, column = _tile_index(x, row, column)
    return x[row][column]


def _flip(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, 1, 3, 2))


def _flat_shape(bias: Tensor) -> tuple[Tensor, ...]:
    rows, columns, *rest = ops.shape(bias)
    return rows * columns, *rest
