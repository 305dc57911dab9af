"""`attend()`: the one attention function, and its choice of path."""

import dataclasses
from typing import Any

import keras
from keras import ops

from keras_attention.core import backend, checks, dense, fused, tiled
from keras_attention.core.mask_analysis import (
    layout_of,
    reads_positions,
    tokens_in_use,
    window_width,
)
from keras_attention.core.masks import Mask, Pairs, as_mask
from keras_attention.core.problem import Problem
from keras_attention.core.scores import Dot, Score
from keras_attention.core.tensors import both, zero_rows
from keras_attention.core.types import Tensor

IMPLEMENTATIONS = ("auto", "dense", "tiled")

# Measured with `python -m benchmarks.attention --only crossover`.
TILE_SIZE = 256
DENSE_PAIRS = 512 * 512  # Up to this many numbers for each head, all scores at once are faster.
DENSE_SIDE = 64  # With so few queries or keys, all scores at once take linear memory anyway.


@backend.untransformed
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask | Tensor | None = None,
    bias: Tensor | None = None,
    score: Score | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    implementation: str = "auto",
) -> Tensor:
    """`softmax(score(query, key) + bias) @ value` over the keys that `mask` allows, for each head.

    A masked key has a weight of exactly 0, and a query without keys gets zeros. Scores and softmax
    are computed in at least float32.

    Args:
        query: `[B,F,N,H]`.
        key: `[B,T,K,H]`. K divides N, and each run of N/K query heads shares one key head.
        value: `[B,T,K,V]`.
        mask: one of `ka.masks`, or a tensor `[B,F,T]` or `[B,N,F,T]` in which any axis may be 1.
            True or 1 means attend.
        bias: added to the scores; shaped like a mask tensor. -inf hides a key as a mask does.
        score: one of `ka.scores`; by default the scaled dot product.
        dropout: the share of weights to drop. Pass 0 outside training.
        seed: for dropout: a `keras.random.SeedGenerator`, or an integer for a fixed mask.
        implementation: `"dense"` builds all scores at once, `"tiled"` takes linear memory, and
            `"auto"` picks one of them or the backend's fused kernel.

    Returns:
        The context, `[B,F,N,V]`, in the dtype of the inputs.

    Example:
        >>> query = np.ones((2, 5, 4, 8), "float32")
        >>> key = value = np.ones((2, 7, 2, 8), "float32")
        >>> tuple(ka.attend(query, key, value, mask=ka.masks.Causal()).shape)
        (2, 5, 4, 8)
    """
    query, key, value = _checked_inputs(query, key, value)
    sizes = query.shape[0], query.shape[2], query.shape[1], key.shape[1]
    if mask is not None:
        mask = as_mask(mask)
        mask.check(sizes)
    if bias is not None:
        bias = checks.bias("bias", bias, sizes, "bias[:, None]")
    queries, keys = tokens_in_use(mask)
    problem = Problem(
        zero_rows(query, queries),
        zero_rows(key, keys),
        zero_rows(value, keys),
        layout_of(mask, ops.shape(query)[1], ops.shape(key)[1]),
        mask=mask,
        bias=bias,
        score=checked_score(score),
        dropout=checks.probability("dropout", dropout),
        seed=seed,
    )
    return solve(problem, checks.choice("implementation", implementation, *IMPLEMENTATIONS))


def checked_score(score: Any) -> Score:
    if not (score is None or isinstance(score, Score)):
        raise ValueError(f"score must be an object from ka.scores. Received {score!r}.")
    return Dot() if score is None else score


def _checked_inputs(*inputs: Tensor) -> list[Tensor]:
    if any(isinstance(x, keras.KerasTensor) for x in inputs):
        raise ValueError(
            "attend() takes real tensors, but received a symbolic KerasTensor. In a functional "
            "model, call it inside a layer, or use ka.MultiHeadAttention."
        )
    query, key, value = (ops.convert_to_tensor(x) for x in inputs)
    checks.shape("query", query, "B, F, N, H", (None,) * 4)
    checks.shape("key", key, "B, T, K, H", (query.shape[0], None, None, query.shape[3]))
    checks.shape("value", value, "B, T, K, V", (*key.shape[:3], None))
    shapes = f"Received query.shape={tuple(query.shape)}, key.shape={tuple(key.shape)}."
    if not all((*query.shape[2:], *key.shape[2:], *value.shape[2:])):
        raise ValueError(f"Head counts and sizes must be known and above 0. {shapes}")
    if query.shape[2] % key.shape[2]:
        raise ValueError(f"The key's head count K must divide the query's, N. {shapes}")
    dtypes = [checks.dtype_of(x) for x in (query, key, value)]
    if not all("float" in dtype for dtype in dtypes):
        raise ValueError(f"query, key and value must be floats. Received dtypes {dtypes}.")
    dtype = "float64" if "float64" in dtypes else keras.backend.result_type(*dtypes)
    return [ops.cast(x, dtype) for x in (query, key, value)]


def _with_bias_as_mask(problem: Problem) -> Problem:
    """Make -inf in the bias a mask, so that a row of it gives zeros rather than NaN."""
    if problem.bias is None:
        return problem
    bias = ops.cast(problem.bias, problem.dtype)
    mask = both(problem.mask, Pairs(ops.not_equal(bias, float("-inf"))))
    return dataclasses.replace(problem, bias=bias, mask=mask)


def _is_long(problem: Problem, width: int, limit: int) -> bool:
    """Whether all scores at once would be slower than tiles, or might not fit in memory."""
    source_length, target_length = problem.static_lengths
    known = [length for length in (source_length, target_length) if length is not None]
    if any(length <= max(DENSE_SIDE // width, 1) for length in known):
        return False
    return len(known) < 2 or known[0] * known[1] * width > limit


def _tile_shape(mask: Mask | None, width: int) -> tuple[int, int]:
    # Full tiles would lie half outside a narrow window.
    side = TILE_SIZE // 2 if window_width(mask) <= TILE_SIZE + 1 else TILE_SIZE
    rows = max(int(TILE_SIZE / width**0.5), 1)  # A wide score gets fewer pairs in a tile.
    return min(rows, side), min(2 * rows, side)


def solve(problem: Problem, implementation: str = "auto") -> Tensor:
    """The context `[B,F,N,V]` of a checked problem."""
    problem = _with_bias_as_mask(problem)
    width = problem.score.width(problem.query.shape[-1])
    if not all(isinstance(length, int | None) for length in problem.static_lengths):
        # JAX's symbolic sizes, in shape inference and export, cannot be compared with a limit.
        return dense.context(problem)
    if implementation == "auto":
        context = fused.context(problem, _is_long(problem, width, DENSE_PAIRS))
        if context is not None:
            return context
        # Under a pattern or documents some tiles are skipped, so that tiles win sooner.
        limit = DENSE_PAIRS // 2 if reads_positions(problem.mask) else DENSE_PAIRS
        implementation = "tiled" if _is_long(problem, width, limit) else "dense"
    if implementation == "dense" or 0 in (problem.query.shape[0], *problem.static_lengths):
        return dense.context(problem)
    return tiled.context(problem, *_tile_shape(problem.mask, width))


def solve_weights(problem: Problem) -> Tensor:
    """The weights `[B,N,F,T]` of a checked problem."""
    return dense.weights(_with_bias_as_mask(problem))
