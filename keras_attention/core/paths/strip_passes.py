"""The forward and the backward pass of the strips path.

A strip is a run of queries against all the keys in its reach, so it needs no running softmax. The
backward pass works each strip's weights out again. The strips are unrolled, and each waits for the
one before it, or a compiler would hold them all at once.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core import dropout
from keras_attention.core.grouped_heads import grouped, stack_groups
from keras_attention.core.paths.dense import PairMask, softmax_beside
from keras_attention.core.paths.rules import Rules
from keras_attention.core.paths.strip_plans import Plan, Strip
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import fill, widen


class Passes:
    """The two passes over tensors that are filled up to whole blocks.

    Args:
        inputs: those with gradients. The query `[B,N,F,H]`, the key `[B,K,T,H]`, the value
            `[B,K,T,V]`, the score's weights, the position bias's table, the bias, and the sink.
        constants: the operands of the "mask", the "positions" and dropout's "hashes", and the index
            of the "plan" if there are several.
    """

    def __init__(
        self, rules: Rules, plans: Sequence[Plan], inputs: list[Tensor], constants: dict[str, Any]
    ) -> None:
        self.rules, self.plans, self.operands = rules, plans, dict(constants)
        self.plan_index = self.operands.pop("plan", None)
        self.query, self.key, self.value, *self.tables = inputs
        self.sinks = [self.tables.pop()] if rules.has_sink else []
        self.biases = [self.tables.pop()] if rules.has_bias else []
        self.group_count, self.dtype = self.key.shape[1], dtype_of(self.value)

    def forward(self) -> tuple[Tensor, tuple[Tensor]]:
        context = self._by_plan(self._forward)
        return context, (context,)

    def backward(self, saved: tuple[Tensor], upstream: Tensor) -> list[Tensor]:
        # The softmax's gradient subtracts each row's weighted mean of the weights' gradients.
        row_mean = ops.sum(widen(upstream) * widen(saved[0]), axis=-1, keepdims=True)
        return list(self._by_plan(lambda plan: self._backward(plan, upstream, row_mean)))

    def _by_plan(self, run: Callable[[Plan], Any]) -> Any:
        if self.plan_index is None:
            return run(self.plans[0])
        return backend.switch(self.plan_index, [partial(run, plan) for plan in self.plans])

    def _forward(self, plan: Plan) -> Tensor:
        contexts: list[Tensor] = []
        for strip in plan:
            (query,), operands = self._rows(strip, contexts[-1:], self.query)
            key, value = (_tokens(x, strip.keys) for x in (self.key, self.value))
            biases = map(strip.of, self.biases)
            scores = self._scores(operands, query, key, *self.tables, *biases)
            weights, has_keys, _ = self._weights(operands, scores)
            context = self._times(self._dropped(operands, weights), value)
            contexts.append(self._finished(context, has_keys))
        return ops.concatenate(contexts, axis=2)

    def _backward(self, plan: Plan, upstream: Tensor, row_mean: Tensor) -> list[Tensor]:
        found: list[Sequence[Tensor]] = []
        for strip in plan:
            previous = found[-1][:3] if found else [row_mean]
            found.append(self._gradients(strip, previous, upstream, row_mean))

        d_query, d_key, d_value, *d_others = zip(*found, strict=True)
        d_sinks = [sum(parts[1:], parts[0]) for parts in (d_others.pop() for _ in self.sinks)]
        d_tables = [sum(parts[1:], parts[0]) for parts in d_others[: len(self.tables)]]
        d_biases = [_onto_bias(x, plan, d_others[-1]) for x in self.biases]
        d_key, d_value = (_onto_keys(x, plan, self.key.shape[2]) for x in (d_key, d_value))
        return [ops.concatenate(d_query, axis=2), d_key, d_value, *d_tables, *d_biases, *d_sinks]

    def _gradients(
        self, strip: Strip, previous: Sequence[Tensor], upstream: Tensor, row_mean: Tensor
    ) -> Sequence[Tensor]:
        """One strip's part of the gradient of each input."""
        (query, upstream), operands = self._rows(strip, previous, self.query, upstream)
        key, value = (_tokens(x, strip.keys) for x in (self.key, self.value))
        scores, pull_back = backend.vjp(
            lambda *inputs: self._scores(operands, *inputs),
            [query, key, *self.tables, *map(strip.of, self.biases)],
        )
        weights, has_keys, sunk = self._weights(operands, scores)
        upstream = self._finished(upstream, has_keys)
        d_weights = self._dropped(operands, self._times(upstream, value, transpose_b=True))
        row_mean = _tokens(row_mean, strip.queries)
        d_scores = widen(weights) * (widen(d_weights) - row_mean)
        d_sinks = [-ops.sum(x * row_mean, (0, 2), keepdims=True) for x in sunk]
        d_query, d_key, *d_others = pull_back(d_scores)
        factors = (self._dropped(operands, weights), upstream)
        d_value = backend.matmul(*(stack_groups(x, self.group_count) for x in factors), True)
        return d_query, d_key, d_value, *d_others, *d_sinks

    def _rows(
        self, strip: Strip, previous: Sequence[Tensor], *tensors: Tensor
    ) -> tuple[list[Tensor], dict[str, Any]]:
        """The strip's rows of `tensors`, and its part of the operands, once `previous` is done."""
        nest = (
            [_tokens(x, strip.queries) for x in tensors],
            keras.tree.map_structure(strip.of, self.operands),
        )
        leaves = keras.tree.flatten(nest)
        # All that is as large as the scores is made from something that has a row for each query.
        waiting = iter(backend.after(previous, [x for x in leaves if x.shape[2] != 1]))
        leaves = [x if x.shape[2] == 1 else next(waiting) for x in leaves]
        return keras.tree.pack_sequence_as(nest, leaves)

    def _scores(self, operands: Any, query: Tensor, key: Tensor, *others: Tensor) -> Tensor:
        if not self.rules.product_dtype:
            query, key = self.rules.score.prepare(widen(query)), widen(key)
        tables, biases = others[: len(self.tables)], others[len(self.tables) :]
        return sum(biases, self.rules.scores(query, key, tables, operands.get("positions")))

    def _weights(self, operands: Any, scores: Tensor) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        """The weights in the compute dtype, which rows have a key, and the sink's weights.

        Rows without a key are not zero.
        """
        has_keys = None
        if self.rules.mask is not None:
            mask = PairMask.of(self.rules.mask.allows(*operands["mask"]), dtype_of(scores))
            scores, has_keys = mask.applied(scores), mask.has_keys
        weights, sunk = softmax_beside(scores, self.sinks)
        return ops.cast(weights, self.dtype), has_keys, sunk

    def _dropped(self, operands: Any, x: Tensor) -> Tensor:
        if not self.rules.dropout:
            return x
        rows, columns = operands["hashes"]
        return fill(dropout.kept(rows, columns, self.rules.dropout), x)

    def _finished(self, x: Tensor, has_keys: Tensor | None) -> Tensor:
        """The context, or its gradient, with dropout made up for and zeros in rows without keys."""
        if self.rules.dropout:
            x = ops.cast(widen(x) * (1 / (1 - self.rules.dropout)), self.dtype)
        return x if has_keys is None else fill(has_keys, x)

    def _times(self, x: Tensor, value: Tensor, transpose_b: bool = False) -> Tensor:
        return grouped(
            lambda rows: backend.matmul(rows, value, transpose_b=transpose_b), x, self.group_count
        )


def _tokens(x: Tensor, span: range) -> Tensor:
    return x[:, :, span.start : span.stop]


def _onto_keys(parts: Sequence[Tensor], plan: Plan, width: int) -> Tensor:
    """The sum of the strips' parts, each at its own keys. No part is padded to the full width."""
    edges = sorted({0, width, *(x for s in plan for x in (s.keys.start, s.keys.stop))})
    runs = []
    for start, stop in itertools.pairwise(edges):
        terms = [
            widen(x[:, :, start - strip.keys.start : stop - strip.keys.start])
            for x, strip in zip(parts, plan, strict=True)
            if start in strip.keys
        ]
        batch, heads, _, size = ops.shape(parts[0])
        total = sum(terms[1:], terms[0]) if terms else ops.zeros((batch, heads, stop - start, size))
        runs.append(ops.cast(total, dtype_of(parts[0])))
    return ops.concatenate(runs, axis=2)


def _onto_bias(bias: Tensor, plan: Plan, parts: Sequence[Tensor]) -> Tensor:
    height, width = bias.shape[2:]
    if width != 1:
        parts = [
            ops.pad(x, [[0, 0], [0, 0], [0, 0], [strip.keys.start, width - strip.keys.stop]])
            for x, strip in zip(parts, plan, strict=True)
        ]
    return sum(parts[1:], parts[0]) if height == 1 else ops.concatenate(parts, axis=2)
