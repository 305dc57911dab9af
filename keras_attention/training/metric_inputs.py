"""Logits and labels in the form that each of Keras's metrics reads."""

from typing import Any

import keras
from keras import metrics, ops

from keras_attention import backend
from keras_attention.backend.types import Tensor

# These cut each probability at thresholds, into a yes or a no.
_THRESHOLDED = (
    metrics.AUC,
    metrics.BinaryAccuracy,
    metrics.BinaryIoU,
    metrics.FalseNegatives,
    metrics.FalsePositives,
    metrics.Precision,
    metrics.PrecisionAtRecall,
    metrics.Recall,
    metrics.RecallAtPrecision,
    metrics.SensitivityAtSpecificity,
    metrics.SpecificityAtSensitivity,
    metrics.TrueNegatives,
    metrics.TruePositives,
)
_OF_DISTRIBUTIONS = (
    metrics.BinaryCrossentropy,
    metrics.CategoricalCrossentropy,
    metrics.KLDivergence,
)
_OF_RANKS = metrics.CategoricalAccuracy, metrics.TopKCategoricalAccuracy
_OF_SPARSE_RANKS = metrics.SparseCategoricalAccuracy, metrics.SparseTopKCategoricalAccuracy
# A function reads what its class does by default.
_CLASSES = {
    metrics.binary_accuracy: metrics.BinaryAccuracy,
    metrics.binary_crossentropy: metrics.BinaryCrossentropy,
    metrics.binary_focal_crossentropy: metrics.BinaryCrossentropy,
    metrics.categorical_crossentropy: metrics.CategoricalCrossentropy,
    metrics.categorical_focal_crossentropy: metrics.CategoricalCrossentropy,
    metrics.kl_divergence: metrics.KLDivergence,
    metrics.sparse_categorical_crossentropy: metrics.SparseCategoricalCrossentropy,
}


def from_logits(
    metric: keras.Metric, given: Any, y: Tensor, logits: Tensor, problem: str
) -> tuple[Tensor, Tensor]:
    """The labels and predictions for `metric`, which `compile` was `given` in some form."""
    kind = _kind(metric, given)
    is_function = kind is not type(metric)
    is_single = problem == "single_label"
    squash = backend.softmax if is_single else ops.sigmoid

    if issubclass(kind, _THRESHOLDED):
        config = {} if is_function else metric.get_config()
        y, scores = _per_class(y, logits), squash(logits)
        if _reads_log_odds(config):
            scores = ops.log(scores) - ops.log1p(-scores) if is_single else logits
        reads_columns = config.get("multi_label") or any(
            config.get(name) is not None for name in ("class_id", "top_k", "label_weights")
        )
        if is_single and logits.shape[-1] == 2 and not reads_columns:
            return y[..., 1:], scores[..., 1:]  # Of two classes, the second is the positive one.
        return y, scores
    if isinstance(metric, metrics.FBetaScore):
        # Without a threshold it takes the highest scores, which should be all labels that apply.
        is_cut = not is_single and metric.threshold is None
        return _per_class(y, logits), ops.cast(logits > 0, "float32") if is_cut else squash(logits)
    if issubclass(kind, (*_OF_DISTRIBUTIONS, metrics.SparseCategoricalCrossentropy)):
        takes_logits = not is_function and metric.get_config().get("from_logits")
        y = (_per_class if issubclass(kind, _OF_DISTRIBUTIONS) else _as_classes)(y, logits)
        return y, logits if takes_logits else squash(logits)
    if not is_single:
        return y, logits
    if isinstance(metric, _OF_RANKS):
        return _per_class(y, logits), logits
    if isinstance(metric, _OF_SPARSE_RANKS):
        return _as_classes(y, logits), logits
    if isinstance(metric, metrics.Accuracy):
        return _as_classes(y, logits), backend.argmax(logits)
    if isinstance(metric, metrics.IoU):
        y = (_as_classes if metric.sparse_y_true else _per_class)(y, logits)
        return y, backend.argmax(logits) if metric.sparse_y_pred else logits
    return y, logits


def _kind(metric: keras.Metric, given: Any) -> type:
    if type(metric) is metrics.MeanMetricWrapper:
        for function, kind in _CLASSES.items():
            if given is function or given == function.__name__:
                return kind
    return type(metric)


def _reads_log_odds(config: dict[str, Any]) -> bool:
    """As it says, or by thresholds that split no probabilities, such as Keras's advice of 0."""
    cuts = keras.tree.flatten(config.get("thresholds", config.get("threshold")))
    are_outside = all(x is not None and not 0 < x < 1 for x in cuts)
    return bool(config.get("from_logits") or (cuts and are_outside))


def _as_classes(y: Tensor, logits: Tensor) -> Tensor:
    if len(y.shape) < len(logits.shape):
        return y
    return y[..., 0] if y.shape[-1] == 1 else backend.argmax(y)


def _per_class(y: Tensor, logits: Tensor) -> Tensor:
    """In the shape of `logits`."""
    holds_classes = logits.shape[-1] != 1 and (len(y.shape) < len(logits.shape) or y.shape[-1] == 1)
    if not holds_classes:
        return y if len(y.shape) == len(logits.shape) else ops.expand_dims(y, -1)
    classes = ops.expand_dims(ops.cast(_as_classes(y, logits), "int32"), -1)
    return ops.cast(ops.equal(classes, ops.arange(ops.shape(logits)[-1], dtype="int32")), "float32")
