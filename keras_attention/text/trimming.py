"""Leaving a token's own spaces out of its offsets, as RoBERTa's tokenizer does."""

import tensorflow as tf

from keras_attention.text.recipes import Recipe

_SPACES = "Ġ \t\n\r"  # The first is a space in the byte-level alphabet.


class Trimmer:
    def __init__(self, recipe: Recipe) -> None:
        pieces = [recipe.pieces.get(token, "") for token in range(max(recipe.pieces) + 1)]
        self._leading = tf.constant([len(x) - len(x.lstrip(_SPACES)) for x in pieces], tf.uint8)
        self._trailing = tf.constant([len(x) - len(x.rstrip(_SPACES)) for x in pieces], tf.uint8)
        self._adds_a_space = (recipe.trimming or {}).get("add_prefix_space", True)

    def __call__(self, tokens: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> list[tf.Tensor]:
        leading, trailing = (
            tf.cast(tf.gather(x, tokens), tf.int32) for x in (self._leading, self._trailing)
        )
        if self._adds_a_space:  # That space is not in the text.
            leading = tf.where(tf.equal(starts, 0) & tf.equal(leading, 1), 0, leading)
        starts = tf.minimum(starts + leading, ends)
        return [starts, tf.where(ends < trailing, ends, tf.maximum(ends - trailing, starts))]
