"""The decoding loop, which can be left after any step. Shapes are named as in `strategy`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import keras
from keras import ops

from keras_attention.backend.compilation import loop_while
from keras_attention.backend.types import Tensor
from keras_attention.core.token_positions import real_first, take_columns
from keras_attention.decoding import set_aside
from keras_attention.decoding.beam import TOTALS, Beam, log_probabilities
from keras_attention.decoding.editing import apply_rules
from keras_attention.decoding.plan import Plan
from keras_attention.decoding.progress import append, empty, for_each_beam, of_rows, take_rows
from keras_attention.decoding.rules import Text, check_in_vocabulary
from keras_attention.decoding.strategy import Choice, Progress, Prompt, Settings
from keras_attention.support import checks
from keras_attention.support.tensors import fill, indices

Step: TypeAlias = Callable[[Tensor, Any], tuple[Tensor, Any]]


class Generation(NamedTuple):
    """The new tokens of every row. From `generate_candidates`, axis 1 of each field is the beam.

    Attributes:
        tokens: `[B, max_new_tokens]`, int32. The pad token fills a row after its stop token.
        lengths: `[B]`, int32. How many of them are real, counting the stop token.
        scores: `[B]`, float32. Their summed log-probability under the model, with no penalty.

    Example:
        >>> result = ka.decoding.Generation(np.array([[5, 2, 0]]), np.array([2]), np.array([-0.7]))
        >>> [row[:length].tolist() for row, length in zip(result.tokens, result.lengths)]
        [[5, 2]]
    """

    tokens: Tensor
    lengths: Tensor
    scores: Tensor


class Request(NamedTuple):
    """The tensors that a loop reads and does not change."""

    prompt: Prompt  # as the strategy gets it
    earlier: Prompt  # the text that the new tokens continue
    limits: Tensor  # [B], each row's most new tokens; 0 for a row that only fills up the batch
    settings: Settings


class Search(NamedTuple):
    """What a loop changes, besides the model's state."""

    progress: Progress
    inputs: Tensor  # [R], of the next step
    aside: Progress | None  # Under `finished="set_aside"`, the finished sequences.


def begin(start_tokens: Tensor, request: Request, plan: Plan) -> tuple[Search, Settings]:
    """A search before its first step, and the settings that its steps will get."""
    beam_size = plan.strategy.beam_size
    inputs, limits = for_each_beam((ops.cast(start_tokens, "int32"), request.limits), beam_size)
    # One beam a row starts, or all would choose alike.
    is_open = (indices(ops.shape(inputs)[0]) % beam_size == 0) & (limits > 0)
    sets_aside = isinstance(plan.strategy, Beam) and plan.strategy.finished == "set_aside"
    aside = empty(ops.zeros_like(is_open), plan) if sets_aside else None
    settings = plan.strategy.start(request.settings, request.prompt)
    return Search(empty(is_open, plan), inputs, aside), settings


def decode_until(
    step: Step, state: Any, search: Search, request: Request, plan: Plan, until: Tensor
) -> tuple[Any, Search]:
    """Take steps until there have been `until` in all, or every row has finished."""
    earlier = _at_the_end(request.earlier, plan) if plan.rules else None

    def advance(carried: tuple[Any, Search]) -> tuple[Any, Search]:
        state, (progress, inputs, aside) = carried
        logits, state = _checked_step(step, inputs, state, plan)
        scored, totals = logits, ops.logsumexp(logits, axis=-1)
        if earlier is not None:
            text = _text(earlier, progress, totals, request.limits, plan)
            logits, scored = apply_rules(logits, text, plan, request.settings)
        if aside is None:
            progress, choice = _choose(logits, scored, totals, progress, request, plan)
        else:
            penalty = request.settings["length_penalty"] + ops.zeros_like(request.limits, "float32")
            arguments = progress, aside, log_probabilities(logits, totals), request.limits, penalty
            progress, aside, choice = set_aside.advance(*arguments, plan)
        state = state if choice.parents is None else take_rows(state, choice.parents)
        # A finished row is still fed the token chosen for it, which unlike padding is always valid.
        return state, Search(progress, choice.tokens, aside)

    return loop_while(lambda carried: is_running(carried[1], until), advance, (state, search))


def is_running(search: Search, until: Tensor) -> Tensor:
    return (search.progress.index < until) & ~ops.all(search.progress.finished)


def candidates(search: Search, plan: Plan) -> Generation:
    """Every beam of a search that has ended."""
    found = search.progress if search.aside is None else search.aside
    is_void, beam_size = found.scores == -math.inf, plan.strategy.beam_size
    tokens = ops.where(is_void[:, None], plan.pad_token, found.tokens)
    return Generation(
        ops.reshape(tokens, (-1, beam_size, plan.max_new_tokens)),
        ops.reshape(ops.where(is_void, 0, found.lengths), (-1, beam_size)),
        ops.reshape(found.scores, (-1, beam_size)),
    )


def best_candidate(candidates: Generation) -> Generation:
    """Drop the beam axis."""
    return Generation(*(field[:, 0] for field in candidates))


def _choose(
    logits: Tensor, scored: Tensor, totals: Tensor, progress: Progress, request: Request, plan: Plan
) -> tuple[Progress, Choice]:
    """Let the strategy choose by `logits`, and record its choice with its score in `scored`."""
    prompt, settings = request.prompt, request.settings
    if request.earlier.is_continued:
        prompt = request.earlier  # The repetition penalty goes by it.
    if plan.rules and isinstance(plan.strategy, Beam):
        settings = {**settings, TOTALS: totals}
    tokens, parents = plan.strategy.choose(logits, progress, prompt, settings)
    tokens = ops.cast(tokens, "int32")
    sources = indices(ops.shape(logits)[0]) if parents is None else parents
    chosen = ops.take(ops.reshape(scored, (-1,)), sources * ops.shape(logits)[1] + tokens)
    gains = ops.where(chosen == -math.inf, chosen, chosen - ops.take(totals, sources))
    if parents is not None:
        progress = of_rows(progress, parents)
        # A finished beam continues only with token 0. Another token means no real candidate.
        is_void = ops.logical_and(progress.finished, tokens != 0)
        progress = progress._replace(scores=ops.where(is_void, -math.inf, progress.scores))
    limits = for_each_beam(request.limits, plan.strategy.beam_size)
    return append(progress, tokens, gains, limits, plan), Choice(tokens, parents)


def _at_the_end(earlier: Prompt, plan: Plan) -> Tensor:
    """`[R,P]`: each row's real tokens in its last columns, after -1."""
    tokens = take_columns(fill(earlier.mask, earlier.tokens, -1), real_first(~earlier.mask))
    return for_each_beam(tokens, plan.strategy.beam_size)


def _text(earlier: Tensor, progress: Progress, totals: Tensor, limits: Tensor, plan: Plan) -> Text:
    whole = ops.concatenate([earlier, progress.tokens], axis=1)
    columns = indices(ops.shape(whole)[1]) - (plan.max_new_tokens - progress.index)
    tokens = fill(columns >= 0, ops.take(whole, ops.maximum(columns, 0), axis=1), -1)
    limits = for_each_beam(limits, plan.strategy.beam_size)
    return Text(tokens, progress.index, plan.stop_tokens, limits, totals)


def _checked_step(step: Step, tokens: Tensor, state: Any, plan: Plan) -> tuple[Tensor, Any]:
    """Take a step, and name a mistake that the backend's loop would report obscurely, or not."""
    before = _describe(state)  # Now, since a step may change a dict in place.
    result = step(tokens, state)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(f"step must return the pair (logits, state). Received {result!r}.")
    logits, state = ops.convert_to_tensor(result[0]), result[1]
    if len(logits.shape) != 2 or not checks.fits(logits.shape[:1], tokens.shape):
        raise ValueError(
            f"step must return logits [B, V] for tokens [B]. Received logits.shape="
            f"{tuple(logits.shape)} for tokens.shape={tuple(tokens.shape)}."
        )
    check_in_vocabulary("stop_tokens", plan.stop_tokens, logits)
    check_in_vocabulary("stop_sequences", map(max, plan.stop_sequences), logits)
    after = _describe(state)
    pairs = zip(before, after, strict=False)
    is_kept = all(checks.fits(old[0], new[0]) and old[1] == new[1] for old, new in pairs)
    if len(before) != len(after) or not is_kept:
        raise ValueError(
            f"step must keep the shapes and dtypes of state, which were {before}. Received {after}."
        )
    return ops.cast(logits, "float32"), state


def _describe(state: Any) -> list[tuple[tuple[int | None, ...], str]]:
    leaves = (leaf for leaf in keras.tree.flatten(state) if leaf is not None)
    return [(tuple(leaf.shape), checks.dtype_of(leaf)) for leaf in leaves]
