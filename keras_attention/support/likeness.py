"""Which layers differ in nothing but the values of their weights, so that one trace serves them."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import keras

from keras_attention.support import sublayers

# Keras wraps the last three for each layer. None of these acts in inference.
_IDLE_ATTRIBUTES = ("name", "seed", "seed_generator", "build", "quantize", "training")
_IDLE_VALUES = keras.Layer, keras.Variable, keras.initializers.Initializer


class _UsersCode(Exception):
    """It may keep anything anywhere, even a variable of another layer."""


def first_alike(layers: Sequence[keras.Layer]) -> list[int] | None:
    """For each layer, the index of the first that computes the same function of its variables.

    None if any of them holds a user's code.
    """
    seen: dict[Hashable, int] = {}
    try:
        return [seen.setdefault(_traits(layer), index) for index, layer in enumerate(layers)]
    except _UsersCode:
        return None


def _traits(layer: keras.Layer) -> Hashable:
    parts = [("", layer), *((path, x) for path, x, _ in sublayers.walk(layer))]
    variables = tuple((x.name, tuple(x.shape), x.dtype) for x in layer.variables)
    return variables, *((path, x.dtype_policy.name, _attributes(x)) for path, x in parts)


def _attributes(x: Any) -> Any:
    kind = x if inspect.isfunction(x) else type(x)
    if not kind.__module__.startswith(("keras.", "keras_attention.")):
        raise _UsersCode
    held = (pair for pair in sorted(vars(x).items()) if pair[0] not in _IDLE_ATTRIBUTES)
    return kind, *((name, _value(value)) for name, value in held if not name.startswith("_"))


def _value(x: Any) -> Any:
    if isinstance(x, _IDLE_VALUES):  # Layers and variables are listed apart.
        return type(x)
    if x is None or isinstance(x, str | int | float):
        return x
    if isinstance(x, list | tuple | dict):
        return tuple(map(_value, x.items() if isinstance(x, dict) else x))
    return _attributes(x) if hasattr(x, "__dict__") else id(x)
