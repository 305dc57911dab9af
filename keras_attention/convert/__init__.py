"""Trained weights from elsewhere, in this package's ordinary layers."""

from keras_attention.convert.huggingface import from_huggingface
from keras_attention.convert.keras_layers import from_keras
from keras_attention.convert.torch_modules import from_torch

__all__ = ["from_huggingface", "from_keras", "from_torch"]
