"""What a family is, and the parts of a config that several read alike."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from keras_attention.convert.config import Config
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Table
from keras_attention.models.token_encoder import TokenEncoder
from keras_attention.text.files import ROLES

Recipe: TypeAlias = tuple[type, dict[str, Any], Table]
"""A model's class, its arguments, and where its weights are."""

HEAD = "lm_head.weight"
OWN_PADDING = "keras_attention_padding"
"""The key under which `to_huggingface` says which `pad_token` its `pad_token_id` stands for."""
LOCAL, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Head:
    """A task's head in transformers."""

    modules: dict[str, str]  # For "head", and any of "hidden" and "norm": its name in a file.
    arguments: dict[str, Any] = field(default_factory=dict)  # of our task model


@dataclass(frozen=True)
class Family:
    recipe: Callable[[Config, Tensors], Recipe]
    prefix: str  # What the tensors' names begin with, in a checkpoint that has a task head.
    unused_tensors: str  # Matches those that files hold and that transformers does not use either.
    stem: str = ""  # of the names of transformers' classes, such as "Bert"
    heads: Callable[[Config], dict[str, Head]] = lambda config: {}  # by task
    classes: dict[str, str] = field(default_factory=dict)  # Irregular names, by their usual suffix.
    prefixes: dict[str, str] = field(default_factory=dict)  # Irregular ones, likewise.
    aliases: dict[str, str] = field(default_factory=dict)  # Other names for config keys; they win.
    renamed: dict[str, str] = field(default_factory=dict)  # From patterns in files to modules.
    overflows_float16: bool = False  # whether the trained models' states exceed its range
    counts_from_pad_token: bool = False  # whether the first position follows `pad_token_id`
    # For each pooling that a classifier's config can choose: the keys that choose it.
    poolings: dict[str, dict[str, Any]] = field(default_factory=dict)

    def class_name(self, suffix: str) -> str:
        return self.classes.get(suffix, self.stem + suffix)

    def module_name(self, stored: str) -> str:
        """What transformers calls a module once it is loaded, which is what PEFT goes by."""
        for pattern, name in self.renamed.items():
            stored = re.sub(pattern, name, stored)
        return stored

    def prefix_in(self, suffix: str) -> str:
        return self.prefixes.get(suffix, "" if suffix == "Model" else self.prefix)

    @property
    def any_prefix(self) -> str:
        """As a pattern."""
        return "|".join(re.escape(x) for x in {self.prefix, *self.prefixes.values()} if x)


def is_tied(config: Config, tensors: Tensors, embedding: str, default: bool) -> bool:
    """As in transformers, a stored head that differs from the embedding wins over the config."""
    return config.flag("tie_word_embeddings", default) and tensors.merge(embedding, HEAD)


def pad_token_of(config: Config, size: int, default: int | None, *taken: int) -> int | None:
    """A token that also begins or ends a text is real where it occurs, so it cannot be padding."""
    stated = config.tokens("pad_token_id", default, size)[:1]
    written = Config(config.get(OWN_PADDING, {}), f"{OWN_PADDING} of {config.origin}")
    if written.values and written.get("pad_token_id") == config.get("pad_token_id"):
        return next(iter(written.tokens("pad_token", None, size)), None)
    if stated and (files := config.tokenizer):  # A config may keep its class's default.
        own = files.id_of("pad")
        stated = stated if own is None else (own,)
        others = (files.id_of(role) for role in ROLES if role != "pad")
        taken += tuple(x for x in others if x is not None)
    return next((x for x in stated if x not in taken and x < size), None)


def text_tokens(
    config: Config, size: int, start: int | None, end: int | None, pad: int | None = None
) -> dict[str, Any]:
    ends = config.tokens("eos_token_id", end, size)
    pad = pad_token_of(config, size, pad, *config.tokens("bos_token_id", start, size), *ends)
    return {"pad_token": pad, "end_token": ends[0] if len(ends) == 1 else ends or None}


def as_encoder(recipe: Recipe) -> Recipe:
    """A language model without its logits. Its attention keeps the pattern that it states."""
    _, arguments, sources = recipe
    kept = {name: x for name, x in arguments.items() if name not in ("end_token", "tie_embeddings")}
    return TokenEncoder, kept, {re.sub(r"^decoder\.", "encoder.", k): x for k, x in sources.items()}


def for_each_layer(config: Config, is_local: list[bool], make: Callable[[str], Any]) -> Any:
    """`attention=` from a template for each type of layer. `layer_types` wins over `is_local`."""
    types = config.get("layer_types", [LOCAL if x else FULL for x in is_local])
    if not (isinstance(types, list) and len(types) == len(is_local) and {*types} <= {LOCAL, FULL}):
        raise ValueError(
            f"layer_types in {config.origin} must list {LOCAL!r} or {FULL!r} for each of the "
            f"{len(is_local)} layers. Received {types!r}."
        )
    period = next(n for n in range(1, len(types) + 1) if types[n:] == types[: len(types) - n])
    return make(types[0]) if period == 1 else [make(kind) for kind in types[:period]]
