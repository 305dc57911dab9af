"""`generate` and `stream` for the models that can decode one step at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from keras import ops

from keras_attention.backend import check, is_concrete
from keras_attention.decoding.plan import Plan, Rules, StopSequences, StopTokens, make_plan
from keras_attention.decoding.prefix_cache import PrefixCache
from keras_attention.decoding.progress import map_tensors
from keras_attention.decoding.search import Generation, best_candidate
from keras_attention.decoding.strategy import Strategy
from keras_attention.generation.names import with_our_names
from keras_attention.models.decoder_prompt import read_decoder_prompt
from keras_attention.models.generation_defaults import HasGenerationDefaults, checked_defaults
from keras_attention.models.prompts import (
    after_start_token,
    hears,
    packed,
    prompt_rules,
    read_features,
    read_prompts,
)
from keras_attention.models.run import Run
from keras_attention.models.stepping import Inputs, Rows, decode_in_graph, is_plain, text_of
from keras_attention.support import checks


class Generative(HasGenerationDefaults):
    """Gives `generate`, `generate_candidates` and `stream` to a Keras model.

    The model has `start_decoding(tokens, padding_mask, max_new_tokens) -> (start_tokens, state)`,
    `decode_step(tokens, state) -> (logits, state)`, `pad_token`, `end_token`, `max_length`,
    `continues_prompt` and `input_vocabulary_sizes`.
    """

    def generate(
        self,
        tokens: Any,
        *,
        max_new_tokens: int | None = None,
        max_length: int | None = None,
        padding_mask: Any = None,
        strategy: Strategy | None = None,
        stop_tokens: StopTokens = None,
        stop_sequences: StopSequences = None,
        rules: Rules = None,
        decoder_prompt: Any = None,
        prefix_cache: PrefixCache | None = None,
        jit_compile: bool = True,
    ) -> Generation:
        """Produce new tokens for a batch of prompts, in one compiled loop.

        The first call compiles. Sizes are rounded to a few, so that most later calls do not.
        An argument that is None is taken from the model's `generation_defaults`, if they hold it.

        Args:
            tokens: `[B, P]`, padded on either side, or rows of different lengths: the prompts of
                a language model, or the encoder's input of a sequence-to-sequence one. A
                `SpeechToText` takes its features here. It may also be the dict that a tokenizer
                gives, ours or a Hugging Face one, which holds the padding mask.
            max_new_tokens: The most tokens to produce for a row.
            max_length: In place of `max_new_tokens`, the most tokens that the longest prompt and
                its new tokens may have together. A decoder's prompt begins with `start_token`.
            padding_mask: `[B, P]`, true at real tokens. By default, those other than `pad_token`.
            strategy: `ka.decoding.Greedy()` by default, `Sample(...)` or `Beam(...)`.
            stop_tokens: The token or tokens that end a row; by default the model's `end_token`.
                `()` never stops.
            stop_sequences: Runs of new tokens that end a row, such as `[[198, 198]]`.
            rules: Objects such as `ka.decoding.MinLength(4)`, which edit each step's logits.
            decoder_prompt: For a sequence-to-sequence model, the tokens with which each answer
                begins after `start_token`, given as `tokens` are; one row may serve all. They are
                no part of the result. The first may be a `ka.decoding.OneOf`.
            prefix_cache: For a language model, a `ka.decoding.PrefixCache`.
            jit_compile: Whether to use XLA. torch has none, and runs the loop step by step.

        Returns:
            A `Generation` of the new tokens only. Under beam search, each row's best beam.

        Example:
            >>> model = ka.LanguageModel(11, model_size=8, head_count=2, layer_count=1)
            >>> result = model.generate([[3, 4, 5], [6]], max_new_tokens=4, stop_tokens=())
            >>> tuple(result.tokens.shape), keras.ops.convert_to_numpy(result.lengths).tolist()
            ((2, 4), [4, 4])
        """
        options = max_new_tokens, max_length, strategy, stop_tokens, stop_sequences, rules
        rows, plan = _read_call(self, tokens, padding_mask, decoder_prompt, *options)
        return _as_tensors(best_candidate(_generate(self, *rows, plan, jit_compile, prefix_cache)))

    def generate_candidates(
        self,
        tokens: Any,
        *,
        max_new_tokens: int | None = None,
        max_length: int | None = None,
        padding_mask: Any = None,
        strategy: Strategy | None = None,
        stop_tokens: StopTokens = None,
        stop_sequences: StopSequences = None,
        rules: Rules = None,
        decoder_prompt: Any = None,
        prefix_cache: PrefixCache | None = None,
        jit_compile: bool = True,
    ) -> Generation:
        """Decode as `generate` does, with the same arguments, and keep every beam.

        Returns:
            A `Generation` with the beams on axis 1, best first; `Greedy` and `Sample` have one.

        Example:
            >>> model = ka.LanguageModel(11, model_size=8, head_count=2, layer_count=1)
            >>> beam = ka.decoding.Beam(3)
            >>> result = model.generate_candidates([[3, 4]], max_new_tokens=5, strategy=beam)
            >>> tuple(result.tokens.shape), tuple(result.scores.shape)
            ((1, 3, 5), (1, 3))
        """
        options = max_new_tokens, max_length, strategy, stop_tokens, stop_sequences, rules
        rows, plan = _read_call(self, tokens, padding_mask, decoder_prompt, *options)
        return _as_tensors(_generate(self, *rows, plan, jit_compile, prefix_cache))

    def stream(
        self,
        tokens: Any,
        *,
        max_new_tokens: int | None = None,
        max_length: int | None = None,
        padding_mask: Any = None,
        strategy: Strategy | None = None,
        stop_tokens: StopTokens = None,
        stop_sequences: StopSequences = None,
        rules: Rules = None,
        decoder_prompt: Any = None,
        prefix_cache: PrefixCache | None = None,
        jit_compile: bool = True,
    ) -> Iterator[np.ndarray]:
        """Decode as `generate` does, with the same arguments, and give the tokens as they come.

        The prompts are checked and read at once. The first token comes as soon as it is chosen, and
        a later one within about 0.1 s. Beam search cannot stream, as it revises its past.

        Returns:
            An iterator of int32 NumPy arrays `[B]`, one for each step until every row has ended.
            A row that has ended gets `pad_token`, or else `end_token`. You may stop early.

        Example:
            >>> model = ka.LanguageModel(11, model_size=8, head_count=2, layer_count=1)
            >>> [step.shape for step in model.stream([[3, 4], [5]], max_new_tokens=3)]
            [(2,), (2,), (2,)]
        """
        options = max_new_tokens, max_length, strategy, stop_tokens, stop_sequences, rules
        rows, plan = _read_call(self, tokens, padding_mask, decoder_prompt, *options)
        if plan.strategy.beam_size > 1:
            raise ValueError(
                f"stream cannot take back a token, as {plan.strategy!r} would. Use generate, or "
                "pass strategy=ka.decoding.Greedy()."
            )
        _check_rows(self, *rows, plan)
        _check_run(self, rows[0], jit_compile, prefix_cache, streams=True)
        return Run(self, *rows, plan, jit_compile, prefix_cache).steps()


def plan_for(
    model: Any,
    max_new_tokens: int,
    strategy: Strategy | None,
    stop_tokens: StopTokens,
    stop_sequences: StopSequences = None,
    rules: Rules = None,
) -> Plan:
    """Check the options of generation, and fill in the model's own."""
    given = {
        "strategy": strategy,
        "stop_tokens": stop_tokens,
        "stop_sequences": stop_sequences,
        "rules": rules,
    }
    defaults = {"stop_tokens": model.end_token} | checked_defaults(model.generation_defaults)
    options: dict[str, Any] = {
        name: defaults.get(name) if x is None else x for name, x in given.items()
    }
    plan = make_plan(max_new_tokens, pad_token=_filler(model), **options)
    if model.max_length is not None:
        most = model.max_length - 1 if model.continues_prompt else model.max_length
        if plan.max_new_tokens > most:
            raise ValueError(
                f"max_new_tokens must be at most {most}, given the model's "
                f"max_length={model.max_length}. Received max_new_tokens={max_new_tokens}."
            )
    return plan


def _read_call(
    model: Any,
    tokens: Any,
    padding_mask: Any,
    decoder_prompt: Any,
    max_new_tokens: int | None,
    max_length: int | None,
    *options: Any,
) -> tuple[tuple[Rows, Rows | None], Plan]:
    decoder_rows, choices = read_decoder_prompt(model, decoder_prompt)
    rows = _read_rows(model, tokens, padding_mask, decoder_rows)
    plan = plan_for(model, _new_count(model, *rows, max_new_tokens, max_length), *options)
    return rows, plan._replace(first_choices=choices)


def _filler(model: Any) -> int:
    """What follows a row's end: a token that a tokenizer leaves out of a text, if there is one."""
    if model.pad_token is not None:
        return model.pad_token
    ends = np.ravel([] if model.end_token is None else model.end_token)
    return int(ends[0]) if len(ends) else 0


def _new_count(
    model: Any,
    prompts: Rows,
    decoder_text: Rows | None,
    max_new_tokens: int | None,
    max_length: int | None,
) -> int:
    """The most new tokens. A length that is only a default is cut to the model's positions."""
    if max_new_tokens is not None:
        if max_length is not None:
            raise ValueError("Pass max_new_tokens or max_length. Received both.")
        return max_new_tokens
    defaults, is_default = checked_defaults(model.generation_defaults), max_length is None
    lengths = defaults if is_default else {"max_length": checks.count("max_length", max_length)}
    if not {"max_new_tokens", "max_length"} & set(lengths):
        raise ValueError("Pass max_new_tokens, since model.generation_defaults gives no length.")
    longest = _longest_text(model, prompts, decoder_text)
    if (count := lengths.get("max_new_tokens")) is None:
        total = lengths["max_length"]
        if longest is None:
            raise ValueError(
                f"max_length={total} counts the prompt, whose length a graph does not know. "
                "Pass max_new_tokens."
            )
        if (count := total - longest) < 1:
            raise ValueError(
                f"max_length={total} leaves no room after a prompt of {longest} tokens. "
                "Pass max_new_tokens."
            )
    if is_default and model.max_length is not None and longest is not None:
        # The last token is never read, so a translation may have one more. Whisper's may not.
        spare = not (model.continues_prompt or hears(model))
        count = min(count, max(model.max_length + spare - longest, 1))
    return count


def _longest_text(model: Any, prompts: Rows, decoder_text: Rows | None) -> int | None:
    """The most tokens that come before a row's new ones; None if they are symbolic."""
    text = prompts if model.continues_prompt else decoder_text
    if text is None:
        return 1
    return int(text.real.sum(axis=1).max()) if isinstance(text.real, np.ndarray) else None


def _unpacked(model: Any, inputs: Mapping[str, Any], padding_mask: Any) -> tuple[Any, Any]:
    """The prompts and their mask, from the dict of a tokenizer or of a feature extractor."""
    named = with_our_names(inputs, "", has_types=False)
    if hears(model):
        name, mask_name = "features", "feature_mask"
        if "input_features" in named and name not in named:
            features = ops.convert_to_tensor(named.pop("input_features"))
            checks.shape("input_features", features, "B, feature_size, frames", (None,) * 3)
            named[name] = ops.swapaxes(features, 1, 2)
            named.pop("attention_mask", None)  # Whisper hears the silence that it marks.
    else:
        prefix = "encoder_" if "encoder_tokens" in named and not model.continues_prompt else ""
        name, mask_name = f"{prefix}tokens", f"{prefix}padding_mask"
        named.pop("token_types", None)  # No model that generates has any.
    if name not in named or not set(named) <= {name, mask_name}:
        raise ValueError(
            f"A dict of prompts must hold {name}, and may hold {mask_name}, or Hugging Face's "
            f"names for them. Received {list(inputs)}."
        )
    if padding_mask is not None and named.get(mask_name) is not None:
        raise ValueError("Pass padding_mask or a dict that holds one. Received both.")
    return named[name], named.get(mask_name) if padding_mask is None else padding_mask


def _read_rows(
    model: Any, tokens: Any, padding_mask: Any, decoder_prompt: Rows | None
) -> tuple[Rows, Rows | None]:
    """The prompts and the decoder's text: packed NumPy arrays, unless any of them is symbolic."""
    if not model.built:
        model.build()
    if isinstance(tokens, Mapping):
        tokens, padding_mask = _unpacked(model, tokens, padding_mask)
    given = [
        read_features(model, tokens, padding_mask)
        if hears(model)
        else read_prompts(tokens, padding_mask, model.pad_token)
    ]
    given += [] if decoder_prompt is None else [decoder_prompt]
    is_known = all(isinstance(x, np.ndarray) for rows in given for x in rows)
    if is_known:
        prompts, *rest = (packed(*rows) for rows in given)
    else:
        prompts, *rest = (
            Rows(ops.cast(x, "int32" if len(x.shape) == 2 else "float32"), ops.convert_to_tensor(y))
            for x, y in given
        )
    text = None
    if rest:
        count, wanted = rest[0].tokens.shape[0], prompts.tokens.shape[0]
        if None not in (count, wanted) and count not in (1, wanted):
            raise ValueError(f"decoder_prompt must have 1 or {wanted} rows. Received {count}.")
        (tokens, real), start = (
            after_start_token(rest[0], model.start_token),
            text_of(model, prompts, None),
        )
        text = Rows(tokens + start.tokens * 0, real & start.real)
        text = packed(*text) if is_known else text
    return prompts, text


def _check_rows(model: Any, prompts: Rows, text: Rows | None, plan: Plan) -> None:
    is_known = isinstance(prompts.tokens, np.ndarray)
    for holds, expected, received in prompt_rules(model, prompts, text, plan.max_new_tokens):
        told = (
            f"{expected} Received {int(received)}." if is_known or is_concrete(holds) else expected
        )
        check(bool(holds) if is_known else holds, told)


def _check_run(
    model: Any, prompts: Rows, jit_compile: bool, prefix_cache: Any, streams: bool = False
) -> None:
    if not isinstance(jit_compile, bool):
        raise ValueError(f"jit_compile must be True or False. Received {jit_compile!r}.")
    is_in_graph = not isinstance(prompts.tokens, np.ndarray) or _is_tracing()
    if (streams or prefix_cache is not None) and is_in_graph:
        name = "stream" if streams else "prefix_cache"
        raise ValueError(f"{name} works from Python, not inside a tf.function or jax.jit.")
    if prefix_cache is None:
        return
    if not isinstance(prefix_cache, PrefixCache):
        raise ValueError(
            f"prefix_cache must be a ka.decoding.PrefixCache(). Received {prefix_cache!r}."
        )
    if not (model.continues_prompt and is_plain(model)):
        raise ValueError(
            "prefix_cache needs a LanguageModel whose tokens never see ahead, and whose methods of "
            f"decoding are this package's. Received a {type(model).__name__} that is not."
        )


def _generate(
    model: Any,
    prompts: Rows,
    decoder_text: Rows | None,
    plan: Plan,
    jit_compile: bool,
    prefix_cache: PrefixCache | None,
) -> Generation:
    _check_rows(model, prompts, decoder_text, plan)
    _check_run(model, prompts, jit_compile, prefix_cache)
    if isinstance(prompts.tokens, np.ndarray) and not _is_tracing():
        return Run(model, prompts, decoder_text, plan, jit_compile, prefix_cache).finish()
    # The caller is building a graph, and decides how it is compiled.
    prompts, decoder_text = map_tensors(ops.convert_to_tensor, (prompts, decoder_text))
    limits = ops.full(ops.shape(prompts.tokens)[:1], plan.max_new_tokens, "int32")
    inputs = Inputs(prompts, decoder_text, limits, plan.strategy.settings())
    return decode_in_graph(model, inputs, plan)


def _is_tracing() -> bool:
    """Even constant prompts cannot be worked through from Python inside a caller's graph."""
    return not is_concrete(ops.zeros(()) + 1)


def _as_tensors(found: Generation) -> Generation:
    return Generation(*map(ops.convert_to_tensor, found))
