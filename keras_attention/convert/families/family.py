"""What a family is, and the parts of a recipe that several share."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from keras_attention.convert.config import Config
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Table
from keras_attention.models.token_encoder import TokenEncoder

Recipe: TypeAlias = tuple[type, dict[str, Any], Table]
"""A model's class, its arguments, and where its weights are."""

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Head:
    """A task's head in transformers."""

    modules: dict[str, str]  # For "head", and any of "hidden" and "norm": its name in a file.
    arguments: dict[str, Any] = field(default_factory=dict)  # of our task model
    tied: str | None = None  # The module that shares the embedding's weight, and the head's bias.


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


def as_encoder(recipe: Recipe) -> Recipe:
    """A language model without its logits. Its attention keeps the pattern that it states."""
    _, arguments, sources = recipe
    kept = {name: x for name, x in arguments.items() if name not in ("end_token", "tie_embeddings")}
    return TokenEncoder, kept, {re.sub(r"^decoder\.", "encoder.", k): x for k, x in sources.items()}


def attention_names(prefix: str, *modules: str, ours: str = "attention") -> dict[str, str]:
    """`modules` are those of the query, the key, the value and the output, below `prefix`."""
    parts = zip(("query", "key", "value", "output"), modules, strict=True)
    return {f"{ours}.{part}_projection": f"{prefix}.{module}" for part, module in parts}


def size_keys(size: str, heads: str, layers: str) -> dict[str, str]:
    """The `aliases` of a family that has keys of its own for the three usual sizes."""
    return {"hidden_size": size, "num_attention_heads": heads, "num_hidden_layers": layers}
