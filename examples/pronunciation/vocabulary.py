"""Turns words and phonemes into tokens, and tokens back into phonemes."""

import dataclasses
import functools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from .lexicon import Lexicon, Pronunciation

PAD, START, END = range(3)
MARKERS = ("<pad>", "<start>", "<end>")
ACCENTED_LATIN = [chr(code) for code in (*range(0xC0, 0x250), *range(0x1E00, 0x1F00))]


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The letters and the phonemes of a lexicon. A symbol's token is its index."""

    letters: tuple[str, ...]
    phonemes: tuple[str, ...]

    @classmethod
    def from_lexicon(cls, lexicon: Lexicon) -> Self:
        letters = set("".join(lexicon))
        phonemes = {phoneme for each in lexicon.values() for one in each for phoneme in one}
        return cls((*MARKERS, *sorted(letters)), (*MARKERS, *sorted(phonemes)))

    @functools.cached_property
    def letter_tokens(self) -> dict[str, int]:
        """The token of each letter. An accented one that the lexicon lacks gets its base's."""
        known = {letter: token for token, letter in enumerate(self.letters) if token > END}
        bases = {letter: unicodedata.normalize("NFD", letter)[0] for letter in ACCENTED_LATIN}
        bases["\u2019"] = "'"
        return {letter: known[base] for letter, base in bases.items() if base in known} | known

    def encode_word(self, word: str) -> list[int]:
        """A word's tokens, without the characters that have none."""
        return [self.letter_tokens[letter] for letter in word if letter in self.letter_tokens]

    def encode_phonemes(self, phonemes: Pronunciation) -> list[int]:
        return [self.phonemes.index(phoneme) for phoneme in phonemes]

    def decode_phonemes(self, tokens: Iterable[int]) -> Pronunciation:
        return tuple(self.phonemes[token] for token in tokens if token > END)


def pad(rows: Sequence[Sequence[int]], length: int) -> np.ndarray:
    """Rows of tokens as one matrix, padded on the right to `length`."""
    return np.array([[*row, *[PAD] * (length - len(row))] for row in rows], "int32")
