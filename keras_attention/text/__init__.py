"""Tokenizers as TensorFlow ops, which run in `tf.data` and in a server."""

from keras_attention.text.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
