"""Rules that edit the logits before a strategy chooses. Shapes are named as in `strategy`."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.decoding.strategy import members, penalize_repeats
from keras_attention.support import checks
from keras_attention.support.checks import INT32_MAX
from keras_attention.support.configured import Option, register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.public_paths import is_from_this_package


class Text(NamedTuple):
    """What a `Rule` knows of the rows.

    Attributes:
        tokens: `[R, W]`, each row's text so far, which ends in the last column. It begins with a
            language model's prompt, or a decoder's start token. Before that stands -1.
        new_count: `[]`, how many of them have been generated.
        stop_tokens: those that end a row.
        limits: `[R]`, the most new tokens that each row may have.
        log_totals: `[R]`. A logit less this is a log-probability under the model.

    Example:
        >>> text = ka.decoding.Text(np.array([[-1, 4, 7]]), new_count=1, stop_tokens=(2,))
        >>> text.tokens[:, -1].tolist()  # The latest token.
        [7]
    """

    tokens: Tensor
    new_count: Tensor
    stop_tokens: tuple[int, ...]
    limits: Tensor = None
    log_totals: Tensor = None


class Rule(Option):
    """Edits the logits of every step. Subclass it and write `apply`, with `keras.ops`.

    A model compiles a loop for each object of your subclass, with its attributes as they are then.
    What a rule adds to a chosen token's logit is added to the row's score.

    Example:
        >>> class NeverTwice(ka.decoding.Rule):
        ...     def apply(self, logits, text):
        ...         is_last = keras.ops.arange(logits.shape[1]) == text.tokens[:, -1:]
        ...         return keras.ops.where(is_last, -np.inf, logits)
        >>> def step(tokens, state):
        ...     return keras.ops.convert_to_tensor([[0.0, 2.0, 1.0]]), state
        >>> result = ka.decoding.generate(step, (), [0], max_new_tokens=3, rules=[NeverTwice()])
        >>> keras.ops.convert_to_numpy(result.tokens).tolist()
        [[1, 2, 1]]
    """

    _takes_padded_batch: bool | Shortcut = False  # As for a `Strategy`.

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        """From float32 `logits` `[R, V]` to others. -inf forbids a token."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(logits, text).")

    def __repr__(self) -> str:
        config = self.get_config() if is_from_this_package(type(self)) else {}
        return f"{type(self).__name__}({', '.join(f'{k}={x!r}' for k, x in config.items())})"


@register
class MinLength(Rule):
    """Forbids the stop tokens until a row has `count` new tokens.

    With `counts_prompt`, the prompt's real tokens count too, as does a decoder's start token.

    Example:
        >>> def step(tokens, state):  # Favours the stop token.
        ...     return keras.ops.convert_to_tensor([[0.0, 1.0, 2.0]]), state
        >>> options = {"max_new_tokens": 4, "stop_tokens": 2, "rules": [ka.decoding.MinLength(2)]}
        >>> keras.ops.convert_to_numpy(ka.decoding.generate(step, (), [0], **options).tokens)
        array([[1, 1, 2, 0]], dtype=int32)
    """

    counts_prompt = False
    _takes_padded_batch = Shortcut("apply")

    def __init__(self, count: int, *, counts_prompt: bool = False) -> None:
        self.count = checks.count("count", count, minimum=0)
        self.counts_prompt = checks.choice("counts_prompt", counts_prompt, False, True)

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        length = length_of(text) if self.counts_prompt else text.new_count
        is_early = length < min(self.count, INT32_MAX)
        return ops.where(is_early, without(logits, text.stop_tokens), logits)

    def get_config(self) -> dict[str, Any]:
        return {"count": self.count} | ({"counts_prompt": True} if self.counts_prompt else {})


@register
class NoRepeatNgram(Rule):
    """Forbids a token that would complete a run of `size` tokens that the text already holds.

    Example:
        >>> def step(tokens, state):
        ...     return keras.ops.convert_to_tensor([[0.0, 2.0, 1.0]]), state
        >>> options = {"max_new_tokens": 3, "rules": [ka.decoding.NoRepeatNgram(2)]}
        >>> keras.ops.convert_to_numpy(ka.decoding.generate(step, (), [0], **options).tokens)
        array([[1, 1, 2]], dtype=int32)
    """

    _config_names = ("size",)
    _takes_padded_batch = Shortcut("apply")

    def __init__(self, size: int) -> None:
        self.size = checks.count("size", size)

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        tokens = followers = text.tokens
        earlier = ops.pad(tokens, [[0, 0], [self.size, 0]], constant_values=-1)
        for back in range(1, self.size):  # Keep the tokens that follow what the text ends in.
            before, latest = earlier[:, self.size - back : -back], earlier[:, -back][:, None]
            followers = ops.where((before == latest) & (before >= 0), followers, -1)
        return ops.where(members(followers, ops.shape(logits)[1]), -math.inf, logits)


@register
class Suppress(Rule):
    """Forbids `tokens` at every step, or only at the first `step_count` steps.

    Example:
        >>> def step(tokens, state):
        ...     return keras.ops.convert_to_tensor([[0.0, 2.0, 1.0]]), state
        >>> options = {"max_new_tokens": 2, "rules": [ka.decoding.Suppress([1])]}
        >>> keras.ops.convert_to_numpy(ka.decoding.generate(step, (), [0], **options).tokens)
        array([[2, 2]], dtype=int32)
    """

    _takes_padded_batch = Shortcut("apply")

    def __init__(self, tokens: int | Iterable[int], *, step_count: int | None = None) -> None:
        self.tokens = token_set("tokens", tokens)
        self.step_count = checks.optional_count("step_count", step_count, minimum=0)

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        check_in_vocabulary("The tokens of Suppress", self.tokens, logits)
        edited = without(logits, self.tokens)
        if self.step_count is None:
            return edited
        return ops.where(text.new_count < min(self.step_count, INT32_MAX), edited, logits)

    def get_config(self) -> dict[str, Any]:
        return {"tokens": list(self.tokens), "step_count": self.step_count}


@register
class Force(Rule):
    """Makes `token` the only choice at one step, with probability 1, whatever other rules say.

    Args:
        token: A token, or several to choose among.
        step: 0 is the first new token, and -1 the last that `max_new_tokens` allows.
        counts_prompt: Makes `step` an index into the whole text, which begins with a language
            model's prompt or a decoder's start token. A prompt that reaches it is left as it is.

    Example:
        >>> def step(tokens, state):
        ...     return keras.ops.convert_to_tensor([[0.0, 2.0, 1.0]]), state
        >>> options = {"max_new_tokens": 3, "rules": [ka.decoding.Force(2, step=-1)]}
        >>> keras.ops.convert_to_numpy(ka.decoding.generate(step, (), [0], **options).tokens)
        array([[1, 1, 2]], dtype=int32)
    """

    _takes_padded_batch = Shortcut("apply")

    def __init__(
        self, token: int | Iterable[int], step: int, *, counts_prompt: bool = False
    ) -> None:
        self.tokens = token_set("token", token)
        if not self.tokens:
            raise ValueError(f"token must be one token or more. Received {token!r}.")
        self.counts_prompt = checks.choice("counts_prompt", counts_prompt, False, True)
        self.step = checks.count("step", step, minimum=0 if counts_prompt else -INT32_MAX)

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        check_in_vocabulary("The token of Force", self.tokens, logits)
        index = length_of(text) if self.counts_prompt else text.new_count
        step = min(self.step, INT32_MAX) if self.step >= 0 else text.limits[:, None] + self.step
        forced = ops.where(_listed(self.tokens, logits), text.log_totals[:, None], -math.inf)
        return ops.where(index == step, forced, logits)

    def get_config(self) -> dict[str, Any]:
        token = self.tokens[0] if len(self.tokens) == 1 else list(self.tokens)
        config = {"token": token, "step": self.step}
        return config | ({"counts_prompt": True} if self.counts_prompt else {})


@register
class RepetitionPenalty(Rule):
    """Divides the positive logits, and multiplies the negative ones, of the tokens in the text.

    From https://arxiv.org/abs/1909.05858. Under beam search it multiplies their log-probabilities,
    and so is part of the scores. A `Sample` that has a `repetition_penalty` uses that instead.

    Example:
        >>> def step(tokens, state):
        ...     return keras.ops.convert_to_tensor([[0.0, 2.0, 1.5]]), state
        >>> options = {"max_new_tokens": 3, "rules": [ka.decoding.RepetitionPenalty(2.0)]}
        >>> keras.ops.convert_to_numpy(ka.decoding.generate(step, (), [0], **options).tokens)
        array([[1, 2, 1]], dtype=int32)
    """

    _config_names = ("penalty",)
    _takes_padded_batch = Shortcut("apply")

    def __init__(self, penalty: float) -> None:
        self.penalty = checks.positive("penalty", penalty)

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        return penalize_repeats(logits, text.tokens, self.penalty)


def length_of(text: Text) -> Tensor:
    """`[R,1]`, the number of tokens in each row's text."""
    return ops.sum(ops.cast(text.tokens >= 0, "int32"), axis=1, keepdims=True)


def _listed(tokens: tuple[int, ...], logits: Tensor) -> Tensor:
    return members(ops.convert_to_tensor([tokens], "int32"), ops.shape(logits)[1])


def without(logits: Tensor, tokens: tuple[int, ...]) -> Tensor:
    return ops.where(_listed(tokens, logits), -math.inf, logits) if tokens else logits


def token_set(name: str, tokens: Any) -> tuple[int, ...]:
    """One token or several, checked and sorted."""
    tokens = tokens if isinstance(tokens, Iterable) else [tokens]
    return tuple(sorted({checks.count(name, token, 0) for token in tokens}))


def check_in_vocabulary(name: str, tokens: Iterable[int], logits: Tensor) -> None:
    if logits.shape[1] is not None:
        check_below(name, tokens, logits.shape[1])


def check_below(name: str, tokens: Iterable[int], size: int) -> None:
    if (highest := max(tokens, default=0)) >= size:
        raise ValueError(f"{name} must be below the vocabulary size, {size}. Received {highest}.")


def structure_of(rule: Rule) -> object:
    """A dict key that two rules share only if one compiled loop serves both."""
    # The compiled loop keeps a user's rule alive, so no other gets its id.
    return (type(rule), repr(rule.get_config())) if is_from_this_package(type(rule)) else id(rule)
