"""Tracing one block for all those that differ from it only in the values of their weights.

Each layer states what it computes through its class and its constructor's arguments, as its
attributes of those names hold them now. Blocks whose statements are equal share a trace.
"""

import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.cache.full import Cache, CacheMode
from keras_attention.cache.window import new_append
from keras_attention.layers import int8
from keras_attention.layers.transformer.blocks import Block
from keras_attention.support import sublayers
from keras_attention.support.public_paths import is_from_this_package

_KERAS_LAYERS = keras.layers.LayerNormalization, keras.layers.RMSNormalization
_UNUSED_IN_INFERENCE = (
    "self",
    "name",
    "seed",
    "drop_path",
    "initializer",
    "regularizer",
    "constraint",
)


class _UsersCode(Exception):
    """A user's class or function may read anything, even a variable of another layer."""


def representatives(blocks: Sequence[Block]) -> list[int] | None:
    """For each block, the index of the first whose trace serves it; None if none can be shared."""
    first: dict[Hashable, int] = {}
    try:
        return [first.setdefault(_trace_key(block), index) for index, block in enumerate(blocks)]
    except _UsersCode:
        return None


def weights_of(block: Block) -> list[Tensor]:
    return [*map(backend.read_variable, block.variables)]


def extend_as(
    block: Block,
    mode: CacheMode,
    weights: list[Tensor],
    x: Tensor,
    mask: Tensor | None,
    cache: dict[str, Cache],
) -> tuple[Tensor, Cache]:
    """The output and the self-attention cache of a block like `block` that has these `weights`."""
    as_floats = set(map(id, int8.weights_to_cast(block))) if mode.dynamic_shapes else ()
    with keras.StatelessScope() as scope:
        for variable, value in zip(block.variables, weights, strict=True):
            value = ops.cast(value, "float32") if id(variable) in as_floats else value
            scope.add_update((variable, value))
        x, cache = block._extend(x, cache, new_append(cache["attention"], x, mask, None, mode=mode))
    return x, cache["attention"]


def _trace_key(block: Block) -> Hashable:
    parts = [("", block), *((path, x) for path, x, _ in sublayers.walk(block))]
    variables = tuple((x.name, tuple(x.shape), x.dtype) for x in block.variables)
    return variables, *((path, x.dtype_policy.name, _arguments(x)) for path, x in parts)


def _arguments(x: Any) -> Hashable:
    kind: type = type(x)
    is_keras_helper = kind.__module__.startswith("keras.") and not isinstance(x, keras.Layer)
    if not (is_from_this_package(kind) or kind in _KERAS_LAYERS):
        if not is_keras_helper:
            raise _UsersCode
        return repr(x.get_config()) if hasattr(x, "get_config") else id(x)
    if isinstance(x, keras.Layer):
        if "call" in vars(x) or not getattr(x, "_has_builtin_hooks", True):
            raise _UsersCode
        return kind, *(_value(getattr(x, name, None)) for name in _argument_names(kind))
    return kind, _value(x.get_config())


@functools.cache
def _argument_names(kind: type) -> list[str]:
    constructors = (vars(x)["__init__"] for x in kind.__mro__ if "__init__" in vars(x))
    names = {name for each in constructors for name in inspect.signature(each).parameters}
    return sorted(name for name in names if not name.endswith(_UNUSED_IN_INFERENCE))


def _value(x: Any) -> Hashable:
    if x is None or isinstance(x, str | int | float):
        return x
    if isinstance(x, keras.Layer | keras.Variable):  # These are listed apart.
        return type(x).__qualname__
    if isinstance(x, list | tuple | dict):
        return tuple(map(_value, x.items() if isinstance(x, dict) else x))
    if not inspect.isfunction(x):
        return _arguments(x)
    if not (x.__module__.startswith("keras.") or is_from_this_package(x)):
        raise _UsersCode
    return x
