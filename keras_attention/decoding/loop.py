"""The decoding loop. Shapes are named as in `strategy`."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import keras
from keras import ops

from keras_attention.backend.compilation import loop_while
from keras_attention.backend.types import Tensor
from keras_attention.decoding.strategy import Progress, Prompt, Settings, Strategy, as_strategy
from keras_attention.support import checks

Step: TypeAlias = Callable[[Tensor, Any], tuple[Tensor, Any]]
StopTokens: TypeAlias = int | Iterable[int] | None

MOST_NEW_TOKENS = 2**28  # A gibibyte of int32 for each row, before any cache.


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


class Plan(NamedTuple):
    """The checked options that shape a loop."""

    max_new_tokens: int
    strategy: Strategy
    stop_tokens: tuple[int, ...]
    pad_token: int


def make_plan(
    max_new_tokens: int, strategy: Strategy | None, stop_tokens: StopTokens, pad_token: int
) -> Plan:
    """Check a caller's options."""
    if not isinstance(stop_tokens, Iterable):
        stop_tokens = [] if stop_tokens is None else [stop_tokens]
    if checks.count("max_new_tokens", max_new_tokens) > MOST_NEW_TOKENS:
        raise ValueError(
            f"max_new_tokens must be at most {MOST_NEW_TOKENS}, and should be no more than you "
            f"need: room for that many is set aside at the start. Received {max_new_tokens}."
        )
    return Plan(
        int(max_new_tokens),
        as_strategy(strategy),
        tuple(sorted({checks.count("stop_tokens", token, 0) for token in stop_tokens})),
        checks.count("pad_token", pad_token, -(2**31)),
    )


def generate(
    step: Step, state: Any, start_tokens: Tensor, *, max_new_tokens: int, **options: Any
) -> Generation:
    """Decode from any model that can take one step at a time.

    The loop is made of `keras.ops`. Inside `tf.function` or `jax.jit` it becomes one loop of that
    graph, and it needs no XLA. It ends as soon as every row has reached a stop token.

    Args:
        step: `step(tokens [B], state) -> (logits [B, V], state)`. Under beam search it gets
            `B * beam_size` rows, so all that differs between rows must be in `state`.
        state: Any nest of tensors with the batch on axis 0. Steps keep its shapes and dtypes.
        start_tokens: `[B]`, the input of the first step.
        max_new_tokens: The most tokens to produce for a row.
        **options: Any of:
            strategy: `Greedy()` by default, `Sample(...)` or `Beam(...)`.
            stop_tokens: The token or tokens that end a row. By default none does.
            pad_token: Fills a row after its end. 0 by default.
            prompt: `[B, P]`, the text so far, for `Sample`'s repetition penalty and seeding.
                By default it is the start token.
            prompt_mask: `[B, P]`, true at the prompt's real tokens.

    Returns:
        A `Generation`. Under beam search, that of each row's best beam.

    Example:
        >>> def step(tokens, total):  # Favours the sum of all tokens so far.
        ...     return keras.ops.one_hot(total + tokens, 20), total + tokens
        >>> total = np.zeros(2, "int32")
        >>> result = ka.decoding.generate(step, total, [1, 2], max_new_tokens=4, stop_tokens=4)
        >>> keras.ops.convert_to_numpy(result.tokens).tolist()
        [[1, 2, 4, 0], [2, 4, 0, 0]]
    """
    return best_candidate(
        generate_candidates(step, state, start_tokens, max_new_tokens=max_new_tokens, **options)
    )


def generate_candidates(
    step: Step,
    state: Any,
    start_tokens: Tensor,
    *,
    max_new_tokens: int,
    strategy: Strategy | None = None,
    stop_tokens: StopTokens = None,
    pad_token: int = 0,
    prompt: Tensor | None = None,
    prompt_mask: Tensor | None = None,
) -> Generation:
    """Decode as `generate` does, with the same arguments, and keep every beam.

    Returns:
        A `Generation` with the beams on axis 1, best first; `Greedy` and `Sample` have one. If
        there are fewer possible sequences than beams, the rest have length 0 and score -inf.

    Example:
        >>> def step(tokens, state):
        ...     return keras.ops.one_hot(tokens, 5), state
        >>> beam = ka.decoding.Beam(3)
        >>> result = ka.decoding.generate_candidates(step, (), [1], max_new_tokens=4, strategy=beam)
        >>> tuple(result.tokens.shape)
        (1, 3, 4)
    """
    plan = make_plan(max_new_tokens, strategy, stop_tokens, pad_token)
    start_tokens = _as_tokens("start_tokens", start_tokens, "[B]")
    if prompt is None and prompt_mask is not None:
        raise ValueError("prompt_mask needs a prompt. Received prompt=None.")
    prompt = start_tokens[:, None] if prompt is None else _as_tokens("prompt", prompt, "[B, P]")
    mask = ops.ones_like(prompt) if prompt_mask is None else ops.convert_to_tensor(prompt_mask)
    if _differ(mask.shape, prompt.shape) or _differ(prompt.shape[:1], start_tokens.shape):
        raise ValueError(
            "prompt and prompt_mask must both be [B, P], for start_tokens [B]. Received shapes "
            f"{tuple(prompt.shape)}, {tuple(mask.shape)} and {tuple(start_tokens.shape)}."
        )
    asked = Prompt(prompt, checks.boolean("prompt_mask", mask), is_continued=True)
    return decode(step, state, start_tokens, asked, plan, plan.strategy.settings())


def best_candidate(candidates: Generation) -> Generation:
    """Drop the beam axis."""
    return Generation(*(field[:, 0] for field in candidates))


def decode(
    step: Step, state: Any, start_tokens: Tensor, prompt: Prompt, plan: Plan, settings: Settings
) -> Generation:
    """Run the loop on checked arguments, and return every beam."""
    beam_size, length = plan.strategy.beam_size, plan.max_new_tokens
    settings = plan.strategy.start(settings, prompt)
    state = _map_tensors(lambda leaf: _as_state(leaf, start_tokens), state)
    rows = ops.arange(ops.shape(start_tokens)[0] * beam_size, dtype="int32")  # [R]
    if beam_size > 1:
        start_tokens, state = _take_rows((start_tokens, state), rows // beam_size)
    is_spare = rows % beam_size > 0  # One beam a row starts, or all would choose alike.
    progress = Progress(
        index=ops.zeros((), "int32"),
        tokens=ops.full((ops.shape(rows)[0], length), plan.pad_token, "int32"),
        lengths=ops.zeros_like(rows),
        scores=ops.cast(ops.where(is_spare, -math.inf, 0.0), "float32"),
        finished=is_spare,
    )

    def is_running(carried: tuple[Progress, Tensor, Any]) -> Tensor:
        progress = carried[0]
        return ops.logical_and(progress.index < length, ops.logical_not(ops.all(progress.finished)))

    def advance(carried: tuple[Progress, Tensor, Any]) -> tuple[Progress, Tensor, Any]:
        progress, inputs, state = carried
        logits, state = _checked_step(step, inputs, state, plan)
        tokens, parents = plan.strategy.choose(logits, progress, prompt, settings)
        tokens, sources = ops.cast(tokens, "int32"), rows if parents is None else parents
        chosen = ops.take(ops.reshape(logits, (-1,)), sources * ops.shape(logits)[1] + tokens)
        totals = ops.take(ops.logsumexp(logits, axis=-1), sources)
        gains = ops.where(chosen == -math.inf, chosen, chosen - totals)
        if parents is not None:
            # A finished beam continues only with token 0. Another token means no real candidate.
            is_void = ops.logical_and(ops.take(progress.finished, parents), tokens != 0)
            fields, state = _take_rows((tuple(progress[1:]), state), parents)
            progress = Progress(progress.index, *fields)
            progress = progress._replace(scores=ops.where(is_void, -math.inf, progress.scores))
        # A finished row is still fed the token chosen for it, which unlike padding is always valid.
        return _append(progress, tokens, gains, plan), tokens, state

    carried = progress, ops.cast(start_tokens, "int32"), state
    progress, _, _ = loop_while(is_running, advance, carried)
    is_void = progress.scores == -math.inf
    tokens = ops.where(is_void[:, None], plan.pad_token, progress.tokens)
    return Generation(
        ops.reshape(tokens, (-1, beam_size, length)),
        ops.reshape(ops.where(is_void, 0, progress.lengths), (-1, beam_size)),
        ops.reshape(progress.scores, (-1, beam_size)),
    )


def _append(progress: Progress, tokens: Tensor, gains: Tensor, plan: Plan) -> Progress:
    """Add one token, and its log-probability, to each row that has not finished."""
    is_open = ops.logical_not(progress.finished)
    is_next = ops.arange(plan.max_new_tokens, dtype="int32") == progress.index
    scores = ops.where(is_open, progress.scores + gains, progress.scores)
    finished = ops.logical_or(progress.finished, scores == -math.inf)
    for stop_token in plan.stop_tokens:
        finished = ops.logical_or(finished, tokens == stop_token)
    # A select, since `slice_update` would put an XLA op in a TensorFlow graph.
    written = ops.logical_and(is_open[:, None], is_next)
    return Progress(
        index=progress.index + 1,
        tokens=ops.where(written, tokens[:, None], progress.tokens),
        lengths=progress.lengths + ops.cast(is_open, "int32"),
        scores=scores,
        finished=finished,
    )


def _checked_step(step: Step, tokens: Tensor, state: Any, plan: Plan) -> tuple[Tensor, Any]:
    """Take a step, and name a mistake that the backend's loop would report obscurely, or not."""
    before = _describe(state)  # Now, since a step may change a dict in place.
    result = step(tokens, state)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(f"step must return the pair (logits, state). Received {result!r}.")
    logits, state = ops.convert_to_tensor(result[0]), result[1]
    if len(logits.shape) != 2 or _differ(logits.shape[:1], tokens.shape):
        raise ValueError(
            f"step must return logits [B, V] for tokens [B]. Received logits.shape="
            f"{tuple(logits.shape)} for tokens.shape={tuple(tokens.shape)}."
        )
    if logits.shape[1] is not None and max(plan.stop_tokens, default=0) >= logits.shape[1]:
        raise ValueError(
            f"stop_tokens must be below the vocabulary size, {logits.shape[1]}. "
            f"Received stop_tokens={plan.stop_tokens}."
        )
    after = _describe(state)
    if len(before) != len(after) or any(
        old[1] != new[1] or _differ(old[0], new[0]) for old, new in zip(before, after, strict=True)
    ):
        raise ValueError(
            f"step must keep the shapes and dtypes of state, which were {before}. Received {after}."
        )
    return ops.cast(logits, "float32"), state


def _describe(state: Any) -> list[tuple[tuple[int | None, ...], str]]:
    leaves = (leaf for leaf in keras.tree.flatten(state) if leaf is not None)
    return [(tuple(leaf.shape), checks.dtype_of(leaf)) for leaf in leaves]


def _differ(first: Any, second: Any) -> bool:
    """Whether two static shapes are known not to be the same."""
    return len(first) != len(second) or any(
        a is not None and b is not None and a != b for a, b in zip(first, second, strict=True)
    )


def _as_tokens(name: str, tokens: Any, shape: str) -> Tensor:
    tokens = ops.convert_to_tensor(tokens)
    dtype = checks.dtype_of(tokens)
    if len(tokens.shape) != shape.count(",") + 1 or "int" not in dtype:
        raise ValueError(
            f"{name} must be integers of shape {shape}. Received shape {tuple(tokens.shape)} "
            f"and dtype {dtype}."
        )
    return ops.cast(tokens, "int32")


def _as_state(leaf: Any, start_tokens: Tensor) -> Tensor:
    leaf = ops.convert_to_tensor(leaf)
    if _differ(leaf.shape[:1], start_tokens.shape):
        raise ValueError(
            f"Every tensor of state must have the batch, of {start_tokens.shape[0]}, on axis 0. "
            f"Received one of shape {tuple(leaf.shape)}."
        )
    return leaf


def _map_tensors(function: Callable[[Any], Tensor], nest: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else function(leaf), nest)


def _take_rows(nest: Any, rows: Tensor) -> Any:
    return _map_tensors(lambda leaf: ops.take(leaf, rows, axis=0), nest)
