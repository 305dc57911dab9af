"""`generate` for the models that can decode one step at a time."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from keras import ops

from keras_attention.backend import check, is_concrete
from keras_attention.backend.compilation import TRACES, compile_function
from keras_attention.backend.types import Tensor
from keras_attention.decoding.loop import (
    Generation,
    Plan,
    StopTokens,
    best_candidate,
    decode,
    make_plan,
)
from keras_attention.decoding.strategy import Prompt, Settings, Strategy
from keras_attention.models.prompts import bucket_length, prompt_rules, read_prompts, repack
from keras_attention.support.target_device import target_device

KEPT_FUNCTION_COUNT = 16

# Not an attribute of the model, which Keras would track, save and copy.
_COMPILED: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


class Generative:
    """Gives `generate` and `generate_candidates` to a Keras model.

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
        jit_compile: bool = True,
    ) -> Generation:
        """Produce new tokens for a batch of prompts, in one compiled loop.

        The first call compiles, and so does a new batch size, bucket of prompt lengths,
        `max_new_tokens` or kind of strategy. New weights, seeds and temperatures do not.

        Args:
            tokens: `[B, P]`, padded on either side, or rows of different lengths: the prompts of
                a language model, or the encoder's input of a sequence-to-sequence one.
            max_new_tokens: The most tokens to produce for a row.
            padding_mask: `[B, P]`, true at real tokens. By default, those other than `pad_token`.
            strategy: `ka.decoding.Greedy()` by default, `Sample(...)` or `Beam(...)`.
            stop_tokens: The token or tokens that end a row; by default the model's `end_token`.
                `()` never stops.
            jit_compile: Whether to use XLA. torch has none, and runs the loop step by step.

        Returns:
            A `Generation` of the new tokens only. Under beam search, each row's best beam.

        Example:
            >>> model = ka.LanguageModel(11, model_size=8, head_count=2, layer_count=1)
            >>> result = model.generate([[3, 4, 5], [6]], max_new_tokens=4, stop_tokens=())
            >>> tuple(result.tokens.shape), keras.ops.convert_to_numpy(result.lengths).tolist()
            ((2, 4), [4, 4])
        """
        plan = plan_for(self, max_new_tokens, strategy, stop_tokens)
        return best_candidate(_generate(self, tokens, padding_mask, plan, jit_compile))

    def generate_candidates(
        self,
        tokens: Any,
        *,
        max_new_tokens: int,
        padding_mask: Any = None,
        strategy: Strategy | None = None,
        stop_tokens: StopTokens = None,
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
        plan = plan_for(self, max_new_tokens, strategy, stop_tokens)
        return _generate(self, tokens, padding_mask, plan, jit_compile)


def plan_for(
    model: Any, max_new_tokens: int, strategy: Strategy | None, stop_tokens: StopTokens
) -> Plan:
    """Check the options of generation, and fill in the model's own."""
    stop_tokens = model.end_token if stop_tokens is None else stop_tokens
    plan = make_plan(max_new_tokens, strategy, stop_tokens, model.pad_token or 0)
    if model.max_length is not None:
        most = model.max_length - 1 if model.continues_prompt else model.max_length
        if plan.max_new_tokens > most:
            raise ValueError(
                f"max_new_tokens must be at most {most}, given the model's "
                f"max_length={model.max_length}. Received max_new_tokens={max_new_tokens}."
            )
    return plan


def decode_prompts(
    model: Any, tokens: Tensor, mask: Tensor, plan: Plan, settings: Settings
) -> Generation:
    """Read valid prompts in one pass, then run the loop. Returns every beam."""
    start_tokens, state = model.start_decoding(tokens, mask, plan.max_new_tokens)
    prompt = Prompt(tokens, mask, model.continues_prompt)
    step = getattr(model, "_step_of_own_loop", model.decode_step)
    return decode(step, state, start_tokens, prompt, plan, settings)


def _generate(
    model: Any, tokens: Any, padding_mask: Any, plan: Plan, jit_compile: bool
) -> Generation:
    if not isinstance(jit_compile, bool):
        raise ValueError(f"jit_compile must be True or False. Received {jit_compile!r}.")
    if not model.built:
        model.build()
    tokens, mask = read_prompts(tokens, padding_mask, model.pad_token)
    is_symbolic = not (isinstance(tokens, np.ndarray) and isinstance(mask, np.ndarray))
    if not is_symbolic:
        longest = max(1, int(mask.sum(axis=1).max()))
        width = int(bucket_length(longest, model.max_length)) if TRACES else longest
        tokens, mask = repack(tokens, mask, width)
    tokens, mask = ops.cast(tokens, "int32"), ops.convert_to_tensor(mask)
    for holds, expected, received in prompt_rules(model, tokens, mask, plan.max_new_tokens):
        check(holds, f"{expected} Received {int(received)}." if is_concrete(holds) else expected)
    if is_symbolic:  # The caller is building a graph, and decides how it is compiled.
        return decode_prompts(model, tokens, mask, plan, plan.strategy.settings())
    return _compiled(model, plan, jit_compile)(tokens, mask, plan.strategy.settings())


def _compiled(model: Any, plan: Plan, jit_compile: bool) -> Callable[..., Generation]:
    """Return the model's compiled loop for this plan, which stays valid as its weights change."""
    functions = _COMPILED.setdefault(model, {})
    variables = list(model.variables)
    identities = list(map(id, variables))  # LoRA and quantization change them.
    if any(list(map(id, held)) != identities for held, _ in list(functions.values())):
        functions.clear()

    key = (
        plan.max_new_tokens,
        plan.strategy.structure(),
        plan.stop_tokens,
        plan.pad_token,
        jit_compile,
        target_device(),
    )
    entry = functions.pop(key, None)
    if entry is None:
        reference = weakref.ref(model)  # A strong reference would keep the model alive for ever.

        def generate(tokens: Tensor, mask: Tensor, settings: Settings) -> Generation:
            return decode_prompts(reference(), tokens, mask, plan, settings)

        entry = variables, compile_function(generate, variables, jit_compile)
    functions[key] = entry  # The most recently used comes last.
    for oldest in list(functions)[:-KEPT_FUNCTION_COUNT]:
        functions.pop(oldest, None)
    return entry[1]
