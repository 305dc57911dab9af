"""Beam search."""

import math
from typing import Any

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.decoding.progress import for_each_beam
from keras_attention.decoding.strategy import Choice, Progress, Prompt, Settings, Strategy
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut, is_overridden
from keras_attention.support.tensors import device_indices

TOTALS = "log_totals"  # The setting under which the loop gives the logits' sums before any rule.


@register
class Beam(Strategy):
    """Keeps the `beam_size` best sequences at every step.

    Sequences are ranked by `score / length ** length_penalty`, where `score` is the summed
    log-probability and `length` counts the new tokens.

    Args:
        beam_size: How many sequences to keep for each row. 1 is greedy decoding.
        length_penalty: 0 ranks by probability, which favours short sequences; 1 by the mean
            log-probability of a token; more favours long ones. Returned scores never include it.
        finished: What becomes of a sequence that has ended. With `"compete"` it is frozen, and
            competes for its place with its final score and length; the search ends when all that
            are kept are frozen. With `"set_aside"`, as in transformers, it makes room for one that
            goes on; the search ends when `beam_size` finished ones rank above all that go on.
        early_stopping: With `finished="set_aside"`, True ends the search as soon as `beam_size`
            have finished. `"never"` goes on while a beam could still win, by growing as long as
            it may.

    Example:
        >>> table = np.log([[0.1, 0.5, 0.4], [0.3, 0.4, 0.3], [0.9, 0.05, 0.05]])
        >>> def step(tokens, state):
        ...     return keras.ops.take(table, tokens, axis=0), state
        >>> strategy = ka.decoding.Beam(2)
        >>> result = ka.decoding.generate(step, (), [0], max_new_tokens=2, strategy=strategy)
        >>> keras.ops.convert_to_numpy(result.tokens).tolist()  # Greedy gives [[1, 1]].
        [[2, 0]]
    """

    _config_names = ("beam_size", "length_penalty")
    finished = "compete"
    early_stopping: bool | str = False
    _takes_padded_batch = Shortcut("settings", "start", "choose")

    def __init__(
        self,
        beam_size: int,
        length_penalty: float = 1.0,
        *,
        finished: str = "compete",
        early_stopping: bool | str = False,
    ) -> None:
        self.finished = checks.choice("finished", finished, "compete", "set_aside")
        self.early_stopping = checks.choice("early_stopping", early_stopping, False, True, "never")
        if early_stopping and finished != "set_aside":
            raise ValueError(f'{early_stopping=} needs finished="set_aside". Received {finished=}.')
        if finished == "set_aside" and is_overridden(self, Beam, "choose"):
            raise ValueError(f'finished="set_aside" would bypass {type(self).__name__}.choose.')
        self.beam_size = checks.count("beam_size", beam_size)
        self.length_penalty = checks.number("length_penalty", length_penalty)

    def settings(self) -> Settings:
        return {"length_penalty": ops.convert_to_tensor(self.length_penalty, "float32")}

    def structure(self) -> object:
        kind = Beam if type(self) is Beam else super().structure()
        return kind, self.beam_size, self.finished, self.early_stopping

    def choose(
        self, logits: Tensor, progress: Progress, prompt: Prompt, settings: Settings
    ) -> Choice:
        vocabulary_size = ops.shape(logits)[1]
        # A finished beam has one continuation, which is free, so it takes just one of the places.
        frozen = ops.where(device_indices(vocabulary_size) == 0, 0.0, -math.inf)
        gains = log_probabilities(logits, settings.get(TOTALS))
        gains = ops.where(progress.finished[:, None], frozen, gains)  # [R, V]
        lengths = ops.where(progress.finished, progress.lengths, progress.lengths + 1)
        lengths = ops.cast(ops.maximum(lengths, 1), "float32")
        penalty = settings["length_penalty"]  # A server may have one for each row.
        penalty = for_each_beam(penalty, self.beam_size) if len(penalty.shape) else penalty
        penalties = ops.power(lengths, penalty)
        ranks = (progress.scores[:, None] + gains) / penalties[:, None]
        ranks = ops.reshape(ranks, (-1, self.beam_size * vocabulary_size))  # [B, K * V]
        best = ops.cast(ops.top_k(ranks, self.beam_size)[1], "int32")  # [B, K], best first
        first_rows = ops.arange(ops.shape(best)[0], dtype="int32")[:, None] * self.beam_size
        tokens, parents = best % vocabulary_size, first_rows + best // vocabulary_size
        return Choice(ops.reshape(tokens, (-1,)), ops.reshape(parents, (-1,)))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        # Left out by default, since a user's subclass may not take them.
        config |= {} if self.finished == "compete" else {"finished": self.finished}
        return config | ({"early_stopping": self.early_stopping} if self.early_stopping else {})


def log_probabilities(logits: Tensor, totals: Tensor | None) -> Tensor:
    """`[R,V]`, never NaN. With `totals` `[R]`, what rules took away is not renormalized."""
    found = ops.log_softmax(logits) if totals is None else logits - totals[:, None]
    return ops.where(logits == -math.inf, logits, found)
