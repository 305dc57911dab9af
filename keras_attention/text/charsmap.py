"""SentencePiece's compiled rules of normalization, applied as Hugging Face applies them.

SentencePiece replaces the longest match anywhere. Hugging Face goes by graphemes: one of under six
bytes is replaced whole by the rule for its shortest beginning, and any other letter by letter.
"""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from keras_attention.text.strings import Lookup, matches

_SHORT = 6  # bytes
# What belongs to the grapheme before it: marks, joiners, skin tones, tags and a few vowels.
_JOINS = (
    r"[\pM\x{200c}\x{200d}\x{0e33}\x{0eb3}\x{ff9e}\x{ff9f}\x{1f3fb}-\x{1f3ff}\x{e0020}-\x{e007f}]"
)
_CONTROL = r"[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]"


class Charsmap:
    def __init__(self, compiled: bytes) -> None:
        self._rules = Lookup(dict(_short_rules(compiled)), tf.string)

    def __call__(self, texts: tf.Tensor) -> tf.Tensor:
        letters = tf.strings.unicode_split(texts, "UTF-8")
        flat, previous = letters.flat_values, tf.roll(letters.flat_values, 1, 0)
        joins = matches(flat, _JOINS) & (matches(previous, _JOINS) | ~matches(previous, _CONTROL))
        joins |= tf.equal(previous, "\r") & tf.equal(flat, "\n")
        is_first = tf.equal(tf.ragged.range(letters.row_lengths()).flat_values, 0)
        starts = is_first | ~joins
        graphemes = tf.RaggedTensor.from_row_starts(flat, tf.where(starts)[:, 0])

        # No rule is for a beginning of three letters but not of fewer, within so few bytes.
        replaced = tf.strings.reduce_join(graphemes.with_values(self._rules(flat, flat)), axis=1)
        whole = tf.strings.reduce_join(graphemes, axis=1)
        by_beginning = replaced
        for count in (2, 1):
            by_beginning = self._rules(
                tf.strings.substr(whole, 0, count, "UTF8_CHAR"), by_beginning
            )
        replaced = tf.where(tf.strings.length(whole) < _SHORT, by_beginning, replaced)
        counts = tf.reduce_sum(letters.with_values(tf.cast(starts, tf.int64)), axis=1)
        return tf.strings.reduce_join(tf.RaggedTensor.from_row_lengths(replaced, counts), axis=1)


def _short_rules(compiled: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The file is a length, a double-array trie of that length, and the replacements."""
    end = 4 + int.from_bytes(compiled[:4], "little")
    units, replacements = np.frombuffer(compiled[4:end], "<u4").astype("int64"), compiled[end:]
    offsets = (units >> 10) << ((units & 0x200) >> 6)
    labels, next_bytes = units & 0x800000FF, np.arange(1, 256)
    nodes = [(b"", offsets[0])]
    while nodes:
        key, base = nodes.pop()
        for byte in next_bytes[labels[base ^ next_bytes] == next_bytes].tolist():
            child, longer = base ^ byte, key + bytes([byte])
            if units[child] & 0x100:  # A key ends here.
                start = units[child ^ offsets[child]] & 0x7FFFFFFF
                yield longer, replacements[start : replacements.index(0, start)]
            if len(longer) + 1 < _SHORT:
                nodes.append((longer, child ^ offsets[child]))
