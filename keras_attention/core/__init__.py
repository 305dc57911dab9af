"""`attend()`, its paths, and the scope, masks and scores that it takes."""

from keras_attention.support import old_paths

__getattr__ = old_paths.attribute_reader(__name__)
