"""Trained weights from elsewhere, in this package's ordinary layers, and back."""

from keras_attention.convert.export import to_huggingface
from keras_attention.convert.huggingface import from_huggingface
from keras_attention.convert.keras_layers import from_keras
from keras_attention.convert.peft import load_lora, save_lora
from keras_attention.convert.torch_modules import from_torch

__all__ = [
    "from_huggingface",
    "from_keras",
    "from_torch",
    "load_lora",
    "save_lora",
    "to_huggingface",
]
