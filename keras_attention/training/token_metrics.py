"""Metrics over the tokens that count, and no others."""

import dis
import inspect
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support.configured import register
from keras_attention.support.keras_masks import with_mask
from keras_attention.support.public_paths import is_from_this_package
from keras_attention.training import metric_inputs


class LossPerToken(keras.Metric):
    """The loss that is reported, in which each batch weighs by its tokens and not by its rows.

    Only Keras's `tracker` sees the whole loss, with what a subclass's `compute_loss` or
    `train_step` adds. So the result is Keras's, with our part of it averaged the other way.
    """

    def __init__(self, tracker: keras.Metric) -> None:
        super().__init__(name="loss")
        self.tracker = tracker
        self.by_rows = keras.metrics.Mean("by_rows")
        self.by_tokens = keras.metrics.Mean("by_tokens")
        self.latest_rows = self.add_variable((), "zeros", name="latest_rows")

    def update_state(self, values: Tensor, sample_weight: Tensor | None = None) -> None:
        """For a `train_step` of one's own. It weighs the batch as Keras's step does."""
        given = ops.cast(1 if sample_weight is None else sample_weight, self.dtype)
        is_noted = self.by_rows.count.value > 0
        rows = backend.read_variable(self.latest_rows)
        self.tracker.update_state(values, ops.where(is_noted, rows, given))

    def note_batch(self, loss: Tensor, row_count: Tensor, token_count: Tensor) -> None:
        self.latest_rows.assign(ops.cast(row_count, self.dtype))
        self.by_rows.update_state(loss, row_count)
        self.by_tokens.update_state(loss, token_count)

    def result(self) -> Tensor:
        added = self.tracker.result() - self.by_rows.result()
        return ops.where(ops.greater(self.tracker.count, 0), added, 0) + self.by_tokens.result()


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


def _is_users_own(metric: object) -> bool:
    """Whether `metric` has an `update_state` whose treatment of tokens we cannot know."""
    if not isinstance(metric, keras.Metric):
        return False  # A name or a function, which Keras wraps.
    update = type(metric).update_state
    return not (update.__module__.startswith("keras.") or is_from_this_package(update))


def _ignores_weights(metric: keras.Metric) -> bool:
    """Whether the code of `update_state` surely never reads a `sample_weight`."""
    code = getattr(inspect.unwrap(type(metric).update_state), "__code__", None)
    if code is None:
        return False
    takers = code.co_varnames[3 : code.co_argcount + code.co_kwonlyargcount]
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) and not takers:
        return False
    reads = (x.argval for x in dis.get_instructions(code) if "LOAD" in x.opname)
    return set(takers).isdisjoint(x for x in keras.tree.flatten([*reads]) if isinstance(x, str))


class Updater:
    """Updates one compiled metric with the tokens that count, in the form that it reads."""

    def __init__(self, given: Any, is_weighted: bool) -> None:
        self.given, self.is_weighted, self.is_own = given, is_weighted, _is_users_own(given)
        self.is_accuracy = given is token_accuracy or type(given) is TokenAccuracy
        self.ignores_weights = self.is_own and _ignores_weights(given)

    def __call__(
        self,
        metric: keras.Metric,
        y: Tensor,
        y_pred: Tensor,
        counted: Tensor | None,
        weight: Tensor | None,
        problem: str | None,
    ) -> None:
        """`counted` is `[B,L]` or `[B]`. With a `problem`, `y_pred` holds logits of that kind."""
        weight = weight if self.is_weighted else None
        if problem is not None and not self.is_own:
            y, y_pred = metric_inputs.from_logits(metric, self.given, y, y_pred, problem)
            if counted is None and weight is not None:  # Keras would lay it along the classes.
                counted = ops.ones(ops.shape(y_pred)[: len(weight.shape)], "bool")
        if counted is None:
            metric.update_state(y, y_pred, sample_weight=weight)
            return
        if self.ignores_weights:
            raise ValueError(
                f"{type(metric).__name__}.update_state never reads sample_weight, so it would "
                "count padding. Weigh its values by sample_weight, which is 0 where a label does "
                "not count."
            )
        counted = ops.cast(counted, "float32")
        if self.is_own:
            _update_own(metric, y, y_pred, _token_weights(counted, weight))
        elif isinstance(metric, keras.metrics.MeanMetricWrapper):
            _update_mean(metric, y, y_pred, counted, weight)
        else:
            _update_by_token(metric, y, y_pred, counted, weight)


def _length(x: Tensor) -> Tensor:
    return ops.cast(ops.shape(x)[1] if len(x.shape) > 1 else 1, "float32")


def _update_own(metric: keras.Metric, y: Tensor, y_pred: Tensor, weight: Tensor) -> None:
    if not isinstance(metric, keras.metrics.Mean):
        metric.update_state(y, y_pred, sample_weight=weight)
        return
    # Given a value and a weight for each token, a `Mean` adds both divided by the padded length.
    # Take the batch's sums alone, and undo that if its count shows that it did so.
    sums = metric.total, metric.count
    before = [ops.copy(backend.read_variable(x)) for x in sums]
    for x in sums:
        x.assign(ops.zeros((), x.dtype))
    metric.update_state(y, y_pred, sample_weight=weight)
    whole, length = ops.sum(weight), _length(weight)
    is_divided = ops.abs(ops.cast(metric.count, "float32") * length - whole) <= 1e-4 * whole
    for x, old in zip(sums, before, strict=True):
        x.assign(old + ops.multiply(x, ops.cast(ops.where(is_divided, length, 1.0), x.dtype)))


def _update_mean(
    metric: keras.Metric, y: Tensor, y_pred: Tensor, counted: Tensor, weight: Tensor | None
) -> None:
    if len(y.shape) == len(y_pred.shape) == 3 and y.shape[-1] == y_pred.shape[-1] != 1:
        y, y_pred = (_harmless_padding(x, counted) for x in (y, y_pred))
    # A mean weighs by the Keras mask and averages each row, so that a token would count for less
    # in a batch that is padded longer. The length as its weight undoes that.
    y_pred = with_mask(y_pred, counted * _length(counted))
    metric.update_state(y, y_pred, sample_weight=weight)


def _update_by_token(
    metric: keras.Metric, y: Tensor, y_pred: Tensor, counted: Tensor, weight: Tensor | None
) -> None:
    """Keras's other metrics read no mask, and some take only matrices. Make each token a sample."""
    y, y_pred, weight = (
        ops.reshape(x, (-1, 1 if len(x.shape) == len(counted.shape) else ops.shape(x)[-1]))
        for x in (y, y_pred, _token_weights(counted, weight))
    )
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
    is_alike = len(weight.shape) == len(counted.shape)
    return (counted if is_alike else counted[..., None]) * ops.cast(weight, "float32")
