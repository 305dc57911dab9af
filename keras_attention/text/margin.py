"""How far the rest of a text can change the tokens of its beginning, or of its end."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from keras_attention.text.normal_forms import FORMS
from keras_attention.text.recipes import SPACE, Recipe
from keras_attention.text.strings import WHITESPACE

_SLACK = 16  # letters, for a letter or a grapheme that the cut went through
_MATCHES_ONLY_WHITESPACE = re.compile(rf"(?:[\s{SPACE}\[\]()|+*?]|\\[snrt]|\{{\d*,?\d*\}})+")


class Margin(NamedTuple):
    """A word has its final tokens once this many normalized letters lie between it and the cut."""

    letter_count: int
    uncounted: str  # For use between brackets: letters of which a step treats any run as a whole.


def margin_of(recipe: Recipe, sought: Sequence[str], from_left: bool) -> Margin | None:
    """None if there is no bound. `sought` are the added tokens, as given and as normalized."""
    kinds = {step["type"] for step in recipe.normalizers}
    patterns = [step["pattern"] for step in recipe.normalizers if step["type"] == "Replace"]
    expressions = [x["Regex"] for x in patterns if "Regex" in x]
    sought = [*sought, *(x["String"] for x in patterns if "String" in x)]
    if not all(map(_MATCHES_ONLY_WHITESPACE.fullmatch, expressions)):
        return None
    if from_left and _may_overlap(sought):  # Which ones match depends on where their run begins.
        return None
    strips = "Strip" in kinds or any(x.lstrip or x.rstrip for x in recipe.added.values())
    uncounted = WHITESPACE + SPACE if strips or expressions else ""
    uncounted += r"\pM" if kinds & {*FORMS, "BertNormalizer"} else ""
    # A byte-level pattern cuts a run of whitespace by its end, and one of digits from its start.
    uncounted += WHITESPACE + r"\pN" * from_left if recipe.is_byte_level else ""
    return Margin(max(map(len, sought), default=0) + _SLACK, uncounted)


def _may_overlap(texts: Sequence[str]) -> bool:
    beginnings = {text[:i] for text in texts for i in range(1, len(text))}
    return any(text[i:] in beginnings for text in texts for i in range(1, len(text)))
