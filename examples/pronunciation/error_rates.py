"""Word and phoneme error rates, as the grapheme-to-phoneme literature defines them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .lexicon import Lexicon, Pronunciation


class ErrorRates(NamedTuple):
    word: float
    """The share of words whose answer is none of their pronunciations."""
    phoneme: float
    """The edits to each word's nearest pronunciation, over those pronunciations' total length."""


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """The fewest insertions, deletions and substitutions that turn one sequence into the other."""
    row = list(range(len(second) + 1))
    for i, item in enumerate(first, start=1):
        above, row = row, [i]
        for j, other in enumerate(second):
            row.append(min(above[j] + (item != other), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def error_rates(answers: Mapping[str, Pronunciation], lexicon: Lexicon) -> ErrorRates:
    """Score an answer for every word of `lexicon`. Of two equally near, the shorter counts."""
    nearest = [
        min((edit_distance(answers[word], right), len(right)) for right in pronunciations)
        for word, pronunciations in lexicon.items()
    ]
    edits, lengths = zip(*nearest, strict=True)
    return ErrorRates(sum(map(bool, edits)) / len(edits), sum(edits) / sum(lengths))
