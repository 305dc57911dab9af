"""A SavedModel that takes words and returns phonemes, both as strings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import keras_attention as ka

from .lexicon import Pronunciation
from .rescoring import Rescored
from .vocabulary import END, PAD, Vocabulary


def export(
    model: keras.Model,
    vocabulary: Vocabulary,
    base_path: Path,
    *,
    max_new_tokens: int,
    strategy: ka.decoding.Strategy,
    backward: keras.Model | None = None,
) -> str:
    """Write a version whose `generate` signature maps `words` to `phonemes` and `scores`.

    With a `backward` model to rescore, that signature is `serving_default`.
    """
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

    def read_dense(words: tf.Tensor) -> tf.Tensor:
        return tf.pad(read_words(words).to_tensor(), [[0, 0], [0, 1]])  # Never of width 0.

    decoding: dict[str, Any] = {"max_new_tokens": max_new_tokens, "strategy": strategy}
    return ka.export_saved_model(
        model if backward is None else Rescored(model, backward, **decoding),
        base_path,
        input_signature=tf.TensorSpec([None], tf.string, "words"),
        preprocess=read_words if backward is None else read_dense,
        postprocess=write_phonemes,
        max_rows=1024,
        max_tokens=65536,
        **(decoding if backward is None else {}),
    )


def ask_export(version_path: str, words: Sequence[str]) -> dict[str, Pronunciation]:
    """Load an export as any TensorFlow program would, and have it pronounce `words`."""
    served = tf.saved_model.load(version_path)
    ask = served.signatures.get("generate", served.signatures["serving_default"])
    answers = ask(words=tf.constant(words))["phonemes"].numpy()
    return {word: tuple(text.decode().split()) for word, text in zip(words, answers, strict=True)}
