"""Soft attention with Luong's three scores (https://arxiv.org/abs/1508.04025)."""

from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.core import masks, scores
from keras_attention.core.attend import context_of, weights_of
from keras_attention.core.call import AttentionCall
from keras_attention.core.paths import dense
from keras_attention.core.recording import attending, record
from keras_attention.core.scope import Scope
from keras_attention.layers.soft.attention import GlobalSoftAttention, Prepared
from keras_attention.layers.soft.broadcasting import Folding
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.templates import as_child, checked_seed, derive_seed


def fan_in_uniform(fan_in: int, seed: int | None = None) -> keras.initializers.Initializer:
    """The distribution that torch's `Linear` starts its weight and its bias from."""
    return keras.initializers.RandomUniform(-(fan_in**-0.5), fan_in**-0.5, seed=seed)


class _Factored(GlobalSoftAttention):
    """A score that is one of `ka.scores` on a map of the query and a map of the key.

    It therefore runs on every path of the core, unless a subclass overrides `score`.
    """

    rule: scores.Score
    seed: int | None
    _is_factored = Shortcut("score")

    def build(
        self,
        query_shape: Shape | None = None,
        key_shape: Shape | None = None,
        value_shape: Shape | None = None,
    ) -> None:
        self._add_weights()

    def _add_weights(self) -> None:
        """Make the score's weights, whose sizes are known from the constructor."""

    def _map_query(self, query: Tensor) -> Tensor:
        return query

    def _map_key(self, key: Tensor) -> Tensor:
        return key

    def _add_linear(self, shape: tuple[int, int], use_bias: bool) -> None:
        def add(name: str, size: Shape) -> keras.Variable:
            initializer = fan_in_uniform(shape[1], derive_seed(name, self.seed))
            return self.add_weight(size, initializer, name=name)

        self.weight = add("weight", shape)
        self.bias = add("bias", shape[:1]) if use_bias else None

    def _linear(self, x: Tensor, columns: slice, bias: keras.Variable | None) -> Tensor:
        weight = ops.cast(self.weight, self.compute_dtype)[:, columns]
        rows = backend.matmul(ops.reshape(x, (-1, x.shape[-1])), weight, transpose_b=True)
        rows = rows if bias is None else rows + ops.cast(bias, self.compute_dtype)
        return ops.reshape(rows, (*ops.shape(x)[:-1], weight.shape[0]))

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        if not self.built:
            self.build()
        query, key = (ops.cast(x, self.compute_dtype) for x in (query, key))
        call, folding = self._folded_call(query, self._map_key(key), None, None)
        return folding.unfold_pairs(dense.scores(call))

    def _prepare(self, key: Tensor, value: Tensor, mask: Tensor | None) -> Prepared:
        if not self.built:
            self.build()
        return {"key": self._map_key(key) if self._is_factored else key, "value": value}

    def _folded_call(
        self, query: Tensor, key: Tensor, value: Tensor | None, mask: Tensor | None
    ) -> tuple[AttentionCall, Folding]:
        axis, value = self._axis(len(key.shape)), key if value is None else value
        query = ops.expand_dims(self._map_query(query), axis)
        folding = Folding(query, key, value, mask, axis)
        query, key, value = folding.queries(query), folding.keys(key), folding.keys(value)
        allowed = None if mask is None else masks.Pairs(folding.pairs(mask, keep_ones=True))
        scope = Scope(ops.shape(query)[1], ops.shape(key)[1], allowed)
        return AttentionCall(query, key, value, scope, score=self.rule), folding

    def _read(self, query: Tensor, prepared: Prepared, mask: Tensor | None) -> Tensor:
        if not self._is_factored:
            return super()._read(query, prepared, mask)
        call, folding = self._folded_call(query, prepared["key"], prepared["value"], mask)
        record(self, lambda: folding.unfold_pairs(weights_of(call)))
        with attending(self):
            return folding.unfold_context(context_of(call))


@register
class DotProductSoftAttention(_Factored):
    """Soft attention with the score `scale_factor * query · key`.

    Args:
        size: the last axis of the query and the key.
        axis: the key's sequence axis.
        scale_factor: multiplies the scores.

    Call arguments:
        As for `GlobalSoftAttention`.

    Example:
        >>> query, key = np.ones((2, 4), "float32"), np.ones((2, 7, 4), "float32")
        >>> tuple(ka.DotProductSoftAttention(4)(query, key, key).shape)
        (2, 4)
    """

    def __init__(self, size: int, axis: int = 1, scale_factor: float = 1.0, **kwargs: Any) -> None:
        super().__init__(checks.count("size", size), size, axis, **kwargs)
        self.size, self.scale_factor = size, checks.number("scale_factor", scale_factor)
        self.rule = scores.Dot(self.scale_factor)


@register
class GeneralizedDotProductSoftAttention(_Factored):
    """Soft attention with the score `query · (weight @ key + bias)`.

    `weight` is `[query_size, key_size]` and `bias` `[query_size]`, both uniform in ±1/√key_size.

    Args:
        query_size, key_size: the last axes of the query and the key.
        axis: the key's sequence axis.
        use_bias: whether there is a `bias`.
        seed: for the initial weights.

    Call arguments:
        As for `GlobalSoftAttention`.

    Example:
        >>> query, key = np.ones((2, 3), "float32"), np.ones((2, 7, 4), "float32")
        >>> tuple(ka.GeneralizedDotProductSoftAttention(3, 4)(query, key, key).shape)
        (2, 4)
    """

    def __init__(
        self,
        query_size: int,
        key_size: int,
        axis: int = 1,
        use_bias: bool = False,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(query_size, key_size, axis, **kwargs)
        self.use_bias, self.seed = bool(use_bias), checked_seed(seed)
        self.rule = scores.Dot(1.0)

    def _add_weights(self) -> None:
        self._add_linear((self.query_size, self.key_size), self.use_bias)

    def _map_key(self, key: Tensor) -> Tensor:
        return self._linear(key, slice(None), self.bias)


@register
class ConcatSoftAttention(_Factored):
    """Soft attention with the score `v · tanh(weight @ [query, key] + bias)`, in linear memory.

    `weight` is `[hidden_size, query_size + key_size]`; it and `bias` start uniform in ±1/√ of its
    width. `v` is `[hidden_size]`, and starts standard normal.

    Args:
        query_size, key_size: the last axes of the query and the key.
        axis: the key's sequence axis.
        use_bias: whether there is a `bias`.
        hidden_size: the width of the tanh.
        seed: for the initial weights.

    Call arguments:
        As for `GlobalSoftAttention`.

    Example:
        Five queries for each sequence of seven keys:

        >>> query, key = np.ones((2, 5, 3), "float32"), np.ones((2, 1, 7, 4), "float32")
        >>> tuple(ka.ConcatSoftAttention(3, 4, axis=2, hidden_size=16)(query, key, key).shape)
        (2, 5, 4)
    """

    rule: scores.Additive

    def __init__(
        self,
        query_size: int,
        key_size: int,
        axis: int = 1,
        use_bias: bool = False,
        hidden_size: int = 1000,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(query_size, key_size, axis, **kwargs)
        self.use_bias, self.seed = bool(use_bias), checked_seed(seed)
        self.hidden_size = checks.count("hidden_size", hidden_size)
        normal = keras.initializers.RandomNormal(stddev=1.0, seed=derive_seed("v", self.seed))
        self.rule = scores.Additive(normal, **as_child(self, "rule"))

    def _add_weights(self) -> None:
        self._add_linear((self.hidden_size, self.query_size + self.key_size), self.use_bias)
        self.rule.build((self.hidden_size,))

    @property
    def v(self) -> keras.Variable:
        return self.rule.v

    # The product with a concatenation is a sum of two products, one for each token.
    def _map_query(self, query: Tensor) -> Tensor:
        return self._linear(query, slice(None, self.query_size), None)

    def _map_key(self, key: Tensor) -> Tensor:
        return self._linear(key, slice(self.query_size, None), self.bias)
