"""Multi-head attention, after Swift for TensorFlow's."""

from keras_attention.layers.multi_head.attention import MultiHeadAttention
from keras_attention.layers.multi_head.attention_input import AttentionInput

__all__ = ["AttentionInput", "MultiHeadAttention"]
