"""The arguments of `generate` that a model keeps, and saves, for calls that do not give them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_attention.decoding.plan import checked_rules, checked_sequences
from keras_attention.decoding.rules import token_set
from keras_attention.decoding.strategy import Strategy, as_strategy
from keras_attention.decoding.unsupported import Unsupported
from keras_attention.support import checks
from keras_attention.support.configured import Option

KEY = "generation_defaults"


def _checked_rules(rules: Any) -> list[Any]:
    is_list = isinstance(rules, list | tuple)
    checked_rules([x for x in rules if not isinstance(x, Unsupported)] if is_list else rules)
    return list(rules)


def _as_lists(rows: Any) -> Any:
    """Rows of tokens as plain lists, which Keras neither tracks nor fails to save."""
    if isinstance(rows, list | tuple):
        return [_as_lists(row) for row in rows]
    if isinstance(rows, np.ndarray | np.generic):
        return rows.tolist()
    return keras.ops.convert_to_numpy(rows).tolist() if keras.ops.is_tensor(rows) else rows


_CHECKS = {
    "max_new_tokens": lambda x: checks.count("max_new_tokens", x),
    "max_length": lambda x: checks.count("max_length", x),
    "strategy": lambda x: x if isinstance(x, Unsupported) else as_strategy(x),
    "stop_tokens": lambda x: token_set("stop_tokens", x),
    "stop_sequences": lambda x: x if isinstance(x, Unsupported) else checked_sequences(x),
    "rules": _checked_rules,
    "decoder_prompt": _as_lists,
}


def checked_defaults(defaults: Any) -> dict[str, Any]:
    """A checked copy, without the values that are None."""
    if not isinstance(defaults, Mapping):
        raise ValueError(f"{KEY} must be a dict of generate's arguments. Received {defaults!r}.")
    for name in defaults:
        checks.choice(f"Each key of {KEY}", name, *_CHECKS)
    return {name: _CHECKS[name](x) for name, x in defaults.items() if x is not None}


class HasGenerationDefaults:
    """Gives `generation_defaults` to a Keras model. It comes before the model among the bases."""

    # False in a model from a file that is older than `generation_defaults`.
    _was_given_generation_defaults = False

    @property
    def generation_defaults(self) -> dict[str, Any]:
        """The arguments that `generate`, `stream` and an export use where they are given none."""
        # Not through `setattr`, where Keras would search the dict for weights.
        return vars(self).setdefault("_generation_defaults", {})

    @generation_defaults.setter
    def generation_defaults(self, defaults: Mapping[str, Any]) -> None:
        vars(self)["_generation_defaults"] = checked_defaults(defaults)
        self._was_given_generation_defaults = True

    @property
    def get_config(self) -> Callable[[], dict[str, Any]]:
        # Keras refuses to save a model that needs a `get_config`, and would take a method for one.
        inherited = super().get_config  # type: ignore[misc]
        return functools.wraps(inherited)(lambda: inherited() | self._saved_defaults())

    def _saved_defaults(self) -> dict[str, Any]:
        defaults = checked_defaults(self.generation_defaults)
        if not (defaults or self._was_given_generation_defaults):
            return {}
        strategy = defaults.get("strategy")
        if isinstance(strategy, Strategy) and type(strategy).get_config is Strategy.get_config:
            Option.get_config(strategy)  # type: ignore[arg-type]  # Refuses to lose arguments.
        return {KEY: keras.saving.serialize_keras_object(defaults)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        arguments = {name: x for name, x in config.items() if name != KEY}
        model = super().from_config(arguments)  # type: ignore[misc]
        if KEY in config:
            model.generation_defaults = keras.saving.deserialize_keras_object(config[KEY])
        return model
