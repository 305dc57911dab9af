"""Small string operations that the steps of a tokenizer share. Patterns are RE2's."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_attention.support.extras import import_extra

tensorflow_text = import_extra("tensorflow_text", "text")

WHITESPACE = r"\t-\r\x{85}\pZ"  # Unicode's, for use between brackets


def literal(text: str) -> str:
    """A pattern that matches `text` itself."""
    return "".join(rf"\x{{{ord(letter):x}}}" for letter in text)


def matches(texts: tf.Tensor, pattern: str) -> tf.Tensor:
    return tf.strings.regex_full_match(texts, f"(?s){pattern}")


def replace(texts: tf.Tensor, pattern: str, text: str) -> tf.Tensor:
    return tf.strings.regex_replace(texts, pattern, text.replace("\\", "\\\\"))


def split(texts: tf.Tensor, pattern: str, kept: str = "") -> tf.RaggedTensor:
    """The pieces between the matches of `pattern`, and those of its matches that are `kept`."""
    # The op would stop at a NUL, so a surrogate, which no valid text holds, stands in for it.
    hidden = tf.strings.regex_replace(texts, r"\x00", b"\xed\xa0\x80")
    pieces = tensorflow_text.regex_split(hidden, pattern, kept)
    return pieces.with_values(replace(pieces.values, r"\x{d800}", "\0"))


def valid_utf8(texts: tf.Tensor) -> tf.Tensor:
    """With U+FFFD for each sequence of bytes that is no UTF-8."""
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8", errors="replace")


class Lookup:
    """A table from strings, whose default may differ from key to key."""

    def __init__(self, entries: Mapping[Any, Any], dtype: tf.DType) -> None:
        self._values = tf.constant([*entries.values()], dtype)
        rows = tf.lookup.KeyValueTensorInitializer(
            tf.constant([*entries], tf.string), tf.range(len(entries), dtype=tf.int64)
        )
        self._rows = tf.lookup.StaticHashTable(rows, -1)

    def __call__(self, keys: tf.Tensor, default: Any) -> tf.Tensor:
        rows = self._rows.lookup(keys)
        return tf.where(rows < 0, default, tf.gather(self._values, tf.maximum(rows, 0)))
