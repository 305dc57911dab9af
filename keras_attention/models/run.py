"""One call of `generate` or `stream`, driven from Python through a few compiled programs."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import ops

from keras_attention.backend.compilation import TRACES, State
from keras_attention.backend.types import Tensor
from keras_attention.decoding import search
from keras_attention.decoding.plan import Plan
from keras_attention.decoding.prefix_cache import PrefixCache
from keras_attention.decoding.progress import for_each_beam
from keras_attention.decoding.sample import Sample, check_seed_count
from keras_attention.decoding.strategy import Progress
from keras_attention.models import prefixes, stepping
from keras_attention.models.programs import (
    Programs,
    first_capacity,
    piece_width,
    rounded_batch,
    rounded_length,
    rounded_room,
)
from keras_attention.models.prompts import bucket_length, fitted, hears
from keras_attention.models.stepping import Inputs, Rows
from keras_attention.support.inference import inference
from keras_attention.support.likeness import first_alike
from keras_attention.support.subclasses import keeps_our

STREAM_SECONDS = 0.1  # The longest that a stream holds a token back.


class Run:
    """Reads the prompts when it is made. `prompts` and `decoder_text` are packed NumPy arrays."""

    def __init__(
        self,
        model: Any,
        prompts: Rows,
        decoder_text: Rows | None,
        plan: Plan,
        jit_compile: bool,
        prefix_cache: PrefixCache | None,
    ) -> None:
        self._model, self._programs = model, Programs(model, jit_compile)
        self._row_count, self._new_count = len(prompts.tokens), plan.max_new_tokens
        settings = plan.strategy.settings()
        if isinstance(plan.strategy, Sample) and "seed" in settings:
            check_seed_count(settings["seed"], self._row_count)
        # A user's own code sees the sizes that were asked for.
        is_plain, batch = stepping.is_plain(model), self._row_count
        is_ours = is_plain and keeps_our(plan.strategy, "settings", "start", "choose")
        self._is_ours = is_ours and all(keeps_our(rule, "apply") for rule in plan.rules)
        rounds = TRACES and self._is_ours
        batch = rounded_batch(batch) if rounds else batch
        self._text = stepping.text_of(model, prompts, decoder_text)
        self._plan, self._beam_count = plan, batch * plan.strategy.beam_size
        length = self._text.tokens.shape[1]
        self._most_capacity = length + self._new_count - 1
        # A user's own state cannot grow.
        self._reserve(first_capacity(length, self._beam_count) if is_plain else self._most_capacity)
        room = self._capacity

        width = prompts.tokens.shape[1]
        if rounds and model.continues_prompt:
            width = room
        elif hears(model):
            width = min(rounded_length(width), model.max_frame_count) if TRACES else width
        elif TRACES:
            width = rounded_length(width) if rounds else int(bucket_length(width, model.max_length))
        self._inputs = Inputs(
            fitted(prompts, batch, width),
            decoder_text and fitted(decoder_text, batch, room),
            ops.convert_to_tensor(self._filled([self._new_count] * self._row_count, batch)),
            {name: self._for_rows(x, batch) if rounds else x for name, x in settings.items()},
        )
        self._weights = None if prefix_cache is None else prefixes.Weights(model)
        self._has_one_set_of_weights = False  # whether that is known of the new tokens' keys too
        self._shared = None
        if is_plain and not model.continues_prompt:
            self._shared = self._programs.run(_encode, self._programs.state(), self._inputs.prompts)
        if plan.first_choices:
            self._choose_first_token(plan.first_choices)
        self._begin(self._start(batch, room, prefix_cache) if is_plain else self._start_own())
        if prefix_cache is not None:
            prefix_cache._last = self

    @staticmethod
    def _filled(values: Any, batch: int) -> np.ndarray:
        return np.pad(np.asarray(values, "int32"), (0, batch - len(values)))

    def _for_rows(self, x: Tensor, batch: int) -> Tensor:
        return ops.pad(x, [[0, batch - self._row_count]]) if len(x.shape) else x

    def _reserve(self, capacity: int) -> None:
        """Set the caches' capacity, and with it the width of the loop's record of new tokens."""
        capacity = min(capacity, self._most_capacity)
        self._capacity = rounded_room(capacity, self._beam_count) if TRACES else capacity
        if self._is_ours:
            self._plan = self._plan._replace(max_new_tokens=self._capacity)

    def _choose_first_token(self, choices: tuple[int, ...]) -> None:
        programs, (tokens, real) = self._programs, self._text
        arguments = programs.state(), self._inputs, self._shared
        text = programs.run(_with_first_token, *arguments, choices=choices)
        self._inputs = self._inputs._replace(decoder_text=text)
        self._text = Rows(ops.convert_to_numpy(text.tokens)[: len(tokens), : real.shape[1]], real)

    def _start_own(self) -> Tensor:
        """Through a `start_decoding` or a cache that may be a user's."""
        programs = self._programs
        arguments = programs.state(), self._inputs.prompts, self._inputs.decoder_text
        start_tokens, state = programs.run(_start_own, *arguments, new_count=self._new_count)
        self._state = programs.state(state)
        return start_tokens

    def _start(self, batch: int, room: int, prefix_cache: PrefixCache | None) -> Tensor:
        """Cache all of each text but its last token, which starts the loop."""
        model, programs, (tokens, real) = self._model, self._programs, self._text
        caches, done = None, np.zeros(len(tokens), "int32")
        if prefix_cache is not None:
            if (last := prefix_cache._last) is not None and last._weights == self._weights:
                caches, done = prefixes.resumed(
                    model, last._cached(), self._text, batch, room, programs
                )
            prefix_cache.reused_lengths = done.tolist()
        caches = caches or stepping.empty_caches(model, batch, room)
        ends = real.sum(axis=1) - 1
        while (remaining := int((ends - done).max())) > 0:
            columns = done[:, None] + np.arange(piece_width(remaining, batch))
            is_due = columns < ends[:, None]
            piece = Rows(np.take_along_axis(tokens, columns * is_due, axis=1), is_due)
            self._read(caches, fitted(piece, batch, columns.shape[1]))
            done = done + is_due.sum(axis=1)
        self._state = programs.state(caches)
        return ops.convert_to_tensor(self._filled(tokens[np.arange(len(ends)), ends], batch))

    def _read(self, caches: list[Any], piece: Rows) -> None:
        """Block by block, so that blocks which are alike are traced and compiled once."""
        programs, nothing = self._programs, self._programs.state()
        if (templates := programs.block_templates()) is None:
            caches[:] = programs.run(_read_whole, nothing, caches, self._shared, piece)
            return
        x = programs.run(_embed, nothing, caches[0]["length"], piece)
        for index, template in enumerate(templates):
            weights = stepping.weights_of(self._model.decoder.blocks[index])
            arguments = weights, x, piece.real, caches[index], self._shared and self._shared[index]
            # In a deep stack, a program for the last block would cost more than it saves.
            options = {"template": template, "is_last": index == len(caches) - 1 < 12}
            x, caches[index] = programs.run(_read, nothing, *arguments, **options)

    def _begin(self, start_tokens: Tensor) -> None:
        programs, plan = self._programs, self._plan
        self._search, settings = programs.run(
            _begin, programs.state(), start_tokens, self._inputs, plan=plan
        )
        self._inputs = self._inputs._replace(settings=settings)
        if plan.strategy.beam_size > 1:
            self._state = programs.state(for_each_beam(self._state.read(), plan.strategy.beam_size))
        self._find_loop()

    def _find_loop(self) -> None:
        arguments = self._state, *self._loop_arguments(0)
        self._loop = self._programs.get(_go_on, *arguments, plan=self._plan)

    def _grow(self) -> None:
        self._reserve(2 * self._capacity)
        caches = stepping.grown_caches(self._model, self._state.read(), self._capacity)
        self._state, self._search = self._programs.state(caches), _widened(self._search, self._plan)
        self._find_loop()

    def _loop_arguments(self, until: int) -> tuple[Any, ...]:
        return self._shared, self._search, self._inputs, ops.convert_to_tensor(until, "int32")

    def _go_on(self, until: int) -> search.Generation:
        """Decode until there have been `until` steps in all, and grow the caches as they fill."""
        until = min(until, self._new_count)
        while True:
            stop = min(until, self._capacity - self._text.tokens.shape[1] + 1)
            self._search, found = self._loop(self._state, *self._loop_arguments(stop))
            if stop == until or ops.convert_to_numpy(self._search.progress.finished).all():
                return found
            self._grow()

    def finish(self) -> search.Generation:
        """Every beam, as NumPy arrays."""
        found, self._has_one_set_of_weights = self._go_on(self._new_count), True
        tokens, lengths, scores = (ops.convert_to_numpy(x)[: self._row_count] for x in found)
        missing = [(0, 0), (0, 0), (0, max(self._new_count - tokens.shape[2], 0))]
        tokens = np.pad(tokens, missing, constant_values=self._plan.pad_token)
        return search.Generation(tokens[..., : self._new_count], lengths, scores)

    def steps(self) -> Iterator[np.ndarray]:
        """A call costs milliseconds, so quick steps after the first are taken a few at once."""
        done, count, is_last = 0, 1, False
        while not is_last:
            start = time.perf_counter()
            tokens = ops.convert_to_numpy(self._go_on(done + count).tokens)[: self._row_count, 0]
            progress = self._search.progress
            reached, is_last = int(progress.index), ops.convert_to_numpy(progress.finished).all()
            count = max(int(STREAM_SECONDS * count / (time.perf_counter() - start)), 1)
            if is_last and self._weights is not None:  # The caller has run between the steps.
                self._has_one_set_of_weights = self._weights == prefixes.Weights(self._model)
            yield from np.ascontiguousarray(tokens[:, done:reached].T)
            done = reached

    def _cached(self) -> tuple[Any, list[np.ndarray], int]:
        """The caches as they stand, the text known to be in each row's, and the rows' stride."""
        progress, beam_size = self._search.progress, self._plan.strategy.beam_size
        tokens, lengths = map(ops.convert_to_numpy, (progress.tokens, progress.lengths))
        # All that the beams of a row have in common is its prompt.
        is_reusable = beam_size == 1 and self._has_one_set_of_weights
        new = [row[: n * is_reusable] for row, n in zip(tokens, lengths, strict=True)]
        rows = zip(*self._text, new[::beam_size], strict=False)
        return self._state.read(), [np.append(x[real], y) for x, real, y in rows], beam_size


def _widened(now: search.Search, plan: Plan) -> search.Search:
    """`now` with columns for all of `plan`'s new tokens."""

    def widened(progress: Progress) -> Progress:
        missing = [[0, 0], [0, plan.max_new_tokens - progress.tokens.shape[1]]]
        tokens = ops.pad(progress.tokens, missing, constant_values=plan.pad_token)
        return progress._replace(tokens=tokens)

    return now._replace(progress=widened(now.progress), aside=now.aside and widened(now.aside))


# The programs. Each takes a model and a state, and gives the new state and its results.


def _encode(model: Any, nothing: State, prompts: Rows) -> tuple[Any, Any]:
    return nothing, stepping.encode(model, prompts)


def _with_first_token(
    model: Any, nothing: State, inputs: Inputs, shared: Any, choices: tuple[int, ...]
) -> tuple[Any, Any]:
    return nothing, stepping.with_first_token(model, inputs, shared, choices)


def _embed(model: Any, nothing: State, length: Tensor, piece: Rows) -> tuple[Any, Any]:
    return nothing, stepping.embed(model, length, piece)


def _read(model: Any, nothing: State, *arguments: Any, template: int, is_last: bool) -> Any:
    x, cache = stepping.extend_as(model.decoder.blocks[template], 1, *arguments)
    # Without the last block's output, a compiler drops all of its work but the keys and values.
    return nothing, (None if is_last else x, cache)


def _read_whole(model: Any, nothing: State, *arguments: Any) -> tuple[Any, Any]:
    return nothing, stepping.read(model, *arguments)


def _start_own(
    model: Any, nothing: State, prompts: Rows, decoder_text: Rows | None, new_count: int
) -> tuple[Any, Any]:
    return nothing, stepping.start_own(model, prompts, decoder_text, new_count)


def _begin(
    model: Any, nothing: State, start_tokens: Tensor, inputs: Inputs, plan: Plan
) -> tuple[Any, Any]:
    return nothing, search.begin(start_tokens, inputs.as_request(model), plan)


def _go_on(
    model: Any, state: Any, shared: Any, before: Any, inputs: Inputs, until: Tensor, plan: Plan
) -> tuple[Any, Any]:
    may_share = TRACES and stepping.is_plain(model) and not inference().without_xla
    if may_share and (templates := first_alike(model.decoder.blocks)):
        step = stepping.step_by_templates(model, shared, plan.strategy.beam_size, templates)
    else:
        step = stepping.step_of(model, shared, plan.strategy.beam_size)
    state, after = search.go_on(step, state, before, inputs.as_request(model), plan, until)
    return state, (after, search.candidates(after, plan))
