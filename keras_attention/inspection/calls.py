"""What every look into a model does: check and build it, and name the layers that attended."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeVar

import keras

from keras_attention.support import sublayers

Finding = TypeVar("Finding")


def prepare(model: keras.Layer, inputs: Any, args: Any, kwargs: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise ValueError(f"model must be a Keras model or layer. Received {model!r}.")
    if any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten((inputs, args, kwargs))):
        raise ValueError(
            "inputs must hold values. Received a symbolic tensor: to make weights an output of a "
            "functional model, use the layer's attention_weights."
        )
    if not all(layer.built for layer in sublayers.all_layers(model)):
        model(inputs, *args, **kwargs)  # Keras may build by tracing, which must not be recorded.


def by_name(model: keras.Layer, found: Sequence[tuple[keras.Layer, Finding]]) -> dict[str, Finding]:
    """What was found for each layer, under the layer's path of names below `model`."""
    if not found:
        raise ValueError(
            f"model must call an attention layer of keras_attention outside compiled code, but "
            f"{model.name!r} called none. ka.from_keras converts Keras's own."
        )
    paths, named = _paths(model), dict[str, Finding]()
    for layer, finding in found:
        path = paths.get(id(layer), layer.name)
        names = itertools.chain([path], (f"{path}:{use}" for use in itertools.count(2)))
        named[next(name for name in names if name not in named)] = finding
    return named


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
