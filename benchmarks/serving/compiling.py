"""The first call, and calls of sizes that have not been seen."""

import multiprocessing
import os
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_attention as ka
from benchmarks.serving.timing import Figures, seconds

DEPTH, SIZE, HIDDEN, VOCABULARY = 30, 576, 1536, 49152  # SmolLM2-135M's
PROMPT = np.ones((1, 32), "int32")


def _our_first_call() -> float:
    model = ka.LanguageModel(
        VOCABULARY,
        SIZE,
        head_count=9,
        layer_count=DEPTH,
        tie_embeddings=True,
        norm_first=True,
        norm=layers.RMSNormalization(),
        position=ka.positions.Rotary(),
        attention=ka.MultiHeadAttention(key_value_head_count=3, use_bias=False),
        feed_forward=ka.FeedForward(SIZE, HIDDEN, activation="silu", gated=True, use_bias=False),
    )
    model.build()
    return seconds(lambda: model.generate(PROMPT, max_new_tokens=2))


def _keras_first_call() -> float:
    tokens = keras.Input(PROMPT.shape[1:], dtype="int32")
    embedding = layers.ReversibleEmbedding(VOCABULARY, SIZE)
    x = embedding(tokens)
    for _ in range(DEPTH):
        y = layers.RMSNormalization()(x)
        x += layers.GroupQueryAttention(64, 9, 3, use_bias=False)(y, y, use_causal_mask=True)
        y = layers.RMSNormalization()(x)
        gate, hidden = (layers.Dense(HIDDEN, act, use_bias=False)(y) for act in ("silu", None))
        x += layers.Dense(SIZE, use_bias=False)(gate * hidden)
    model = keras.Model(tokens, embedding(layers.RMSNormalization()(x), reverse=True))
    return seconds(lambda: tf.function(model, jit_compile=True)(PROMPT).numpy())


def first_call() -> Figures:
    """Each in a fresh process."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours, theirs = pool.apply(_our_first_call), pool.apply(_keras_first_call)
    yield "First `generate` of 30 layers, over a first pass of Keras's layers, s", ours, theirs


def _megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def random_sizes() -> Figures:
    model, draw = ka.LanguageModel(100, 32, 4, 2), np.random.default_rng(0)

    def call() -> None:
        batch, length, new = draw.integers(1, [9, 61, 61])
        model.generate(np.ones((batch, length), "int32"), max_new_tokens=new)

    first, times = seconds(call), [seconds(call) for _ in range(30)]
    yield "Calls of random sizes that compile, of 30", sum(x > first / 10 for x in times), 30
    sizes = [(call(), _megabytes())[1] for _ in range(1000)]
    yield "Memory after 1,000 more, over that after 100, MB", sizes[-1], sizes[99]
