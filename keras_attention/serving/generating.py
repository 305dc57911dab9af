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
from keras_attention.generation import arguments
from keras_attention.generation.conditions import Condition, require
from keras_attention.generation.decoder import Decoder
from keras_attention.generation.driver import Batch, Driver
from keras_attention.generation.inputs import Tokens
from keras_attention.generation.rows import Rows, after_start_token, left_aligned, lengths_of
from keras_attention.generation.runtime import Runtime, cache_mode
from keras_attention.serving import requests
from keras_attention.serving.limits import Limits, checked, one_for_each_row
from keras_attention.serving.microbatches import MicrobatchSize, in_microbatches
from keras_attention.serving.requests import Inputs, Specs
from keras_attention.support import checks

SAMPLE_SETTINGS = ("temperature", "top_k", "top_p", "seed")
MICROBATCH = MicrobatchSize(tokens=32768, rows=128)  # The beams of a row count as rows.


class _Setting(NamedTuple):
    dtype: tf.DType
    strategy: type  # that has it
    expected: str = ""
    holds: Callable[[tf.Tensor], tf.Tensor] | None = None
    key: str | None = None  # among the strategy's settings, if it has another name there


_SETTINGS = {
    "max_new_tokens": _Setting(tf.int32, Strategy),
    "decoder_prompt": _Setting(tf.int32, Strategy),
    "prefix_lengths": _Setting(tf.int32, Strategy),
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

    decoder: Decoder
    plan: Plan
    request_settings: tuple[str, ...]
    decoder_prompt: Rows | None  # One row that begins with the start token, as NumPy arrays.
    first_choices: tuple[int, ...]
    limits: Limits  # Its `max_length` is that of the prompt.
    max_text_length: int | None  # That of the new tokens, with the text that they follow.

    @classmethod
    def of(
        cls,
        decoder: Decoder,
        count: int,
        given: dict[str, Any],
        defaults: dict[str, Any],
        limits_within: Callable[[int | None], Limits],
    ) -> "Generating":
        """`given` holds the export's arguments that are not None, and `defaults` the model's."""
        options, names = defaults | given, given.get("request_settings", ())
        plan = arguments.plan_for(decoder, count, options)
        if not isinstance(names, list | tuple):
            raise ValueError(f'request_settings must list names, as ("seed",). Received {names!r}.')
        for name in names:
            kind = _SETTINGS[checks.choice("Each of request_settings", name, *_SETTINGS)].strategy
            if not isinstance(plan.strategy, kind):
                raise ValueError(
                    f"The request setting {name!r} needs a {kind.__name__} as the strategy. "
                    f"Received {plan.strategy!r}."
                )
        if "prefix_lengths" in names and not (decoder._with_extras and decoder.start_token is None):
            raise ValueError('The request setting "prefix_lengths" needs a LanguageModel.')
        if "decoder_prompt" in names:
            if "decoder_prompt" in given:
                raise ValueError("Pass decoder_prompt, or name it in request_settings, not both.")
            arguments.read_decoder_prompt(decoder, [[0]])  # It names a model that takes none.
            options.pop("decoder_prompt", None)
        prompt, choices = arguments.read_decoder_prompt(decoder, options.get("decoder_prompt"))
        if prompt is not None:
            prompt = left_aligned(prompt)
            if len(prompt.values) != 1:
                raise ValueError(
                    f"An export's decoder_prompt must have one row. Received {len(prompt.values)}. "
                    'For one in each row of a request, pass request_settings=["decoder_prompt"].'
                )
            require(arguments.decoder_prompt_conditions(decoder, prompt, plan.max_new_tokens))
        limits = of_text = limits_within(decoder.max_length)
        _check_new_tokens(decoder, plan.max_new_tokens, prompt, of_text)
        if decoder.start_token is not None:
            limits = limits_within(decoder.prompt.max_length)
        settings = tuple(dict.fromkeys(names))
        return cls(decoder, plan, settings, prompt, choices, limits, of_text.max_length)

    @property
    def inputs(self) -> Inputs:
        return {self.decoder.prompt.name: self.decoder.prompt}

    def setting_specs(self) -> dict[str, Specs]:
        """For `generate`, and `sample` if there is one, the inputs besides the prompt."""
        specs = {x: tf.TensorSpec([None], _SETTINGS[x].dtype) for x in self.request_settings}
        specs |= requests.float_specs(self.decoder._row_inputs)
        if "decoder_prompt" in specs:
            specs["decoder_prompt_lengths"] = specs["decoder_prompt"]
            specs["decoder_prompt"] = tf.TensorSpec([None, None], tf.int32)
        sample = {x: tf.TensorSpec([None], _SETTINGS[x].dtype) for x in SAMPLE_SETTINGS} | specs
        is_sample = isinstance(self.plan.strategy, Sample)
        return {"generate": specs} | ({"sample": sample} if is_sample else {})

    def decoder_prompts(
        self, settings: Mapping[str, tf.Tensor], batch_size: tf.Tensor, limits: Limits
    ) -> Rows | None:
        """Each row's start token and decoder prompt, if there is a prompt."""
        if "decoder_prompt" not in settings:
            rows = self.decoder_prompt
            return rows and Rows(*(tf.tile(x, [batch_size, 1]) for x in rows))
        assert self.decoder.start_token is not None
        names, kind = ("decoder_prompt", "decoder_prompt_lengths"), Tokens(1)
        limits = limits._replace(max_length=self.max_text_length, takes_tokens=False)
        given = requests.read_rows(*names, settings[names[0]], settings[names[1]], kind, limits)
        return after_start_token(given.rows, self.decoder.start_token)


def _check_new_tokens(decoder: Decoder, count: int, prompt: Rows | None, limits: Limits) -> None:
    """Refuse an export that would refuse even the least request."""
    first = int(decoder.prompt.cost(tf.ones([1, 1]), tf.ones([1], tf.int32))[0])
    before = 0 if prompt is None else int(prompt.mask.sum()) - 1
    if decoder.start_token is None:
        first, before = 0, first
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


def generation(options: Generating, jit_compile: bool, limits: Limits) -> Callable[..., Any]:
    """The function of `generate` and `sample`, which takes a row's own settings as keywords."""
    decoder, plan, kind = options.decoder, options.plan, options.decoder.prompt
    most, beam_size = plan.max_new_tokens, plan.strategy.beam_size

    def call(batch: Batch, extras: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        runtime, (values, mask) = Runtime(most, cache_mode(jit_compile)), batch.prompt
        found = decoder._with_extras and decoder._with_extras({kind.name: values, **extras}, mask)
        driver = Driver(found[0] if found else decoder, runtime, batch, plan, options.first_choices)
        return best_candidate(driver.decode_until(most))._asdict()

    compiled = tf.function(call, jit_compile=True, autograph=False) if jit_compile else call

    def bucketed(rows: Rows) -> Rows:
        rows = kind.prepared(requests.narrowed(rows))
        if not jit_compile or rows.mask is None or rows.values.shape[1] is not None:
            return rows
        width = kind.bucket(tf.shape(rows.mask)[1], least=16)  # XLA compiles for each.
        return Rows(*(requests.to_width(x, width) for x in rows))

    @backend.untransformed
    def run(request: Any, **own: tf.Tensor) -> Any:
        prompt, cost, _ = requests.read(options.inputs, request, limits)[kind.name]
        batch_size = tf.size(cost)
        own = checked([one_for_each_row(name, x, batch_size) for name, x in own.items()], own)
        decoder_prompt = options.decoder_prompts(own, batch_size, limits)
        counts = own.get("max_new_tokens", tf.fill([batch_size], most))
        expected = f"max_new_tokens must be from 1 to {most}, as exported."
        conditions = [Condition(tf.reduce_all((counts >= 1) & (counts <= most)), expected, counts)]
        reserved = 1 if "max_new_tokens" in own else most
        conditions += arguments.prompt_conditions(decoder, prompt, decoder_prompt, reserved)
        counts = checked(conditions + _in_range(own), counts)

        # The given tokens that a row's new ones follow, and what its prompt costs besides those.
        before = lengths_of(decoder_prompt.mask) - 1 if decoder_prompt else tf.zeros_like(cost)
        if decoder.start_token is None:
            before, cost = cost, before
        ends = tf.cast(before, tf.int64) + tf.cast(counts, tf.int64)
        of_text = limits._replace(max_length=options.max_text_length)
        conditions = of_text.of_lengths("the prompt", ends, "real and new tokens")
        conditions += limits.of_tokens(tf.cast(cost, tf.int64) + ends, "real and new tokens")

        settings = _settings(plan.strategy, batch_size)
        by_row = {"seed": settings["seed"]} if isinstance(plan.strategy, Sample) else {}
        by_row |= {_SETTINGS[x].key or x: y for x, y in own.items() if _is_of_the_strategy(x)}
        extras = {x: own[x] for x in (*decoder._row_inputs, "prefix_lengths") if x in own}
        if (prefix := own.get("prefix_lengths")) is not None:
            expected = "prefix_lengths must be from 0 to the lengths of the prompts."
            holds = tf.reduce_all((prefix >= 0) & (prefix <= before))
            conditions.append(Condition(holds, expected, prefix))
        batch = checked(conditions, (Batch(prompt, decoder_prompt, counts, by_row), extras))

        def answer(microbatch: tuple[Batch, Any]) -> dict[str, tf.Tensor]:
            (prompt, text, counts, by_row), extras = microbatch
            text = text and requests.narrowed(text)
            return compiled(Batch(bucketed(prompt), text, counts, settings | by_row), extras)

        def fit_together(indices: tf.Tensor) -> tf.Tensor:
            """A row that has ended is stepped on beside the others, and must not pass its end."""
            is_inside = tf.sequence_mask(tf.range(tf.size(indices)) + 1)
            longest, highest = (
                tf.reduce_max(tf.where(is_inside, tf.gather(x, indices), 0), axis=1)
                for x in (before, counts)
            )
            return tf.reduce_sum(tf.cast(longest + highest <= decoder.max_length, tf.int32))

        size = MICROBATCH._replace(rows=max(MICROBATCH.rows // beam_size, 1))
        lengths = (cost + before + min(most, size.tokens)) * beam_size
        may_differ = decoder.max_length is not None and "max_new_tokens" in own
        fits = fit_together if may_differ else None
        return in_microbatches(answer, batch, lengths, size, limits, most, fits)

    return run


def _is_of_the_strategy(name: str) -> bool:
    return name in _SETTINGS and _SETTINGS[name].strategy is not Strategy


def _in_range(own: Mapping[str, tf.Tensor]) -> list[Condition]:
    return [
        Condition(tf.reduce_all(x.holds(own[name])), f"{name} must be {x.expected}.", own[name])
        for name, x in _SETTINGS.items()
        if name in own and x.holds is not None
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
