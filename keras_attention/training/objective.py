"""Loss and metrics over the tokens that count, however the rows are padded and batched."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support import checks
from keras_attention.support.configured import Configured
from keras_attention.support.keras_masks import with_mask
from keras_attention.support.overrides import Shortcut
from keras_attention.support.tensors import both, fill, wide_dtype, zero_rows
from keras_attention.training import inputs, labels, losses
from keras_attention.training.accumulation import Accumulation, weigh_by_labels
from keras_attention.training.chunked_loss import Head, chunked_sums
from keras_attention.training.labels import LossKind
from keras_attention.training.token_metrics import LossPerToken, Updater

_NONE = "none", None
_IS_STATELESS = ContextVar("is_stateless", default=False)
# The model that is in a step of `fit` or `evaluate` in which its `call` stops before the logits.
_GIVES_STATES: ContextVar["TokenObjective | None"] = ContextVar("gives_states", default=None)


@dataclass
class _Compiled:
    """What `compile` adds. In an object of its own, since a built model takes no new metric."""

    loss: LossPerToken
    loss_kind: LossKind
    updaters: list[Updater]  # one for each compiled metric
    accumulations: list[Accumulation]
    needs_logits: bool  # whether the loss or a metric does
    may_read_padding: bool | None = None  # whether the loss may; known from the first batch


class Batch(NamedTuple):
    """The labels of one batch, as the loss and the metrics get them."""

    y: Tensor | None  # dense, and 0 where it does not count
    weight: Tensor | None
    counted: Tensor | None
    is_valid: Tensor | None = None  # Compiled code cannot raise, so there the loss turns to NaN.


def _by_name(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of one of `keras.Model`'s methods, by name."""
    return inspect.signature(method).bind_partial(None, *args, **kwargs).arguments


class TokenObjective(Configured, keras.Model):
    """Keras's training methods for a model whose labels are `[B,L,...]`, one for each token."""

    _compiled: _Compiled | None = None
    _compile_takes_keras_arguments: Shortcut | bool = Shortcut("compile")
    pad_token: int | None

    def _counted(self, x: Any, y: Tensor | None) -> Tensor | None:
        """`[B,L]`: the positions that count in the loss and the metrics; None for all."""
        raise NotImplementedError

    @property
    def _has_a_label_per_token(self) -> bool:
        raise NotImplementedError

    @property
    def _problem(self) -> str | None:
        """`"single_label"` or `"multi_label"`, if the outputs are such logits under any loss."""
        raise NotImplementedError

    @property
    def _loss_kind(self) -> LossKind:
        return LossKind() if self._compiled is None else self._compiled.loss_kind

    @property
    def distribute_strategy(self) -> Any:
        return backend.strategy_for_keras(super().distribute_strategy)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Keras's `compile`. Padding counts in neither the loss nor the metrics."""
        super().compile(*args, **kwargs)
        given = _by_name(keras.Model.compile, args, kwargs)
        updaters = [
            Updater(metric, is_weighted=name == "weighted_metrics")
            for name in ("metrics", "weighted_metrics")
            for metric in keras.tree.flatten(given.get(name))
            if metric is not None
        ]
        is_omitted = given.get("metrics") is None and given.get("weighted_metrics") is None
        if self._compiled is not None and is_omitted:  # Keras keeps the earlier metrics.
            updaters = self._compiled.updaters
        loss, kind = LossPerToken(super().metrics[0]), LossKind.of(self.loss)
        is_chunked = type(self.loss) is losses.TokenCrossentropy and kind.reduction not in _NONE
        is_chunked &= given.get("loss_weights") is None and all(x.is_accuracy for x in updaters)
        compiled = _Compiled(loss, kind, updaters, weigh_by_labels(self.optimizer), not is_chunked)
        object.__setattr__(self, "_compiled", compiled)
        for accumulation in compiled.accumulations:
            accumulation.model_variables = lambda: self.trainable_variables
        if (metrics := self._compiled_metrics) is not None:
            # A `train_step` of one's own may update each of `self.metrics` itself.
            metrics.update_state = partial(self._update_metrics, None)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras would load a model that has its own `compile` uncompiled, with no optimizer."""
        if not self._compile_takes_keras_arguments:
            super().compile_from_config(config)
            return
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `fit`."""
        with backend.keeping_variables(self):
            return super().fit(**self._prepared(keras.Model.fit, args, kwargs))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `evaluate`."""
        with backend.keeping_variables(self):
            return super().evaluate(**self._prepared(keras.Model.evaluate, args, kwargs))

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `predict`."""
        with backend.keeping_variables(self):
            return super().predict(**self._prepared(keras.Model.predict, args, kwargs))

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `train_on_batch`."""
        return super().train_on_batch(**self._prepared(keras.Model.train_on_batch, args, kwargs))

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `test_on_batch`."""
        return super().test_on_batch(**self._prepared(keras.Model.test_on_batch, args, kwargs))

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `train_step`."""
        return self._step(super().train_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `test_step`."""
        return self._step(super().test_step, args, kwargs)

    def _step(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        needs_logits = self._compiled is None or self._compiled.needs_logits
        # The chunks take tokens from all rows, which would undo a sharding of the batch.
        is_sharded = keras.distribution.distribution() is not None
        skips_logits = not (needs_logits or is_sharded) and self._can_skip_logits
        token = _GIVES_STATES.set(self if skips_logits else None)
        try:
            return step(*args, **kwargs)
        finally:
            _GIVES_STATES.reset(token)

    @property
    def _can_skip_logits(self) -> bool:
        """Whether the logits are a `_head` of the last states, and no code of a user reads them."""
        return False

    def _head(self) -> tuple[Head, bool]:
        """The product that gives the logits, and whether it is trained."""
        raise NotImplementedError

    @property
    def _gives_states(self) -> bool:
        """Whether `call` is to give, and `compute_loss` gets, the states in place of the logits."""
        return _GIVES_STATES.get() is self

    def _prepared(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The arguments by name, with data that Keras cuts into batches without loss."""
        given = {**_by_name(method, args, kwargs)}
        given |= given.pop("kwargs", {})
        del given["self"]
        self._check_class_weight(given)
        if self.jit_compile:
            inputs.refuse_ragged([given.get(name) for name in ("x", "y", "validation_data")])
        for name, prepare in ("x", inputs.for_batching), ("y", self._labels_for_batching):
            if given.get(name) is not None:
                given[name] = prepare(given[name])
        data = given.get("validation_data")
        if isinstance(data, list | tuple) and len(data) > 1:
            prepared = inputs.for_batching(data[0]), self._labels_for_batching(data[1])
            given["validation_data"] = (*prepared, *data[2:])
        return given

    def _labels_for_batching(self, y: Any) -> Any:
        if self._loss_kind.form == "classes":
            checks.survives_conversion("y", y)
        return y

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
    def _compiled_metrics(self) -> Any:
        """The one metric in which Keras holds those of `compile`; None if there are none."""
        return next((m for m in super().metrics if m.name == "compile_metrics"), None)

    def _batch(self, x: Any, y: Any, y_pred: Tensor, weight: Tensor | None) -> Batch:
        y, weight = (None if z is None else backend.densify(z)[0] for z in (y, weight))
        weight = None if weight is None else ops.convert_to_tensor(weight)
        if weight is not None and len(y_pred.shape) == 2 and tuple(weight.shape[1:]) == (1,):
            weight = weight[:, 0]
        if weight is not None and len(weight.shape) == 1 and len(y_pred.shape) > 2:
            weight = weight[:, None] * ops.ones_like(y_pred[..., 0], weight.dtype)
        x = inputs.behind(y_pred) if x is None else x
        if x is None and self._has_a_label_per_token and len(y_pred.shape) > 2:
            # The labels cannot tell: that of the last padding on the left is a real token.
            raise ValueError(
                f"{type(self).__name__} cannot tell the padding, since y_pred is not the very "
                "tensor that it gave. Pass the inputs as x to compute_loss and compute_metrics."
            )
        if y is None or isinstance(y, dict):
            return Batch(y, weight, None if x is None else self._counted(x, None))

        kind = self._loss_kind
        if self._gives_states:  # The checks below read only the shape.
            y_pred = self.compute_output_spec(x)
        y = labels.shaped(ops.convert_to_tensor(y), y_pred, kind)
        counted = None if x is None else self._counted(x, self._classes(y, y_pred))
        if counted is not None:
            checks.shape("y", y, "B, L, ...", (*counted.shape, *y.shape[2:]))
        is_valid = None
        if kind.form == "classes" and "float" in checks.dtype_of(y):
            is_valid = labels.checked_integers(y, None if x is None else self._counted(x, None))
        if kind.ignore_class is not None:
            counted = both(counted, ops.not_equal(y, kind.ignore_class))
        y = zero_rows(y, counted)  # A label that does not count may be anything, such as -100.
        return Batch(y, weight, counted, both(is_valid, labels.checked_range(y, y_pred, kind)))

    def _classes(self, y: Tensor, y_pred: Tensor) -> Tensor:
        """The labels as `_counted` reads them, whichever way they are coded."""
        return labels.classes_of(y, y_pred, self._loss_kind, self.pad_token)

    def stateless_call(
        self, trainable_variables: Any, non_trainable_variables: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Keras's `stateless_call`, whose output `compute_loss` can take without the inputs."""
        variables = trainable_variables, non_trainable_variables
        found = super().stateless_call(*variables, *args, **kwargs)
        self._note_inputs(found[0], args[0] if args else kwargs.get("inputs"))
        return found

    def _note_inputs(self, y_pred: Any, x: Any) -> None:
        if self._compiled is not None and self._has_a_label_per_token and ops.is_tensor(y_pred):
            inputs.put_behind(y_pred, x)

    def stateless_compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `stateless_compute_loss`."""
        token = _IS_STATELESS.set(True)
        try:
            return super().stateless_compute_loss(*args, **kwargs)
        finally:
            _IS_STATELESS.reset(token)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        """The compiled loss, averaged over the tokens that count in the global batch.

        Without `x`, the padding is that of the inputs from which the model made `y_pred`.
        """
        if y_pred is None or keras.tree.is_nested(y_pred):  # A subclass with several outputs.
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        y_pred = checks.as_tensor(y_pred)
        batch = self._batch(x, y, y_pred, sample_weight)
        keras_loss = super().compute_loss

        def loss_of(outputs: Tensor) -> Tensor:
            # On JAX a model's own mask does not reach the loss.
            return keras_loss(x, batch.y, with_mask(outputs, batch.counted), batch.weight, training)

        loss = (
            self._chunked_loss(y_pred, batch, training) if self._gives_states else loss_of(y_pred)
        )
        is_valid = batch.is_valid
        if self._may_read_padding(batch, y_pred):
            is_valid = both(is_valid, losses.ignores_padding(loss_of, loss, y_pred, batch.counted))
        if is_valid is not None:
            loss = fill(is_valid, loss, float("nan"))
        if not (self._loss_kind.is_a_mean and len(y_pred.shape)):
            return loss
        own, replicas = self._divisor(y_pred, batch, loss.dtype), backend.replica_count()
        average = backend.replica_sum(own) / replicas
        if replicas > 1:
            # Keras averages each replica, then the replicas, as if all held as many tokens.
            penalty = sum(ops.sum(ops.cast(z, loss.dtype)) for z in self.losses) / replicas
            loss = (loss - penalty) * ops.divide_no_nan(own, average) + penalty
        if self._compiled is None:
            return loss
        if training:
            for accumulation in self._compiled.accumulations:
                accumulation.note_batch(ops.stop_gradient(average))
        if not backend.TRAINS_STATELESSLY or _IS_STATELESS.get():  # Else it cannot be assigned.
            # Under `tf.distribute`, Keras has divided the loss by the number of replicas.
            whole = ops.stop_gradient(loss) * replicas
            self._compiled.loss.note_batch(whole, ops.shape(y_pred)[0], average)
        return loss

    def _chunked_loss(self, states: Tensor, batch: Batch, training: bool) -> Tensor:
        """What Keras's `compute_loss` would give for the logits. It also updates the metrics."""
        if batch.y is None or isinstance(batch.y, dict):
            raise ValueError(f"y must hold a token [B, L] for each position. Received {batch.y}.")
        assert self._compiled is not None
        dtype, (head, is_trained) = wide_dtype(self.compute_dtype), self._head()
        counted = ops.ones_like(batch.y, "bool") if batch.counted is None else batch.counted
        weight = ones = ops.cast(counted, dtype)
        if batch.weight is not None:
            given = batch.weight[..., 0] if batch.weight.shape[2:] == (1,) else batch.weight
            weight = fill(counted, ones * ops.cast(given, dtype))
        labels = fill(batch.is_valid, ops.cast(batch.y, "int32"))
        smoothing, needs_gradient = self.loss.label_smoothing, (training, training and is_trained)
        sums = chunked_sums(states, head, labels, counted, weight, smoothing, needs_gradient)

        if (metrics := self._compiled_metrics) is not None:
            if not metrics.built:
                metrics.build(batch.y, states)
            for updater, metric in zip(self._compiled.updaters, metrics.metrics, strict=True):
                right = sums.weighted_right if updater.is_weighted else sums.right
                total = ops.sum(weight if updater.is_weighted else ones)
                keras.metrics.Mean.update_state(metric, ops.divide_no_nan(right, total), total)

        loss = sums.loss
        if self._loss_kind.is_a_mean:
            loss = ops.divide_no_nan(loss, self._divisor(states, batch, dtype))
        penalty = sum(ops.sum(ops.cast(x, dtype)) for x in self.losses)
        replicas = backend.replica_count()
        loss = loss / replicas if self._loss_kind.is_a_mean else loss
        return ops.cast(loss + penalty / replicas, self.loss.dtype)

    def _may_read_padding(self, batch: Batch, y_pred: Tensor) -> bool:
        if self._compiled is None or not self.loss or batch.counted is None or batch.y is None:
            return False
        if self._compiled.may_read_padding is None:
            self._compiled.may_read_padding = self._loss_kind.form in (None, "values") and (
                losses.may_reduce_tokens(self.loss, batch.y, y_pred)
            )
        return self._compiled.may_read_padding

    def _divisor(self, y_pred: Tensor, batch: Batch, dtype: Any) -> Tensor:
        """What this replica's mean loss was divided by, in tokens, or else in rows."""
        if batch.counted is not None:
            sizes = ops.cast(batch.counted, dtype)
        else:
            sizes = ops.ones(ops.shape(y_pred)[: 2 if len(y_pred.shape) > 2 else 1], dtype)
        if self._loss_kind.reduction == "mean_with_sample_weight" and batch.weight is not None:
            weight = ops.reshape(batch.weight, ops.shape(batch.weight)[: len(sizes.shape)])
            sizes = sizes * ops.cast(weight, dtype)
        return ops.sum(sizes)

    def compute_metrics(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Tensor | None = None
    ) -> dict[str, Tensor]:
        if self._compiled_metrics is not None and not self._gives_states:
            self._update_metrics(x, y, y_pred, sample_weight)
        return self.get_metrics_result()

    def _update_metrics(
        self, x: Any, y_true: Any, y_pred: Any, sample_weight: Tensor | None = None
    ) -> None:
        metrics, kind = self._compiled_metrics, self._loss_kind
        if self._compiled is None or keras.tree.is_nested(y_pred):
            type(metrics).update_state(metrics, y_true, y_pred, sample_weight)
            return
        y_pred = checks.as_tensor(y_pred)
        y, weight, counted, _ = self._batch(x, y_true, y_pred, sample_weight)
        if y is None:
            type(metrics).update_state(metrics, None, y_pred, sample_weight)
            return
        if not metrics.built:
            metrics.build(y, y_pred)
        by_loss = "multi_label" if kind.form == "binary" else "single_label"
        problem = by_loss if kind.from_logits else self._problem
        for update, metric in zip(self._compiled.updaters, metrics.metrics, strict=True):
            update(metric, y, y_pred, counted, weight, problem)
