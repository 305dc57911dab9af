"""Draws which letters the decoder looks at while it writes each phoneme."""

from pathlib import Path

import keras

import keras_attention as ka

from .batches import decoder_tokens
from .lexicon import Pronunciation
from .vocabulary import END, Vocabulary, pad


def save_alignment(
    model: keras.Model, vocabulary: Vocabulary, word: str, phonemes: Pronunciation, path: Path
) -> None:
    """Save a heatmap for each head of the last cross-attention."""
    letters, labels = vocabulary.encode_word(word), [*vocabulary.encode_phonemes(phonemes), END]
    inputs = {
        "encoder_tokens": pad([letters], len(letters)),
        "decoder_tokens": decoder_tokens(pad([labels], len(labels))),
    }
    maps = ka.attention_maps(model, inputs)
    name = [name for name in maps if name.endswith("cross_attention")][-1]
    figure = ka.plot_attention(
        maps[name][0],
        source_labels=[vocabulary.phonemes[token] for token in labels],
        target_labels=[vocabulary.letters[token] for token in letters],
        title=f"{word}: {name}",
    )
    figure.savefig(path, dpi=120)
