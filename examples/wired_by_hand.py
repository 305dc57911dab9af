"""An encoder and a decoder wired by hand from `AttentionInput`, in `tf.keras`.

The model learns to reverse sequences of different lengths. Keras's own `model.export()` then
writes it as a SavedModel, which is loaded again and asked the same questions.
"""

import argparse
from pathlib import Path

import numpy as np
import tensorflow as tf

import keras_attention as ka

PAD, START, TOKEN_COUNT = 0, 1, 12
LONGEST = 6
HEAD_COUNT, HEAD_SIZE = 4, 12
MODEL_SIZE = HEAD_COUNT * HEAD_SIZE


def make_data(row_count: int, seed: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    random = np.random.default_rng(seed)
    tokens, labels = np.zeros((2, row_count, LONGEST), "int32")
    for row, length in enumerate(random.integers(2, LONGEST + 1, row_count)):
        tokens[row, :length] = random.integers(START + 1, TOKEN_COUNT, length)
        labels[row, :length] = tokens[row, :length][::-1]
    earlier_labels = np.pad(labels[:, :-1], [(0, 0), (1, 0)], constant_values=START)
    return {"encoder_tokens": tokens, "decoder_tokens": earlier_labels * (labels != PAD)}, labels


def embed(tokens: tf.keras.KerasTensor) -> tf.keras.KerasTensor:
    # The mask of `mask_zero` flows through every later layer, and on to the loss.
    x = tf.keras.layers.Embedding(TOKEN_COUNT, MODEL_SIZE, "orthogonal", mask_zero=True)(tokens)
    return ka.TransformerPositionalEncoding(MODEL_SIZE)(normalize(x))


def normalize(x: tf.keras.KerasTensor) -> tf.keras.KerasTensor:
    return tf.keras.layers.LayerNormalization()(x)


def attend(inputs: ka.AttentionInput, **options: object) -> tf.keras.KerasTensor:
    context = ka.MultiHeadAttention(HEAD_COUNT, HEAD_SIZE, **options)(inputs)
    return normalize(tf.keras.layers.Add()([inputs.source, context]))


def build_model() -> tf.keras.Model:
    names = "encoder_tokens", "decoder_tokens"
    inputs = {name: tf.keras.Input((None,), dtype="int32", name=name) for name in names}
    encoded, x = (embed(inputs[name]) for name in names)
    encoded = attend(ka.AttentionInput(source=encoded, target=encoded))
    x = attend(ka.AttentionInput(source=x, target=x), pattern=ka.masks.Causal())
    x = attend(ka.AttentionInput(source=x, target=encoded))
    return tf.keras.Model(inputs, tf.keras.layers.Dense(TOKEN_COUNT)(x))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("output/wired_by_hand"))
    options = parser.parse_args(argv)

    tf.keras.utils.set_random_seed(0)
    model = build_model()
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(5e-3), loss)
    model.fit(*make_data(8000, seed=0), batch_size=64, epochs=options.epochs, verbose=2)

    inputs, labels = make_data(200, seed=1)
    logits = model.predict_on_batch(inputs)
    print(f"Token accuracy {np.mean((logits.argmax(-1) == labels)[labels != PAD]):.1%}")

    model.export(str(options.output), verbose=False)
    served = tf.saved_model.load(str(options.output))
    difference = np.abs(served.serve(inputs).numpy() - logits).max()
    print(f"The export's logits differ by at most {difference:.1e}")


if __name__ == "__main__":
    main()
