"""What a decoding strategy is, and the simplest one.

Shapes: B batch, K beams, R = B * K rows, P prompt length, L new tokens, V vocabulary.
"""

from typing import Any, NamedTuple, Self, TypeAlias

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.target_device import device_integer
from keras_attention.support.tensors import device_indices

Settings: TypeAlias = dict[str, Tensor]


class Prompt(NamedTuple):
    """What each row was asked."""

    tokens: Tensor  # [B, P]
    mask: Tensor  # [B, P], true at real tokens
    is_continued: bool  # False for an encoder's input, whose vocabulary may be another one.


class Progress(NamedTuple):
    """What has been decoded so far. A row's beams are next to each other."""

    index: Tensor  # [], the number of steps taken
    tokens: Tensor  # [R, L]
    lengths: Tensor  # [R]
    scores: Tensor  # [R]
    finished: Tensor  # [R]


class Choice(NamedTuple):
    """One step's decision. The loop disregards the token of a row that has finished.

    Example:
        >>> ka.decoding.Choice(tokens=np.array([4, 7])).parents is None  # Each extends its own row.
        True
    """

    tokens: Tensor  # [R]
    parents: Tensor | None = None  # [R], the row that each token extends; None: its own


class Strategy:
    """Chooses the next token of every row. Subclass it and write `choose`.

    A model compiles a loop for each object of your subclass, with its attributes as they are then.
    Return a value that changes between calls from `settings`.

    Example:
        >>> class LeastLikely(ka.decoding.Strategy):
        ...     def choose(self, logits, progress, prompt, settings):
        ...         return ka.decoding.Choice(keras.ops.argmin(logits, axis=-1))
        >>> def step(tokens, state):
        ...     return keras.ops.convert_to_tensor([[1.0, -1.0, 0.0]]), state
        >>> result = ka.decoding.generate(step, (), [0], max_new_tokens=2, strategy=LeastLikely())
        >>> keras.ops.convert_to_numpy(result.tokens).tolist()
        [[1, 1]]
    """

    beam_size = 1
    _config_names: tuple[str, ...] = ()  # The arguments, which attributes hold.
    _takes_padded_batch: bool | Shortcut = False

    def settings(self) -> Settings:
        """Return the values that reach a compiled loop as arguments, and so are free to change."""
        return {}

    def structure(self) -> object:
        """Return a dict key that two strategies share only if one compiled loop serves both."""
        return id(self)  # The compiled loop keeps the strategy alive, so no other gets this id.

    def start(self, settings: Settings, prompt: Prompt) -> Settings:
        """Return the settings as `choose` will get them. Runs once, before the loop."""
        return settings

    def choose(
        self, logits: Tensor, progress: Progress, prompt: Prompt, settings: Settings
    ) -> Choice:
        """Choose from `logits` `[R, V]`, which are float32."""
        raise NotImplementedError(f"{type(self).__name__} must define choose().")

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._config_names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"


@register
class Greedy(Strategy):
    """Takes the likeliest token at every step. This is the default strategy.

    Example:
        >>> def step(tokens, state):  # Favours the token after the last one.
        ...     return keras.ops.one_hot(tokens + 1, 9), state
        >>> strategy = ka.decoding.Greedy()
        >>> result = ka.decoding.generate(step, (), [4], max_new_tokens=3, strategy=strategy)
        >>> keras.ops.convert_to_numpy(result.tokens).tolist()
        [[5, 6, 7]]
    """

    _takes_padded_batch = Shortcut("settings", "start", "choose")

    def structure(self) -> object:
        return Greedy if type(self) is Greedy else super().structure()

    def choose(
        self, logits: Tensor, progress: Progress, prompt: Prompt, settings: Settings
    ) -> Choice:
        return Choice(largest(logits))


def largest(logits: Tensor) -> Tensor:
    """`argmax` over `[R, V]`. Keras's own takes several more passes, to order -0 before 0."""
    return ops.top_k(logits, 1)[1][:, 0]


def as_strategy(strategy: Strategy | None) -> Strategy:
    """Return `strategy`, checked, or the default for `None`."""
    if strategy is None:
        return Greedy()
    if not isinstance(strategy, Strategy):
        raise ValueError(
            "strategy must be an object such as ka.decoding.Greedy(), Sample() or Beam(4). "
            f"Received strategy={strategy!r}."
        )
    return strategy


def penalize_repeats(logits: Tensor, tokens: Tensor, penalty: Tensor) -> Tensor:
    """Divide the positive logits of `tokens` `[R, n]` by `penalty`, and multiply the others."""
    penalized = ops.where(logits > 0, logits / penalty, logits * penalty)
    return ops.where(members(tokens, ops.shape(logits)[1]), penalized, logits)


def members(tokens: Tensor, vocabulary_size: Tensor) -> Tensor:
    """Return which tokens of the vocabulary each row holds: `[B, n] -> [B, V]`."""
    dtype, batch_size = device_integer(), ops.shape(tokens)[0]
    tokens, spare = ops.cast(tokens, dtype), ops.cast(vocabulary_size, dtype)
    is_known = ops.logical_and(tokens >= 0, tokens < spare)
    tokens = ops.where(is_known, tokens, spare)  # The others go to a spare column.
    cells = ops.reshape(tokens + device_indices(batch_size)[:, None] * (spare + 1), (-1, 1))
    marks = ops.zeros((batch_size * (vocabulary_size + 1),), "float32")
    marks = ops.scatter_update(marks, cells, ops.ones_like(cells[:, 0], "float32"))
    return ops.reshape(marks, (batch_size, vocabulary_size + 1))[:, :-1] > 0
