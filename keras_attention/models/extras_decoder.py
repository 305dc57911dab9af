"""The `Decoder` for prompts that come with a condition, embeddings, coordinates or a prefix."""

from typing import Any

import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.compilation import TRACES
from keras_attention.backend.types import Tensor
from keras_attention.core.coordinates import Coordinates
from keras_attention.core.token_positions import take_columns
from keras_attention.decoding.progress import for_each_beam
from keras_attention.generation import buckets
from keras_attention.generation.inputs import Input
from keras_attention.generation.rows import Rows, left_aligned, on_host
from keras_attention.generation.runtime import Runtime
from keras_attention.models.decoders import Caches, StackDecoder, StackModel
from keras_attention.support.tensors import fill, indices, with_axes

Extras = dict[str, Any]  # Each has a row for every prompt. Coordinates are given as their parts.
_FOR_EACH_TOKEN = "tokens", "embeddings", "coordinates", "mask"


class ExtrasDecoder(StackDecoder):
    """If the extras have a "mask", they hold the prompt too, and `start` reads it in one pass.

    A prefix has to be read whole, and an embedding is no token that a step could take. So the first
    step then adds nothing to the cache, and gives the logits of the prompt's last state.
    """

    def __init__(
        self, model: StackModel, prompt: Input, start_token: int | None, extras: Extras
    ) -> None:
        super().__init__(model, prompt, start_token)
        self._extras, self._prefill_empty = extras, None

    def _use(self, runtime: Runtime) -> None:
        super()._use(runtime)
        if (new := self._extras.get("new_coordinates")) is not None:
            count = runtime.max_new_tokens
            message = f"new_coordinates must have a column for each of max_new_tokens={count}."
            backend.check(ops.shape(new)[1] >= count, message)

    def start(self, prompt: Rows, decoder_prompt: Any, capacity: Tensor) -> tuple[Any, Any, Rows]:
        # A compiled program keeps this decoder, which must not keep the tensors.
        extras, self._extras, row_count = self._extras, {}, ops.shape(prompt.values)[0]
        extras = _in_buckets(extras, row_count) if self._runtime.is_on_host else extras
        extras = {name: ops.convert_to_tensor(x) for name, x in extras.items()}
        context: Extras = {
            name: extras[name] for name in ("condition", "new_coordinates") if name in extras
        }
        caches, text = self._empty(row_count, capacity), decoder_prompt or prompt
        if decoder_prompt is not None:
            own = None if "mask" in extras else prompt
            context["keys"] = self._runtime.run(self._encode_with, own, extras)
        elif "mask" in extras:
            extras.pop("new_coordinates", None)
            context["states"], caches = self._runtime.run(self._read_prompt, caches, extras)
            text = Rows(ops.zeros((row_count, 1), "int32"), ops.ones((row_count, 1), "bool"))
        return context, (caches, ops.zeros((row_count,), "int32")), text

    def prefill(self, context: Any, cache: Any, chunk: Rows, is_empty: bool = False) -> Any:
        return self._runtime.run(self._prefill_with, context, cache[0], chunk), cache[1]

    def step(self, context: Any, cache: Any, tokens: Tensor) -> tuple[Tensor, Any]:
        (caches, count), given = cache, {"condition": context.get("condition")}
        is_new = with_axes(count > 0, 1) if "states" in context else None
        if (parts := context.get("new_coordinates")) is not None:
            column = ops.clip(with_axes(count, 1) - 1, 0, ops.shape(parts)[1] - 1)
            given["coordinates"] = take_columns(parts, column)
        x = self._model._embed_new(tokens[:, None], is_new)
        states, caches = self._extend_stack(
            context.get("keys"), caches, x, is_new, _for_stack(given)
        )
        states = (
            states[:, 0] if is_new is None else ops.where(is_new, states[:, 0], context["states"])
        )
        return self._model._logits(states), (caches, count + 1)

    def _for_beams(self, context: Any, beam_size: int) -> Any:
        others = for_each_beam({k: x for k, x in context.items() if k != "keys"}, beam_size)
        return others | {"keys": super()._for_beams(context.get("keys"), beam_size)}

    def grow(self, cache: Any, capacity: Tensor) -> Any:
        return super().grow(cache[0], capacity), cache[1]

    def _encode_with(self, prompt: Rows | None, extras: Extras) -> Caches:
        prompt = prompt or Rows(extras.get("tokens"), extras["mask"])
        return self._encode(prompt, embeddings=extras.get("embeddings"), **_for_stack(extras))

    def _read_prompt(self, caches: Caches, extras: Extras) -> tuple[Tensor, Caches]:
        """Each row's last state `[B,D]`, and the caches that hold the prompt."""
        mask = extras["mask"]
        x = self._model._embed_new(extras.get("tokens"), mask, extras.get("embeddings"))
        states, caches = self._extend_stack(None, caches, x, mask, _for_stack(extras))
        last = ops.max(fill(mask, indices(ops.shape(mask)[1])[None], 0), axis=1, keepdims=True)
        return take_columns(states, last)[:, 0], caches

    def _prefill_with(self, context: Extras, caches: Caches, chunk: Rows) -> Caches:
        x, given = self._model._embed_new(*chunk), _for_stack(context)
        return self._extend_stack(context.get("keys"), caches, x, chunk.mask, given)[1]


def _for_stack(extras: Extras) -> Extras:
    names = "coordinates", "prefix_lengths", "condition"
    found = {name: x for name in names if (x := extras.get(name)) is not None}
    return {name: Coordinates(x) if name == "coordinates" else x for name, x in found.items()}


def _in_buckets(extras: Extras, row_count: int) -> Extras:
    """As NumPy arrays without their padding, and then padded to sizes that recur."""

    def padded(name: str, x: np.ndarray) -> np.ndarray:
        missing = [(0, row_count - len(x)), *[(0, 0)] * (x.ndim - 1)]
        if name in _FOR_EACH_TOKEN:
            aligned = left_aligned(Rows(x, on_host(extras["mask"])))
            x = aligned.mask if name == "mask" else aligned.values
        if TRACES and name in (*_FOR_EACH_TOKEN, "new_coordinates"):
            missing[1] = 0, buckets.width_bucket(x.shape[1], least=32) - x.shape[1]
        return np.pad(x, missing)

    return {name: padded(name, on_host(x)) for name, x in extras.items()}
