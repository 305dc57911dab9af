"""Beam search in which a finished sequence gives up its place, as in transformers.

Each row has K running beams and, apart from them, its K best finished sequences.
"""

import math

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.decoding.plan import Plan
from keras_attention.decoding.progress import append, for_each_beam, of_rows
from keras_attention.decoding.strategy import Choice, Progress
from keras_attention.support.tensors import fill, indices


def advance(
    running: Progress, aside: Progress, gains: Tensor, limits: Tensor, penalty: Tensor, plan: Plan
) -> tuple[Progress, Progress, Choice]:
    """One step. `gains` `[R,V]` are log-probabilities; `limits` and `penalty` are `[B]`."""
    beam_size, batch, size = plan.strategy.beam_size, ops.shape(limits)[0], ops.shape(gains)[1]
    # So many that K are left even if every beam's likeliest tokens all end it.
    count = beam_size * max(2, 1 + len(plan.stop_tokens) + len(plan.stop_sequences))
    count = min(count, beam_size * size) if isinstance(size, int) else count

    def best(ranks: Tensor, wanted: int, width: Tensor) -> Tensor:
        """The indices in the flat `ranks` of the best in each run of `width`, best first."""
        columns = ops.cast(ops.top_k(ops.reshape(ranks, (batch, width)), wanted)[1], "int32")
        return ops.reshape(columns + indices(batch)[:, None] * width, (-1,))

    def ranks_of(progress: Progress, width: int) -> Tensor:
        lengths = ops.reshape(ops.cast(ops.maximum(progress.lengths, 1), "float32"), (batch, width))
        return ops.reshape(progress.scores, (batch, width)) / ops.power(lengths, penalty[:, None])

    cells = best(running.scores[:, None] + gains, count, beam_size * size)
    tokens, parents = cells % size, cells // size
    chosen = ops.take(ops.reshape(gains, (-1,)), cells)
    grown = append(of_rows(running, parents), tokens, chosen, for_each_beam(limits, count), plan)

    # Only a candidate that would have had a place among the beams is set aside.
    has_place = indices(batch * count) % count < beam_size
    ended = grown._replace(scores=fill(grown.finished & has_place, grown.scores, -math.inf))
    both = _side_by_side(aside, ended, batch)
    width = beam_size + count
    aside = of_rows(both, best(ranks_of(both, width), beam_size, width))

    unfinished = grown._replace(scores=fill(~grown.finished, grown.scores, -math.inf))
    kept = best(unfinished.scores, beam_size, count)
    running = of_rows(unfinished, kept)
    # A row ends once its best beam, at its present length, ranks no higher than all set aside.
    best_running, worst_aside = (ranks_of(x, beam_size) for x in (running, aside))
    best_running, worst_aside = best_running[:, 0], worst_aside[:, -1]  # -inf until K are set aside
    if (early_stopping := getattr(plan.strategy, "early_stopping", False)) == "never":
        longest = ops.power(ops.cast(ops.maximum(limits, 1), "float32"), penalty)
        best_score = ops.reshape(running.scores, (batch, beam_size))[:, 0]
        best_running = ops.where(penalty > 0, best_score / longest, best_running)
    elif early_stopping:
        best_running = ops.where(worst_aside > -math.inf, -math.inf, best_running)
    is_open = for_each_beam(best_running > worst_aside, beam_size) & ~running.finished
    running = running._replace(scores=fill(is_open, running.scores, -math.inf), finished=~is_open)
    return running, aside, Choice(ops.take(tokens, kept), ops.take(parents, kept))


def _side_by_side(first: Progress, second: Progress, batch: Tensor) -> Progress:
    """For each row of the batch, its sequences of `first` and then those of `second`."""

    def joined(*fields: Tensor) -> Tensor:
        rest = tuple(fields[0].shape[1:])
        by_row = [ops.reshape(x, (batch, -1, *rest)) for x in fields]
        return ops.reshape(ops.concatenate(by_row, axis=1), (-1, *rest))

    return Progress(second.index, *map(joined, first[1:], second[1:]))
