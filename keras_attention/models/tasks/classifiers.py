"""Models that give a class to each text, or to each token."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.models.base import TokenModel
from keras_attention.models.tasks.base import HeadedTask
from keras_attention.models.tasks.pooling import pool
from keras_attention.models.token_metrics import TokenAccuracy
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.target_device import on_device
from keras_attention.support.tensors import both, wide_dtype

PROBLEMS = ("single_label", "multi_label", "regression")


class Classifying(HeadedTask):
    def _set_classes(self, count: int, names: Sequence[str] | None, problem: str | None) -> None:
        self.class_count = checks.count("class_count", count)
        problem = problem or ("multi_label" if count == 1 else "single_label")
        self.problem = checks.choice("problem", problem, *PROBLEMS)
        if problem == "single_label" and count == 1:
            raise ValueError('problem="single_label" needs a class_count of 2 or more. Received 1.')
        is_list = hasattr(names, "__len__") and not isinstance(names, str | dict | set)
        if names is not None and not (
            is_list and len(names) == count and all(isinstance(name, str) for name in names)
        ):
            raise ValueError(f"class_names must list {count} strings. Received {names!r}.")
        self.class_names = None if names is None else [str(name) for name in names]
        if names is not None:  # An array, or a list that changes later, would spoil the config.
            self._arguments.given["class_names"] = list(self.class_names or ())

    def _scores(self, logits: Tensor) -> Tensor | None:
        """The classes' probabilities; None for a regression."""
        squash = {"single_label": backend.softmax, "multi_label": ops.sigmoid}.get(self.problem)
        return squash and squash(logits)

    def _highest_label(self, y_pred: Tensor) -> int | None:
        is_binary = type(self.loss) is keras.losses.BinaryCrossentropy
        return 1 if is_binary else super()._highest_label(y_pred)

    def _default_objective(self) -> tuple[Any, Any]:
        losses, metrics = keras.losses, keras.metrics
        if self.problem == "regression":
            return losses.MeanSquaredError(), metrics.MeanAbsoluteError()
        if self.problem == "multi_label":
            accuracy = metrics.BinaryAccuracy("accuracy", threshold=0.0)
            return losses.BinaryCrossentropy(from_logits=True), accuracy
        return losses.SparseCategoricalCrossentropy(from_logits=True), TokenAccuracy("accuracy")


@register
class Classifier(Classifying):
    """A `backbone`, pooling and a `head`: tokens `[B,L]` to logits `[B,C]`.

    Args:
        backbone: a `TokenEncoder`, `LanguageModel`, `Seq2SeqTransformer` or `ImageEncoder`. It is
            held as it is, built or not, and its dtype policy is the default one.
        class_count: C.
        pooling: the `"first"` or `"last"` real token's state, or the `"mean"` or `"max"` of all.
            The first token of a causal backbone sees no other, so use `"last"` there.
            `"first_and_mean"` puts the first state beside the mean of the others, as DINOv2 does.
        class_names: C strings, by which an export names its answer.
        problem: `"single_label"`, for labels `[B]` and a softmax; `"multi_label"`, for labels
            `[B,C]` of 0 and 1 and a sigmoid; or `"regression"`. By default the first, or with one
            class the second.
        hidden, norm: templates of layers to apply before the head, in this order, such as
            `Dense(768, "tanh")`.
        dropout: on the head's input.
        use_bias: whether the head has a bias.
        seed: for the head's initial weights and for dropout.

    Call arguments:
        inputs: as for the backbone. A `Seq2SeqTransformer` may also get one text, as `tokens`; its
            decoder then reads that text after `start_token`.
        training: whether dropout acts.

    Example:
        >>> model = ka.Classifier(ka.TokenEncoder(20, 8, 2, 1), 3, pooling="mean")
        >>> model.compile(optimizer="adam")
        >>> sorted(model.fit(np.array([[3, 4], [7, 0]]), np.array([2, 0]), verbose=0).history)
        ['accuracy', 'loss']
    """

    _has_a_label_per_token = False

    def __init__(
        self,
        backbone: TokenModel,
        class_count: int,
        *,
        pooling: str = "first",
        class_names: Sequence[str] | None = None,
        problem: str | None = None,
        hidden: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, seed, kwargs)
        self.pooling = self._checked_pooling(pooling, "first_and_mean")
        self._set_classes(class_count, class_names, problem)
        self._add_head(class_count, hidden, norm, dropout, use_bias)

    @property
    def _state_size(self) -> int:
        return self.model_size * (2 if self.pooling == "first_and_mean" else 1)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        return self._logits(pool(*self._read(inputs, training), self.pooling), training)

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        return keras.KerasTensor((rows[0], self.class_count), wide_dtype(self.compute_dtype))


@register
class TokenClassifier(Classifying):
    """A `backbone` and a `head`: tokens `[B,L]` to logits `[B,L,C]`.

    The labels are `[B,L]`. One that is negative, or whose token is padding, counts in neither loss
    nor metrics.

    Args:
        backbone, class_count, class_names, hidden, norm, dropout, use_bias, seed: as for
            `Classifier`. C is at least 2.

    Call arguments:
        As for `Classifier`.

    Example:
        >>> model = ka.TokenClassifier(ka.TokenEncoder(20, 8, 2, 1), 3)
        >>> tuple(model(np.array([[3, 4, 5, 0]])).shape)
        (1, 4, 3)
    """

    def __init__(
        self,
        backbone: TokenModel,
        class_count: int,
        *,
        class_names: Sequence[str] | None = None,
        hidden: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, seed, kwargs)
        self._set_classes(checks.count("class_count", class_count, 2), class_names, None)
        self._add_head(class_count, hidden, norm, dropout, use_bias)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        return self._logits(self._read(inputs, training)[0], training)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        return self._tokens(self._named(inputs))[1]

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        return keras.KerasTensor((*rows, self.class_count), wide_dtype(self.compute_dtype))

    def _counted(self, x: Any, y: Tensor | None) -> Tensor | None:
        tokens, real = self._tokens(self._named(x))
        if y is None or (len(y.shape) == 3 and y.shape[-1] != 1):  # distributions, not classes
            return real
        y = y[..., 0] if len(y.shape) == 3 else y
        checks.shape("y", y, "B, L", tuple(tokens.shape))
        return both(on_device(ops.cast(y, "int32")) >= 0, real)
