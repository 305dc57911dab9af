"""Normalizing texts and splitting them into words, by the steps that `tokenizer.json` names."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from keras_attention.support import checks
from keras_attention.text import alignment, byte_level
from keras_attention.text.alignment import Edit
from keras_attention.text.charsmap import Charsmap
from keras_attention.text.normal_forms import FORMS, NormalForm
from keras_attention.text.recipes import GPT2_PATTERN, SPACE, Step
from keras_attention.text.strings import (
    WHITESPACE,
    isolate,
    letter_counts,
    literal,
    matches,
    ragged,
    replace,
    split,
)
from keras_attention.text.words import Aligner

Normalizer = tuple[Edit, Aligner]
# The function goes from pieces of text `[n]`, and which of them begin their whole text, to words.
Splitter = tuple[Callable[[tf.Tensor, tf.Tensor], tf.RaggedTensor], Aligner | None]

_PUNCTUATION = r"[\pP!-/:-@\[-`{-~]"
_IDEOGRAPHS = (
    r"([\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2a6df}"
    r"\x{2a700}-\x{2b81f}\x{2b920}-\x{2ceaf}\x{2f800}-\x{2fa1f}])"
)


def _lower(texts: tf.Tensor) -> tf.Tensor:
    # Letter by letter, so that a sigma at the end of a word is like any other.
    return tf.strings.lower(replace(texts, "Σ", "σ"), "utf-8")


def _as_bert_does(step: Step, decompose: Edit | None, texts: tf.Tensor) -> tf.Tensor:
    if step.get("clean_text", True):
        texts = replace(texts, r"[\t\n\r]|[^\PZ ]", " ")
        texts = replace(texts, r"[\p{Cc}\p{Cf}\p{Co}\x{fffd}]+", "")
    if step["handle_chinese_chars"]:
        texts = tf.strings.regex_replace(texts, _IDEOGRAPHS, r" \1 ")
    if decompose is not None:
        texts = replace(decompose(texts), r"\p{Mn}+", "")
    return _lower(texts) if step["lowercase"] else texts


def _replacing(pattern: str, content: str) -> Normalizer:
    return partial(replace, pattern=pattern, text=content), partial(
        alignment.by_match, pattern, len(content)
    )


def _prepending(prefix: str) -> Normalizer:
    def edit(texts: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.equal(texts, ""), texts, tf.strings.join([prefix, texts]))

    return edit, lambda x: alignment.of_whole_texts(letter_counts(x), letter_counts(edit(x)))


def normalizer(step: Step, charsmap: bytes) -> Normalizer:
    kinds = "BertNormalizer", "Precompiled", *FORMS, "Lowercase", "Prepend", "Replace", "Strip"
    kind = checks.choice("A normalizer", step["type"], *kinds)
    if kind == "BertNormalizer":
        strips = step["lowercase"] if step["strip_accents"] is None else step["strip_accents"]
        edit = partial(_as_bert_does, step, NormalForm("NFD") if strips else None)
        return edit, partial(alignment.by_letter, edit)
    if kind == "Lowercase":
        return _lower, partial(alignment.by_letter, _lower)
    if kind in FORMS:
        return (form := NormalForm(kind)), partial(alignment.by_cluster, form)
    if kind == "Precompiled":
        return (rules := Charsmap(charsmap)), rules.align
    if kind == "Prepend":
        return _prepending(step["prepend"])
    if kind == "Replace":
        pattern = step["pattern"].get("Regex") or literal(step["pattern"]["String"])
        return _replacing(pattern.replace(r"\s{", f"[{WHITESPACE}]{{"), step["content"])
    sides = {"strip_left": f"^[{WHITESPACE}]+", "strip_right": f"[{WHITESPACE}]+$"}
    return _replacing("|".join(x for side, x in sides.items() if step[side]) or "^$", "")


def prepend_scheme(step: Step) -> str:
    """Which pieces of text get a space before them: "always", "first" or "never"."""
    return step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"


def _mark_spaces(step: Step, texts: tf.Tensor, is_start: tf.Tensor) -> tf.RaggedTensor:
    texts, scheme = replace(texts, " ", SPACE), prepend_scheme(step)
    if scheme != "never":
        needs_one = matches(texts, f"[^{SPACE}].*") & (is_start | (scheme == "always"))
        texts = tf.where(needs_one, tf.strings.join([SPACE, texts]), texts)
    # The texts hold no space any more, so one can mark where to split.
    return split(replace(texts, SPACE, f" {SPACE}") if step.get("split", True) else texts, " ")


def _byte_level(step: Step) -> Splitter:
    to_words = byte_level.splitter(GPT2_PATTERN) if step.get("use_regex", True) else None

    def split_words(texts: tf.Tensor, _: tf.Tensor) -> tf.RaggedTensor:
        if step.get("add_prefix_space", True):
            texts = tf.where(matches(texts, "[^ ].*"), " " + texts, texts)
        return (
            to_words(texts) if to_words else ragged(texts, tf.range(tf.size(texts, tf.int64) + 1))
        )

    return split_words, None


def splitter(step: Step) -> Splitter:
    kinds = "BertPreTokenizer", "WhitespaceSplit", "Metaspace", "ByteLevel", "Split", "Digits"
    kind = checks.choice("A pre_tokenizer", step["type"], *kinds)
    if kind == "Metaspace":
        checks.choice("Metaspace's replacement", step.get("replacement", SPACE), SPACE)
        return partial(_mark_spaces, step), None
    if kind == "ByteLevel":
        return _byte_level(step)
    if kind == "Split":
        checks.choice(
            "Split's behavior and invert", (step["behavior"], step["invert"]), ("Isolated", False)
        )
        to_words = byte_level.splitter(step["pattern"].get("Regex", str(step["pattern"])))
        return lambda texts, _: to_words(texts), None
    if kind == "Digits":
        return lambda texts, _: isolate(
            texts, r"\pN" if step["individual_digits"] else r"\pN+"
        ), None
    spaces = f"[{WHITESPACE}]+"

    def at_spaces(texts: tf.Tensor, _: tf.Tensor) -> tf.RaggedTensor:
        if kind == "BertPreTokenizer":
            texts = tf.strings.regex_replace(texts, _PUNCTUATION, r" \0 ")
        return split(texts, spaces)

    return at_spaces, partial(alignment.by_letter, partial(replace, pattern=spaces, text=""))
