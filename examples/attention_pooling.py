"""Soft attention pools an LSTM's states into one vector, and shows which steps mattered.

Each sequence is noise, but for one token that gives away its class. The model is told only the
class, and learns where to look.
"""

import argparse
from typing import Any

import keras
import numpy as np

import keras_attention as ka

CLASS_COUNT, TOKEN_COUNT = 4, 30  # 0 pads, the next four tokens are the clues, the rest is noise.
SHORTEST, LONGEST = 10, 30
SIZE = 16


def make_data(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Padded tokens, their classes, and the places of their clues."""
    random = np.random.default_rng(seed)
    lengths = random.integers(SHORTEST, LONGEST + 1, row_count)
    classes, places = random.integers(CLASS_COUNT, size=row_count), random.integers(lengths)
    tokens = random.integers(CLASS_COUNT + 1, TOKEN_COUNT, (row_count, LONGEST))
    tokens[np.arange(row_count), places] = classes + 1
    return tokens * (np.arange(LONGEST) < lengths[:, None]), classes, places


class Classifier(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = keras.layers.Embedding(TOKEN_COUNT, SIZE, "normal", mask_zero=True)
        self.lstm = keras.layers.LSTM(SIZE, return_sequences=True)
        self.lstm.supports_masking = True  # Or, in Keras 3.16, its output loses the mask.
        self.query = self.add_weight(shape=(1, SIZE), initializer="normal")  # One for all rows.
        self.attention = ka.ConcatSoftAttention(SIZE, SIZE, hidden_size=SIZE)
        self.classify = keras.layers.Dense(CLASS_COUNT)

    def attention_inputs(self, tokens: Any) -> tuple[Any, Any, Any]:
        """The query, keys and values. The states carry a Keras mask, so padding gets no weight."""
        states = self.lstm(self.embedding(tokens))  # [B, T, SIZE]
        return keras.ops.convert_to_tensor(self.query), states, states

    def call(self, tokens: Any) -> Any:
        return self.classify(self.attention(*self.attention_inputs(tokens)))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args(argv)

    keras.utils.set_random_seed(0)
    model = Classifier()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-2), loss)
    tokens, classes, _ = make_data(4000, seed=0)
    model.fit(tokens, classes, batch_size=64, epochs=options.epochs, verbose=2)

    tokens, classes, places = make_data(500, seed=1)
    print(f"Accuracy {np.mean(model.predict_on_batch(tokens).argmax(-1) == classes):.1%}")
    weights = model.attention.attention_weights(*model.attention_inputs(tokens))  # [B, T]
    weights = keras.ops.convert_to_numpy(weights)
    is_early = np.arange(LONGEST) < places[:, None]  # These states cannot hold the clue yet.
    even_share = np.mean(places / np.count_nonzero(tokens, axis=1))
    print(f"Weight before the clue {weights[is_early].sum() / len(tokens):.1%}")
    print(f"An average would put {even_share:.1%} there")
    print(f"Weight on padding {weights[tokens == 0].sum() / len(tokens):.1%}")


if __name__ == "__main__":
    main()
