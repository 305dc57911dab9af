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
from keras_attention.support.tensors import zero_rows


@dataclass(frozen=True)
class _Compiled:
    """What `compile` adds. In an object of its own, since a built model takes no new metric."""

    loss_per_token: keras.metrics.Mean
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
    def distribute_strategy(self) -> Any:
        return backend.strategy_for_keras(super().distribute_strategy)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Keras's `compile`. Padding counts in neither the loss nor the metrics."""
        super().compile(*args, **kwargs)
        given = _by_name(keras.Model.compile, args, kwargs)
        unweighted = [x for x in keras.tree.flatten(given.get("metrics")) if x is not None]
        object.__setattr__(
            self, "_compiled", _Compiled(keras.metrics.Mean("loss"), len(unweighted))
        )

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
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    @backend.untransformed
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `fit`."""
        _check_class_weight(_by_name(keras.Model.fit, args, kwargs))
        return super().fit(*args, **kwargs)

    @backend.untransformed
    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `train_on_batch`."""
        _check_class_weight(_by_name(keras.Model.train_on_batch, args, kwargs))
        return super().train_on_batch(*args, **kwargs)

    @property
    def metrics(self) -> list[keras.Metric]:
        """Keras's, but the loss that is reported weighs each batch by its tokens, not its rows."""
        metrics = super().metrics
        return [self._compiled.loss_per_token, *metrics[1:]] if self._reports_loss else metrics  # type: ignore[union-attr]

    @property
    def _reports_loss(self) -> bool:
        # A subclass's `compute_loss` may add terms that only Keras's own tracker sees.
        return self._compiled is not None and keeps_our(self, "compute_loss")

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
        if weight is not None and len(weight.shape) == 1:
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
            y_pred = with_mask(
                y_pred, counted
            )  # On JAX a model's own mask does not reach the loss.
        loss = super().compute_loss(x, y, y_pred, weight, training)
        replicas = backend.replica_count()
        batch_weight = ops.shape(keras.tree.flatten(y_pred)[0])[0]
        if x is not None and self._loss_is_a_mean:
            own = self._divisor(y_pred, counted, weight, loss.dtype)
            batch_weight = backend.replica_sum(own) / replicas
            if replicas > 1:
                # Keras averages each replica, then the replicas, as if all held as many tokens.
                penalty = sum(ops.sum(ops.cast(z, loss.dtype)) for z in self.losses) / replicas
                loss = (loss - penalty) * ops.divide_no_nan(own, batch_weight) + penalty
        if self._compiled is not None and self._reports_loss:
            # Under `tf.distribute`, Keras has divided the loss by the number of replicas.
            reported = ops.stop_gradient(loss) * replicas
            self._compiled.loss_per_token.update_state(reported, batch_weight)
        return loss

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


def _check_class_weight(given: dict[str, Any]) -> None:
    """Keras weighs tokens by their class only in a `tf.data.Dataset` with labels `[B,L,·]`."""
    if given.get("class_weight") is None:
        return
    parts = getattr(given.get("x"), "element_spec", None)
    if not (isinstance(parts, tuple) and len(parts) > 1 and len(parts[1].shape) == 3):
        raise ValueError(
            "class_weight cannot weigh tokens: Keras would take each row of labels for one one-hot "
            "label. Pass sample_weight [B, L] instead, such as weight_of_each_token[labels]."
        )
