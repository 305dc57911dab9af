"""What makes a request valid. Python raises if a condition fails, and an export asserts it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.generation.rows import Rows, array_library, lengths_of


class Condition(NamedTuple):
    holds: Tensor
    expected: str
    received: Tensor


def require(conditions: Iterable[Condition]) -> None:
    for holds, expected, received in conditions:
        if isinstance(holds, np.bool_) or backend.is_concrete(holds):
            backend.check(bool(holds), f"{expected} Received {int(received)}.")
        else:
            backend.check(holds, expected)


def in_vocabulary(name: str, rows: Rows, vocabulary_size: int) -> Condition:
    (tokens, mask), library = rows, array_library(rows.values)
    is_outside = mask & ((tokens < 0) | (tokens >= vocabulary_size))
    outside = library.where(is_outside, tokens, 0)
    lowest, highest = library.min(outside, initial=0), library.max(outside, initial=0)
    return Condition(
        ~library.any(is_outside),
        f"{name} must be in the vocabulary, from 0 to {vocabulary_size - 1}.",
        library.where(lowest < 0, lowest, highest),
    )


def no_longer_than(most: int, mask: Tensor, expected: str) -> Condition:
    longest = array_library(mask).max(lengths_of(mask), initial=0)
    return Condition(longest <= most, expected, longest)


def fits_positions(name: str, mask: Tensor, max_length: int, new_count: int = 0) -> Condition:
    """Every row fits the model's learned positions, and so do `new_count` more tokens."""
    most, new = max_length - new_count, f" and max_new_tokens={new_count}" if new_count else ""
    given = f"given the model's max_length={max_length}{new}"
    expected = f"A row of {name} must have at most {most} real tokens, {given}."
    return no_longer_than(most, mask, expected)
