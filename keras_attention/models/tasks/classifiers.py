"""Models that give a class to each text, or to each token."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.token_positions import token_positions
from keras_attention.models.base import TransformerModel
from keras_attention.models.signature import Output
from keras_attention.models.tasks.base import HeadedTask, PerTokenTask
from keras_attention.models.tasks.pooling import POOLINGS, pool
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.target_device import on_device
from keras_attention.support.tensors import both, indices, wide_dtype
from keras_attention.training.token_metrics import TokenAccuracy

PROBLEMS = ("single_label", "multi_label", "regression")


def _classes_that_apply(logits: Tensor) -> Tensor:
    return ops.where(logits > 0, indices(logits.shape[-1]), -1)


class Classifying(HeadedTask):
    _settable: ClassVar[tuple[str, ...]] = ("class_names",)

    def _set_classes(self, count: int, names: Sequence[str] | None, problem: str | None) -> None:
        self.class_count = checks.count("class_count", count)
        self.problem = self._checked_attribute("problem", problem)
        self.class_names = self._checked_attribute("class_names", names)
        self._first_names = repr(self.class_names and [*self.class_names])
        if names is not None and "class_names" in self._arguments.given:
            # An array, or a list that changes later, would spoil the config.
            self._arguments.given["class_names"] = list(self.class_names)

    def _checked_attribute(self, name: str, value: Any) -> Any:
        if name == "problem":
            count = self.class_count
            problem = value or ("multi_label" if count == 1 else "single_label")
            if problem == "single_label" and count == 1:
                raise ValueError(
                    'problem="single_label" needs a class_count of 2 or more. Received 1.'
                )
            return checks.choice(name, problem, *PROBLEMS)
        if name == "class_names" and value is not None:
            count = self.class_count
            is_list = hasattr(value, "__len__") and not isinstance(value, str | dict | set)
            if not (is_list and len(value) == count and all(isinstance(x, str) for x in value)):
                raise ValueError(f"class_names must list {count} strings. Received {value!r}.")
            return [str(x) for x in value]
        return super()._checked_attribute(name, value)

    def get_config(self) -> dict[str, Any]:
        if self.class_names is not None and repr([*self.class_names]) != self._first_names:
            # The list may have been changed in place.
            self._checked_attribute("class_names", self.class_names)
            self._arguments.assigned.add("class_names")
        return super().get_config()

    @property
    def _problem(self) -> str | None:
        return None if self.problem == "regression" else self.problem

    def _named_outputs(self) -> dict[str, Output]:
        outputs, is_single = super()._named_outputs(), self.problem == "single_label"
        if self.problem != "regression":
            outputs["scores"] = Output(backend.softmax if is_single else ops.sigmoid)
            if self.class_names is not None:
                classes = backend.argmax if is_single else _classes_that_apply
                outputs["labels"] = Output(classes, padding=-1, names=self.class_names)
        return outputs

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
            held as it is, with its weights, and its dtype policy is the default one.
        class_count: C.
        pooling: the `"first"` or `"last"` real token's state, or the `"mean"` or `"max"` of all.
            A causal backbone refuses `"first"`, since its first token sees no other.
            `"first_and_mean"` puts the first state beside the mean of the others, as DINOv2 does.
        ignore_token: a token that the backbone reads but pooling passes over, unless a row has no
            other. transformers' causal classifiers treat their `pad_token_id` so.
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
    _poolings = (*POOLINGS, "first_and_mean")
    _answers = "classes"
    _settable = ("class_names", "problem", "pooling", "ignore_token")

    def __init__(
        self,
        backbone: TransformerModel,
        class_count: int,
        *,
        pooling: str = "first",
        ignore_token: int | None = None,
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
        self.pooling = self._checked_pooling(pooling)
        self.ignore_token = self._checked_attribute("ignore_token", ignore_token)
        self._set_classes(class_count, class_names, problem)
        self._add_head(class_count, hidden, norm, dropout, use_bias)

    def _checked_attribute(self, name: str, value: Any) -> Any:
        if name == "ignore_token":
            if value is not None and not self._reads_tokens:
                raise ValueError("ignore_token has no effect, since the backbone reads images.")
            return checks.optional_count(name, value, minimum=0)
        if name == "pooling" and self._is_built and "first_and_mean" in {value} ^ {self.pooling}:
            raise ValueError(
                f"pooling cannot change from {self.pooling!r} to {value!r}, since the head is "
                "built for another width."
            )
        return super()._checked_attribute(name, value)

    def _set_pad_token(self, token: int | None) -> None:
        super()._set_pad_token(token)
        if self.ignore_token is not None:  # transformers has one setting for both.
            self.ignore_token = token

    @property
    def _state_size(self) -> int:
        return self.model_size * (2 if self.pooling == "first_and_mean" else 1)

    def _outputs(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        states, real = self._read(inputs, training, **bound)
        if self.ignore_token is not None:
            tokens = on_device(self._tokens(inputs)[0])
            kept = both(ops.not_equal(tokens, self.ignore_token), real)
            # A row with no other token keeps its first, as in transformers.
            is_first = both(ops.equal(token_positions(ops.shape(tokens)[1], real), 0), real)
            real = kept | (is_first & ~ops.any(kept, axis=1, keepdims=True))
        return self._logits(pool(states, real, self.pooling), training)

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        return keras.KerasTensor((rows[0], self.class_count), wide_dtype(self.compute_dtype))


@register
class TokenClassifier(Classifying, PerTokenTask):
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

    _answers = "entities"

    def __init__(
        self,
        backbone: TransformerModel,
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

    def _outputs(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        return self._logits(self._read(inputs, training, **bound)[0], training)

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        return keras.KerasTensor((*rows, self.class_count), wide_dtype(self.compute_dtype))
