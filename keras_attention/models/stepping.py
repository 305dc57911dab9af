"""A generative model as the decoding loop needs it: a start, a state and a step.

A plain model's state is its self-attention caches alone. An encoder's keys stay outside the loop,
where all beams of a row share them. Any other model goes through `start_decoding` and
`decode_step`, which may be a user's.
"""

from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.compilation import loop_while
from keras_attention.backend.types import Tensor
from keras_attention.cache import cross, window
from keras_attention.core.masks.analysis import never_sees_ahead
from keras_attention.core.token_positions import token_positions
from keras_attention.decoding import search
from keras_attention.decoding.plan import Plan
from keras_attention.decoding.progress import for_each_beam
from keras_attention.decoding.strategy import Prompt, Settings
from keras_attention.support.inference import inference
from keras_attention.support.subclasses import keeps_our
from keras_attention.support.target_device import device_for
from keras_attention.support.tensors import fill, indices

FIRST_STEP_COUNT = 128  # A cache starts with capacity for at least this many new tokens, and grows.


class Rows(NamedTuple):
    tokens: Tensor  # [B, P]; for a model that hears, features [B, P, ·]
    real: Tensor  # [B, P]


class Inputs(NamedTuple):
    """The tensors of one call."""

    prompts: Rows
    decoder_text: Rows | None  # The start token and the decoder's prompt, if there is one.
    limits: Tensor  # [B], each row's most new tokens
    settings: Settings

    def as_request(self, model: Any) -> search.Request:
        tokens, real = self.prompts
        if len(tokens.shape) == 3:  # A strategy tells prompts apart by integers.
            tokens = ops.cast(ops.round(fill(real, tokens[:, :, 0]) * 1024), "int32")
        prompt = Prompt(tokens, real, model.continues_prompt)
        is_continued = model.continues_prompt or self.decoder_text is not None
        earlier = Prompt(*text_of(model, self.prompts, self.decoder_text), is_continued)
        return search.Request(prompt, earlier, self.limits, self.settings)


def text_of(model: Any, prompts: Rows, decoder_text: Rows | None) -> Rows:
    """What the decoder reads before the first new token."""
    if model.continues_prompt or decoder_text is not None:
        return decoder_text or prompts
    library = np if isinstance(prompts.tokens, np.ndarray) else ops
    ones = library.ones_like(prompts.real[:, :1], "int32")
    # A user's model may name its start token only in `start_decoding`.
    return Rows(ones * getattr(model, "start_token", -1), ones > 0)


def is_plain(model: Any) -> bool:
    """Whether its caches are known to be ours, and a text may be read into them in pieces."""
    decoder = model.decoder
    return (
        keeps_our(model, "start_decoding", "new_cache", "decode_step")
        and keeps_our(decoder, "new_cache", "extend")
        and decoder._uses_builtin_caches
        and all(never_sees_ahead(block.attention.pattern) for block in decoder.blocks)
        and all(
            keeps_our(x.cross_attention or x.attention, "prepare", "read") for x in decoder.blocks
        )
    )


def may_overwrite(model: Any, without_xla: bool) -> bool:
    """Whether to write into the caches themselves, as XLA would of its own accord."""
    is_cpu_graph = without_xla and device_for(None) == "cpu"
    return (is_cpu_graph or backend.NAME == "torch") and is_plain(model)


def empty_caches(model: Any, batch: Tensor, room: Tensor) -> list[Any]:
    return [block.attention.new_cache(batch, room) for block in model.decoder.blocks]


def grown_caches(model: Any, caches: list[Any], capacity: Tensor) -> list[Any]:
    return [*map(window.grown, caches, empty_caches(model, 0, capacity))]


def encode(model: Any, prompts: Rows) -> list[Any]:
    """Each layer's keys and values of the encoder's output."""
    encoded = model._encode_prompts(*prompts)
    return [block.cross_attention.prepare(*encoded) for block in model.decoder.blocks]


def _of_block(cache: Any, keys: Any, beam_size: int) -> dict[str, Any]:
    if keys is None:
        return {"attention": cache}
    keys = cross.SharedByBeams(keys, beam_size) if beam_size > 1 else keys
    return {"attention": cache, "cross_attention": keys}


def _joined(model: Any, caches: list[Any], shared: Any, beam_size: int = 1) -> list[Any]:
    """As `extend` takes them."""
    pairs = zip(caches, shared or [None] * len(caches), strict=True)
    return model.decoder._with_one_length([_of_block(*pair, beam_size) for pair in pairs])


def read(model: Any, caches: list[Any], shared: Any, piece: Rows) -> list[Any]:
    _, extended = model._extend_states(piece.tokens, _joined(model, caches, shared), piece.real)
    return [layer["attention"] for layer in extended]


def step_of(model: Any, shared: Any, beam_size: int) -> search.Step:
    if not is_plain(model):
        return model.decode_step

    def step(tokens: Tensor, caches: list[Any]) -> tuple[Tensor, list[Any]]:
        logits, extended = model.decode_step(tokens, _joined(model, caches, shared, beam_size))
        return logits, [layer["attention"] for layer in extended]

    return step


def embed(model: Any, length: Tensor, piece: Rows) -> Tensor:
    """The first block's input, for tokens that follow `length` `[B]` others."""
    x = model._embed(model._output_embedding, "tokens", *piece)
    return model.decoder._before_blocks(x, {"length": length}, piece.real, None)


def weights_of(block: Any) -> list[Tensor]:
    return [*map(backend.read_variable, block.variables)]


def extend_as(
    template: Any,
    beam_size: int,
    weights: list[Tensor],
    x: Tensor,
    real: Any,
    cache: Any,
    keys: Any,
) -> tuple[Tensor, Any]:
    """`extend` of the block that has these `weights`, and is otherwise like `template`."""
    with keras.StatelessScope(list(zip(template.variables, weights, strict=True))):
        x, extended = template.extend(x, _of_block(cache, keys, beam_size), real)
    return x, extended["attention"]


def step_by_templates(model: Any, shared: Any, beam_size: int, templates: list[int]) -> search.Step:
    """`step_of` a plain model, tracing each kind of block once. XLA merges what they repeat."""
    decoder = model.decoder
    traced = {
        index: backend.traced_once(partial(extend_as, decoder.blocks[index], beam_size))
        for index in set(templates)
    }

    def step(tokens: Tensor, caches: list[Any]) -> tuple[Tensor, list[Any]]:
        length, extended = caches[0]["length"], []
        x = embed(model, length, Rows(tokens[:, None], None))
        for index, block in enumerate(decoder.blocks):
            own = caches[index] | {"length": length}, shared and shared[index]
            x, cache = traced[templates[index]](weights_of(block), x, None, *own)
            extended.append(cache)
        return model._logits(decoder._normalized(decoder.final_norm, x, None)[:, 0]), extended

    return step


def last_apart(text: Rows) -> tuple[Tensor, Rows]:
    """Each row's last token `[B]`, and the text before it."""
    positions = token_positions(ops.shape(text.tokens)[1], text.real)
    is_last = text.real & ops.equal(positions, positions[:, -1:])
    return ops.sum(fill(is_last, text.tokens, 0), axis=1), Rows(text.tokens, text.real & ~is_last)


def start_own(
    model: Any, prompts: Rows, decoder_text: Rows | None, new_count: int
) -> tuple[Tensor, Any]:
    if decoder_text is None:
        return model.start_decoding(*prompts, new_count)
    _, state = model.start_decoding(*prompts, ops.shape(decoder_text.tokens)[1] + new_count)
    start_tokens, before = last_apart(decoder_text)
    return start_tokens, model.extend(before.tokens, state, before.real)[1]


def with_first_token(model: Any, inputs: Inputs, shared: Any, choices: tuple[int, ...]) -> Rows:
    """The decoder's text, in which each row's start token is followed by the likeliest choice."""
    tokens, real = text_of(model, inputs.prompts, inputs.decoder_text)
    if is_plain(model):
        start_tokens, state = tokens[:, 0], empty_caches(model, ops.shape(tokens)[0], 1)
    else:
        start_tokens, state = model.start_decoding(*inputs.prompts, 1)
    logits, _ = step_of(model, shared, 1)(start_tokens, state)
    listed = ops.convert_to_tensor(choices, "int32")
    chosen = ops.take(listed, backend.argmax(ops.take(logits, listed, axis=1)))
    return Rows(ops.where(indices(ops.shape(tokens)[1]) == 1, chosen[:, None], tokens), real)


def decode_in_graph(model: Any, inputs: Inputs, plan: Plan) -> search.Generation:
    """All of generation as part of the graph that is being traced. Returns every beam."""
    has_encoder = is_plain(model) and not model.continues_prompt
    shared = encode(model, inputs.prompts) if has_encoder else None
    if choices := plan.first_choices:
        inputs = inputs._replace(decoder_text=with_first_token(model, inputs, shared, choices))
    step, request = step_of(model, shared, plan.strategy.beam_size), inputs.as_request(model)
    if not is_plain(model):
        start_tokens, state = start_own(model, *inputs[:2], plan.max_new_tokens)
        return search.decode(step, state, start_tokens, request, plan)

    text = text_of(model, inputs.prompts, inputs.decoder_text)
    (batch, width), count = ops.shape(text.tokens), plan.max_new_tokens
    grows = inference().without_xla and count > FIRST_STEP_COUNT  # XLA needs fixed shapes.
    if grows:  # As a tensor, so that the graph leaves the capacity open.
        count = ops.minimum(ops.max(inputs.limits, initial=1), FIRST_STEP_COUNT)
    caches = empty_caches(model, batch, width + count - 1)
    start_tokens, before = last_apart(text)
    if model.continues_prompt or inputs.decoder_text is not None:
        caches = read(model, caches, shared, before)
    if not grows:
        return search.decode(step, caches, start_tokens, request, plan)

    begun, settings = search.begin(start_tokens, request, plan)
    request, most = request._replace(settings=settings), ops.max(inputs.limits, initial=1)

    def is_running(now: search.Search) -> Tensor:
        return (now.progress.index < most) & ~ops.all(now.progress.finished)

    def fill_and_grow(carried: tuple[Any, search.Search, Tensor]) -> Any:
        caches, now, until = carried
        caches, now = search.go_on(step, caches, now, request, plan, until)
        until = ops.where(is_running(now), ops.minimum(2 * until, most), until)
        return grown_caches(model, caches, width + until - 1), now, until

    carried = for_each_beam(caches, plan.strategy.beam_size), begun, count
    return search.candidates(
        loop_while(lambda x: is_running(x[1]), fill_and_grow, carried)[1], plan
    )
