"""Rules that edit the logits before a strategy chooses. Shapes are named as in `strategy`."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.decoding.strategy import members
from keras_attention.support import checks
from keras_attention.support.checks import INT32_MAX
from keras_attention.support.configured import Option, register


class Text(NamedTuple):
    """What a `Rule` knows of the rows.

    Attributes:
        tokens: `[R, W]`, each row's text so far, which ends in the last column. It begins with a
            language model's prompt, or a decoder's start token. Before that stands -1.
        new_count: `[]`, how many of them have been generated.
        stop_tokens: those that end a row.

    Example:
        >>> text = ka.decoding.Text(np.array([[-1, 4, 7]]), new_count=1, stop_tokens=(2,))
        >>> text.tokens[:, -1].tolist()  # The latest token.
        [7]
    """

    tokens: Tensor
    new_count: Tensor
    stop_tokens: tuple[int, ...]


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

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        """From float32 `logits` `[R, V]` to others. -inf forbids a token."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(logits, text).")


@register
class MinLength(Rule):
    """Forbids the stop tokens until a row has `count` new tokens.

    Example:
        >>> def step(tokens, state):  # Favours the stop token.
        ...     return keras.ops.convert_to_tensor([[0.0, 1.0, 2.0]]), state
        >>> options = {"max_new_tokens": 4, "stop_tokens": 2, "rules": [ka.decoding.MinLength(2)]}
        >>> keras.ops.convert_to_numpy(ka.decoding.generate(step, (), [0], **options).tokens)
        array([[1, 1, 2, 0]], dtype=int32)
    """

    def __init__(self, count: int) -> None:
        self.count = checks.count("count", count, minimum=0)

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        is_early = text.new_count < min(self.count, INT32_MAX)
        return ops.where(is_early, _without(logits, text.stop_tokens), logits)

    def get_config(self) -> dict[str, Any]:
        return {"count": self.count}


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

    def __init__(self, size: int) -> None:
        self.size = checks.count("size", size)

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        tokens = followers = text.tokens
        earlier = ops.pad(tokens, [[0, 0], [self.size, 0]], constant_values=-1)
        for back in range(1, self.size):  # Keep the tokens that follow what the text ends in.
            before, latest = earlier[:, self.size - back : -back], earlier[:, -back][:, None]
            followers = ops.where((before == latest) & (before >= 0), followers, -1)
        return ops.where(members(followers, ops.shape(logits)[1]), -math.inf, logits)

    def get_config(self) -> dict[str, Any]:
        return {"size": self.size}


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

    def __init__(self, tokens: int | Iterable[int], *, step_count: int | None = None) -> None:
        self.tokens = token_set("tokens", tokens)
        self.step_count = checks.optional_count("step_count", step_count, minimum=0)

    def apply(self, logits: Tensor, text: Text) -> Tensor:
        check_in_vocabulary("The tokens of Suppress", self.tokens, logits)
        edited = _without(logits, self.tokens)
        if self.step_count is None:
            return edited
        return ops.where(text.new_count < min(self.step_count, INT32_MAX), edited, logits)

    def get_config(self) -> dict[str, Any]:
        return {"tokens": list(self.tokens), "step_count": self.step_count}


def _without(logits: Tensor, tokens: tuple[int, ...]) -> Tensor:
    if not tokens:
        return logits
    is_listed = members(ops.convert_to_tensor([tokens], "int32"), ops.shape(logits)[1])
    return ops.where(is_listed, -math.inf, logits)


def token_set(name: str, tokens: Any) -> tuple[int, ...]:
    """One token or several, checked and sorted."""
    tokens = tokens if isinstance(tokens, Iterable) else [tokens]
    return tuple(sorted({checks.count(name, token, 0) for token in tokens}))


def check_in_vocabulary(name: str, tokens: Iterable[int], logits: Tensor) -> None:
    if logits.shape[1] is not None and (highest := max(tokens, default=0)) >= logits.shape[1]:
        raise ValueError(
            f"{name} must be below the vocabulary size, {logits.shape[1]}. Received {highest}."
        )


def structure_of(rule: Rule) -> object:
    """A dict key that two rules share only if one compiled loop serves both."""
    is_ours = type(rule) in (MinLength, NoRepeatNgram, Suppress)
    # The compiled loop keeps a user's rule alive, so no other gets its id.
    return (type(rule), repr(rule.get_config())) if is_ours else id(rule)
