"""Sampling, with noise that is a pure function of the seed, the prompt, the step and the token."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention.backend import HASH_DTYPE
from keras_attention.backend.types import Tensor
from keras_attention.core.dropout import mix, word
from keras_attention.decoding.strategy import (
    Choice,
    Progress,
    Prompt,
    Settings,
    Strategy,
    largest,
    members,
    penalize_repeats,
)
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.target_device import device_integer, on_device
from keras_attention.support.tensors import device_indices, fill


@register
class Sample(Strategy):
    """Draws each token from the model's distribution, reshaped and cut.

    The repetition penalty applies first, then the temperature, `top_k` and `top_p`. Tokens that
    tie at a cut are all kept. Returned scores are the model's own, with none of these applied.

    Given a seed, a row's draws depend on that seed and on its prompt, not on its neighbours, its
    padding or the backend. Repeats of one prompt in a batch get different draws, unless each row
    has a seed of its own.

    Args:
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: Keep this many of the likeliest tokens. `None` keeps all.
        top_p: Keep the fewest likeliest tokens whose probabilities sum to this, out of what
            `top_k` left (https://arxiv.org/abs/1904.09751). `None` keeps all.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the
            tokens in the text so far (https://arxiv.org/abs/1909.05858).
        seed: An integer, or one for each row. `None` draws anew on every call, from the
            generator that `keras.utils.set_random_seed` sets.

    Example:
        >>> def step(tokens, state):
        ...     return keras.ops.convert_to_tensor([[0.0, 2.0, 1.0, 2.5]]), state
        >>> strategy = ka.decoding.Sample(temperature=0.8, top_k=2, seed=1)
        >>> result = ka.decoding.generate(step, (), [0], max_new_tokens=20, strategy=strategy)
        >>> np.unique(keras.ops.convert_to_numpy(result.tokens)).tolist()
        [1, 3]
    """

    _config_names = ("temperature", "top_k", "top_p", "repetition_penalty", "seed")
    _takes_padded_batch = Shortcut("settings", "start", "choose")

    def __init__(
        self,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        repetition_penalty: float = 1.0,
        seed: int | Sequence[int] | None = None,
    ) -> None:
        self.temperature = checks.number("temperature", temperature)
        if self.temperature < 0:
            raise ValueError(f"temperature must be 0 or more. Received {temperature!r}.")
        self.top_k = checks.optional_count("top_k", top_k)
        self.top_p = None if top_p is None else checks.positive("top_p", top_p)
        if self.top_p is not None and self.top_p > 1:
            raise ValueError(f"top_p must be at most 1. Received {top_p!r}.")
        self.repetition_penalty = checks.positive("repetition_penalty", repetition_penalty)
        self.seed = None if seed is None else _as_seed(seed)

    def settings(self, seed: Tensor | None = None) -> Settings:
        """Return scalars. A caller may put a `[B]` tensor in the place of any, or add `top_k`."""
        if seed is None:
            seed = keras.random.randint((), 0, 2**31 - 1) if self.seed is None else self.seed
        settings = {
            "seed": ops.convert_to_tensor(seed, "int32"),
            "temperature": ops.convert_to_tensor(self.temperature, "float32"),
        }
        if self.top_p not in (None, 1.0):
            settings["top_p"] = ops.convert_to_tensor(self.top_p, "float32")
        if self.repetition_penalty != 1:
            settings["penalty"] = ops.convert_to_tensor(self.repetition_penalty, "float32")
        return settings

    def structure(self) -> object:
        return Sample if type(self) is Sample else super().structure(), self.top_k

    def start(self, settings: Settings, prompt: Prompt) -> Settings:
        seed = settings["seed"]
        checks.once_or_per_row("seed", seed, ops.shape(prompt.tokens)[0])
        positions = ops.cumsum(ops.cast(prompt.mask, "int32"), axis=1)
        hashes = _hash(positions, prompt.tokens)
        fingerprints = _hash(ops.sum(ops.where(prompt.mask, hashes, 0), axis=1))
        repeats = fingerprints * 0 if len(seed.shape) else _count_earlier_equals(fingerprints)
        settings = {**settings, "seed": _hash(seed, fingerprints, repeats)}
        return {name: ops.reshape(value, (-1, 1)) for name, value in settings.items()}

    def choose(
        self, logits: Tensor, progress: Progress, prompt: Prompt, settings: Settings
    ) -> Choice:
        vocabulary_size = ops.shape(logits)[1]
        if "penalty" in settings:
            logits = penalize_repeats(logits, _text_so_far(progress, prompt), settings["penalty"])

        is_greedy = settings["temperature"] < 1e-30  # Some processors flush smaller ones to 0.
        logits = logits - ops.max(logits, axis=-1, keepdims=True)  # So that none overflows upward.
        logits = logits / ops.where(is_greedy, 1.0, settings["temperature"])
        if self.top_k is not None or "top_k" in settings or "top_p" in settings:
            logits = ops.where(self._kept(logits, settings), logits, -math.inf)

        # The largest logit plus Gumbel noise is a draw from the softmax. Unlike a search of the
        # cumulative sum, it is hardly ever changed by the rounding that differs between batches.
        bits = _hash_word(settings["seed"], progress.index, device_indices(vocabulary_size))
        uniform = (ops.cast(ops.bitwise_and(bits, word(2**23 - 1)), "float32") + 0.5) / 2**23
        noise = ops.where(is_greedy, 0.0, -ops.log(-ops.log(uniform)))
        return Choice(largest(logits + noise))

    def _kept(self, logits: Tensor, settings: Settings) -> Tensor:
        """Return which tokens pass `top_k` and `top_p`: `[B, V]`."""
        count = vocabulary_size = ops.shape(logits)[1]
        if self.top_k is not None and "top_k" not in settings:
            count = (min if isinstance(count, int) else ops.minimum)(count, self.top_k)
        best, tokens = ops.top_k(logits, count)  # [B, count], in falling order
        kept = best > -math.inf
        if "top_k" in settings:
            top_k = on_device(settings["top_k"])
            kept = ops.logical_and(kept, ops.logical_or(top_k == 0, device_indices(count) < top_k))
        if "top_p" in settings:
            shares = ops.softmax(ops.where(kept, best, -math.inf), axis=-1)
            is_needed = ops.cumsum(shares, axis=-1) - shares < settings["top_p"]
            kept = ops.logical_and(kept, ops.logical_or(is_needed, settings["top_p"] >= 1))
        lowest = ops.min(ops.where(kept, best, math.inf), axis=-1, keepdims=True)
        # The comparison only adds the ties. XLA may compute `logits` twice and round the copies
        # differently, so that the token at the cut would fall short of its own value.
        passing = members(fill(kept, ops.cast(tokens, device_integer()), -1), vocabulary_size)
        return ops.logical_or(passing, logits >= lowest)


def _as_seed(seed: Any) -> Any:
    """Return one seed as an `int`, and several as a list."""
    seeds = np.asarray(seed)
    if seeds.dtype.kind not in "iu" or seeds.ndim > 1 or np.any(seeds != seeds.astype("int32")):
        raise ValueError(
            f"seed must be an integer that fits int32, or one for each row. Received seed={seed!r}."
        )
    return seeds.tolist()


def _hash_word(*values: Tensor) -> Tensor:
    """Hash integer tensors, which broadcast, into one tensor of 32 bits."""
    bits = word(0)
    for value in values:
        bits = mix(bits + mix(ops.cast(value, HASH_DTYPE) + word(0x9E3779B9)) * word(3))
    return bits


def _hash(*values: Tensor) -> Tensor:
    """The same as int32 that is never negative."""
    return ops.cast(ops.bitwise_and(_hash_word(*values), word(2**31 - 1)), "int32")


def _count_earlier_equals(values: Tensor) -> Tensor:
    """Number the members of each group of equal values from 0: `[7, 3, 7] -> [0, 0, 1]`."""
    ranks = ops.cast(ops.argsort(ops.argsort(values)), "int32")
    return ranks - ops.cast(ops.searchsorted(ops.sort(values), values), "int32")


def _text_so_far(progress: Progress, prompt: Prompt) -> Tensor:
    """Return each row's tokens, with -1 in the slots that hold none."""
    is_written = ops.arange(ops.shape(progress.tokens)[1]) < progress.index
    text = ops.where(is_written, progress.tokens, -1)
    if prompt.is_continued:
        text = ops.concatenate([ops.where(prompt.mask, prompt.tokens, -1), text], 1)
    return text
