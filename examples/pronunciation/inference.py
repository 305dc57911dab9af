"""Pronounces words with a Keras model."""

from collections.abc import Iterable

import keras

import keras_attention as ka

from .lexicon import Pronunciation
from .rescoring import Rescored
from .vocabulary import Vocabulary, pad

BATCH_SIZE = 256


def pronounce(
    model: keras.Model,
    vocabulary: Vocabulary,
    words: Iterable[str],
    *,
    max_new_tokens: int,
    strategy: ka.decoding.Strategy,
    backward: keras.Model | None = None,
) -> dict[str, Pronunciation]:
    """The model's best pronunciation of each word, rescored by `backward` if it is given."""
    decoding = {"max_new_tokens": max_new_tokens, "strategy": strategy}
    rescored = backward and Rescored(model, backward, **decoding)
    words = sorted(words, key=len)  # A batch takes as many steps as its longest answer.
    batch_size = min(BATCH_SIZE, len(words))
    answers = {}
    for start in range(0, len(words), batch_size):
        batch = words[: start + batch_size][-batch_size:]  # The last overlaps, to keep its size.
        rows = [vocabulary.encode_word(word) for word in batch]
        letters = pad(rows, max(1, *map(len, rows)))
        if rescored is None:  # So few batches would not repay compiling.
            tokens = model.generate(letters, jit_compile=False, **decoding).tokens
        else:
            tokens = rescored(letters)["tokens"]
        tokens = keras.ops.convert_to_numpy(tokens)
        answers.update(zip(batch, map(vocabulary.decode_phonemes, tokens), strict=True))
    return answers
