"""A trained factor for each feature."""

from typing import Any

from keras import initializers, ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.layers.base import Layer
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.tensors import for_batch, zero_rows


@register
class LayerScale(Layer):
    """Multiplies each feature by a trained factor, `gamma` (https://arxiv.org/abs/2103.17239).

    As a block's `norm_outputs`, it lets each residual branch start near zero.

    Args:
        initial: the value at which the factors start.

    Call arguments:
        x: `[..., D]`.
        mask: `[...]`, True at real tokens; by default the Keras mask of `x`.

    Example:
        >>> block = ka.TransformerEncoderLayer(8, 2, norm_first=True, norm_outputs=ka.LayerScale())
        >>> _ = block(np.ones((1, 3, 8), "float32"))
        >>> tuple(block.attention_output_norm.gamma.shape)
        (8,)
    """

    def __init__(self, initial: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.initial = checks.number("initial", initial)

    def build(self, input_shape: Shape) -> None:
        initializer = initializers.Constant(self.initial)
        self.gamma = self.add_weight(input_shape[-1:], initializer, name="gamma")

    def call(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        checks.width("x", x.shape, "D", self.gamma.shape[0], least_rank=1)
        x = zero_rows(ops.cast(x, self.compute_dtype), for_batch(mask, x))  # Padding may hold NaN.
        return x * ops.cast(self.gamma, x.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
