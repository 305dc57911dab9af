"""A trained factor for each feature."""

from typing import Any

from keras import initializers, ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.support import checks
from keras_attention.support.configured import Configured, register


@register
class LayerScale(Configured):
    """Multiplies by `gamma`, which starts at `initial` (https://arxiv.org/abs/2103.17239)."""

    def __init__(self, initial: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.initial = checks.number("layer_scale", initial)

    def build(self, input_shape: Shape) -> None:
        initializer = initializers.Constant(self.initial)
        self.gamma = self.add_weight(input_shape[-1:], initializer, name="gamma")

    def call(self, x: Tensor) -> Tensor:
        return x * ops.cast(self.gamma, x.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
