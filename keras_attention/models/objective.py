"""Loss and metrics over the tokens that count, however the rows are padded and batched."""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.models import token_metrics
from keras_attention.support import checks
from keras_attention.support.configured import Configured
from keras_attention.support.keras_masks import with_mask
from keras_attention.support.subclasses import keeps_our
from keras_attention.support.tensors import fill, zero_rows


@dataclass(frozen=True)
class _Compiled:
    """What `compile` adds. In an object of its own, since a built model takes no new metric."""

    loss: token_metrics.LossPerToken
    unweighted_metric_count: int


def _by_name(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of one of `keras.Model`'s methods, by name."""
    return inspect.signature(method).bind_partial(None, *args, **kwargs).arguments


class TokenObjective(Configured, keras.Model):
    """Keras's training methods for a model whose labels are `[B,L,...]`, one for each token."""

    _compiled: _Compiled | None = None

    def _counted(self, x: Any, y: Tensor | None) -> Tensor | None:
        """`[B,L]`: the positions that count in the loss and the metrics; None for all."""
        raise NotImplementedError

    @property
    def _has_a_label_per_token(self) -> bool:
        raise NotImplementedError

    @property
    def distribute_strategy(self) -> Any:
        return backend.strategy_for_keras(super().distribute_strategy)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Keras's `compile`. Padding counts in neither the loss nor the metrics."""
        super().compile(*args, **kwargs)
        given = _by_name(keras.Model.compile, args, kwargs)
        unweighted = [x for x in keras.tree.flatten(given.get("metrics")) if x is not None]
        loss = token_metrics.LossPerToken(super().metrics[0])
        object.__setattr__(self, "_compiled", _Compiled(loss, len(unweighted)))

        if own := [x.name for x in unweighted if token_metrics.is_users_own(x)]:
            warnings.warn(
                f"The metrics {own} are of classes of your own, and see padding like any token. "
                "Pass them as weighted_metrics to get a sample_weight [B, L] that is 0 at padding.",
                stacklevel=2,
            )
        optimizer = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        if getattr(optimizer, "gradient_accumulation_steps", None) and self._loss_is_a_mean:
            warnings.warn(
                "gradient_accumulation_steps averages each batch's mean loss, so the tokens of a "
                "batch with few labels weigh more than in one large batch. To weigh all alike, "
                'give the loss reduction="sum" and pass loss_weights=1 / (labels in a mean batch).',
                stacklevel=2,
            )

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras would load a model that has its own `compile` uncompiled, with no optimizer."""
        if not self._compile_takes_keras_arguments:
            super().compile_from_config(config)
            return
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    @property
    def _compile_takes_keras_arguments(self) -> bool:
        return keeps_our(self, "compile")

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `fit`."""
        self._check_class_weight(_by_name(keras.Model.fit, args, kwargs))
        return super().fit(*args, **kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `train_on_batch`."""
        self._check_class_weight(_by_name(keras.Model.train_on_batch, args, kwargs))
        return super().train_on_batch(*args, **kwargs)

    def _check_class_weight(self, given: dict[str, Any]) -> None:
        """Keras weighs tokens by their class only in a `tf.data.Dataset` with labels `[B,L,·]`."""
        if given.get("class_weight") is None or not self._has_a_label_per_token:
            return
        parts = getattr(given.get("x"), "element_spec", None)
        if not (isinstance(parts, tuple) and len(parts) > 1 and len(parts[1].shape) == 3):
            raise ValueError(
                "class_weight cannot weigh tokens: Keras would take a row of labels for one "
                "one-hot label. Pass sample_weight [B, L] instead, such as token_weights[labels]."
            )

    @property
    def metrics(self) -> list[keras.Metric]:
        """Keras's, but the loss that is reported weighs each batch by its tokens, not its rows."""
        metrics = super().metrics
        return metrics if self._compiled is None else [self._compiled.loss, *metrics[1:]]

    @property
    def _loss_is_a_mean(self) -> bool:
        loss = keras.tree.flatten(getattr(self, "loss", None))[0]
        return getattr(loss, "reduction", "mean") not in ("sum", "none", None)

    def _labels(self, x: Any, y: Any, y_pred: Tensor, weight: Tensor | None) -> tuple[Any, ...]:
        """The dense labels, the weight of each token, and which of them count."""
        y, weight = (None if z is None else backend.densify(z)[0] for z in (y, weight))
        y = None if y is None else ops.convert_to_tensor(y)
        counted = self._counted(x, y)
        if counted is not None and y is not None:
            checks.shape("y", y, "B, L, ...", (*counted.shape, *y.shape[2:]))
            y = zero_rows(y, counted)  # A label that does not count may be anything, such as -100.
        if weight is not None and len(weight.shape) == 1 and len(y_pred.shape) > 2:
            weight = ops.convert_to_tensor(weight)
            weight = weight[:, None] * ops.ones_like(y_pred[..., 0], weight.dtype)
        return y, weight, counted

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        """The compiled loss, averaged over the tokens that count in the global batch."""
        weight, counted = sample_weight, None
        if x is not None:
            y, weight, counted = self._labels(x, y, y_pred, sample_weight)
            # On JAX a model's own mask does not reach the loss.
            y_pred = with_mask(y_pred, counted)
        are_labels = None if x is None or y is None else self._checked_range(y, y_pred)
        loss = super().compute_loss(x, y, y_pred, weight, training)
        if are_labels is not None:  # Compiled code cannot raise.
            loss = fill(are_labels, loss, float("nan"))
        has_tokens = counted is not None or len(getattr(y_pred, "shape", ())) > 2
        if x is None or not (has_tokens and self._loss_is_a_mean):
            return loss
        own, replicas = self._divisor(y_pred, counted, weight, loss.dtype), backend.replica_count()
        average = backend.replica_sum(own) / replicas
        if replicas > 1:
            # Keras averages each replica, then the replicas, as if all held as many tokens.
            penalty = sum(ops.sum(ops.cast(z, loss.dtype)) for z in self.losses) / replicas
            loss = (loss - penalty) * ops.divide_no_nan(own, average) + penalty
        if self._compiled is not None:
            # Under `tf.distribute`, Keras has divided the loss by the number of replicas.
            whole = ops.stop_gradient(loss) * replicas
            self._compiled.loss.note_batch(whole, ops.shape(y_pred)[0], average)
        return loss

    def _checked_range(self, y: Tensor, y_pred: Tensor) -> Tensor | None:
        if (most := self._highest_label(y_pred)) is None:
            return None
        y = ops.cast(y, "float32")
        holds = ops.all((y >= 0) & (y <= most))
        backend.check(holds, f"The labels must be from 0 to {most}, but some are not.")
        return holds

    def _highest_label(self, y_pred: Tensor) -> int | None:
        """Where the loss has one. On JAX, Keras would give any other label a loss of 0."""
        is_sparse = type(self.loss) is keras.losses.SparseCategoricalCrossentropy
        if not (is_sparse and self.loss.get_config().get("ignore_class") is None):
            return None
        size = y_pred.shape[self.loss.get_config().get("axis", -1)]
        return None if size is None else size - 1

    def _divisor(
        self, y_pred: Tensor, counted: Tensor | None, weight: Tensor | None, dtype: Any
    ) -> Tensor:
        """What this replica's mean loss was divided by, in tokens."""
        sizes = ops.cast(ops.ones_like(y_pred[..., 0]) if counted is None else counted, dtype)
        reduction = getattr(getattr(self, "loss", None), "reduction", None)
        if reduction == "mean_with_sample_weight" and weight is not None:
            sizes = sizes * ops.cast(ops.reshape(weight, ops.shape(weight)[:2]), dtype)
        return ops.sum(sizes)

    def compute_metrics(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Tensor | None = None
    ) -> dict[str, Tensor]:
        y, weight, counted = self._labels(x, y, y_pred, sample_weight)
        # Keras holds the compiled metrics in one, after the loss, and weighs only some of them.
        compiled = next((m for m in self.metrics if m.name == "compile_metrics"), None)
        if counted is None or compiled is None or self._compiled is None:
            return super().compute_metrics(x, y, y_pred, weight)
        if not compiled.built:
            compiled.build(y, y_pred)
        for index, metric in enumerate(compiled.metrics):
            is_weighted = index >= self._compiled.unweighted_metric_count
            token_metrics.update(metric, y, y_pred, counted, weight, is_weighted)
        return self.get_metrics_result()
