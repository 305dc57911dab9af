"""The time of a training step and of decoding, beside the same model from Keras's layers."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_attention as ka
from benchmarks.accelerator.steps import Sizes, compared, milliseconds
from benchmarks.tables import header, row

VOCABULARY_SIZE = 8192


def our_model(sizes: Sizes, policy: str) -> keras.Model:
    width = sizes.head_count * sizes.head_size
    shape = VOCABULARY_SIZE, width, sizes.head_count, sizes.layer_count
    return ka.LanguageModel(*shape, feed_forward_size=4 * width, dtype=policy)


def from_keras_layers(sizes: Sizes, policy: str, length: int) -> keras.Model:
    width = sizes.head_count * sizes.head_size

    def add_and_norm(x: Any, change: Any) -> Any:
        return layers.LayerNormalization(dtype=policy)(layers.Add(dtype=policy)([x, change]))

    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(VOCABULARY_SIZE, width, mask_zero=True, dtype=policy)(tokens)
    for _ in range(sizes.layer_count):
        attention = layers.MultiHeadAttention(sizes.head_count, sizes.head_size, dtype=policy)
        x = add_and_norm(x, attention(x, x, use_causal_mask=True))
        hidden = layers.Dense(4 * width, "relu", dtype=policy)(x)
        x = add_and_norm(x, layers.Dense(width, dtype=policy)(hidden))
    return keras.Model(tokens, layers.Dense(VOCABULARY_SIZE, use_bias=False, dtype=policy)(x))


def _tokens(batch_size: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, VOCABULARY_SIZE, (batch_size, length), "int32")


def time_training(sizes: Sizes) -> None:
    tokens, policy = _tokens(sizes.batch_size, sizes.length + 1), f"mixed_{sizes.dtype}"
    lengths = np.linspace(sizes.length, sizes.length // 2, sizes.batch_size)
    tokens *= np.arange(sizes.length + 1) <= lengths[:, None]
    ours, peer = our_model(sizes, policy), from_keras_layers(sizes, policy, sizes.length)
    ours.build()
    for model in (ours, peer):
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    batch = tokens[:, :-1].copy(), tokens[:, 1:].copy()
    paths = {path for path, _ in ka.attention_paths(ours, batch[0], training=True).values()}
    runs = {
        "ours": lambda: ours.train_on_batch(*batch),
        "Keras": lambda: peer.train_on_batch(*batch),
    }
    times = milliseconds(runs, 4 * sizes.seconds)
    header("Training step, ms", "Path", "Ours", "Keras's layers")
    row([f"{sizes.layer_count} layers, padded", ", ".join(paths), *compared(times, "Keras")])


def time_decoding(sizes: Sizes) -> None:
    """Keras's layers have no cache, so they read the whole text again for each token."""
    prompt_length, new_count = sizes.length // 32, sizes.length // 64
    prompts, ours = _tokens(sizes.batch_size, prompt_length), our_model(sizes, sizes.dtype)
    logits = from_keras_layers(sizes, sizes.dtype, prompt_length + new_count)
    peer = keras.Model(logits.input, ops.argmax(logits.output, axis=-1))
    peer.compile()

    def with_a_cache() -> None:
        ops.convert_to_numpy(ours.generate(prompts, max_new_tokens=new_count).tokens)

    def without() -> None:
        text = np.pad(prompts, [(0, 0), (0, new_count)])
        for slot in range(prompt_length, prompt_length + new_count):
            text[:, slot] = peer.predict_on_batch(text)[:, slot - 1]

    times = milliseconds({"ours": with_a_cache, "Keras": without}, sizes.seconds)
    header("Greedy decoding, ms", "Ours", "Keras's layers")
    row([f"{new_count} tokens after {prompt_length}", *compared(times, "Keras")])
