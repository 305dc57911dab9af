"""Checked values from a checkpoint's `config.json`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from keras_attention.convert.activations import tanh_gelu
from keras_attention.support import checks
from keras_attention.text.files import TokenizerFiles

_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")
_ACTIVATIONS = {
    **{x: x for x in ("gelu", "linear", "mish", "relu", "relu6", "sigmoid", "silu", "tanh")},
    **dict.fromkeys(_TANH_GELUS, tanh_gelu),
    "gelu_python": "gelu",
    "hardswish": "hard_silu",
    "swish": "silu",
}


def token_list(tokens: Any) -> list[Any]:
    """Configs and models state no token as None, one by itself, and several as a sequence."""
    return [] if tokens is None else list(tokens) if isinstance(tokens, list | tuple) else [tokens]


def one_or_list(tokens: Sequence[int]) -> int | list[int] | None:
    """The inverse of `token_list`."""
    return tokens[0] if len(tokens) == 1 else list(tokens) or None


class Config:
    """A key that is absent or null has the default given, which is that of transformers."""

    def __init__(self, values: dict[str, Any], origin: str, dropout: float | None = None) -> None:
        self.values, self.origin, self._dropout = values, origin, dropout
        self.task: str | None = None  # that the checkpoint is loaded for
        self.tokenizer: TokenizerFiles | None = None

    def changed(self, **values: Any) -> "Config":
        other = copy.copy(self)
        other.values = self.values | values
        return other

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def _checked(self, check: Callable[..., Any], key: str, default: Any, *options: Any) -> Any:
        return check(f"{key} in {self.origin}", self.get(key, default), *options)

    def count(self, key: str, default: int | None = None) -> int:
        return self._checked(checks.count, key, default)

    def optional_count(self, key: str, if_absent: int | None) -> int | None:
        """For a key whose null means none, which is not its default."""
        return checks.optional_count(f"{key} in {self.origin}", self.values.get(key, if_absent))

    def positive(self, key: str, default: float | None = None) -> float:
        return self._checked(checks.positive, key, default)

    def choice(self, key: str, default: Any, *options: Any) -> Any:
        return self._checked(checks.choice, key, default, *options)

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, default, True, False)

    def dropout(self, key: str, default: float) -> float:
        own = self._checked(checks.probability, key, default)
        return own if self._dropout is None else self._dropout

    @property
    def replaces_dropout(self) -> bool:
        return self._dropout is not None

    def activation(self, key: str, default: str) -> Any:
        return _ACTIVATIONS[self.choice(key, default, *_ACTIVATIONS)]

    def require(self, **supported: Any) -> None:
        """Refuse any other value for these keys."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise ValueError(
                    f"{key}={self.values[key]!r} in {self.origin} is not supported. "
                    f"It must be {'absent' if value in (None, {}) else repr(value)}."
                )

    def tokens(self, key: str, default: int | None, vocabulary_size: int) -> tuple[int, ...]:
        """The token or tokens `key`. Null, and a number outside the vocabulary, mean none."""
        tokens = token_list(value := self.values.get(key, default))
        if not all(isinstance(token, int) for token in tokens):
            raise ValueError(f"{key} in {self.origin} must hold integers. Received {value!r}.")
        return tuple(token for token in tokens if 0 <= token < vocabulary_size)

    def is_one_of(self, *classes: str) -> bool:
        """Whether one of these classes of transformers wrote the checkpoint."""
        return any(name in classes for name in self.get("architectures", ()))
