"""A SavedModel that takes words and returns phonemes, both as strings."""

from collections.abc import Sequence
from pathlib import Path

import keras
import tensorflow as tf

import keras_attention as ka

from .lexicon import Pronunciation
from .vocabulary import END, PAD, Vocabulary


def export(
    model: keras.Model,
    vocabulary: Vocabulary,
    base_path: Path,
    *,
    max_new_tokens: int,
    strategy: ka.decoding.Strategy,
) -> str:
    """Write a version whose `generate` signature maps `words` to `phonemes` and `scores`."""
    letters, tokens = zip(*vocabulary.letter_tokens.items(), strict=True)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(letters, tokens), PAD)

    def read_words(words: tf.Tensor) -> tf.RaggedTensor:
        characters = tf.strings.unicode_split(tf.strings.lower(words, "utf-8"), "UTF-8")
        tokens = tf.ragged.map_flat_values(table.lookup, characters)
        return tf.ragged.boolean_mask(tokens, tokens != PAD)

    def write_phonemes(outputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        tokens = tf.ragged.boolean_mask(outputs["tokens"], outputs["tokens"] > END)
        phonemes = tf.strings.reduce_join(tf.gather(vocabulary.phonemes, tokens), 1, separator=" ")
        return {"phonemes": phonemes, "scores": outputs["scores"]}

    return ka.export_saved_model(
        model,
        base_path,
        input_signature=tf.TensorSpec([None], tf.string, "words"),
        preprocess=read_words,
        postprocess=write_phonemes,
        max_new_tokens=max_new_tokens,
        strategy=strategy,
        max_rows=1024,
        max_tokens=65536,
    )


def ask_export(version_path: str, words: Sequence[str]) -> dict[str, Pronunciation]:
    """Load an export as any TensorFlow program would, and have it pronounce `words`."""
    served = tf.saved_model.load(version_path)
    answers = served.signatures["generate"](words=tf.constant(words))["phonemes"].numpy()
    return {word: tuple(text.decode().split()) for word, text in zip(words, answers, strict=True)}
