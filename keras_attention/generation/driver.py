"""The one driver of `generate`, `stream` and an export: start, prefill, and the decoding loop."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.compilation import TRACES
from keras_attention.backend.types import Tensor
from keras_attention.decoding import search
from keras_attention.decoding.plan import Plan
from keras_attention.decoding.progress import for_each_beam, map_tensors
from keras_attention.decoding.search import Generation, Search
from keras_attention.decoding.strategy import Progress, Prompt, Settings
from keras_attention.generation import buckets
from keras_attention.generation.decoder import Decoder, check_batch_axes, checked_step, text_of
from keras_attention.generation.rows import Rows, padded
from keras_attention.generation.runtime import Runtime
from keras_attention.support.target_device import device_for
from keras_attention.support.tensors import indices

# A cache that can grow starts with capacity for this many new tokens. From Python it has at least
# so many slots over all rows, since each growth compiles the loop again.
FIRST_STEP_COUNT, FIRST_SLOT_COUNT = 128, 4096

# From the text, the batch size and the capacity to a cache that holds the start of each row, and
# the rest of the text; None if nothing can be reused.
Reuse = Callable[[Rows, int, int], tuple[Any, Rows] | None]


class Batch(NamedTuple):
    """The tensors of one generation."""

    prompt: Rows
    decoder_prompt: Rows | None  # With the start token in column 0.
    limits: Tensor  # [B], each row's most new tokens; 0 for a row of padding
    settings: Settings


class Loop(NamedTuple):
    """What decoding changes."""

    cache: Any  # As `Runtime.hold` gives it.
    capacity: Tensor
    search: Search
    found: Generation  # Every beam so far.
    has_more: Tensor  # Whether steps that were asked for are still to be taken.


class Driver:
    """One generation. Making it runs `start` and `prefill`, and `decode_until` runs the steps.

    On the host, `batch` holds left-aligned NumPy arrays. `first_choices` are those of a `OneOf`.
    """

    def __init__(
        self,
        decoder: Decoder,
        runtime: Runtime,
        batch: Batch,
        plan: Plan,
        first_choices: tuple[int, ...] = (),
        reuse: Reuse | None = None,
    ) -> None:
        decoder._use(runtime)
        self._decoder, self._runtime, self._stages = decoder, runtime, Stages(decoder)
        self._plan, self._new_count = plan, plan.max_new_tokens
        text = text_of(decoder, batch.prompt, batch.decoder_prompt)
        self._text_width = (np if runtime.is_on_host else ops).shape(text.values)[1]
        batch, capacity = self._on_host(batch) if runtime.is_on_host else self._in_graph(batch)

        run = Runtime(0).run if decoder._compiles_itself else runtime.run
        if reused := reuse and reuse(text, len(batch.limits), capacity):
            context, cache, text = None, *reused
        else:
            context, cache, text = run(self._stages.start, batch, capacity=capacity)
        if first_choices:
            arguments = context, cache, text, batch
            cache, text, batch = runtime.run(self._stages.choose, *arguments, choices=first_choices)
        # On an accelerator, an empty cache's first chunk is long, and goes to a fused kernel.
        is_empty = not (reused or first_choices) and device_for(None) in ("gpu", "tpu")
        first = decoder._prefill_empty if is_empty else None
        tokens, chunks = runtime.split(text, decoder._resizing is not None, first is not None)
        for index, chunk in enumerate(chunks):
            cache = run(first if first and not index else decoder.prefill, context, cache, chunk)

        begun, found, self._batch = runtime.run(self._stages.begin, tokens, batch, plan=self._plan)
        if plan.strategy.beam_size > 1:
            check_batch_axes((context, cache), batch.limits.shape[0])
        cache = runtime.hold(for_each_beam(cache, plan.strategy.beam_size))
        self._context, self.loop = context, Loop(cache, capacity, begun, found, True)

    def decode_until(self, step_count: int) -> Generation:
        """Decode until there have been so many steps in all, or every row has ended."""
        until = min(step_count, self._new_count)

        def fill(loop: Loop) -> Loop:
            stop = _least(until, loop.capacity - self._text_width + 1) if self._grows else until
            bounds = tuple(ops.convert_to_tensor(x, "int32") for x in (stop, until))
            arguments = loop.cache, self._context, loop.search, self._batch, *bounds
            cache, rest = self._runtime.update(self._stages.decode, *arguments, plan=self._plan)
            loop = Loop(cache, loop.capacity, *rest)
            return self._grown(loop) if self._grows else loop

        loop = self.loop._replace(has_more=ops.convert_to_tensor(True))
        repeat = self._runtime.repeat
        self.loop = repeat(attrgetter("has_more"), fill, loop) if self._grows else fill(loop)
        return self.loop.found

    def _grown(self, loop: Loop) -> Loop:
        """The loop with twice the capacity, if it stopped for lack of that."""
        runtime, resizing = self._runtime, self._decoder._resizing
        assert resizing is not None
        if not runtime.is_on_host:
            capacity = ops.where(loop.has_more, self._reserve(2 * loop.capacity), loop.capacity)
            return loop._replace(cache=resizing.grow(loop.cache, capacity), capacity=capacity)
        if not loop.has_more:
            return loop
        capacity = self._reserve(2 * loop.capacity)
        cache = runtime.hold(resizing.grow(runtime.read(loop.cache), capacity))
        return loop._replace(cache=cache, capacity=capacity, search=_wider(loop.search, self._plan))

    # Sizes.

    def _in_graph(self, batch: Batch) -> tuple[Batch, Tensor]:
        """The batch as tensors, and the first capacity. Under XLA, shapes are fixed."""
        batch, count = map_tensors(ops.convert_to_tensor, batch), self._new_count
        can_grow = self._decoder._resizing is not None and self._runtime.mode.dynamic_shapes
        self._grows = can_grow and count > FIRST_STEP_COUNT
        if not self._grows:
            return batch, self._text_width + count - 1
        self._most_capacity = self._text_width + ops.max(batch.limits, initial=1) - 1
        return batch, self._reserve(self._text_width + FIRST_STEP_COUNT - 1)

    def _on_host(self, batch: Batch) -> tuple[Batch, int]:
        """The same, with sizes rounded up to buckets. A user's own code sees its batch as it is."""
        decoder, plan, (prompt, decoder_prompt, limits, settings) = self._decoder, self._plan, batch
        self._grows = decoder._resizing is not None
        self._pads = self._grows and plan.strategy._takes_padded_batch
        self._pads &= all(rule._takes_padded_batch for rule in plan.rules)
        row_count = buckets.bucket(len(limits)) if self._pads and TRACES else len(limits)
        self._beam_count = row_count * plan.strategy.beam_size

        width, text_width = prompt.values.shape[1], self._text_width
        if TRACES:
            width = int(decoder.prompt.bucket(width, least=64 if self._pads else 16))
            if decoder.start_token is None:
                text_width = width
            elif decoder_prompt is not None:
                text_width = buckets.width_bucket(text_width, least=16)
        capacity = text_width + self._new_count - 1
        if self._grows:
            self._most_capacity = self._text_width + self._new_count - 1
            first = self._text_width + FIRST_STEP_COUNT - 1
            capacity = self._reserve(max(first, FIRST_SLOT_COUNT // self._beam_count))
        if self._pads and TRACES:  # The loop is then compiled for each capacity, and for no width.
            text_width, width = capacity, capacity if decoder.start_token is None else width

        def with_padding(x: Tensor) -> Tensor:
            missing = row_count - len(limits)
            return ops.pad(x, [[0, missing]]) if missing and len(x.shape) else x

        return Batch(
            padded(prompt, row_count, width),
            decoder_prompt and padded(decoder_prompt, row_count, text_width),
            ops.convert_to_tensor(np.pad(limits, (0, row_count - len(limits)))),
            {name: with_padding(x) for name, x in settings.items()},
        ), capacity

    def _reserve(self, wanted: Tensor) -> Tensor:
        """The capacity for `wanted` tokens. Where it may, the record of new tokens is as wide."""
        capacity = _least(wanted, self._most_capacity)
        if self._runtime.is_on_host:
            capacity = buckets.capacity_bucket(capacity, self._beam_count) if TRACES else capacity
            self._plan = self._plan._replace(max_new_tokens=capacity) if self._pads else self._plan
        return capacity


class Stages:
    """The parts of generation that are compiled. They hold no tensor, since programs keep them."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def start(self, batch: Batch, capacity: Tensor) -> tuple[Any, Any, Rows]:
        decoder, text = self._decoder, text_of(self._decoder, *batch[:2])
        decoder_prompt = None if decoder.start_token is None else text
        prompt = decoder.prompt.prepared(batch.prompt)
        result = decoder.start(prompt, decoder_prompt, capacity)
        if not isinstance(result, tuple | list) or len(result) != 3 or result[2] is None:
            raise ValueError(
                f"{type(decoder).__name__}.start must return (context, cache, text). The text is "
                "decoder_prompt if the decoder has a start_token, and otherwise prompt."
            )
        return result[0], result[1], Rows(*result[2])

    def choose(
        self, context: Any, cache: Any, text: Rows, batch: Batch, choices: tuple[int, ...]
    ) -> tuple[Any, Rows, Batch]:
        """Read the start token, and put the likeliest of `choices` after it."""
        logits, cache = self._decoder.step(context, cache, text.values[:, 0])
        listed = ops.convert_to_tensor(choices, "int32")
        chosen = ops.take(listed, backend.argmax(ops.take(logits, listed, axis=1)))
        columns = indices(ops.shape(text.values)[1])
        tokens = ops.where(ops.equal(columns, 1), chosen[:, None], text.values)
        batch = batch._replace(decoder_prompt=Rows(tokens, text.mask))
        return cache, Rows(tokens, text.mask & (columns > 0)), batch

    def begin(self, tokens: Tensor, batch: Batch, plan: Plan) -> tuple[Search, Generation, Batch]:
        begun, settings = search.begin(tokens, self._request(batch), plan)
        return begun, search.candidates(begun, plan), batch._replace(settings=settings)

    def decode(
        self, cache: Any, context: Any, now: Search, batch: Batch, *bounds: Tensor, plan: Plan
    ) -> tuple[Any, tuple[Search, Generation, Tensor]]:
        """`bounds` are the step at which the cache is full, and the step that was asked for."""
        context = self._decoder._for_beams(context, plan.strategy.beam_size)

        def step(tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
            return checked_step(self._decoder, context, cache, tokens)

        cache, now = search.decode_until(step, cache, now, self._request(batch), plan, bounds[0])
        return cache, (now, search.candidates(now, plan), search.is_running(now, bounds[1]))

    def _request(self, batch: Batch) -> search.Request:
        decoder, continues = self._decoder, self._decoder.start_token is None
        prompt = Prompt(*decoder.prompt.as_tokens(batch.prompt), continues)
        tokens, mask = text_of(decoder, *batch[:2])
        # To a rule, an embedding that is no token's is -1.
        text = Prompt(ops.maximum(tokens, -1), mask, continues or batch.decoder_prompt is not None)
        return search.Request(prompt, text, batch.limits, batch.settings)


def _least(a: Tensor, b: Tensor) -> Tensor:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else ops.minimum(a, b)


def _wider(now: Search, plan: Plan) -> Search:
    """`now` with a column for each of `plan`'s new tokens."""

    def widen(progress: Progress) -> Progress:
        missing = [[0, 0], [0, plan.max_new_tokens - progress.tokens.shape[1]]]
        tokens = ops.pad(progress.tokens, missing, constant_values=plan.pad_token)
        return progress._replace(tokens=tokens)

    return now._replace(progress=widen(now.progress), aside=now.aside and widen(now.aside))
