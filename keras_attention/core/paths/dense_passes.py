"""Attention over whole rows of scores, with its backward pass written out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core import dropout
from keras_attention.core.grouped_heads import grouped_matmul, stack_groups
from keras_attention.core.masks import Padding
from keras_attention.core.paths.dense import PairMask, softmax_with_sink
from keras_attention.core.paths.passes import Passes
from keras_attention.core.scores import Dot, NarrowDot
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import both, fill, widen


class RowPasses(Passes):
    """The steps for queries `[B,N,F,H]` that meet all their keys `[B,K,T,H]` at once."""

    def _scores(self, operands: Any, query: Tensor, key: Tensor, *others: Tensor) -> Tensor:
        if not self.config.product_dtype:
            query, key = self.config.score.prepare(widen(query)), widen(key)
        tables, biases = others[: len(self.tables)], others[len(self.tables) :]
        return sum(biases, self.config.scores(query, key, tables, operands.get("positions")))

    def _weights(self, operands: Any, scores: Tensor) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        """The weights in the compute dtype, which rows have a key, and the sink's weights.

        Rows without a key are not zero.
        """
        has_keys = None
        if self.config.mask is not None:
            mask = PairMask.of(self.config.mask.allows(*operands["mask"]), dtype_of(scores))
            scores, has_keys = mask.applied(scores), mask.has_keys
        weights, sink_weights = softmax_with_sink(scores, self.sinks)
        return ops.cast(weights, self.dtype), has_keys, sink_weights

    def _finished(self, x: Tensor, has_keys: Tensor | None) -> Tensor:
        """The context, or its gradient, scaled for dropout, with zeros in rows without keys."""
        if self.config.dropout:
            x = ops.cast(widen(x) * (1 / (1 - self.config.dropout)), self.dtype)
        return x if has_keys is None else fill(has_keys, x)

    def _input_gradients(
        self,
        pull_back: Callable[[Tensor], Sequence[Tensor]],
        d_scores: Tensor,
        kept: Tensor,
        upstream: Tensor,
        sink_terms: Sequence[Tensor],
    ) -> list[Tensor]:
        """`sink_terms` has the sink's weights times `weighted_mean`, if there is a sink."""
        d_query, d_key, *d_others = pull_back(d_scores)
        kept, upstream = (stack_groups(x, self.group_count) for x in (kept, upstream))
        d_value = backend.matmul(kept, upstream, transpose_a=True)
        d_sinks = [-ops.sum(x, (0, 2), keepdims=True) for x in sink_terms]
        return [d_query, d_key, d_value, *d_others, *d_sinks]


def weighted_mean(upstream: Tensor, context: Tensor) -> Tensor:
    """Each row's weighted mean of the weights' gradients, for the softmax's gradient."""
    return ops.sum(widen(upstream) * widen(context), axis=-1, keepdims=True)


class DensePasses(RowPasses):
    """All scores at once. The forward pass keeps the weights, before and after dropout."""

    @property
    def _hides_only_padding(self) -> bool:
        """Then all that is hidden is finite, and sums and products can stand in for a `where`."""
        is_plain = type(self.config.score) in (Dot, NarrowDot) and not (self.tables or self.biases)
        return is_plain and type(self.config.mask) is Padding

    def _weights(self, operands: Any, scores: Tensor) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        if not self._hides_only_padding:
            return super()._weights(operands, scores)
        keys, *queries = operands["mask"]
        mask = PairMask.of(keys, dtype_of(scores))
        bias = mask.applied(ops.zeros((), dtype_of(scores)))
        weights, sink_weights = softmax_with_sink(scores + bias, self.sinks)
        return ops.cast(weights, self.dtype), both(mask.has_keys, *queries or [None]), sink_weights

    def _finished(self, x: Tensor, has_keys: Tensor | None) -> Tensor:
        if not self._hides_only_padding:
            return super()._finished(x, has_keys)
        x = widen(x)
        return ops.cast(x * (ops.cast(has_keys, x.dtype) / (1 - self.config.dropout)), self.dtype)

    def forward(self) -> tuple[Tensor, dict[str, Tensor]]:
        inputs = self.query, self.key, *self.tables, *self.biases
        scores = self._scores(self.constants, *inputs)
        weights, has_keys, sink_weights = self._weights(self.constants, scores)
        kept = weights
        if rate := self.config.dropout:  # On a CPU, `where` is slower than this product.
            rows, columns = self.constants["hashes"]
            kept = weights * ops.cast(dropout.kept(rows, columns, rate), self.dtype)
        context = self._finished(grouped_matmul(kept, self.value), has_keys)
        saved = {"weights": weights}
        if self.sinks:
            saved["sink"] = sink_weights[0]
        if self.config.dropout:
            saved["kept"] = kept
        if has_keys is not None:
            saved["has_keys"] = ops.broadcast_to(has_keys, (*ops.shape(weights)[:3], 1))
        return context, saved

    def saved_layout(self) -> dict[str, tuple[bool, str]]:
        """For each tensor that `forward` saves: whether it has a column for each key, its dtype."""
        layout = {"weights": (True, self.dtype)}
        if self.sinks:
            layout["sink"] = False, dtype_of(self.sinks[0])
        if self.config.dropout:
            layout["kept"] = True, self.dtype
        if self.config.mask is not None:
            layout["has_keys"] = False, "bool"
        return layout

    def backward(self, saved: dict[str, Tensor], context: Tensor, upstream: Tensor) -> list[Tensor]:
        inputs = [self.query, self.key, *self.tables, *self.biases]
        _, pull_back = backend.vjp(partial(self._scores, self.constants), inputs)
        mean, weights = weighted_mean(upstream, context), widen(saved["weights"])
        upstream = self._finished(upstream, saved.get("has_keys"))
        d_weights = widen(grouped_matmul(upstream, self.value, transpose_b=True))
        kept = saved.get("kept", saved["weights"])
        if self.config.dropout:
            d_scores = d_weights * widen(kept) - weights * mean
        else:
            d_scores = (d_weights - mean) * weights
        sink_terms = [saved["sink"] * mean for _ in self.sinks]
        return self._input_gradients(pull_back, d_scores, kept, upstream, sink_terms)
