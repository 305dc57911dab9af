"""Keras's two attention layers on this package's core: change the import, and keep the weights."""

from keras_attention.drop_in.layers import GroupedQueryAttention as GroupQueryAttention
from keras_attention.drop_in.layers import MultiHeadAttention

__all__ = ["GroupQueryAttention", "MultiHeadAttention"]
