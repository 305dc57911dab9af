"""Decoding from a user's own step function."""

from typing import Any

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.decoding import search
from keras_attention.decoding.plan import Rules, StopSequences, StopTokens, make_plan
from keras_attention.decoding.progress import for_each_beam, map_tensors
from keras_attention.decoding.search import Generation, Request, Step, best_candidate
from keras_attention.decoding.strategy import Prompt, Strategy
from keras_attention.support import checks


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
            stop_sequences: Runs of new tokens that end a row, such as `[[198, 198]]`.
            rules: `Rule`s that edit each step's logits, in this order.
            pad_token: Fills a row after its end. 0 by default.
            prompt: `[B, P]`, the text so far, for rules, the repetition penalty and seeding.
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
    found = generate_candidates(step, state, start_tokens, max_new_tokens=max_new_tokens, **options)
    return best_candidate(found)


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
    stop_sequences: StopSequences = None,
    rules: Rules = None,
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
    plan = make_plan(max_new_tokens, pad_token, locals())
    start_tokens = _as_tokens("start_tokens", start_tokens, "[B]")
    if prompt is None and prompt_mask is not None:
        raise ValueError("prompt_mask needs a prompt. Received prompt=None.")
    prompt = start_tokens[:, None] if prompt is None else _as_tokens("prompt", prompt, "[B, P]")
    mask = ops.ones_like(prompt) if prompt_mask is None else ops.convert_to_tensor(prompt_mask)
    has_same_batch = checks.fits(prompt.shape[:1], start_tokens.shape)
    if not (has_same_batch and checks.fits(mask.shape, prompt.shape)):
        raise ValueError(
            "prompt and prompt_mask must both be [B, P], for start_tokens [B]. Received shapes "
            f"{tuple(prompt.shape)}, {tuple(mask.shape)} and {tuple(start_tokens.shape)}."
        )
    asked = Prompt(prompt, checks.boolean("prompt_mask", mask), is_continued=True)
    state = map_tensors(lambda leaf: _as_state(leaf, start_tokens), state)
    limits = ops.full_like(start_tokens, plan.max_new_tokens)
    request = Request(asked, asked, limits, plan.strategy.settings())
    begun, settings = search.begin(start_tokens, request, plan)
    request = request._replace(settings=settings)
    state = for_each_beam(state, plan.strategy.beam_size)
    _, ended = search.decode_until(step, state, begun, request, plan, plan.max_new_tokens)
    return search.candidates(ended, plan)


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
    if not checks.fits(leaf.shape[:1], start_tokens.shape):
        raise ValueError(
            f"Every tensor of state must have the batch, of {start_tokens.shape[0]}, on axis 0. "
            f"Received one of shape {tuple(leaf.shape)}."
        )
    return leaf
