"""A checkpoint's `generation_config.json`, as a model's defaults and back."""

from typing import Any

import keras

from keras_attention.convert.origin import Origin


def read(model: keras.Model, origin: Origin) -> None:
    """Give `model` the checkpoint's settings of generation, beyond its special tokens."""


def written(model: keras.Model, origin: Origin) -> dict[str, Any]:
    """The content of the file for `model` as it is now."""
    return origin.generation_config
