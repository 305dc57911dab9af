"""Collecting the weights of every attention layer in a model."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.core.recording import recording
from keras_attention.inspection.calls import by_name, prepare


def attention_maps(
    model: keras.Layer, inputs: Any, *args: Any, **kwargs: Any
) -> dict[str, np.ndarray]:
    """Call `model` once, and give the weights of each of its attention layers by name.

    Args:
        model: any Keras model or layer that holds layers of this package. It is not changed.
        inputs: what the model is called with. Further arguments are handed on too.

    Returns:
        NumPy arrays in the order of the calls, each shaped as its layer's `attention_weights` is:
        `[B,N,F,T]` for `MultiHeadAttention`. A name is the path of layer names below `model`.
        A name's second use, as when a layer is called twice, ends in `:2`, and so on.

    Example:
        >>> model = ka.LanguageModel(20, model_size=8, head_count=2, layer_count=2)
        >>> maps = ka.attention_maps(model, np.array([[3, 4, 5]]))
        >>> {name: weights.shape for name, weights in maps.items()}
        {'decoder/block_0/attention': (1, 2, 3, 3), 'decoder/block_1/attention': (1, 2, 3, 3)}
    """
    prepare(model, inputs, args, kwargs)
    with recording() as records:
        model(inputs, *args, **kwargs)
    maps = by_name(model, records)
    for name, weights in maps.items():
        if not backend.is_concrete(weights):
            raise ValueError(f"{name} ran in compiled code, where its weights cannot be read.")
    return {name: ops.convert_to_numpy(weights) for name, weights in maps.items()}
