"""Activations that published models use and Keras has no name for."""

import keras

from keras_attention.backend.types import Tensor
from keras_attention.support.configured import register


@register
def tanh_gelu(x: Tensor) -> Tensor:
    """GELU in its tanh form. Keras's "gelu" is the exact one."""
    return keras.activations.gelu(x, approximate=True)
