"""One call of `generate` or `stream`: from its arguments to the driver, and back to its results."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.decoding.prefix_cache import PrefixCache
from keras_attention.decoding.sample import Sample
from keras_attention.decoding.search import Generation
from keras_attention.generation import arguments, conditions
from keras_attention.generation.decoder import Decoder, text_of
from keras_attention.generation.driver import Batch, Driver
from keras_attention.generation.prefix_reuse import PrefixReuse
from keras_attention.generation.programs import Programs
from keras_attention.generation.rows import array_library
from keras_attention.generation.runtime import CompiledRuntime, Runtime
from keras_attention.support import checks

STREAM_SECONDS = 0.1  # The longest that a stream holds a token back.


class Call:
    """Making it checks the arguments. `given` holds those of `generate` that are not None."""

    def __init__(
        self, model: keras.Model, decoder: Decoder, defaults: dict[str, Any], given: dict[str, Any]
    ) -> None:
        self._model, self._models_decoder, options = model, decoder, defaults | given
        tokens, mask = given["tokens"], given.get("padding_mask")
        if isinstance(tokens, Mapping) and decoder._with_extras is not None:
            decoder, (tokens, mask) = decoder._with_extras(tokens, mask) or (
                decoder,
                (tokens, mask),
            )
        self._decoder = decoder
        rows, self._choices = arguments.read_decoder_prompt(decoder, options.get("decoder_prompt"))
        prompts = arguments.read_prompts(decoder, tokens, mask, rows)
        wanted = arguments.new_token_count(decoder, text_of(decoder, *prompts), given, defaults)
        library = array_library(prompts[0].values)
        counts, row_count = arguments.as_counts(wanted), library.shape(prompts[0].values)[0]
        checks.once_or_per_row("max_new_tokens", counts, row_count)
        count = int(counts.max())
        self.plan = arguments.plan_for(decoder, count, options)
        conditions.require(arguments.prompt_conditions(decoder, *prompts, count))

        limits = library.broadcast_to(counts.astype("int32"), (row_count,))
        self._batch = Batch(*prompts, limits, self.plan.strategy.settings())
        # Inside a caller's graph, not even constant prompts can be worked through from Python.
        self._is_in_graph = library is not np or not backend.is_concrete(ops.zeros(()) + 1)
        self._jit_compile, self._prefix_cache = given.get("jit_compile"), given.get("prefix_cache")
        if not isinstance(self._jit_compile, bool):
            raise ValueError(f"jit_compile must be True or False. Received {self._jit_compile!r}.")

    def candidates(self) -> Generation:
        """Every beam."""
        count = self.plan.max_new_tokens
        if self._is_in_graph and self._prefix_cache is None:  # The caller compiles that graph.
            driver = Driver(self._decoder, Runtime(count), self._batch, self.plan, self._choices)
            return driver.decode_until(count)
        self._start("prefix_cache")
        tokens, lengths, scores = self._decode_until(count, is_stream=False)
        self._programs.accept_changes_by_tracing(self._models_decoder)
        missing = [(0, 0), (0, 0), (0, max(count - tokens.shape[2], 0))]
        tokens = np.pad(tokens, missing, constant_values=self.plan.pad_token)[..., :count]
        return Generation(*map(ops.convert_to_tensor, (tokens, lengths, scores)))

    def stream(self) -> Iterator[np.ndarray]:
        if self.plan.strategy.beam_size > 1:
            raise ValueError(
                f"stream cannot take back a token, as {self.plan.strategy!r} would. Use generate, "
                "or pass strategy=ka.decoding.Greedy()."
            )
        self._start("stream")
        return self._steps()

    def _steps(self) -> Iterator[np.ndarray]:
        """A program costs milliseconds to call, so quick steps are taken a few at once."""
        done, count = 0, 1
        while not self._has_ended:
            start = time.perf_counter()
            tokens = self._decode_until(done + count, is_stream=True).tokens[:, 0]
            count = max(int(STREAM_SECONDS * count / (time.perf_counter() - start)), 1)
            reached = int(self._driver.loop.search.progress.index)
            yield from np.ascontiguousarray(tokens[:, done:reached].T)
            done = reached

    def _start(self, feature: str) -> None:
        if self._is_in_graph:
            raise ValueError(f"{feature} works from Python, not inside a tf.function or jax.jit.")
        batch, plan = self._batch, self.plan
        if isinstance(plan.strategy, Sample) and "seed" in batch.settings:
            checks.once_or_per_row("seed", batch.settings["seed"], len(batch.limits))
        self._programs = Programs.of(self._model, self._models_decoder)
        runtime = CompiledRuntime(self._programs, plan.max_new_tokens, bool(self._jit_compile))
        self._reuse = None if self._prefix_cache is None else self._prefix_reuse(runtime)
        self._driver = Driver(self._decoder, runtime, batch, plan, self._choices, self._reuse)
        self._has_ended = False
        self._keep(is_stream=False)

    def _prefix_reuse(self, runtime: CompiledRuntime) -> PrefixReuse:
        holder = self._prefix_cache
        if not isinstance(holder, PrefixCache):
            raise ValueError(
                f"prefix_cache must be a ka.decoding.PrefixCache(). Received {holder!r}."
            )
        if self._decoder is not self._models_decoder:
            raise ValueError(
                "prefix_cache compares tokens, so it takes no embeddings, condition, coordinates "
                "or prefix_lengths."
            )
        if self._decoder._resizing is None or self._decoder.start_token is not None:
            raise ValueError(
                "prefix_cache needs a LanguageModel whose tokens never see ahead, and whose "
                f"decoding is not overridden. This {type(self._model).__name__} is not one."
            )
        return PrefixReuse(holder, self._model, self._decoder, runtime)

    def _decode_until(self, step_count: int, is_stream: bool) -> Generation:
        """The beams so far as NumPy arrays, without the rows of padding."""
        if self._reuse is not None:
            self._reuse.release()
        found = self._driver.decode_until(step_count)
        self._has_ended = ops.convert_to_numpy(self._driver.loop.search.progress.finished).all()
        self._keep(is_stream)
        return Generation(*(ops.convert_to_numpy(x)[: len(self._batch.limits)] for x in found))

    def _keep(self, is_stream: bool) -> None:
        """Between the steps of a stream, its caller may have changed the weights."""
        if self._reuse is not None:
            beam_size = self.plan.strategy.beam_size
            self._reuse.keep(self._driver.loop, beam_size, self._has_ended, check_weights=is_stream)
