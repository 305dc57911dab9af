"""Reads pronunciation lexicons, and holds words out of them."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from .layouts import check_layout

Pronunciation: TypeAlias = tuple[str, ...]
Lexicon: TypeAlias = dict[str, list[Pronunciation]]
"""Each word, in lower case, with its distinct pronunciations."""

ARPABET = re.compile(
    r"(A[AEHOWXY]|AXR|E[HRY]|I[HXY]|O[WY]|U[HWX])[012]?"  # A vowel, with or without stress.
    r"|[BDFGKLMNPQRSTVWYZ]|[CDHJSTWZ]H|DX|E[LMN]|N[GX]",
    re.IGNORECASE,
)
COMMENT = re.compile(r"(^|\s)(#|;;).*")
ENCLOSED = re.compile(r"^/([^/]*)/$|^\[([^][]*)\]$")  # as dictionaries print IPA
VARIANT_NUMBER = re.compile(r"(?<=\S) ?\(\d+\)$")


def read_lexicon(path: Path) -> Lexicon:
    """Read a UTF-8 lexicon file; see `parse_lexicon`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{number}: not UTF-8 text. Save the file as UTF-8.") from error
    return parse_lexicon(text, str(path))


def parse_lexicon(text: str, name: str) -> Lexicon:
    """Parse lines of a word and its phonemes. An error starts with `name` and a line number.

    ARPAbet, the CMU dictionary's alphabet, is put in upper case and loses its stress marks. In
    other alphabets case and digits tell phonemes apart, so those are kept as they are written.
    """
    entries, tabbed = {}, set()
    for number, line in enumerate(unicodedata.normalize("NFC", text).split("\n"), start=1):
        if entry := COMMENT.sub("", line).strip():
            place = f"{name}:{number}"
            entries[place] = _split_entry(entry, place)
            tabbed |= {place} if "\t" in entry else set()
    if not entries:
        raise ValueError(f"{name}: expected lines of a word and its phonemes, but found none.")

    is_arpabet = _mostly_arpabet([phonemes for _, phonemes in entries.values()])
    if not is_arpabet and _mostly_arpabet([word.split() for word, _ in entries.values()]):
        place = next(iter(entries))
        raise ValueError(f"{place}: expected the word first, but the first column holds phonemes.")
    if not is_arpabet:
        check_layout(entries, tabbed)
    lexicon: Lexicon = {}
    for place, (word, phonemes) in entries.items():
        if is_arpabet:
            phonemes = tuple(_plain_arpabet(phoneme, place) for phoneme in phonemes)
        if phonemes not in lexicon.setdefault(word, []):
            lexicon[word].append(phonemes)
    return lexicon


def _split_entry(entry: str, place: str) -> tuple[str, Pronunciation]:
    if "\t" in entry:  # A spreadsheet's row: a cell may be in quotes, and a word may hold spaces.
        word, *columns = (re.sub(r'^"(.*)"$', r"\1", cell) for cell in re.split(r"\s*\t\s*", entry))
    else:
        word, *columns = entry.split(maxsplit=1)
    phonemes = tuple(ENCLOSED.sub(r"\1\2", " ".join(columns)).split())
    has_more_columns = 1 < len(columns) < len(phonemes) or re.search(r"\s\d*\.\d", entry)
    has_more_columns = has_more_columns or re.search(r"\S[\]/],? [\[/]\S", entry)
    if not word or not phonemes or has_more_columns or re.search(r'.[,;|"]', word) or "\0" in entry:
        raise ValueError(
            f"{place}: expected a word, then a tab or spaces, then phonemes with spaces between "
            f"them, and no commas or further columns. Received: {entry!r}"
        )
    return VARIANT_NUMBER.sub("", word).lower().replace("\u2019", "'"), phonemes


def _mostly_arpabet(rows: Sequence[Sequence[str]]) -> bool:
    return 2 * sum(all(map(ARPABET.fullmatch, row)) for row in rows) >= len(rows)


def _plain_arpabet(phoneme: str, place: str) -> str:
    if not ARPABET.fullmatch(phoneme):
        raise ValueError(
            f"{place}: expected ARPAbet phonemes, as in the rest of the file. Correct the line, "
            f"or start it with '#'. Received: {phoneme!r}"
        )
    return phoneme.upper().rstrip("012")


def hold_out(lexicon: Lexicon, share: float, purpose: str) -> tuple[Lexicon, Lexicon]:
    """Split into the kept words and about `share` held out, the same ones on every machine.

    Splits with different `purpose` names are independent of each other.
    """
    kept: Lexicon = {}
    held: Lexicon = {}
    for word, pronunciations in lexicon.items():
        digest = hashlib.sha256(f"{purpose} {word}".encode()).digest()
        is_held = int.from_bytes(digest[:4]) < share * 2**32
        (held if is_held else kept)[word] = pronunciations
    return kept, held
