"""A model's `embed` as a node of a functional model."""

from typing import Any, Protocol

import keras

from keras_attention.backend.types import Tensor
from keras_attention.support.configured import Configured, register


class Embeds(Protocol):
    model_size: int

    def embed(self, tokens: Tensor) -> Tensor: ...
    def _real_tokens(self, tokens: Tensor) -> Tensor | None: ...


@register
class EmbeddingNode(Configured):
    """It holds the whole model. Keras would load a table that it met on its own as a second one."""

    def __init__(self, model: Embeds, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model = model

    def build(self, input_shape: Any = None) -> None:
        """The model has been built."""

    def call(self, tokens: Tensor) -> Tensor:
        return self.model.embed(tokens)

    def compute_output_spec(self, tokens: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((*tokens.shape, self.model.model_size), self.compute_dtype)

    def compute_mask(self, tokens: Tensor, previous_mask: Any = None) -> Tensor | None:
        return self.model._real_tokens(tokens)
