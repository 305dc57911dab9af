"""The forward and the backward pass of the strips path.

A strip is a run of queries against all the keys in its reach, so it needs no online softmax. The
backward pass recomputes each strip's weights. The strips are unrolled, and each waits for the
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
from keras_attention.core.grouped_heads import grouped_matmul
from keras_attention.core.paths.dense_passes import RowPasses, weighted_mean
from keras_attention.core.paths.strips.partitions import Partition, Strip
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import widen


class StripPasses(RowPasses):
    """The two passes over the query `[B,N,F,H]`, the key `[B,K,T,H]` and the value, all padded.

    If there are several partitions, the constants hold the index of the "partition" to use.
    """

    def __init__(self, partitions: Sequence[Partition], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.partitions, self.operands = partitions, dict(self.constants)
        self.index = self.operands.pop("partition", None)

    def forward(self) -> tuple[Tensor, tuple[Tensor]]:
        context = self._by_partition(self._forward)
        return context, (context,)

    def backward(self, saved: tuple[Tensor], upstream: Tensor) -> list[Tensor]:
        row_mean = weighted_mean(upstream, saved[0])
        return list(self._by_partition(lambda x: self._backward(x, upstream, row_mean)))

    def _by_partition(self, run: Callable[[Partition], Any]) -> Any:
        if self.index is None:
            return run(self.partitions[0])
        return backend.switch(self.index, [partial(run, x) for x in self.partitions])

    def _forward(self, partition: Partition) -> Tensor:
        contexts: list[Tensor] = []
        for strip in partition:
            (query,), operands = self._rows(strip, contexts[-1:], self.query)
            key, value = (_tokens(x, strip.keys) for x in (self.key, self.value))
            biases = map(strip.of, self.biases)
            scores = self._scores(operands, query, key, *self.tables, *biases)
            weights, has_keys, _ = self._weights(operands, scores)
            (weights,) = self._dropped(operands.get("hashes", ()), weights)
            contexts.append(self._finished(grouped_matmul(weights, value), has_keys))
        return ops.concatenate(contexts, axis=2)

    def _backward(self, partition: Partition, upstream: Tensor, row_mean: Tensor) -> list[Tensor]:
        found: list[Sequence[Tensor]] = []
        for strip in partition:
            previous = found[-1][:3] if found else [row_mean]
            found.append(self._gradients(strip, previous, upstream, row_mean))

        d_query, d_key, d_value, *d_others = zip(*found, strict=True)
        d_sinks = [sum(parts[1:], parts[0]) for parts in (d_others.pop() for _ in self.sinks)]
        d_tables = [sum(parts[1:], parts[0]) for parts in d_others[: len(self.tables)]]
        d_biases = [_onto_bias(x, partition, d_others[-1]) for x in self.biases]
        d_key, d_value = (_onto_keys(x, partition, self.key.shape[2]) for x in (d_key, d_value))
        return [ops.concatenate(d_query, axis=2), d_key, d_value, *d_tables, *d_biases, *d_sinks]

    def _gradients(
        self, strip: Strip, previous: Sequence[Tensor], upstream: Tensor, row_mean: Tensor
    ) -> Sequence[Tensor]:
        """One strip's part of the gradient of each input."""
        (query, upstream), operands = self._rows(strip, previous, self.query, upstream)
        key, value = (_tokens(x, strip.keys) for x in (self.key, self.value))
        inputs = [query, key, *self.tables, *map(strip.of, self.biases)]
        scores, pull_back = backend.vjp(partial(self._scores, operands), inputs)
        weights, has_keys, sink_weights = self._weights(operands, scores)
        upstream = self._finished(upstream, has_keys)
        d_weights = grouped_matmul(upstream, value, transpose_b=True)
        kept, d_weights = self._dropped(operands.get("hashes", ()), weights, d_weights)
        row_mean = _tokens(row_mean, strip.queries)
        # With the weights widened, XLA would read the scores again and repeat the softmax.
        d_scores = widen(weights * ops.cast(widen(d_weights) - row_mean, self.dtype))
        sink_terms = [x * row_mean for x in sink_weights]
        return self._input_gradients(pull_back, d_scores, kept, upstream, sink_terms)

    def _rows(
        self, strip: Strip, previous: Sequence[Tensor], *tensors: Tensor
    ) -> tuple[list[Tensor], dict[str, Any]]:
        """The strip's rows of `tensors`, and its part of the operands, once `previous` is done."""
        rows = [_tokens(x, strip.queries) for x in tensors]
        nest = rows, keras.tree.map_structure(strip.of, self.operands)
        leaves = keras.tree.flatten(nest)
        # All that is as large as the scores is made from something that has a row for each query.
        waiting = iter(backend.after(previous, [x for x in leaves if x.shape[2] != 1]))
        leaves = [x if x.shape[2] == 1 else next(waiting) for x in leaves]
        return keras.tree.pack_sequence_as(nest, leaves)


def _tokens(x: Tensor, span: range) -> Tensor:
    return x[:, :, span.start : span.stop]


def _onto_keys(parts: Sequence[Tensor], partition: Partition, width: int) -> Tensor:
    """The sum of the strips' parts, each at its own keys. No part is padded to the full width."""
    edges = sorted({0, width, *(x for s in partition for x in (s.keys.start, s.keys.stop))})
    runs = []
    for start, stop in itertools.pairwise(edges):
        terms = [
            widen(x[:, :, start - strip.keys.start : stop - strip.keys.start])
            for x, strip in zip(parts, partition, strict=True)
            if start in strip.keys
        ]
        batch, heads, _, size = ops.shape(parts[0])
        total = sum(terms[1:], terms[0]) if terms else ops.zeros((batch, heads, stop - start, size))
        runs.append(ops.cast(total, dtype_of(parts[0])))
    return ops.concatenate(runs, axis=2)


def _onto_bias(bias: Tensor, partition: Partition, parts: Sequence[Tensor]) -> Tensor:
    height, width = bias.shape[2:]
    if width != 1:
        parts = [
            ops.pad(x, [[0, 0], [0, 0], [0, 0], [strip.keys.start, width - strip.keys.stop]])
            for x, strip in zip(parts, partition, strict=True)
        ]
    return sum(parts[1:], parts[0]) if height == 1 else ops.concatenate(parts, axis=2)
