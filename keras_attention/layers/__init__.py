"""The layers. `keras_attention` exports the public ones."""

from keras_attention.support import old_paths

__getattr__ = old_paths.attribute_reader(__name__)
