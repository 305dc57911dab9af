"""Beam search."""

import math
from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.decoding.strategy import Choice, Progress, Prompt, Settings, Strategy
from keras_attention.support import checks
from keras_attention.support.tensors import device_indices


@keras.saving.register_keras_serializable(package="keras_attention")
class Beam(Strategy):
    """Keeps the `beam_size` best sequences at every step.

    Sequences are ranked by `score / length ** length_penalty`, where `score` is the summed
    log-probability and `length` counts the new tokens. One that has reached a stop token is frozen:
    it competes with its final score and length. The search ends when all that are kept are frozen.

    Args:
        beam_size: How many sequences to keep for each row. 1 is greedy decoding.
        length_penalty: 0 ranks by probability, which favours short sequences; 1 by the mean
            log-probability of a token; more favours long ones. Returned scores never include it.

    Example:
        >>> table = np.log([[0.1, 0.5, 0.4], [0.3, 0.4, 0.3], [0.9, 0.05, 0.05]])
        >>> def step(tokens, state):
        ...     return keras.ops.take(table, tokens, axis=0), state
        >>> strategy = ka.decoding.Beam(2)
        >>> result = ka.decoding.generate(step, (), [0], max_new_tokens=2, strategy=strategy)
        >>> keras.ops.convert_to_numpy(result.tokens).tolist()  # Greedy gives [[1, 1]].
        [[2, 0]]
    """

    def __init__(self, beam_size: int, length_penalty: float = 1.0) -> None:
        self.beam_size = checks.count("beam_size", beam_size)
        self.length_penalty = checks.number("length_penalty", length_penalty)

    def settings(self) -> Settings:
        return {"length_penalty": ops.convert_to_tensor(self.length_penalty, "float32")}

    def structure(self) -> object:
        return Beam if type(self) is Beam else super().structure(), self.beam_size

    def choose(
        self, logits: Tensor, progress: Progress, prompt: Prompt, settings: Settings
    ) -> Choice:
        vocabulary_size = ops.shape(logits)[1]
        # A finished beam has one continuation, which is free, so it takes just one of the places.
        frozen = ops.where(device_indices(vocabulary_size) == 0, 0.0, -math.inf)
        gains = ops.where(logits == -math.inf, logits, ops.log_softmax(logits))  # Never NaN.
        gains = ops.where(progress.finished[:, None], frozen, gains)  # [R, V]
        lengths = ops.where(progress.finished, progress.lengths, progress.lengths + 1)
        lengths = ops.cast(ops.maximum(lengths, 1), "float32")
        penalties = ops.power(lengths, settings["length_penalty"])
        ranks = (progress.scores[:, None] + gains) / penalties[:, None]
        ranks = ops.reshape(ranks, (-1, self.beam_size * vocabulary_size))  # [B, K * V]
        best = ops.cast(ops.top_k(ranks, self.beam_size)[1], "int32")  # [B, K], best first
        first_rows = ops.arange(ops.shape(best)[0], dtype="int32")[:, None] * self.beam_size
        return Choice(
            tokens=ops.reshape(best % vocabulary_size, (-1,)),
            parents=ops.reshape(first_rows + best // vocabulary_size, (-1,)),
        )

    def get_config(self) -> dict[str, Any]:
        return {"beam_size": self.beam_size, "length_penalty": self.length_penalty}
