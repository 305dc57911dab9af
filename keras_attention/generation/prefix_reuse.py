"""Starting a call from the cache that a `PrefixCache` has kept, as far as that still holds."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_attention.backend.compilation import has_dynamic_shapes
from keras_attention.backend.types import Tensor
from keras_attention.decoding.prefix_cache import PrefixCache
from keras_attention.generation.decoder import Decoder
from keras_attention.generation.driver import Loop
from keras_attention.generation.programs import Programs
from keras_attention.generation.rows import Rows, padded
from keras_attention.generation.runtime import CompiledRuntime


class Fingerprint:
    """Equal for a model at two moments, if its layers, settings and weights are the same."""

    def __init__(self, model: keras.Model, programs: Programs) -> None:
        self._model, self._programs = model, programs
        runtime = CompiledRuntime(programs, 0, jit_compile=not has_dynamic_shapes(False))
        self._sums = ops.convert_to_numpy(runtime.run(self._weighted_sums))

    def __eq__(self, other: Any) -> bool:
        return self._programs is other._programs and np.array_equal(self._sums, other._sums)

    def _weighted_sums(self) -> Tensor:
        """One number for each row of each weight, since a variable does not report a change.

        It reads the weights once, as a step does. A change that it misses is below rounding.
        """
        sums = []
        for weight in self._model.weights:
            width = weight.shape[-1] if len(weight.shape) > 1 else 1
            factors = np.random.default_rng(0).uniform(1, 2, (width, 1)).astype("float32")
            sums.append(ops.matmul(ops.reshape(ops.cast(weight, "float32"), (-1, width)), factors))
        return ops.concatenate(sums)


class LastCall(NamedTuple):
    """What a `PrefixCache` holds."""

    fingerprint: Fingerprint
    loop: Loop
    texts: list[np.ndarray]  # The tokens with which each row's cache is known to begin.
    beam_size: int


class PrefixReuse:
    """One call's use of a `PrefixCache`."""

    def __init__(
        self, holder: PrefixCache, model: keras.Model, decoder: Decoder, runtime: CompiledRuntime
    ) -> None:
        assert decoder._resizing is not None
        self._holder, self._model, self._decoder = holder, model, decoder
        self._resizing, self._runtime = decoder._resizing, runtime
        self._fingerprint = Fingerprint(model, runtime.programs)
        self._kept: LastCall | None = None

    def __call__(self, text: Rows, row_count: int, capacity: int) -> tuple[Any, Rows] | None:
        """A copy of the last call's cache, trimmed to each row's prefix, and the rest of `text`."""
        self._prompts = [tokens[mask] for tokens, mask in zip(*text, strict=True)]
        last: LastCall | None = self._holder._last
        self._holder.reused_lengths = [0] * len(self._prompts)
        if last is None or last.fingerprint != self._fingerprint:
            return None
        cache, (sources, lengths) = last.loop.cache.read(), np.zeros((2, row_count), "int32")
        ranges = map(ops.convert_to_numpy, self._resizing.trim_range(cache))
        least, most = (x[:: last.beam_size][: len(last.texts)] for x in ranges)
        for row, tokens in enumerate(self._prompts):
            # The last token is always read again, since it gives the first logits.
            common = np.minimum([_common_length(tokens[:-1], x) for x in last.texts], most)
            common *= common >= least
            sources[row], lengths[row] = common.argmax() * last.beam_size, common.max()
        if not lengths.any():
            return None
        self._holder.reused_lengths = lengths[: len(self._prompts)].tolist()
        arguments = cache, ops.convert_to_tensor(sources), ops.convert_to_tensor(lengths)
        cache = self._runtime.run(self._resizing.trim, *arguments, capacity=capacity)
        width = text.values.shape[1]
        unread = text.mask & (np.arange(width) >= lengths[: len(self._prompts), None])
        return cache, padded(Rows(text.values, unread), row_count, width)

    def release(self) -> None:
        """Call this before the cache is written to, so that an interruption leaves none behind."""
        if self._holder._last is self._kept:
            self._holder._last = self._kept = None

    def keep(self, loop: Loop, beam_size: int, has_ended: bool, check_weights: bool) -> None:
        """Leave the cache for the next call, unless another call has left its own since."""
        if self._kept is not None:
            return
        texts = self._prompts  # The beams of a row have only its prompt in common.
        if has_ended and beam_size == 1 and not (check_weights and self._weights_have_changed()):
            tokens, lengths = (ops.convert_to_numpy(x)[:, 0] for x in loop.found[:2])
            texts = [np.append(x, tokens[row, : lengths[row]]) for row, x in enumerate(texts)]
        self._holder._last = self._kept = LastCall(self._fingerprint, loop, texts, beam_size)

    def _weights_have_changed(self) -> bool:
        programs = Programs.of(self._model, self._decoder)
        return self._fingerprint != Fingerprint(self._model, programs)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    count = min(len(first), len(second))
    return int(np.argmin(np.append(first[:count] == second[:count], False)))
