"""Pooling a set or a sequence by attention from learned queries."""

from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.arguments import check_padding
from keras_attention.layers.base import Attention
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.keras_masks import padding_of
from keras_attention.support.templates import as_child, checked_seed, fresh_initializer
from keras_attention.support.tensors import with_axes


@register
class AttentionPooling(Attention):
    """Learned queries attend to `[B,T,D]`, and give `[B,query_count,·]`.

    From https://arxiv.org/abs/1810.00825. Neither the tokens' order nor padding changes the result,
    and a row without a real token has a zero context. The weights are the variable `queries`,
    `[query_count, N*H]`, and `attention`, a `MultiHeadAttention`.

    Args:
        head_count, head_size: N and H.
        query_count: how many vectors each row becomes.
        output_size: the width of an output projection; without one, the width is N*H.
        dropout: the share of attention weights to drop in training.
        seed: for the initial weights and for dropout.

    Call arguments:
        x: `[B,T,D]`.
        attention_mask: `[B,query_count,T]` or `[B,N,query_count,T]`, where any axis may be 1.
        mask: `[B,T]`, True at real tokens; by default the Keras mask of `x`.
        training: whether dropout acts.

    Example:
        >>> layer = ka.AttentionPooling(head_count=2, head_size=4)
        >>> x = np.ones((3, 5, 6), "float32")
        >>> tuple(layer(x).shape), tuple(layer.attention_weights(x).shape)
        ((3, 1, 8), (3, 2, 1, 5))
    """

    def __init__(
        self,
        head_count: int,
        head_size: int,
        query_count: int = 1,
        *,
        output_size: int | None = None,
        dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.query_count = checks.count("query_count", query_count)
        self.seed = checked_seed(seed)
        dropout = checks.probability("dropout", dropout)
        options = as_child(self, "attention")
        options.update(output_size=output_size, attention_dropout_probability=dropout)
        self.attention = MultiHeadAttention(head_count, head_size, seed=seed, **options)

    def build(self, x_shape: Shape) -> None:
        checks.shape("x", keras.KerasTensor(x_shape), "B, T, D", (None,) * 3)
        shape = self.query_count, self.attention.context_size
        # As large as a normalized token, so that the queries differ from the start.
        initializer = fresh_initializer(keras.initializers.RandomNormal(0, 1), "queries", self.seed)
        self.queries = self.add_weight(shape, initializer, name="queries", autocast=False)
        self.attention.build((None, *shape), x_shape)

    def call(
        self,
        x: Tensor,
        *,
        attention_mask: Tensor | None = None,
        mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        self._check(x, mask)
        queries = with_axes(ops.convert_to_tensor(self.queries), 0)
        masks = {"attention_mask": attention_mask, "target_mask": padding_of(x, mask)}
        return self.attention(queries, x, **masks, training=training)

    def _check(self, x: Tensor, mask: Tensor | None) -> None:
        checks.shape("x", x, "B, T, D", (None, None, self.attention.target_size))
        check_padding("mask", mask, "B, T", x.shape[:2])

    def compute_mask(self, x: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        attention = self.attention
        return x_shape[0], self.query_count, attention.output_size or attention.context_size

    def compute_output_spec(self, x: Tensor, **given: Any) -> keras.KerasTensor:
        self._check(x, given.get("mask"))
        return keras.KerasTensor(self.compute_output_shape(x.shape), self.compute_dtype)

    def _weights_shape(self, x: Tensor, **_: Any) -> Shape:
        return x.shape[0], self.attention.head_count, self.query_count, x.shape[1]
