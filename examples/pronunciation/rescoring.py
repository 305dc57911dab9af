"""A second opinion on each beam, from a model that reads and writes from right to left.

The two make different mistakes: one cannot see how a word's sound ends, the other how it begins.
"""

from typing import Any

import keras
from keras import ops

import keras_attention as ka

from .lexicon import Lexicon
from .vocabulary import END, PAD, START


def mirrored(lexicon: Lexicon) -> Lexicon:
    return {word[::-1]: [one[::-1] for one in each] for word, each in lexicon.items()}


def mirrored_scores(model: keras.Model, letters: Any, phonemes: Any) -> Any:
    """`[B]`: the log-probability that the right-to-left `model` gives each row of `phonemes`."""
    # The padding ends up on the left, which changes nothing.
    phonemes = ops.flip(ops.where(phonemes > END, phonemes, PAD), axis=1)
    labels = ops.pad(phonemes, [[0, 0], [0, 1]], constant_values=END)
    tokens, real = ops.pad(phonemes, [[0, 0], [1, 0]]), ops.not_equal(labels, PAD)
    inputs = {
        "encoder_tokens": ops.flip(letters, axis=1),
        "decoder_tokens": ops.where(ops.equal(tokens, PAD), START, tokens),
        "decoder_padding_mask": real,
    }
    losses = ops.sparse_categorical_crossentropy(labels, model(inputs), from_logits=True)
    return -ops.sum(ops.where(real, losses, 0), axis=1)


class Rescored(keras.Model):
    """From letters to the `tokens` and `scores` of the beam that both models like best."""

    def __init__(self, forward: keras.Model, backward: keras.Model, **decoding: Any) -> None:
        super().__init__()
        self.left_to_right, self.right_to_left = forward, backward
        self.beams = lambda letters: forward.generate_candidates(
            letters, jit_compile=False, **decoding
        )
        self.built = True

    def call(self, letters: Any) -> dict[str, Any]:
        beams: ka.Generation = self.beams(letters)
        _, count, width = beams.tokens.shape
        phonemes = ops.reshape(beams.tokens, (-1, width))
        phonemes = phonemes[:, : ops.max(beams.lengths, initial=1)]
        second = mirrored_scores(self.right_to_left, ops.repeat(letters, count, axis=0), phonemes)
        scores = (beams.scores + ops.reshape(second, (-1, count))) / 2
        is_best = ops.one_hot(ops.argmax(scores, axis=1), count, dtype="int32")
        tokens = ops.sum(beams.tokens * is_best[:, :, None], axis=1)
        return {"tokens": tokens, "scores": ops.max(scores, axis=1)}
