"""`generate`, `stream` and a generating export, for any model that gives a `Decoder`."""

from keras_attention.generation.decoder import Decoder
from keras_attention.generation.inputs import Features, Images, Tokens
from keras_attention.generation.rows import Rows

__all__ = ["Decoder", "Features", "Images", "Rows", "Tokens"]
