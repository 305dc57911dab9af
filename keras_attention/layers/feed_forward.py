"""The feed-forward network of a Transformer block."""

from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.dropout import dropout as drop
from keras_attention.layers.base import Layer
from keras_attention.layers.projection import new_projection
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.keras_masks import padding_of
from keras_attention.support.target_device import is_portable
from keras_attention.support.templates import checked_seed, clone
from keras_attention.support.tensors import for_batch, leading_sizes, zero_rows


@register
class FeedForward(Layer):
    """`output(activation(hidden(x)))` for each token, or `output(activation(gate(x)) * hidden(x))`.

    The three are the `Dense` sublayers `hidden_projection`, `gate_projection`, `output_projection`.

    Args:
        model_size: the width of the input and the output.
        hidden_size: by default `model_size`.
        activation: a Keras activation.
        gated: use the second form (https://arxiv.org/abs/2002.05202); with `"silu"`, SwiGLU.
        use_bias: whether the projections have biases.
        dropout: the share of hidden units to drop in training.
        weight_initializer: by default truncated normal, with stddev 0.02 or, in a block, one that
            follows the width and the depth.
        bias_initializer: by default zeros.
        weight_regularizer: for every weight, never a bias.
        seed: for the initial weights and for dropout.

    Call arguments:
        x: `[..., model_size]`.
        mask: `[...]`, True at real tokens; by default the Keras mask of `x`.
        training: whether dropout acts.

    Example:
        >>> layer = ka.FeedForward(8, 32, activation="silu", gated=True)
        >>> tuple(layer(np.ones((2, 5, 8), "float32")).shape)
        (2, 5, 8)
    """

    def __init__(
        self,
        model_size: int,
        hidden_size: int | None = None,
        *,
        activation: Any = "relu",
        gated: bool = False,
        use_bias: bool = True,
        dropout: float = 0.0,
        weight_initializer: Any = None,
        bias_initializer: Any = "zeros",
        weight_regularizer: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model_size = checks.count("model_size", model_size)
        self.hidden_size = checks.optional_count("hidden_size", hidden_size) or self.model_size
        self.gated, self.use_bias = bool(gated), bool(use_bias)
        self.dropout = checks.probability("dropout", dropout)
        self.seed = checked_seed(seed)
        if self.dropout:
            self.seed_generator = keras.random.SeedGenerator(self.seed)
        is_layer = isinstance(activation, keras.Layer)
        self.activation = (
            clone(activation, self, "activation") if is_layer else keras.activations.get(activation)
        )

        def projection(name: str, size: int) -> keras.layers.Dense:
            options = {"use_bias": self.use_bias, "kernel_regularizer": weight_regularizer}
            return new_projection(self, name, size, weight_initializer, bias_initializer, **options)

        self.hidden_projection = projection("hidden_projection", self.hidden_size)
        self.gate_projection = projection("gate_projection", self.hidden_size) if gated else None
        self.output_projection = projection("output_projection", self.model_size)

    def build(self, input_shape: Shape | None = None) -> None:
        for projection in (self.hidden_projection, self.gate_projection):
            if projection is not None:
                projection.build((None, self.model_size))
        if isinstance(self.activation, keras.Layer):
            self.activation.build((None, self.hidden_size))
        self.output_projection.build((None, self.hidden_size))

    def call(self, x: Tensor, mask: Tensor | None = None, training: bool | None = None) -> Tensor:
        self.compute_output_shape(tuple(x.shape))
        if mask is not None:
            mask = for_batch(mask, x) if len(x.shape) > 2 else mask
            checks.shape("mask", mask, "...", x.shape[:-1])
        x = zero_rows(ops.cast(x, self.compute_dtype), padding_of(x, mask))
        rows = ops.reshape(x, (-1, self.model_size))
        hidden = self.hidden_projection(rows)
        if self.gate_projection is None:
            hidden = self._activate(hidden)
        else:
            hidden = self._activate(self.gate_projection(rows)) * hidden
        if training and self.dropout:
            hidden = drop(hidden, self.dropout, self.seed_generator)
        return ops.reshape(self.output_projection(hidden), (*leading_sizes(x, -1), self.model_size))

    def _activate(self, x: Tensor) -> Tensor:
        if self.activation is keras.activations.gelu and is_portable():
            return 0.5 * x * (1 + ops.erf(x * 0.5**0.5))  # ONNX lacks TensorFlow's erfc.
        return self.activation(x)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        checks.width("x", input_shape, "model_size", self.model_size, least_rank=1)
        return input_shape
