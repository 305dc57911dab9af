"""Recording each row's tokens, and when it ends. Shapes are named as in `strategy`."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.decoding.plan import Plan
from keras_attention.decoding.strategy import Progress
from keras_attention.support.tensors import indices


def empty(is_open: Tensor, plan: Plan) -> Progress:
    """Rows without tokens. Those that are not open `[R]` hold no sequence at all."""
    return Progress(
        index=ops.zeros((), "int32"),
        tokens=ops.full((ops.shape(is_open)[0], plan.max_new_tokens), plan.pad_token, "int32"),
        lengths=ops.zeros_like(is_open, "int32"),
        scores=ops.cast(ops.where(is_open, 0.0, -math.inf), "float32"),
        finished=ops.logical_not(is_open),
    )


def append(
    progress: Progress, tokens: Tensor, gains: Tensor, limits: Tensor, plan: Plan
) -> Progress:
    """Add one token, and its log-probability, to each row that has not finished."""
    is_open, count = ops.logical_not(progress.finished), progress.index + 1
    scores = ops.where(is_open, progress.scores + gains, progress.scores)
    # A select, since `slice_update` would put an XLA op in a TensorFlow graph.
    is_written = ops.logical_and(is_open[:, None], indices(plan.max_new_tokens) == progress.index)
    written = ops.where(is_written, tokens[:, None], progress.tokens)

    finished = progress.finished | (scores == -math.inf) | (count >= limits)
    for stop_token in plan.stop_tokens:
        finished = finished | (tokens == stop_token)
    for sequence in plan.stop_sequences:
        columns = ops.maximum(count - len(sequence) + indices(len(sequence)), 0)
        is_equal = ops.take(written, columns, axis=1) == ops.convert_to_tensor(sequence, "int32")
        finished = finished | (ops.all(is_equal, axis=1) & (count >= len(sequence)))
    return Progress(count, written, progress.lengths + ops.cast(is_open, "int32"), scores, finished)


def of_rows(progress: Progress, rows: Tensor) -> Progress:
    return Progress(progress.index, *take_rows(tuple(progress[1:]), rows))


def take_rows(nest: Any, rows: Tensor) -> Any:
    return map_tensors(lambda leaf: ops.take(leaf, rows, axis=0), nest)


def for_each_beam(nest: Any, beam_size: int) -> Any:
    """Each tensor's rows `[B, ...]` as `[R, ...]`."""

    def repeated(x: Tensor) -> Tensor:
        return ops.take(x, indices(ops.shape(x)[0] * beam_size) // beam_size, axis=0)

    return nest if beam_size == 1 else map_tensors(repeated, nest)


def map_tensors(function: Callable[[Any], Tensor], nest: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else function(leaf), nest)
