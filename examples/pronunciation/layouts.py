"""Telling a lexicon in any alphabet from a file that only looks like one.

In ARPAbet a stray word is no phoneme. In an alphabet that is not known, the other lines tell.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping

Entries = Mapping[str, tuple[str, tuple[str, ...]]]
"""By a line's place in its file, the word and the phonemes."""

WORD_LETTER_COUNT = 3  # A symbol with this many letters or digits may well be a word.
LETTER = re.compile(r"[^\W_\u0250-\u02ff]")


def check_layout(entries: Entries, tabbed: set[str]) -> None:
    """Refuse swapped columns, phonemes without spaces, a title and a header row.

    `tabbed` has the places of the lines that hold a tab.
    """
    first, rows = next(iter(entries)), list(entries.values())
    if _mostly(
        (" " in word and len(phonemes) == 1) or _ends_in_a_word(word, phonemes)
        for word, phonemes in rows
    ):
        raise ValueError(f"{first}: expected the word first, but the first column holds phonemes.")
    if _mostly(len(x) == 1 and len(x[0]) > 1 and len(word) > 2 for word, x in rows):
        raise ValueError(
            f"{first}: expected the word first, then phonemes with spaces between them, but most "
            "lines have just one after the word."
        )
    if len(rows) > 1 and not rows[0][0].startswith(tuple("<[!")):  # as in <unk> and !sil
        (word, own), later = rows[0], {x for _, phonemes in rows[1:] for x in phonemes}
        # A header row may follow a title, so the second line is no measure of a phoneme.
        body = {x for _, phonemes in rows[2:] or rows[1:] for x in phonemes}
        unique = [x for x in own if x not in later] or [""]
        has_a_word = _word_likeness(unique) > max(_word_likeness(body), WORD_LETTER_COUNT - 1)
        stands_apart = first not in tabbed and 2 * len(tabbed) > len(rows) and later.isdisjoint(own)
        if has_a_word or stands_apart:
            raise ValueError(
                f"{first}: expected a word and its phonemes, but this looks like a title or a "
                f"header row. If so, start it with '#'. Received: {' '.join([word, *own])!r}"
            )


def _ends_in_a_word(word: str, phonemes: tuple[str, ...]) -> bool:
    """Without a tab, a swapped line's first phoneme was taken for the word."""
    others = _word_likeness([word, *phonemes[:-1]])
    return (
        phonemes[-1].isalpha()
        and others < WORD_LETTER_COUNT <= _word_likeness(phonemes[-1:])
        and len(phonemes) > 1
    )


def _mostly(flags: Iterable[bool]) -> bool:
    flags = list(flags)
    return 2 * sum(flags) > len(flags)


def _word_likeness(symbols: Iterable[str]) -> int:
    """The most letters in one symbol. IPA's own do not count, and a wide one is a syllable."""
    return max(
        sum(1 + (unicodedata.east_asian_width(x) == "W") for x in LETTER.findall(symbol))
        for symbol in symbols
    )
