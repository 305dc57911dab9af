"""Rows of made-up tokens, with the lengths that real texts have."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

VOCABULARY_SIZE = 8000


@dataclass(frozen=True)
class Workload:
    """Log-normal lengths, cut at `longest`. `size` is the width of the model."""

    title: str
    median: int
    spread: float
    longest: int
    batch_size: int
    size: int
    step_count: int

    def rows(self, seed: int = 0) -> list[np.ndarray]:
        random, count = np.random.default_rng(seed), self.batch_size * self.step_count
        lengths = np.round(self.median * np.exp(self.spread * random.normal(size=count)))
        lengths = np.clip(lengths, 2, self.longest).astype(int)
        return [random.integers(1, VOCABULARY_SIZE, length, "int32") for length in lengths]

    def dataset(self, seed: int = 0) -> tf.data.Dataset:
        """The rows one by one. Their length is unknown when tracing."""
        rows = self.rows(seed)
        ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(rows), [*map(len, rows)])
        return tf.data.Dataset.range(len(rows)).map(lambda index: ragged[index])

    def batches(self, seed: int = 0) -> tf.data.Dataset:
        """Tokens padded to each batch's longest row, and one of two classes for each row."""
        labelled = self.dataset(seed).map(lambda tokens: (tokens, tokens[0] % 2))
        return cached(labelled.padded_batch(self.batch_size))


def cached(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Read once, so that making the batches is timed for no one."""
    batches = batches.cache()
    return batches.apply(tf.data.experimental.assert_cardinality(len([*batches])))


WORKLOADS = {
    "sentences": Workload("Sentences", 15, 0.55, 64, batch_size=64, size=128, step_count=30),
    "reviews": Workload("Reviews", 74, 0.65, 256, batch_size=16, size=256, step_count=10),
    "even": Workload("Even rows", 128, 0.0, 128, batch_size=16, size=256, step_count=10),
}
