"""Metrics over the tokens that count, and no others."""

from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support.configured import register
from keras_attention.support.keras_masks import with_mask

_KNOWN_PACKAGES = ("keras.", "keras_attention.")


class LossPerToken(keras.Metric):
    """The loss that is reported, in which each batch weighs by its tokens and not by its rows.

    Only Keras's `tracker` sees the whole loss, with what a subclass's `compute_loss` or
    `train_step` adds. So the result is Keras's, with our part of it averaged the other way.
    """

    def __init__(self, tracker: keras.Metric) -> None:
        super().__init__(name="loss")
        self.tracker = tracker
        self.by_rows, self.by_tokens = (
            keras.metrics.Mean("by_rows"),
            keras.metrics.Mean("by_tokens"),
        )

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        self.tracker.update_state(*args, **kwargs)

    def note_batch(self, loss: Tensor, row_count: Tensor, token_count: Tensor) -> None:
        self.by_rows.update_state(loss, row_count)
        self.by_tokens.update_state(loss, token_count)

    def result(self) -> Tensor:
        return self.tracker.result() - self.by_rows.result() + self.by_tokens.result()


@register
def token_accuracy(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Whether the likeliest token is the label, which is a token or a distribution over them."""
    y_true, y_pred = ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred)
    if len(y_true.shape) == len(y_pred.shape) and y_true.shape[-1] != 1:
        y_true = backend.argmax(y_true)
    elif len(y_true.shape) == len(y_pred.shape):
        y_true = ops.squeeze(y_true, -1)
    likeliest = backend.argmax(y_pred)
    return ops.cast(ops.equal(ops.cast(y_true, likeliest.dtype), likeliest), keras.config.floatx())


class _MeanOfTokenAccuracy(keras.metrics.MeanMetricWrapper):
    def __init__(self, fn: Any, **kwargs: Any) -> None:
        super().__init__(token_accuracy, **kwargs)


@register
class TokenAccuracy(keras.metrics.SparseCategoricalAccuracy, _MeanOfTokenAccuracy):
    """Keras's metric, which callbacks know to maximize, with `token_accuracy` as its function.

    Keras's own function sends all logits to the host, on TensorFlow without XLA.
    """


def is_users_own(metric: object) -> bool:
    """Whether `metric` is of a class whose treatment of tokens and weights we cannot know."""
    if not isinstance(metric, keras.Metric):
        return False  # A name or a function, which Keras wraps.
    is_mean = isinstance(metric, keras.metrics.MeanMetricWrapper)
    return not (is_mean or type(metric).update_state.__module__.startswith(_KNOWN_PACKAGES))


def update(
    metric: keras.Metric,
    y: Tensor,
    y_pred: Tensor,
    counted: Tensor,
    weight: Tensor | None,
    is_weighted: bool,
) -> None:
    """Add a batch to `metric`. `counted` is `[B,L]`, and so is `weight` in its first two axes."""
    weight = weight if is_weighted else None
    counted = ops.cast(counted, "float32")
    is_own = is_users_own(metric)
    if is_own or isinstance(metric, keras.metrics.MeanMetricWrapper):
        if is_own and is_weighted:
            weight = _token_weights(counted, weight)
        if not is_own and len(y.shape) == 3 and y.shape[-1] == y_pred.shape[-1] != 1:
            y, y_pred = (_harmless_padding(x, counted) for x in (y, y_pred))
        # A mean weighs by the Keras mask and averages each row, so that a token would count for
        # less in a batch that is padded longer. The length as its weight undoes that.
        y_pred = with_mask(y_pred, counted * ops.cast(ops.shape(counted)[1], "float32"))
        metric.update_state(y, y_pred, sample_weight=weight)
        return

    # Keras's other metrics read no mask, and some take only matrices. Make each token a sample.
    y, y_pred = _by_token(y), _by_token(y_pred)
    weight = _by_token(_token_weights(counted, weight))
    if isinstance(metric, keras.metrics.FBetaScore):
        weight = ops.reshape(weight, (-1,))
    elif isinstance(metric, keras.metrics.IoU | keras.metrics.MeanIoU) and metric.sparse_y_true:
        weight = ops.broadcast_to(weight, ops.shape(y))
    metric.update_state(y, y_pred, sample_weight=weight)


def _harmless_padding(x: Tensor, counted: Tensor) -> Tensor:
    """Of a constant row, a correlation is NaN, which a weight of 0 would not remove."""
    one_hot = ops.arange(ops.shape(x)[-1]) < 1
    return ops.where(counted[..., None] > 0, x, ops.cast(one_hot, x.dtype))


def _token_weights(counted: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return counted
    return (counted if len(weight.shape) == 2 else counted[..., None]) * ops.cast(weight, "float32")


def _by_token(x: Tensor) -> Tensor:
    """`[B,L]` or `[B,L,C]` as `[B*L,1]` or `[B*L,C]`."""
    return ops.reshape(x, (-1, 1 if len(x.shape) == 2 else ops.shape(x)[-1]))
