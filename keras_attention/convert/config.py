"""Checked values from a checkpoint's `config.json`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from keras_attention.convert.activations import tanh_gelu
from keras_attention.files.hub import Folder
from keras_attention.support import checks
from keras_attention.text.files import ROLES, TokenizerFiles

OWN_PADDING = "keras_attention_padding"
"""The key under which `to_huggingface` says which `pad_token` its `pad_token_id` stands for."""
LOCAL, FULL = "sliding_attention", "full_attention"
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

    @classmethod
    def of(cls, folder: Folder, file: str) -> "Config":
        """An empty one if there is no such file."""
        return cls(folder.json(file), f"{folder.name}/{file}")

    def with_defaults(self, **defaults: Any) -> "Config":
        """For a family whose defaults are not those of the recipe. A null in the file stays."""
        return self.changed(**defaults | self.values)

    def changed(self, /, **values: Any) -> "Config":
        other = copy.copy(self)
        other.values = self.values | values
        return other

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def _checked(self, check: Callable[..., Any], key: str, default: Any, *options: Any) -> Any:
        return check(f"{key} in {self.origin}", self.get(key, default), *options)

    def count(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        return self._checked(checks.count, key, default, minimum)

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

    def require_no_dropout(self, **supported: Any) -> None:
        """`require` for the kinds of dropout that we lack, unless the caller replaces all rates."""
        if self._dropout is None:
            self.require(**supported)

    def activation(self, key: str, default: str) -> Any:
        return _ACTIVATIONS[self.activation_name(key, default)]

    def activation_name(self, key: str, default: str) -> str:
        return self.choice(key, default, *_ACTIVATIONS)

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

    def pad_token(self, size: int, default: int | None, *taken: int) -> int | None:
        """A token that also begins or ends a text is real there, so it cannot be padding."""
        stated = self.tokens("pad_token_id", default, size)[:1]
        written = Config(self.get(OWN_PADDING, {}), f"{OWN_PADDING} of {self.origin}")
        if written.values and written.get("pad_token_id") == self.get("pad_token_id"):
            return next(iter(written.tokens("pad_token", None, size)), None)
        if stated and (files := self.tokenizer):  # A config may keep its class's default.
            own = files.id_of("pad")
            stated = stated if own is None else (own,)
            others = (files.id_of(role) for role in ROLES if role != "pad")
            taken += tuple(x for x in others if x is not None)
        return next((x for x in stated if x not in taken and x < size), None)

    def text_tokens(
        self, size: int, start: int | None, end: int | None, pad: int | None = None
    ) -> dict[str, Any]:
        ends = self.tokens("eos_token_id", end, size)
        pad = self.pad_token(size, pad, *self.tokens("bos_token_id", start, size), *ends)
        return {"pad_token": pad, "end_token": ends[0] if len(ends) == 1 else ends or None}

    def for_each_layer(self, is_local: list[bool], make: Callable[[str], Any]) -> Any:
        """`attention=` from a template for each layer type. `layer_types` wins over `is_local`."""
        types = self.get("layer_types", [LOCAL if x else FULL for x in is_local])
        has_each_layer = isinstance(types, list) and len(types) == len(is_local)
        if not (has_each_layer and {*types} <= {LOCAL, FULL}):
            raise ValueError(
                f"layer_types in {self.origin} must list {LOCAL!r} or {FULL!r} for each of the "
                f"{len(is_local)} layers. Received {types!r}."
            )
        period = next(n for n in range(1, len(types) + 1) if types[n:] == types[: len(types) - n])
        return make(types[0]) if period == 1 else [make(kind) for kind in types[:period]]
