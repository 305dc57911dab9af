"""What the signatures `generate` and `sample` compute, and a request's own settings."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_attention import backend
from keras_attention.decoding.beam import Beam
from keras_attention.decoding.plan import Plan
from keras_attention.decoding.sample import Sample
from keras_attention.decoding.search import best_candidate
from keras_attention.decoding.strategy import Settings, Strategy
from keras_attention.models.decoder_prompt import read_decoder_prompt
from keras_attention.models.prompts import (
    Rule,
    after_start_token,
    bucket_length,
    hears,
    packed,
    prompt_rules,
)
from keras_attention.models.stepping import Inputs, Rows, decode_in_graph, may_overwrite
from keras_attention.serving import requests, speech
from keras_attention.serving.limits import Limits, checked, row_rule
from keras_attention.serving.pieces import PieceSize, in_pieces
from keras_attention.serving.requests import Specs
from keras_attention.support import checks
from keras_attention.support.inference import inferring

SAMPLE_SETTINGS = ("temperature", "top_k", "top_p", "seed")
PIECE = PieceSize(tokens=32768, rows=128)  # The beams of a row count as rows.


class _Setting(NamedTuple):
    dtype: tf.DType
    strategy: type  # that has it
    expected: str = ""
    holds: Callable[[tf.Tensor], tf.Tensor] | None = None
    key: str | None = None  # among the strategy's settings, if it has another name there


_SETTINGS = {
    "max_new_tokens": _Setting(tf.int32, Strategy),
    "decoder_prompt": _Setting(tf.int32, Strategy),
    "seed": _Setting(tf.int32, Sample),
    "temperature": _Setting(tf.float32, Sample, "0 or more", lambda x: (x >= 0) & (x < np.inf)),
    "top_k": _Setting(tf.int32, Sample, "0, which keeps all, or more", lambda x: x >= 0),
    "top_p": _Setting(tf.float32, Sample, "in (0, 1]", lambda x: (x > 0) & (x <= 1)),
    "repetition_penalty": _Setting(
        tf.float32, Sample, "above 0", lambda x: (x > 0) & (x < np.inf), "penalty"
    ),
    "length_penalty": _Setting(tf.float32, Beam, "finite", tf.math.is_finite),
}


class Generating(NamedTuple):
    """An export's checked options of generation."""

    plan: Plan
    request_settings: tuple[str, ...]
    decoder_text: Rows | None  # one row, as NumPy arrays

    @classmethod
    def of(
        cls, model: Any, plan: Plan, names: Any, decoder_prompt: Any, limits: Limits
    ) -> "Generating":
        if not isinstance(names, list | tuple):
            raise ValueError(f'request_settings must list names, as ("seed",). Received {names!r}.')
        for name in names:
            kind = _SETTINGS[checks.choice("Each of request_settings", name, *_SETTINGS)].strategy
            if not isinstance(plan.strategy, kind):
                raise ValueError(
                    f"The request setting {name!r} needs a {kind.__name__} as the strategy. "
                    f"Received {plan.strategy!r}."
                )
        text: Rows | None = None
        choices: tuple[int, ...] = ()
        if "decoder_prompt" in names:
            if decoder_prompt is not None:
                raise ValueError("Pass decoder_prompt, or name it in request_settings, not both.")
            read_decoder_prompt(model, [[0]])  # It names a model that has no use for one.
        else:
            text, choices = read_decoder_prompt(model, decoder_prompt)
        if text is not None:
            text = packed(*after_start_token(text, model.start_token))
            if len(text.tokens) != 1:
                raise ValueError(
                    f"An export's decoder_prompt must have one row. Received {len(text.tokens)}. "
                    'For one in each row of a request, pass request_settings=["decoder_prompt"].'
                )
            for holds, expected, received in prompt_rules(
                model, _NO_PROMPT, text, plan.max_new_tokens
            ):
                backend.check(bool(holds), f"{expected} Received {received}.")
        _check_new_tokens(model, plan.max_new_tokens, text, limits)
        return cls(plan._replace(first_choices=choices), tuple(dict.fromkeys(names)), text)

    def text_for(
        self, model: Any, asked: Mapping[str, tf.Tensor], batch_size: tf.Tensor, limits: Limits
    ) -> Rows | None:
        """Each row's start token and decoder's prompt, if there is a prompt."""
        if "decoder_prompt" in asked:
            prompt = requests.read(asked, "decoder_prompt", "decoder_prompt_lengths", limits)
            return after_start_token(prompt, model.start_token)
        return self.decoder_text and Rows(*(tf.tile(x, [batch_size, 1]) for x in self.decoder_text))


def _check_new_tokens(model: Any, count: int, text: Rows | None, limits: Limits) -> None:
    """Refuse an export that would refuse even a request of one token."""
    before = int(model.continues_prompt) if text is None else int(text.real.sum()) - 1
    first = speech.state_count(model) if hears(model) else int(not model.continues_prompt)
    for name, most, taken in (
        ("max_length", limits.max_length, before),
        ("max_tokens", limits.max_tokens, before + first),
    ):
        if most is not None and count + taken > most:
            raise ValueError(
                f"max_new_tokens must be at most {most - taken}, since new tokens count towards "
                f"{name}={most}. Received max_new_tokens={count}. Lower it, or raise {name}."
            )
    if limits.answer_bytes is not None and 4 * count + 8 > limits.answer_bytes:
        raise ValueError(
            f"An answer must be at most {limits.answer_bytes >> 20} MB, but one row of "
            f"max_new_tokens={count} tokens has more."
        )


_NO_PROMPT = Rows(np.zeros((1, 1), "int32"), np.zeros((1, 1), bool))


def specs_for(names: tuple[str, ...]) -> Specs:
    """The further inputs of a signature that takes these settings."""
    specs = {name: tf.TensorSpec([None], _SETTINGS[name].dtype) for name in names}
    if "decoder_prompt" in specs:
        specs["decoder_prompt_lengths"] = specs["decoder_prompt"]
        specs["decoder_prompt"] = tf.TensorSpec([None, None], tf.int32)
    return specs


def generation(
    model: Any, options: Generating, jit_compile: bool, limits: Limits
) -> tuple[Specs, Callable[..., Any]]:
    """Return the inputs and the function of `generate`, which takes settings as keywords."""
    plan, beam_size = options.plan, options.plan.strategy.beam_size

    def call(inputs: Inputs) -> dict[str, tf.Tensor]:
        with inferring(owns_caches=may_overwrite(model, without_xla=not jit_compile)):
            return best_candidate(decode_in_graph(model, inputs, plan))._asdict()

    compiled = tf.function(call, jit_compile=True, autograph=False) if jit_compile else call

    def prepared(rows: Rows) -> Rows:
        if hears(model):
            return speech.as_features(model, rows)
        rows = requests.narrowed(rows)
        if not jit_compile:
            return rows
        width = bucket_length(tf.shape(rows.real)[1], model.max_length)  # XLA compiles for each.
        return Rows(*(requests.fit(x, width) for x in rows))

    @backend.untransformed
    def run(request: Any, **asked: tf.Tensor) -> Any:
        if hears(model):
            prompts = speech.read(model, request, limits)
        else:
            request = requests.as_request(request, [""], limits)
            prompts = requests.read(request, "tokens", "lengths", limits)
        batch_size, most = tf.shape(prompts.tokens)[0], plan.max_new_tokens
        asked = checked([row_rule(name, x, batch_size) for name, x in asked.items()], asked)
        text = options.text_for(model, asked, batch_size, limits)
        counts = asked.get("max_new_tokens", tf.fill([batch_size], most))
        expected = f"max_new_tokens must be from 1 to {most}, as exported."
        rules = [Rule(tf.reduce_all((counts >= 1) & (counts <= most)), expected, counts)]
        rules += prompt_rules(model, prompts, text, 1 if "max_new_tokens" in asked else most)
        counts = checked(rules + _range_rules(asked), counts)

        lengths, before = _lengths(model, prompts, text)
        ends = tf.cast(before, tf.int64) + tf.cast(counts, tf.int64)
        rules = limits.length_rules("the prompt", ends, "real and new tokens")
        encoded = 0 if model.continues_prompt else tf.cast(lengths, tf.int64)
        rules += limits.token_rules(encoded + ends, "real and new tokens")

        settings = _settings(plan.strategy, batch_size)
        for_each_row = {"seed": settings["seed"]} if isinstance(plan.strategy, Sample) else {}
        for_each_row |= {_SETTINGS[x].key or x: y for x, y in asked.items() if _is_strategys(x)}
        rows = checked(rules, (prompts, text or (), counts, for_each_row))

        def on_piece(piece: Any) -> dict[str, tf.Tensor]:
            prompts, text, counts, for_each_row = piece
            text = requests.narrowed(text) if text else None
            return compiled(Inputs(prepared(prompts), text, counts, settings | for_each_row))

        def fit_together(indices: tf.Tensor) -> tf.Tensor:
            """A row that has ended is stepped on beside the others, and must not pass its end."""
            is_inside = tf.sequence_mask(tf.range(tf.size(indices)) + 1)
            longest, highest = (
                tf.reduce_max(tf.where(is_inside, tf.gather(x, indices), 0), axis=1)
                for x in (before, counts)
            )
            return tf.reduce_sum(tf.cast(longest + highest <= model.max_length, tf.int32))

        size = PIECE._replace(rows=max(PIECE.rows // beam_size, 1))
        lengths += 0 if model.continues_prompt else before
        lengths = (lengths + min(most, size.tokens)) * beam_size
        may_differ = model.max_length is not None and "max_new_tokens" in asked
        return in_pieces(
            on_piece, rows, lengths, size, limits, most, fit_together if may_differ else None
        )

    return speech.SPECS if hears(model) else requests.specs_for([""]), run


def _is_strategys(name: str) -> bool:
    return name in _SETTINGS and _SETTINGS[name].strategy is not Strategy


def _lengths(model: Any, prompts: Rows, text: Rows | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Each row's real tokens or states, and how many given tokens its new ones follow."""
    if hears(model):
        lengths = tf.fill(tf.shape(prompts.real)[:1], speech.state_count(model))
    else:
        lengths = requests.lengths_of(prompts)
    if model.continues_prompt:
        return lengths, lengths
    return lengths, tf.zeros_like(lengths) if text is None else requests.lengths_of(text) - 1


def _range_rules(asked: Mapping[str, tf.Tensor]) -> list[Rule]:
    return [
        Rule(tf.reduce_all(x.holds(asked[name])), f"{name} must be {x.expected}.", asked[name])
        for name, x in _SETTINGS.items()
        if name in asked and x.holds is not None
    ]


def _settings(strategy: Strategy, batch_size: tf.Tensor) -> Settings:
    """Return the strategy's settings, such that a row's place in the batch does not matter."""
    if not isinstance(strategy, Sample):
        return strategy.settings()
    if isinstance(strategy.seed, list):
        raise ValueError(
            "An exported Sample must have one seed or none; the `sample` signature takes one for "
            f"each row. Received seed={strategy.seed}."
        )
    if strategy.seed is not None:
        return strategy.settings(tf.fill([batch_size], strategy.seed))
    # Keras's generator is a variable, which requests would race for. `tf.random` would write this
    # process's seed into the graph; the raw op seeds itself anew in each server.
    bounds = {"minval": 0, "maxval": tf.int32.max}
    return strategy.settings(tf.raw_ops.RandomUniformInt(shape=[batch_size], **bounds))
