"""Normalizing texts and splitting them into words, by the steps that `tokenizer.json` names."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from keras_attention.support import checks
from keras_attention.text.charsmap import Charsmap
from keras_attention.text.normal_forms import FORMS, NormalForm
from keras_attention.text.recipes import SPACE, Step
from keras_attention.text.strings import WHITESPACE, literal, matches, replace, split

Normalizer = Callable[[tf.Tensor], tf.Tensor]
Splitter = Callable[[tf.Tensor, tf.Tensor], tf.RaggedTensor]
"""From pieces of text `[n]`, and which of them begin their whole text, to words `[n, None]`."""

_PUNCTUATION = r"[\pP!-/:-@\[-`{-~]"
_IDEOGRAPHS = (
    r"([\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2a6df}"
    r"\x{2a700}-\x{2b81f}\x{2b920}-\x{2ceaf}\x{2f800}-\x{2fa1f}])"
)


def _lower(texts: tf.Tensor) -> tf.Tensor:
    # Letter by letter, so that a sigma at the end of a word is like any other.
    return tf.strings.lower(replace(texts, "Σ", "σ"), "utf-8")


def _as_bert_does(step: Step, decompose: Normalizer | None, texts: tf.Tensor) -> tf.Tensor:
    if step.get("clean_text", True):
        texts = replace(texts, r"[\t\n\r]|[^\PZ ]", " ")
        texts = replace(texts, r"[\p{Cc}\p{Cf}\p{Co}\x{fffd}]+", "")
    if step["handle_chinese_chars"]:
        texts = tf.strings.regex_replace(texts, _IDEOGRAPHS, r" \1 ")
    if decompose is not None:
        texts = replace(decompose(texts), r"\p{Mn}+", "")
    return _lower(texts) if step["lowercase"] else texts


def _replace(step: Step, texts: tf.Tensor) -> tf.Tensor:
    pattern = step["pattern"]
    return replace(texts, pattern.get("Regex") or literal(pattern["String"]), step["content"])


def _prepend(step: Step, texts: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(texts, ""), texts, tf.strings.join([step["prepend"], texts]))


def _strip(step: Step, texts: tf.Tensor) -> tf.Tensor:
    texts = replace(texts, f"^[{WHITESPACE}]+", "") if step["strip_left"] else texts
    return replace(texts, f"[{WHITESPACE}]+$", "") if step["strip_right"] else texts


_NORMALIZERS = {"Prepend": _prepend, "Replace": _replace, "Strip": _strip}


def normalizer(step: Step, charsmap: bytes) -> Normalizer:
    kinds = "BertNormalizer", "Precompiled", *FORMS, "Lowercase", *_NORMALIZERS
    kind = checks.choice("A normalizer", step["type"], *kinds)
    if kind == "BertNormalizer":
        strips = step["lowercase"] if step["strip_accents"] is None else step["strip_accents"]
        return partial(_as_bert_does, step, NormalForm("NFD") if strips else None)
    if kind == "Lowercase":
        return _lower
    if kind in FORMS:
        return NormalForm(kind)
    return Charsmap(charsmap) if kind == "Precompiled" else partial(_NORMALIZERS[kind], step)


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


def splitter(step: Step) -> Splitter:
    kinds = "BertPreTokenizer", "WhitespaceSplit", "Metaspace"
    kind = checks.choice("A pre_tokenizer", step["type"], *kinds)
    if kind == "Metaspace":
        checks.choice("Metaspace's replacement", step.get("replacement", SPACE), SPACE)
        return partial(_mark_spaces, step)
    if kind == "WhitespaceSplit":
        return lambda texts, _: split(texts, f"[{WHITESPACE}]+")
    return lambda texts, _: split(texts, f"[{WHITESPACE}]+|{_PUNCTUATION}", _PUNCTUATION)
