"""Collecting the weights of every attention layer in a model."""

import itertools
from collections import deque
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.core.recording import recording
from keras_attention.support import sublayers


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
    if not isinstance(model, keras.Layer):
        raise ValueError(f"model must be a Keras model or layer. Received {model!r}.")
    if any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten((inputs, args, kwargs))):
        raise ValueError(
            "inputs must hold values. Received a symbolic tensor: to make weights an output of a "
            "functional model, use the layer's attention_weights."
        )
    if not all(layer.built for layer in sublayers.all_layers(model)):
        model(inputs, *args, **kwargs)  # Keras may build by tracing, which must not be recorded.
    with recording() as records:
        model(inputs, *args, **kwargs)
    if not records:
        raise ValueError(
            f"model must call an attention layer of keras_attention outside compiled code, but "
            f"{model.name!r} called none. ka.from_keras converts Keras's own."
        )

    paths, maps = _paths(model), dict[str, np.ndarray]()
    for layer, weights in records:
        path = paths.get(id(layer), layer.name)
        if not backend.is_concrete(weights):
            raise ValueError(f"{path} ran in compiled code, where its weights cannot be read.")
        names = itertools.chain([path], (f"{path}:{use}" for use in itertools.count(2)))
        maps[next(name for name in names if name not in maps)] = ops.convert_to_numpy(weights)
    return maps


def _paths(model: keras.Layer) -> dict[int, str]:
    """By id, the shortest path of names to each layer: a shared layer has several."""
    paths, parents = {id(model): model.name}, deque([("", model)])
    while parents:
        prefix, parent = parents.popleft()
        for _, child in sublayers.children(parent):
            if id(child) not in paths:
                paths[id(child)] = prefix + child.name
                parents.append((f"{prefix}{child.name}/", child))
    return paths
