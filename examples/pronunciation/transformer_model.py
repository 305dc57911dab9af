"""A Transformer from letters to phonemes, chosen to learn much in few steps."""

import math

import keras

import keras_attention as ka

HEAD_COUNT = 4
WAVELENGTH_BASE = 100  # Words are short, so they need no long wavelengths.


def new_transformer(
    letter_count: int,
    phoneme_count: int,
    size: int,
    layer_count: int,
    decoder_layer_count: int,
    dropout: float,
) -> ka.Seq2SeqTransformer:
    """It has no biases: each would be one more update for the optimizer to trace and compile."""
    attention = ka.MultiHeadAttention(
        use_bias=False,
        # A letter's sound depends on its neighbours, which relative positions find soonest.
        position=ka.positions.Rotary(base=WAVELENGTH_BASE),
    )
    feed_forward = ka.FeedForward(size, 2 * size, gated=True, use_bias=False)
    return ka.Seq2SeqTransformer(
        letter_count,
        phoneme_count,
        model_size=size,
        head_count=HEAD_COUNT,
        head_size=2 * math.ceil(size / HEAD_COUNT / 2),  # Rotary turns pairs of features.
        layer_count=layer_count,
        decoder_layer_count=decoder_layer_count,
        dropout=dropout,
        norm_first=True,
        # Cross-attention aligns phonemes with letters by their absolute positions.
        position=ka.positions.Sinusoidal(base=WAVELENGTH_BASE),
        attention=attention,
        feed_forward=feed_forward,
        norm=keras.layers.RMSNormalization(epsilon=1e-6),
    )
