"""Cutting long words for SentencePiece, between two letters that no piece holds side by side.

No token crosses such a place, so the tokens stay the same. A word may be a whole text, as in
Chinese or for Llama, and SentencePiece takes quadratic time for a run of unknown letters.
"""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from keras_attention.text.strings import Lookup, checked, cut_at, letters_of, pair_key

_SPACING = 64  # The first such place is taken after each multiple of this many letters.
LONGEST = 2**20  # letters. SentencePiece takes some 200 bytes of memory for each.
_TOO_LONG = (
    f"A text holds a run of over {LONGEST} letters in which a token could span any two neighbours. "
    "SentencePiece would have to read it at once: shorten it, or put spaces in."
)


class WordCutter:
    def __init__(self, pieces: Iterable[str]) -> None:
        pieces = list(pieces)
        codes = np.frombuffer("".join(pieces).encode("utf-32-le"), "<u4").astype("int64")
        owners = np.repeat(np.arange(len(pieces)), [*map(len, pieces)])
        pairs = np.unique(pair_key(codes[:-1], codes[1:])[owners[:-1] == owners[1:]])
        self._pairs = Lookup(dict.fromkeys(pairs.tolist(), 0), tf.int64)

    def __call__(self, words: tf.Tensor) -> tf.RaggedTensor:
        letters = letters_of(words)
        places, splits = self._places(letters), letters.row_splits
        wanted = tf.ragged.range(splits[:-1], splits[1:], _SPACING).values
        cuts = tf.concat([tf.gather(places, tf.searchsorted(places, wanted)), splits[-1:]], 0)
        cuts = checked(cuts, cuts[1:] - cuts[:-1] <= LONGEST, _TOO_LONG)
        return cut_at(letters, tf.unique(cuts).y[:-1])

    def _places(self, letters: tf.RaggedTensor) -> tf.Tensor:
        """Where a cut changes nothing. The ends of the words are among them."""
        codes, ends = tf.pad(tf.cast(letters.values, tf.int64), [[1, 1]]), letters.row_splits
        is_free = self._pairs(pair_key(codes[:-1], codes[1:])) < 0
        is_free = tf.tensor_scatter_nd_update(is_free, ends[:, None], tf.ones_like(ends, tf.bool))
        return tf.where(is_free)[:, 0]
