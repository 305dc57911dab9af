"""`generate` and `stream` for the models that can decode one step at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import ops

from keras_attention.backend import check, is_concrete
from keras_attention.decoding.plan import Plan, Rules, StopSequences, StopTokens, make_plan
from keras_attention.decoding.prefix_cache import PrefixCache
from keras_attention.decoding.progress import map_tensors
from keras_attention.decoding.search import Generation, best_candidate
from keras_attention.decoding.strategy import Strategy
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


class Generative:
    """Gives `generate`, `generate_candidates` and `stream` to a Keras model.

    The model has `start_decoding(tokens, padding_mask, max_new_tokens) -> (start_tokens, state)`,
    `decode_step(tokens, state) -> (logits, state)`, `pad_token`, `end_token`, `max_length`,
    `continues_prompt` and `input_vocabulary_sizes`.
    """

    def generate(
        self,
        tokens: Any,
        *,
        max_new_tokens: int,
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

        Args:
            tokens: `[B, P]`, padded on either side, or rows of different lengths: the prompts of
                a language model, or the encoder's input of a sequence-to-sequence one. A
                `SpeechToText` takes its features here.
            max_new_tokens: The most tokens to produce for a row.
            padding_mask: `[B, P]`, true at real tokens. By default, those other than `pad_token`.
            strategy: `ka.decoding.Greedy()` by default, `Sample(...)` or `Beam(...)`.
            stop_tokens: The token or tokens that end a row; by default the model's `end_token`.
                `()` never stops.
            stop_sequences: Runs of new tokens that end a row, such as `[[198, 198]]`.
            rules: Objects such as `ka.decoding.MinLength(4)`, which edit each step's logits.
            decoder_prompt: For a sequence-to-sequence model, the tokens with which each answer
                begins after `start_token`, given as `tokens` are; one row may serve all. They are
                no part of the result.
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
        plan = plan_for(self, max_new_tokens, strategy, stop_tokens, stop_sequences, rules)
        rows = _checked_rows(self, tokens, padding_mask, decoder_prompt, plan)
        return _as_tensors(best_candidate(_generate(self, *rows, plan, jit_compile, prefix_cache)))

    def generate_candidates(
        self,
        tokens: Any,
        *,
        max_new_tokens: int,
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
        plan = plan_for(self, max_new_tokens, strategy, stop_tokens, stop_sequences, rules)
        rows = _checked_rows(self, tokens, padding_mask, decoder_prompt, plan)
        return _as_tensors(_generate(self, *rows, plan, jit_compile, prefix_cache))

    def stream(
        self,
        tokens: Any,
        *,
        max_new_tokens: int,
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
            A row that has ended gets `pad_token`, or 0 if there is none. You may stop early.

        Example:
            >>> model = ka.LanguageModel(11, model_size=8, head_count=2, layer_count=1)
            >>> [step.shape for step in model.stream([[3, 4], [5]], max_new_tokens=3)]
            [(2,), (2,), (2,)]
        """
        plan = plan_for(self, max_new_tokens, strategy, stop_tokens, stop_sequences, rules)
        if plan.strategy.beam_size > 1:
            raise ValueError(
                f"stream cannot take back a token, as {plan.strategy!r} would. Use generate."
            )
        rows = _checked_rows(self, tokens, padding_mask, decoder_prompt, plan)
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
    stop_tokens = model.end_token if stop_tokens is None else stop_tokens
    plan = make_plan(
        max_new_tokens, strategy, stop_tokens, model.pad_token or 0, stop_sequences, rules
    )
    if model.max_length is not None:
        most = model.max_length - 1 if model.continues_prompt else model.max_length
        if plan.max_new_tokens > most:
            raise ValueError(
                f"max_new_tokens must be at most {most}, given the model's "
                f"max_length={model.max_length}. Received max_new_tokens={max_new_tokens}."
            )
    return plan


def read_decoder_prompt(model: Any, decoder_prompt: Any) -> Rows:
    if model.continues_prompt:
        raise ValueError(
            f"decoder_prompt needs a Seq2SeqTransformer. A {type(model).__name__} continues tokens."
        )
    return read_prompts(decoder_prompt, None, model.pad_token, "decoder_prompt")


def _checked_rows(
    model: Any, tokens: Any, padding_mask: Any, decoder_prompt: Any, plan: Plan
) -> tuple[Rows, Rows | None]:
    """The prompts and the decoder's text: packed NumPy arrays, unless any of them is symbolic."""
    if not model.built:
        model.build()
    given = [
        read_features(model, tokens, padding_mask)
        if hears(model)
        else read_prompts(tokens, padding_mask, model.pad_token)
    ]
    given += [] if decoder_prompt is None else [read_decoder_prompt(model, decoder_prompt)]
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
    for holds, expected, received in prompt_rules(model, prompts, text, plan.max_new_tokens):
        told = (
            f"{expected} Received {int(received)}." if is_known or is_concrete(holds) else expected
        )
        check(bool(holds) if is_known else holds, told)
    return prompts, text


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
