"""`attend()`: the one attention function."""

import dataclasses
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core import arguments
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks import Mask, as_mask
from keras_attention.core.paths import dense
from keras_attention.core.paths.choose import IMPLEMENTATIONS, choose, tuned
from keras_attention.core.recording import note_path
from keras_attention.core.scope import Scope
from keras_attention.core.scores import Dot, Score
from keras_attention.support import checks
from keras_attention.support.tensors import for_batch, zero_rows


@backend.untransformed
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask | Tensor | None = None,
    bias: Tensor | None = None,
    score: Score | None = None,
    sink: Tensor | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    implementation: str = "auto",
) -> Tensor:
    """`softmax(score(query, key) + bias) @ value` over the keys that `mask` allows, for each head.

    A masked key has a weight of exactly 0, and a query without keys gets zeros. Scores and softmax
    are computed in at least float32.

    Args:
        query: `[B,F,N,H]`, or `[1,F,N,H]` for the same queries in every row.
        key: `[B,T,K,H]`. K divides N, and each run of N/K query heads shares one key head.
        value: `[B,T,K,V]`.
        mask: one of `ka.masks`, or a tensor `[B,F,T]` or `[B,N,F,T]` in which any axis may be 1.
            True or 1 means attend.
        bias: added to the scores; shaped like a mask tensor. -inf hides a key as a mask does.
        score: one of `ka.scores`; by default the scaled dot product.
        sink: `[N]`, a logit for each head that takes weight and gives no value.
        dropout: the share of weights to drop. Pass 0 outside training.
        seed: for dropout: a `keras.random.SeedGenerator`, or an integer for a fixed mask.
        implementation: `"dense"` builds all scores at once, `"tiled"` takes linear memory,
            `"strips"` suits GPUs and TPUs, and `"auto"` picks one of them or a vendor's kernel.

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
    bias = arguments.checked_bias("bias", bias, sizes)
    if sink is not None:
        sink = ops.convert_to_tensor(sink)
        checks.shape("sink", sink, "N", sizes[1:2])
    scope = Scope(ops.shape(query)[1], ops.shape(key)[1], mask, bias=bias)
    queries, keys = scope.tokens_in_use
    heads = zero_rows(query, queries), zero_rows(key, keys), zero_rows(value, keys)
    score, dropout = checked_score(score), checks.probability("dropout", dropout)
    call = AttentionCall(*heads, scope, score=score, dropout=dropout, seed=seed, sink=sink)
    return context_of(call, checks.choice("implementation", implementation, *IMPLEMENTATIONS))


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
    query = for_batch(query, key)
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


def context_of(call: AttentionCall, implementation: str = "auto") -> Tensor:
    """The context `[B,F,N,V]`, by the path that suits the call."""
    call = _prepared(call)
    chosen = choose(call, implementation)
    note_path(chosen.name, chosen.reason)
    return chosen.path.context(call)


def weights_of(call: AttentionCall) -> Tensor:
    """The weights `[B,N,F,T]`."""
    return dense.weights(_prepared(call))


def _prepared(call: AttentionCall) -> AttentionCall:
    return tuned(dataclasses.replace(call, scope=call.scope.with_bias_as_mask(call.dtype)))
