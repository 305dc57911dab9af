"""The losses that `compile` picks or refuses, and the metrics of the tasks."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.keras_masks import with_mask
from keras_attention.support.overrides import is_overridden
from keras_attention.support.tensors import fill, indices, widen, zero_rows

__all__ = ["TokenCrossentropy"]

_CROSS_ENTROPIES = {
    keras.losses.SparseCategoricalCrossentropy: keras.losses.sparse_categorical_crossentropy,
    keras.losses.CategoricalCrossentropy: keras.losses.categorical_crossentropy,
}
_BINARY = {keras.losses.BinaryCrossentropy: keras.losses.binary_crossentropy}
_SHARPNESS = 20.0  # Cosines lie in ±1, which is too narrow for a softmax to be sure.


@register
class TokenCrossentropy(keras.Loss):
    """Cross-entropy of logits `[B,L,V]` and integer labels `[B,L]`. Negative labels do not count.

    It is the default of the models that predict the next token. Their `fit` and `evaluate` then
    compute the logits in chunks, only at the positions that count, and never hold them all.

    Args:
        label_smoothing: the share of each label that is spread evenly over all V tokens.
        reduction, name, dtype: as for any Keras loss.

    Example:
        >>> loss = ka.losses.TokenCrossentropy(label_smoothing=0.1)
        >>> round(float(loss(np.array([[3, -100]]), np.zeros((1, 2, 4), "float32"))), 3)
        1.386
    """

    def __init__(
        self,
        label_smoothing: float = 0.0,
        *,
        reduction: str | None = "sum_over_batch_size",
        name: str = "token_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.label_smoothing = checks.probability("label_smoothing", label_smoothing)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if len(y_true.shape) == len(y_pred.shape) and y_true.shape[-1] == 1:
            y_true = ops.squeeze(y_true, -1)
        checks.shape("y_true", y_true, "B, L", tuple(y_pred.shape[:-1]))
        counted = y_true >= 0
        y_true = fill(counted, y_true)
        each = ops.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)
        if smoothing := self.label_smoothing:
            uniform = ops.logsumexp(y_pred, axis=-1) - ops.mean(y_pred, axis=-1)
            each = (1 - smoothing) * each + smoothing * uniform
        # JAX gives a label outside the vocabulary a loss of 0.
        each = fill(y_true < ops.cast(ops.shape(y_pred)[-1], y_true.dtype), each, float("nan"))
        return with_mask(fill(counted, each), counted)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "label_smoothing": self.label_smoothing}


def check_takes_logits(model: keras.Model, loss: Any, binary_too: bool = False) -> None:
    found = keras.losses.get(loss) if isinstance(loss, str) else loss
    for kind, function in (_CROSS_ENTROPIES | (_BINARY if binary_too else {})).items():
        if found is function or (isinstance(found, kind) and not found.get_config()["from_logits"]):
            raise ValueError(
                f"{type(model).__name__} gives logits, but this loss takes probabilities. Leave "
                f"loss out, or construct it with from_logits=True. Received loss={loss!r}."
            )


def may_reduce_tokens(compiled: Any, y: Tensor, y_pred: Tensor) -> bool:
    """Whether a loss may reduce over the tokens itself, so that Keras cannot mask its values."""
    loss = keras.tree.flatten(compiled)[0]
    if isinstance(loss, str):
        return loss.lower() in ("dice", "tversky")
    if isinstance(loss, keras.Loss) and is_overridden(loss, keras.Loss, "__call__"):
        return True
    if keras.tree.is_nested(y) or y_pred.shape[-1] == 1:  # Keras reshapes these for the loss.
        return True
    y_pred = widen(y_pred)
    values = getattr(loss, "call", loss)(ops.cast(y, checks.dtype_of(y_pred)), y_pred)
    return len(ops.convert_to_tensor(values).shape) < 2


def ignores_padding(
    loss_of: Callable[[Tensor], Tensor], loss: Tensor, y_pred: Tensor, counted: Tensor
) -> Tensor:
    """Whether `loss` stays the same when the outputs change where they do not count."""
    ramp = ops.cast(indices(ops.shape(y_pred)[-1]) % 17 + 1, checks.dtype_of(y_pred))
    other = loss_of(ops.stop_gradient(y_pred + zero_rows(ops.ones_like(y_pred) * ramp, ~counted)))
    holds = ops.all(counted) | ~ops.any(ops.abs(other - loss) > 1e-4 * ops.abs(loss))
    backend.check(
        holds,
        "The loss reduces over the tokens itself, and so counts padding. Return a value for each "
        "token, [B, L], or leave out the tokens that do not count, whose labels arrive as 0.",
    )
    return holds


@register
def exact_match(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """`[B,2]`: whether both ends of a row's span are right, once for each end."""
    likeliest = backend.argmax(y_pred)
    is_right = ops.equal(ops.cast(ops.reshape(y_true, (-1, 2)), likeliest.dtype), likeliest)
    return ops.cast(is_right & ops.flip(is_right, axis=1), keras.config.floatx())


def directions(x: Tensor) -> Tensor:
    """The rows of `x` at length 1. A row of zeros stays so, with a finite gradient."""
    return x * ops.rsqrt(ops.maximum(ops.sum(x * x, axis=-1, keepdims=True), 1e-24))


def partners(groups: Tensor) -> Tensor:
    """`[B,B]`: which other rows are of each row's group."""
    rows = indices(ops.shape(groups)[0])
    return ops.equal(groups[:, None], groups) & ops.not_equal(rows[:, None], rows)


def _neighbours(groups: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits `[B,B]` of each row's choice of another, the right choices, and who has any.

    Embeddings `[B,K,D]` are those of pairs: each row's first chooses among the others of all rows.
    """
    if len(embeddings.shape) == 3:
        anchors, *others = ops.unstack(directions(widen(embeddings)), axis=1)
        logits = _SHARPNESS * backend.matmul(anchors, ops.concatenate(others), transpose_b=True)
        rows, columns = (indices(size) for size in ops.shape(logits))
        is_partner = ops.cast(ops.equal(rows[:, None], columns), logits.dtype)
        return logits, is_partner, ops.ones_like(logits[:, 0])
    groups = ops.convert_to_tensor(groups)
    groups = groups[:, 0] if len(groups.shape) == 2 and groups.shape[1] == 1 else groups
    checks.shape("y", groups, "B", (embeddings.shape[0],))
    x, rows = directions(widen(embeddings)), indices(ops.shape(embeddings)[0])
    is_other = ops.not_equal(rows[:, None], rows)
    is_partner = ops.cast(partners(groups), x.dtype)
    logits = fill(is_other, _SHARPNESS * backend.matmul(x, x, transpose_b=True), -1e9)
    return logits, is_partner, ops.max(is_partner, axis=1)


@register
def contrastive_loss(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Cross-entropy of finding the rows of one's group in the batch (arxiv.org/abs/2004.11362)."""
    logits, is_partner, has_partner = _neighbours(y_true, y_pred)
    surprise = ops.logsumexp(logits, axis=1, keepdims=True) - logits
    each = ops.sum(surprise * is_partner, axis=1) / ops.maximum(ops.sum(is_partner, axis=1), 1)
    return each / ops.maximum(ops.mean(has_partner), 1e-9)  # The mean is over those that count.


@register
class NeighbourAccuracy(keras.metrics.Mean):
    """How often a row's nearest neighbour is of its group, among the rows that have a partner."""

    def __init__(self, name: str = "neighbour_accuracy", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        logits, is_partner, weight = _neighbours(y_true, y_pred)
        nearest = ops.expand_dims(backend.argmax(logits), 1)
        if sample_weight is not None:
            weight = weight * ops.cast(sample_weight, weight.dtype)
        super().update_state(ops.take_along_axis(is_partner, nearest, axis=1)[:, 0], weight)
