"""A second-order Markov chain as a step function, and its probabilities in float64."""

import numpy as np
from keras import ops

from tests.helpers import to_numpy


class Chain:
    """The logits depend on the last token and, through the state, on the one before.

    They also sharpen at each step, or paths that take the same moves in another order would tie.
    """

    def __init__(self, vocabulary_size, seed=0, sharpening=0.1):
        shape = (vocabulary_size,) * 3
        self.table = (1.5 * np.random.default_rng(seed).normal(size=shape)).astype("float32")
        self.size, self.sharpening = vocabulary_size, sharpening

    def step(self, tokens, state):
        rows = ops.convert_to_tensor(self.table.reshape(-1, self.size))
        logits = ops.take(rows, state["before"] * self.size + tokens, axis=0)
        sharpness = state["sharpness"] + self.sharpening
        return logits * sharpness, {"before": tokens, "sharpness": sharpness, "nothing": None}

    def state(self, before):
        return {
            "before": before,
            "sharpness": ops.ones_like(before[:, None], "float32"),
            "nothing": None,
        }

    def arguments(self, pairs):
        """`step`, `state` and `start_tokens` for rows that end in these two tokens."""
        pairs = np.asarray(pairs, "int32")
        return self.step, self.state(ops.convert_to_tensor(pairs[:, 0].copy())), pairs[:, 1]

    def log_probabilities(self, text):
        logits = self.table[text[-2], text[-1]].astype("float64")
        logits *= 1 + self.sharpening * (len(text) - 1)
        return logits - np.log(np.exp(logits).sum())

    def score(self, pair, tokens):
        text = [*pair, *tokens]
        return sum(self.log_probabilities(text[:i])[text[i]] for i in range(2, len(text)))


def arrays(generation):
    return type(generation)(*map(to_numpy, generation))


def rows(generation):
    """Each row's real tokens."""
    tokens, lengths, _ = arrays(generation)
    return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
