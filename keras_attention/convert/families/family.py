"""What a family is, and the parts of a config that several read alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from keras_attention.convert.config import Config
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Table

Recipe: TypeAlias = tuple[type, dict[str, Any], Table]
"""A model's class, its arguments, and where its weights are."""

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Family:
    recipe: Callable[[Config, Tensors], Recipe]
    prefix: str  # What the tensors' names begin with, in a checkpoint that has a task head.
    strays: str  # Matches the tensors that files hold and that transformers does not use either.


def is_tied(config: Config, tensors: Tensors, embedding: str, default: bool) -> bool:
    """As in transformers, a stored head that differs from the embedding wins over the config."""
    return config.flag("tie_word_embeddings", default) and tensors.merge(embedding, HEAD)


def pad_token_of(config: Config, size: int, default: int | None, *taken: int) -> int | None:
    """A token that also begins or ends a text is real where it occurs, so it cannot be padding."""
    return next((x for x in config.tokens("pad_token_id", default, size) if x not in taken), None)


def text_tokens(config: Config, size: int, start: int, end: int) -> dict[str, Any]:
    ends = config.tokens("eos_token_id", end, size)
    pad = pad_token_of(config, size, None, *config.tokens("bos_token_id", start, size), *ends)
    return {"pad_token": pad, "end_token": end_token_of(ends)}


def end_token_of(ends: tuple[int, ...]) -> int | tuple[int, ...] | None:
    return ends[0] if len(ends) == 1 else ends or None
