"""Warm decoding: streams, prefix caches, spare capacity and int8."""

import functools
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import keras_attention as ka
from benchmarks.serving.timing import Figures, in_turns, seconds, served

NAME, NEW = "distilbert/distilgpt2", 32
TEXT = np.random.default_rng(0).integers(49_000, size=(8, 1020), dtype="int32")
OPTIONS: dict[str, Any] = {"max_new_tokens": NEW, "stop_tokens": ()}


@functools.cache
def _model() -> Any:
    return ka.from_huggingface(NAME)


def chat() -> Figures:
    yield from _chat("distilgpt2", _model())
    yield from _chat("SmolLM2", ka.from_huggingface("HuggingFaceTB/SmolLM2-135M-Instruct"))


def _chat(name: str, model: Any) -> Figures:
    prompt, cache = TEXT[:1, :32], ka.decoding.PrefixCache()
    calls = lambda: list(model.stream(prompt, **OPTIONS)), lambda: model.generate(prompt, **OPTIONS)
    yield f"{name}: `stream`, over `generate`, ms", *in_turns(*calls)

    def first_token(length: int, cache: Any) -> int:
        return next(model.stream(TEXT[:1, :length], max_new_tokens=4, prefix_cache=cache))[0]

    def turn(cache: Any) -> float:
        if cache is not None:
            first_token(1000, cache)
        return seconds(partial(first_token, 1020, cache))

    times = [(turn(None), turn(cache)) for _ in range(4)][1:]
    assert first_token(1020, None) == first_token(1020, cache)
    medians = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    yield f"{name}: first token after 1,000 and 20 more, no `PrefixCache` over one, ms", *medians


def spare_capacity() -> Figures:
    model = _model()

    def own_loop(capacity: int, jit_compile: bool) -> Callable[[], Any]:
        def decode(tokens: tf.Tensor) -> tf.Tensor:
            cache = model.new_cache(1, capacity)
            return ka.decoding.generate(model.decode_step, cache, tokens, max_new_tokens=NEW).tokens

        compiled = tf.function(decode, jit_compile=jit_compile, autograph=False)
        return lambda: compiled(TEXT[0, :1]).numpy()

    for name, jit_compile in (("XLA", True), ("no XLA", False)):
        times = in_turns(own_loop(4096, jit_compile), own_loop(64, jit_compile))
        yield f"32 steps in a user's loop, {name}: capacity for 4,096, over 64, ms", *times

    # distilgpt2's own positions end at 1,024.
    long = ka.LanguageModel(50257, 768, 12, 6, feed_forward_size=3072, tie_embeddings=True)
    stop = ka.decoding.Suppress(range(1, 50257))  # Token 0 comes at every step.
    options = {"rules": [stop], "stop_sequences": [[0] * NEW]}
    calls = (partial(long.generate, [[5]], max_new_tokens=n, **options) for n in (4096, 64))
    yield "32 steps of `generate`: `max_new_tokens=4096`, over 64, ms", *in_turns(*calls)


def int8() -> Figures:
    import torch
    import transformers

    wide, narrow = _model(), ka.from_huggingface(NAME)
    narrow.quantize("int8")
    exports = [served(x, "generate", **OPTIONS) for x in (narrow, wide)]
    peer = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    for batch in (1, 8):
        prompts = TEXT[:batch, :32]
        calls = [partial(x.generate, prompts, **OPTIONS) for x in (narrow, wide)]
        calls += [partial(x, tokens=prompts, lengths=[32] * batch) for x in exports]
        tokens = torch.tensor(prompts).long()
        options = {"min_new_tokens": NEW, "max_new_tokens": NEW, "pad_token_id": 0}
        calls.append(
            partial(peer.generate, tokens, attention_mask=torch.ones_like(tokens), **options)
        )
        times = in_turns(*calls, rounds=3)
        yield f"Batch {batch}, XLA: int8, over float32, ms", *times[:2]
        yield f"Batch {batch}, served: int8, over float32, ms", *times[2:4]
        yield f"Batch {batch}: transformers in float32, over int8 with XLA, ms", times[4], times[0]
