"""SentencePiece's compiled rules of normalization, applied as Hugging Face applies them.

SentencePiece replaces the longest match anywhere. Hugging Face goes by graphemes: one of under six
bytes is replaced whole by the rule for its shortest beginning, and any other letter by letter.
"""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from keras_attention.text import alignment
from keras_attention.text.strings import Lookup, letters_of, matches, moved, pair_key, texts_of

_SHORT = 6  # bytes
# What belongs to the grapheme before it: marks, joiners, skin tones, tags and a few vowels.
_JOINS = (
    r"[\pM\x{200c}\x{200d}\x{0e33}\x{0eb3}\x{ff9e}\x{ff9f}\x{1f3fb}-\x{1f3ff}\x{e0020}-\x{e007f}]"
)
_CONTROL = r"[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]"


class Charsmap:
    """It works on code points, since a string for each letter would take ten times the memory."""

    def __init__(self, compiled: bytes) -> None:
        numbers, replacements = {}, [""]  # The rule 0 drops a letter.
        for key, replacement in _short_rules(compiled):
            codes = [*map(ord, key.decode())]
            # No rule is for a beginning of three letters but not of fewer, within so few bytes.
            if len(codes) <= 2:
                numbers[codes[0] if len(codes) == 1 else pair_key(*codes)] = len(replacements)
                replacements.append(replacement.decode())
        self._rules = Lookup(numbers, tf.int64)
        self._letters = tf.constant([*map(ord, "".join(replacements))], tf.int32)
        self._lengths = tf.constant([*map(len, replacements)], tf.int32)

    def __call__(self, texts: tf.Tensor) -> tf.Tensor:
        letters = letters_of(texts)
        distinct, rules, _ = self._rule_of_each(letters)
        # After the rules comes one for each distinct letter, which keeps it.
        splits = tf.cumsum(tf.concat([[0], self._lengths, tf.ones_like(distinct)], 0))
        spans = tf.ragged.range(tf.gather(splits, rules), tf.gather(splits[1:], rules))
        replaced = tf.gather(tf.concat([self._letters, distinct], 0), spans.values)
        return texts_of(replaced, tf.gather(spans.row_splits, letters.row_splits))

    def align(self, texts: tf.Tensor) -> tf.RaggedTensor:
        letters = letters_of(texts)
        distinct, rules, is_dropped = self._rule_of_each(letters)
        counts = tf.gather(tf.concat([self._lengths, tf.ones_like(distinct)], 0), rules)
        # Where a grapheme is replaced whole, the later letters stand for its mark.
        later = tf.where(moved(is_dropped, -1), tf.maximum(counts - 1, 0), 0)
        return alignment.of_counts(letters, tf.cast(counts - later + moved(later, 1), tf.int64))

    def _rule_of_each(self, letters: tf.RaggedTensor) -> tuple[tf.Tensor, ...]:
        """The distinct letters, each letter's rule, and which are marks that a rule takes along."""
        codes, rule_count = letters.values, self._lengths.shape[0]
        distinct, kinds = tf.unique(codes)
        own = self._rules(distinct)
        rules = tf.gather(tf.where(own < 0, rule_count + tf.range(tf.size(own)), own), kinds)

        joins, is_short = _graphemes(letters, distinct, kinds)
        heads = tf.where(is_short)
        first, second = (tf.cast(tf.gather_nd(codes, heads + i), tf.int64) for i in (0, 1))
        by_first = self._rules(first)
        whole = tf.where(by_first < 0, self._rules(pair_key(first, second)), by_first)
        whole = tf.tensor_scatter_nd_update(tf.fill(tf.shape(codes), -1), heads, whole)
        is_dropped = joins & moved(whole >= 0, 1)
        is_dropped |= joins & moved(is_dropped, 1)
        return distinct, tf.where(is_dropped, 0, tf.where(whole < 0, rules, whole)), is_dropped


def _graphemes(
    letters: tf.RaggedTensor, distinct: tf.Tensor, kinds: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Which letters join the one before, and which begin a short grapheme of two or three."""
    codes, texts = letters.values, texts_of(distinct, tf.range(tf.size(distinct, tf.int64) + 1))
    is_joiner, is_control = (tf.gather(matches(texts, x), kinds) for x in (_JOINS, _CONTROL))
    joins = is_joiner & moved(is_joiner | ~is_control, 1)
    joins |= tf.equal(codes, ord("\n")) & moved(tf.equal(codes, ord("\r")), 1)
    starts = letters.row_starts()[:, None]  # That of an empty last row lies beyond the letters.
    joins = tf.pad(joins, [[0, 1]])
    joins = tf.tensor_scatter_nd_update(joins, starts, tf.zeros(tf.shape(starts)[:1], tf.bool))[:-1]

    sizes = tf.gather(tf.cast(tf.strings.length(texts), tf.int8), kinds)
    has_third = moved(joins, -2)
    size = sizes + moved(sizes, -1) + moved(sizes, -2) * tf.cast(has_third, tf.int8)
    has_fourth = has_third & moved(joins, -3)
    return joins, ~joins & moved(joins, -1) & ~has_fourth & (size < _SHORT)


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
