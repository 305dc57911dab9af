"""The compiled pieces of generation that a model keeps, and the few sizes that they come in."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import keras

from keras_attention import backend
from keras_attention.backend.compilation import TRACES, State, compile_update
from keras_attention.models.stepping import FIRST_STEP_COUNT, may_overwrite
from keras_attention.support.inference import inferring
from keras_attention.support.likeness import first_alike
from keras_attention.support.target_device import target_device, targeting

KEPT_PROGRAM_COUNT = 48
LONG_PIECE = 256
FIRST_SLOT_COUNT = 4096  # For all rows together. Each growth past it compiles the loop again.

# Not an attribute of the model, which Keras would track, save and copy.
_KEPT: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def rounded_batch(count: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48, …"""
    power = _power_of_two(count)
    return 3 * power // 4 if 8 < count <= 3 * power // 4 else power


def rounded_length(count: int, least: int = 64) -> int:
    """A power of two from `least` to 4,096, or else a multiple of that."""
    return max(_power_of_two(count), least) if count <= 4096 else -(-count // 4096) * 4096


def rounded_room(count: int, row_count: int) -> int:
    """Spare room costs memory and no time. One row needs little, and as a chat it will grow."""
    return rounded_length(count, 1024 if row_count == 1 and count > 128 else 128)


def first_capacity(text_length: int, row_count: int) -> int:
    """The tokens that a row's cache holds before it first grows, if that many are asked for."""
    return max(text_length + FIRST_STEP_COUNT - 1, FIRST_SLOT_COUNT // row_count)


def piece_width(remaining: int, row_count: int) -> int:
    """How many tokens of each prompt to read at once."""
    if not TRACES:
        return min(remaining, LONG_PIECE)
    return LONG_PIECE if remaining > LONG_PIECE // 2 else 32 if row_count < 4 else 16


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def forget(model: keras.Model) -> None:
    _KEPT.pop(model, None)


class Programs:
    """A model's programs, which stay valid as the values of its weights change."""

    def __init__(self, model: Any, jit_compile: bool) -> None:
        self._model, self._variables = model, list(model.variables)
        self.jit_compile, self._device = jit_compile, target_device()
        self._kept = _KEPT.setdefault(model, {})
        identities = list(map(id, self._variables))  # LoRA and quantization change them.
        if any(list(map(id, held)) != identities for held, _ in list(self._kept.values())[:1]):
            self._kept.clear()

    def state(self, nest: Any = ()) -> State:
        return State(nest, self.jit_compile)

    def run(self, function: Callable[..., Any], state: State, *arguments: Any, **fixed: Any) -> Any:
        return self.get(function, state, *arguments, **fixed)(state, *arguments)

    def get(
        self, function: Callable[..., Any], state: State, *arguments: Any, **fixed: Any
    ) -> Callable[..., Any]:
        """`function(model, state, *arguments, **fixed) -> (state, results)` for these shapes.

        The result takes a `State` and the arguments, updates the state, and gives the results.
        """
        shapes = [(path, _spec(x)) for path, x in keras.tree.flatten_with_path(arguments)]
        options = [x.structure() if hasattr(x, "structure") else x for x in fixed.values()]
        key = function, state.specs(), *shapes, *options, self.jit_compile, self._device
        entry = self._kept.pop(key, None) or (self._variables, self._compiled(function, fixed))
        self._kept[key] = entry  # The most recently used comes last.
        for oldest in list(self._kept)[:-KEPT_PROGRAM_COUNT]:
            self._kept.pop(oldest, None)
        return entry[1]

    def block_templates(self) -> list[int] | None:
        """For each block of the decoder, the one whose program serves it, if that can be told."""
        entry = self._kept.get("templates")
        entry = entry or (self._variables, first_alike(self._model.decoder.blocks))
        return self._kept.setdefault("templates", entry)[1]

    def _compiled(self, function: Callable[..., Any], fixed: dict[str, Any]) -> Callable[..., Any]:
        reference = weakref.ref(self._model)  # A strong one would keep the model alive for ever.
        device, without_xla = self._device, backend.NAME == "tensorflow" and not self.jit_compile

        def of_model(*arguments: Any) -> Any:
            model = reference()
            facts = {"without_xla": without_xla, "owns_caches": may_overwrite(model, without_xla)}
            with targeting(device), inferring(**facts):
                return function(model, *arguments, **fixed)

        # One that is given a template gets the weights that it reads as arguments.
        variables = () if "template" in fixed else self._variables
        return compile_update(of_model, variables, self.jit_compile)


def _spec(x: Any) -> Hashable:
    return None if x is None else (tuple(x.shape), str(x.dtype))
