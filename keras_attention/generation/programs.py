"""The compiled programs that a model keeps, and noticing that it has changed under them."""

import inspect
import numbers
import zlib
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention.backend.compilation import State, compile_update, has_dynamic_shapes
from keras_attention.layers import int8
from keras_attention.support import sublayers
from keras_attention.support.configured import Option
from keras_attention.support.target_device import targeting

KEPT_PROGRAM_COUNT = 48

# What `compile`, `fit`, `evaluate` and `predict` set on a model.
_TRAINING_ATTRIBUTES = {
    *("compiled", "loss", "steps_per_execution", "training"),
    *("stop_training", "stop_evaluating", "stop_predicting"),
    *("train_function", "test_function", "predict_function"),
}


class Programs:
    """They stay valid as the values of the weights change, but not its layers or their settings."""

    def __init__(self, model: keras.Model, snapshot: Any) -> None:
        self._model, self._snapshot = model, snapshot
        self._kept: dict[Hashable, Callable[..., Any]] = {}
        self.memo: dict[str, Any] = {}

    @classmethod
    def of(cls, model: keras.Model) -> "Programs":
        """Those that the model has kept, or new ones if it has changed."""
        kept, snapshot = vars(model).get("_programs"), _snapshot(model)
        if kept is None or kept._snapshot != snapshot:
            kept = vars(model)["_programs"] = cls(model, snapshot)  # Keras would track `setattr`.
        return kept

    def call(
        self,
        name: Hashable,
        function: Callable[..., Any],
        state: State,
        arguments: tuple[Any, ...],
        jit_compile: bool,
        device: str | None,
        reads_model: bool,
    ) -> Any:
        """Run `function(cache, *arguments) -> (cache, result)`, and keep the cache in `state`."""
        shapes = [(path, _spec(x)) for path, x in keras.tree.flatten_with_path(arguments)]
        key = name, state.specs(), *shapes, jit_compile, device
        kept = self._kept.pop(key, None)
        program = kept or self._compile(function, jit_compile, device, reads_model)
        self._kept[key] = program  # The most recently used comes last.
        for oldest in list(self._kept)[:-KEPT_PROGRAM_COUNT]:
            self._kept.pop(oldest, None)
        return program(state, *arguments)

    def _compile(
        self, function: Callable[..., Any], jit_compile: bool, device: str | None, reads_model: bool
    ) -> Callable[..., Any]:
        model, casts = self._model, reads_model and has_dynamic_shapes(jit_compile)

        def traced(*arguments: Any) -> Any:
            # Here, outside any loop, int8 weights are cast once for a call.
            floats = int8.as_floats(model, _as_float) if casts else nullcontext()
            with targeting(device), floats:
                return function(*arguments)

        return compile_update(traced, model.variables if reads_model else (), jit_compile)


def _as_float(weight: keras.Variable) -> Any:
    return ops.cast(weight, "float32")


def _spec(x: Any) -> Hashable:
    return None if x is None else (tuple(x.shape), str(x.dtype))


def _snapshot(model: keras.Model) -> Any:
    """All that a trace may have read and kept. Layers, options and functions compare by identity.

    A plain Keras layer does not report that it has changed, so each call has to look.
    """
    layers = sublayers.all_layers(model)
    variables = [*map(id, model.variables)]
    return variables, [(x, x.dtype_policy.name, _settings(x)) for x in layers]


def _settings(x: Any) -> dict[str, Any]:
    public = (name for name in vars(x) if name[0] != "_" and name not in _TRAINING_ATTRIBUTES)
    return {name: value for name in public if (value := _setting(vars(x)[name])) is not None}


def _setting(x: Any) -> Any:
    """None for anything else, such as a tensor that a layer keeps from its last call."""
    if isinstance(x, str | numbers.Real) or inspect.isfunction(x):
        return x
    if isinstance(x, np.ndarray):
        return x.shape, zlib.crc32(x.tobytes())
    if isinstance(x, dict):
        return _setting([*x.items()])
    if isinstance(x, list | tuple):
        return [value for value in map(_setting, x) if value is not None] or None
    return (x, _settings(x)) if isinstance(x, Option) else None
