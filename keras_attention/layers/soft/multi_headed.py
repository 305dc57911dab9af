"""Several heads around any soft attention."""

from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.recording import attending, is_recording, record, recording
from keras_attention.layers.projection import NamedProjections, new_projection, project
from keras_attention.layers.soft.attention import (
    GlobalSoftAttention,
    Prepared,
    check_soft_attention,
)
from keras_attention.layers.soft.scores import fan_in_uniform
from keras_attention.support import checks, sublayers
from keras_attention.support.configured import register
from keras_attention.support.templates import checked_seed


@register
class MultiHeadedAttention(NamedProjections, GlobalSoftAttention):
    """Projects the inputs to heads, runs one soft attention on each, joins and projects them.

    The variables are `query_weight` `[query_size, N * head's query_size]` and `query_bias`, and
    likewise `key_`, `value_` and `output_`. Attention weights have the heads on a last axis.

    Args:
        query_size, key_size, value_size: the last axes of the inputs.
        head_count: N.
        single_head_attention: the `GlobalSoftAttention` that all heads share, used as it is. It
            sets the axis, which must not be negative, and the sizes of a head's query and key.
        output_size: by default `value_size`.
        value_head_size: by default `max(1, value_size // head_count)`.
        use_query_bias, use_key_bias, use_value_bias, use_output_bias: one for each projection.
        seed: for the initial weights of the projections.

    Call arguments:
        As for `GlobalSoftAttention`. Every head gets the same mask.

    Example:
        >>> layer = ka.MultiHeadedAttention(3, 4, 4, 2, ka.ConcatSoftAttention(5, 5, hidden_size=8))
        >>> query, key = np.ones((2, 3), "float32"), np.ones((2, 7, 4), "float32")
        >>> tuple(layer(query, key).shape), tuple(layer.attention_weights(query, key).shape)
        ((2, 4), (2, 7, 2))
    """

    def __init__(
        self,
        query_size: int,
        key_size: int,
        value_size: int,
        head_count: int,
        single_head_attention: GlobalSoftAttention,
        output_size: int | None = None,
        value_head_size: int | None = None,
        use_query_bias: bool = False,
        use_key_bias: bool = False,
        use_value_bias: bool = False,
        use_output_bias: bool = False,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        head = single_head_attention
        check_soft_attention("single_head_attention", head)
        if head.axis < 0:
            raise ValueError(
                "single_head_attention's axis must not be negative, since the heads add an axis "
                f"at the end. Received axis={head.axis}."
            )
        super().__init__(query_size, key_size, head.axis, **kwargs)
        self.single_head_attention = head
        sublayers.pass_down_freezing(self)
        self.value_size = self._value_size = checks.count("value_size", value_size)
        self.head_count = checks.count("head_count", head_count)
        self.output_size = checks.optional_count("output_size", output_size) or value_size
        value_head_size = checks.optional_count("value_head_size", value_head_size)
        self.value_head_size = value_head_size or max(1, value_size // head_count)
        self.seed = checked_seed(seed)
        value_head = keras.KerasTensor((self.value_head_size,))
        self._context_size = head_count * head._output_size(value_head)

        def projection(part: str, fan_in: int, size: int, use_bias: bool) -> keras.layers.Dense:
            start = fan_in_uniform(fan_in)
            bias = start if use_bias else None
            return new_projection(self, f"{part}_projection", size, start, bias, use_bias=use_bias)

        size = head_count * head.query_size
        self.query_projection = projection("query", query_size, size, use_query_bias)
        size = head_count * head.key_size
        self.key_projection = projection("key", key_size, size, use_key_bias)
        size = head_count * self.value_head_size
        self.value_projection = projection("value", value_size, size, use_value_bias)
        size = self.output_size
        self.output_projection = projection("output", self._context_size, size, use_output_bias)

    def build(
        self,
        query_shape: Shape | None = None,
        key_shape: Shape | None = None,
        value_shape: Shape | None = None,
    ) -> None:
        self.query_projection.build((None, self.query_size))
        self.key_projection.build((None, self.key_size))
        self.value_projection.build((None, self.value_size))
        self.output_projection.build((None, self._context_size))
        head = self.single_head_attention
        if not head.built:
            # A symbolic call builds a user's subclass too, however it makes weights.
            rank = max(len(key_shape or ()), self.axis + 2)
            sizes = (head.query_size, rank - 1), (head.key_size, rank), (self.value_head_size, rank)
            shapes = [(*[None] * (count - 1), self.head_count, size) for size, count in sizes]
            head(*(keras.KerasTensor(shape, head.compute_dtype) for shape in shapes))

    def _heads(self, projection: keras.layers.Dense, x: Tensor) -> Tensor:
        return project(projection, x, self.head_count, projection.units // self.head_count)

    def _prepare(self, key: Tensor, value: Tensor, mask: Tensor | None) -> Prepared:
        if not self.built:
            self.build(key_shape=tuple(key.shape))
        heads = self._heads(self.key_projection, key), self._heads(self.value_projection, value)
        return {"heads": self.single_head_attention.prepare(*heads)}

    def _read(self, query: Tensor, prepared: Prepared, mask: Tensor | None) -> Tensor:
        heads = prepared["heads"]
        if mask is not None:
            heads = {**heads, "mask": ops.expand_dims(mask, -1)}
        query = self._heads(self.query_projection, query)
        with recording(enabled=is_recording()) as records, attending(self):
            context = self.single_head_attention.read(query, heads)
        record(self, lambda: records[-1][1])
        joined = ops.reshape(context, (*ops.shape(context)[:-2], self._context_size))
        return project(self.output_projection, joined)

    def _weights_shape(self, *args: Any, **kwargs: Any) -> Shape:
        return *super()._weights_shape(*args, **kwargs), self.head_count

    def _output_size(self, value: Tensor) -> int:
        return self.output_size
