"""The compiled programs that a model keeps, and noticing that it has changed under them."""

import dataclasses
import enum
import functools
import inspect
import types
import zlib
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attention.backend.compilation import State, compile_update, has_dynamic_shapes
from keras_attention.generation.inputs import Input
from keras_attention.layers import int8
from keras_attention.support import sublayers
from keras_attention.support.configured import Option
from keras_attention.support.public_paths import is_from_this_package
from keras_attention.support.target_device import targeting

KEPT_PROGRAM_COUNT = 48

# What `compile`, `fit`, `evaluate` and `predict` set on a model.
_TRAINING_ATTRIBUTES = {
    *("compiled", "loss", "steps_per_execution", "training"),
    *("stop_training", "stop_evaluating", "stop_predicting"),
    *("train_function", "test_function", "predict_function"),
}
_BY_VALUE = Option, Input, types.SimpleNamespace  # As their attributes are. So are dataclasses.
_FRAMEWORKS = "keras", "tensorflow", "torch"
_CALLABLES = types.FunctionType, types.MethodType, functools.partial


class Key(NamedTuple):
    """Which program to run, apart from its shapes."""

    name: Hashable
    jit_compile: bool
    device: str | None
    reads_model: bool  # False if it gets its weights as arguments.


class Programs:
    """They stay valid as the values of the weights change, but not its layers or their settings."""

    def __init__(self, model: keras.Model, decoder: object) -> None:
        self._model, self._layers = model, sublayers.all_layers(model)
        self._kept: dict[Hashable, Callable[..., Any]] = {}
        self.memo: dict[str, Any] = {}
        self._snapshot, self._has_traced = self._take_snapshot(decoder), False

    @classmethod
    def of(cls, model: keras.Model, decoder: object) -> "Programs":
        """Those that the model has kept, or new ones if it or its decoder has changed."""
        kept = vars(model).get("_programs")
        if kept is None or kept._snapshot != kept._take_snapshot(decoder):
            kept = vars(model)["_programs"] = cls(model, decoder)  # Keras would track `setattr`.
        return kept

    def accept_changes_by_tracing(self, decoder: object) -> None:
        """A layer that counts its calls in an attribute would otherwise always compile again."""
        if self._has_traced:
            self._snapshot, self._has_traced = self._take_snapshot(decoder), False

    def _take_snapshot(self, decoder: object) -> Any:
        """What a trace may have read and kept. A plain Keras layer does not report a change."""
        layers = [(x.dtype_policy.name, _settings(x)) for x in self._layers]
        # Each call has a new decoder, and so new functions in it.
        own = {name: x for name, x in _settings(decoder).items() if not isinstance(x, _CALLABLES)}
        own["start_token"] = getattr(decoder, "start_token", None)
        return [*map(id, self._model.variables)], layers, type(decoder).__qualname__, own

    def call(self, key: Key, function: Callable[..., Any], state: State, *arguments: Any) -> Any:
        """Run `function(cache, *arguments) -> (cache, result)`, and keep the cache in `state`."""
        shapes = [(path, _spec(x)) for path, x in keras.tree.flatten_with_path(arguments)]
        entry = key, state.specs(), *shapes
        self._has_traced |= entry not in self._kept
        program = self._kept.pop(entry, None) or self._compile(key, function)
        self._kept[entry] = program  # The most recently used comes last.
        for oldest in list(self._kept)[:-KEPT_PROGRAM_COUNT]:
            self._kept.pop(oldest, None)
        return program(state, *arguments)

    def _compile(self, key: Key, function: Callable[..., Any]) -> Callable[..., Any]:
        model, (_, jit_compile, device, reads_model) = self._model, key
        casts = reads_model and has_dynamic_shapes(jit_compile)

        def traced(*arguments: Any) -> Any:
            # Here, outside any loop, int8 weights are cast once for a call.
            with targeting(device), int8.as_floats(model) if casts else nullcontext():
                return function(*arguments)

        return compile_update(traced, model.variables if reads_model else (), jit_compile)


def _spec(x: Any) -> Hashable:
    return None if x is None else (tuple(x.shape), str(x.dtype))


def _settings(x: Any) -> dict[str, Any]:
    kind: type = type(x)
    names = (name for name in vars(x) if name[0] != "_" or name in _names_in_users_code(kind))
    found = {name: _setting(vars(x)[name]) for name in names if name not in _TRAINING_ATTRIBUTES}
    return {name: value for name, value in found.items() if value is not None}


@functools.cache
def _names_in_users_code(kind: type) -> set[str]:
    """These tell a user's private attributes from those in which Keras keeps its books."""

    def names(code: types.CodeType) -> set[str]:
        inner = (names(x) for x in code.co_consts if isinstance(x, types.CodeType))
        return {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}.union(*inner)

    found: set[str] = set()
    for each in kind.__mro__:
        if each.__module__.split(".")[0] not in _FRAMEWORKS and not is_from_this_package(each):
            members = [inspect.unwrap(getattr(x, "fget", x)) for x in vars(each).values()]
            found = found.union(*(names(x.__code__) for x in members if inspect.isfunction(x)))
    return found


def _setting(x: Any) -> Any:
    """None for anything else, such as a tensor that a layer keeps from its last call."""
    if isinstance(x, (str, int, float, keras.Layer, enum.Enum, np.generic, *_CALLABLES)):
        return x
    if isinstance(x, np.ndarray):
        return x.shape, zlib.crc32(x.tobytes())
    if isinstance(x, list | tuple | set | dict):
        if len(x) > 256:  # Such as a vocabulary.
            return zlib.crc32(repr(x).encode())
        found = enumerate(map(_setting, x.items() if isinstance(x, dict) else x))
        return [pair for pair in found if pair[1] is not None] or None
    is_plain = isinstance(x, _BY_VALUE) or dataclasses.is_dataclass(x)
    return (type(x), _settings(x)) if is_plain and hasattr(x, "__dict__") else None
