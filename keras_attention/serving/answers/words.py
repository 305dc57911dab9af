"""Grouping tokens into whole words, and cutting runs of those out of the original texts."""

from functools import partial
from typing import NamedTuple

import tensorflow as tf

from keras_attention.serving.answers.base import Tensors
from keras_attention.text import Tokenizer, strings
from keras_attention.text.rows import Encoded
from keras_attention.text.strings import WHITESPACE, for_each_letter, matches, moved

# These scripts put no spaces between words, so any token of them may start one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


class Words(NamedTuple):
    """The words of all texts, in order. Punctuation is a word of its own."""

    of_tokens: tf.Tensor  # The word of each token, by its `Encoded.places`.
    first_tokens: tf.Tensor  # Each word's first, as an index into `Encoded.tokens.values`.
    owners: tf.Tensor  # The text of each word.
    starts: tf.Tensor  # among `letters.values`, without whitespace
    ends: tf.Tensor
    letters: tf.RaggedTensor

    @property
    def is_blank(self) -> tf.Tensor:
        return self.ends <= self.starts

    def cut(self, first: tf.Tensor, last: tf.Tensor) -> Tensors:
        """The text, start and end of each run of words, of which the outer two are not blank."""
        starts, ends = tf.gather(self.starts, first), tf.gather(self.ends, last)
        found = strings.spans(self.letters.values, starts, ends - starts)
        base = tf.gather(self.letters.row_starts(), tf.gather(self.owners, first))
        return {
            "text": strings.texts_of(found.values, found.row_splits),
            "start": tf.cast(starts - base, tf.int32),
            "end": tf.cast(ends - base, tf.int32),
        }


def words_of(tokenizer: Tokenizer, encoded: Encoded, texts: tf.Tensor) -> Words:
    own = tf.where(encoded.is_own)[:, 0]
    tokens, owners = tf.gather(encoded.tokens.values, own), tf.gather(encoded.owners, own)
    letters = strings.letters_of(strings.valid_utf8(texts))
    base = tf.gather(letters.row_starts(), owners)
    offsets = tf.cast(tf.gather(encoded.offsets, own), tf.int64) + base[:, None]
    starts, ends = _without_whitespace(letters, offsets)

    written = tf.gather(tokenizer._decoder.later, tokens)
    has_space = tf.equal(tf.strings.substr(written, 0, 1), " ")
    if tokenizer._encoder.recipe.vocabulary.kind == "WordPiece":  # It marks the later pieces.
        continues = ~has_space & matches(written, r"[^.?!,]+")
    else:
        is_inner = for_each_letter(partial(matches, pattern=r"[\pL\pN\pM]"), letters)
        is_inner &= ~for_each_letter(partial(matches, pattern=f"[{_UNSPACED}]"), letters)
        is_joined = tf.gather(tf.pad(is_inner & moved(is_inner, 1), [[0, 1]]), starts)
        continues = (ends > starts) & (is_joined | (starts < moved(ends, 1)))
        continues |= moved(tf.equal(written, " "), 1) & ~has_space  # As `tokenizer.words` has it.
    is_first = ~continues | strings.begins_a_run(owners)

    of_tokens, firsts = tf.cumsum(tf.cast(is_first, tf.int64)) - 1, tf.where(is_first)[:, 0]
    return Words(
        of_tokens,
        tf.gather(own, firsts),
        tf.gather(owners, firsts),
        tf.math.segment_min(starts, of_tokens),
        tf.math.segment_max(ends, of_tokens),
        letters,
    )


def _without_whitespace(letters: tf.RaggedTensor, offsets: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """A token of nothing else starts at the next other letter, and ends after the one before."""
    is_solid = for_each_letter(partial(matches, pattern=f"[^{WHITESPACE}]"), letters)
    before = tf.cumsum(tf.pad(tf.cast(is_solid, tf.int64), [[1, 0]]))
    first, last = tf.unstack(tf.gather(before, offsets), 2, axis=1)
    solid = tf.where(is_solid)[:, 0]
    starts = tf.concat([solid, [tf.size(is_solid, tf.int64)]], 0)
    return tf.gather(starts, first), tf.gather(tf.pad(solid + 1, [[1, 0]]), last)
