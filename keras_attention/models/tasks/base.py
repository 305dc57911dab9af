"""What the task models share: holding a backbone, and a head that gives logits."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.dropout import dropout as drop
from keras_attention.generation.inputs import Input
from keras_attention.layers.projection import Projection, new_projection
from keras_attention.layers.transformer.stacks import Stack
from keras_attention.layers.transformer.templates import new_norm
from keras_attention.models.base import TransformerModel, class_labels
from keras_attention.models.next_token import NextTokenModel
from keras_attention.models.seq2seq import Seq2SeqTransformer
from keras_attention.models.signature import Output, Signature
from keras_attention.models.speech_to_text import SpeechToText
from keras_attention.models.tasks.pooling import POOLINGS
from keras_attention.support import checks
from keras_attention.support.templates import clone
from keras_attention.support.tensors import both, widen, zero_rows
from keras_attention.training.losses import check_takes_logits

Backbone = TransformerModel
_DECODER_INPUTS = {"encoder_tokens", "decoder_tokens", "decoder_input_ids", "decoder_embeddings"}
_IS_LOADING = ContextVar("is_loading", default=False)


def is_causal(stack: Stack) -> bool:
    patterns = (block.attention.pattern for block in stack.blocks)
    return all(x is not None and x.is_causal for x in patterns)


class TaskModel(TransformerModel):
    """A model that takes its backbone's inputs. A `Seq2SeqTransformer` may also get one text."""

    _compile_takes_keras_arguments = True
    _parts = ("backbone", "hidden", "norm", "head")
    _answers: ClassVar[str]  # As in `Signature`.
    _poolings: ClassVar[tuple[str, ...]] = POOLINGS

    def __init__(self, backbone: Backbone, seed: int | None, kwargs: dict[str, Any]) -> None:
        if not isinstance(backbone, Backbone) or isinstance(backbone, TaskModel | SpeechToText):
            raise ValueError(
                "backbone must be a TokenEncoder, LanguageModel, Seq2SeqTransformer or "
                f"ImageEncoder. Received {type(backbone).__name__}."
            )
        skips_call = isinstance(backbone, NextTokenModel) and not backbone._has_builtin_call
        if skips_call and not _IS_LOADING.get():  # A saved model keeps its results.
            raise ValueError(
                f"{type(backbone).__name__} overrides call, which gives logits. A task reads the "
                "states before them, and would skip it. Use a backbone without that override."
            )
        policy = backbone.dtype_policy
        kwargs = {"dtype": policy.name.rpartition("_from_")[2], **kwargs}  # Never a quantized one.
        super().__init__(backbone.model_size, backbone.pad_token, seed, kwargs)
        self.backbone, self.max_length = backbone, backbone.max_length
        self._token_type_count, self.condition_size = (
            backbone._token_type_count,
            backbone.condition_size,
        )
        sizes = backbone.input_vocabulary_sizes.values()
        self.input_vocabulary_sizes = {"tokens": min(sizes)} if sizes else {}
        if not self.trainable:
            backbone.trainable = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        token = _IS_LOADING.set(True)
        try:
            return super().from_config(config)
        finally:
            _IS_LOADING.reset(token)

    @property
    def pad_token(self) -> int | None:
        """The backbone's."""
        return self.backbone.pad_token

    @pad_token.setter
    def pad_token(self, token: int | None) -> None:
        if hasattr(self, "backbone"):  # The constructor has taken it from there.
            self._set_pad_token(token)

    def _set_pad_token(self, token: int | None) -> None:
        self.backbone.pad_token = token
        self._attribute_changed()

    def _checked_attribute(self, name: str, value: Any) -> Any:
        if name == "pooling":
            return self._checked_pooling(value)
        return super()._checked_attribute(name, value)

    @property
    def optional_inputs(self) -> tuple[str, ...]:  # type: ignore[override]
        is_pair = isinstance(self.backbone, Seq2SeqTransformer)
        return ("condition",) if is_pair else self.backbone.optional_inputs

    @property
    def _reads_tokens(self) -> bool:
        return bool(self.input_vocabulary_sizes)

    def build(self, input_shape: Any = None) -> None:
        """Make the weights that are missing. The backbone keeps any that it has."""
        if not self.backbone.built:
            self.backbone.build(None)

    def _embedding_of(self, prefix: str) -> keras.layers.Embedding:
        return self.backbone._embedding_of(self.backbone._prefixes[0])

    def _checked_pooling(self, pooling: str) -> str:
        stack = getattr(self.backbone, "decoder", None) or self.backbone.encoder
        is_blind = pooling == "first" and is_causal(stack) and not stack.has_cross_attention
        if is_blind and not _IS_LOADING.get():  # A saved model keeps its results.
            raise ValueError(
                'The backbone is causal, so pooling="first" would read one token and none after '
                'it. Pass pooling="last" or "mean".'
            )
        return checks.choice("pooling", pooling, *self._poolings)

    def _named(self, inputs: Any) -> dict[str, Tensor]:
        is_pair = isinstance(inputs, Mapping) and not _DECODER_INPUTS.isdisjoint(inputs)
        is_its_own = is_pair or not self._reads_tokens
        return self.backbone._named(inputs) if is_its_own else super()._named(inputs)

    def _tokens(self, inputs: dict[str, Tensor], prefix: str = "") -> tuple[Tensor, Tensor | None]:
        """Those whose states the head reads."""
        if not _DECODER_INPUTS.isdisjoint(inputs):
            return self.backbone._tokens(inputs, "decoder_")
        is_pair = isinstance(self.backbone, Seq2SeqTransformer)
        return super()._tokens(inputs) if is_pair else self.backbone._tokens(inputs)

    def _read(
        self, inputs: dict[str, Tensor], training: bool | None, **bound: int
    ) -> tuple[Tensor, Tensor | None]:
        """The backbone's states `[B,L,D]`, with zeros at the padding, and which are real."""
        tokens, real = self._tokens(inputs)
        if isinstance(self.backbone, Seq2SeqTransformer) and "tokens" in inputs:
            inputs = self.backbone._reading_itself(tokens, real) | {
                "condition": inputs.get("condition")
            }
        return zero_rows(self.backbone._states(inputs, training, **bound), real), real

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        return None

    def _inputs(self) -> dict[str, Input]:
        return super()._inputs() or self.backbone._inputs()

    def _signature(self) -> Signature:
        return dataclasses.replace(super()._signature(), answers=self._answers)

    def _default_objective(self) -> tuple[Any, Any]:
        """The loss and the metric."""
        raise NotImplementedError

    def compile(
        self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Keras's `compile`. Without a loss, it picks the task's own, and its metric."""
        check_takes_logits(self, loss, binary_too=True)
        self._compile_with_defaults(optimizer, loss, *args, **kwargs)

    def _metric_named(self, name: str) -> Any:
        """For several labels a row, Keras's "accuracy" would take the argmax."""
        is_binary = self._problem == "multi_label" and name.lower() in ("accuracy", "acc")
        return keras.metrics.BinaryAccuracy(name, threshold=0.0) if is_binary else name


class HeadedTask(TaskModel):
    """A task whose output is `head(dropout(norm(hidden(x))))`."""

    def _add_head(
        self, size: int, hidden: Any, norm: Any, dropout: float, use_bias: bool = True
    ) -> None:
        if type(hidden) is keras.layers.Dense and not hidden.built:  # An adapter may update it.
            hidden = Projection.from_config(hidden.get_config())
        self.hidden = None if hidden is None else clone(hidden, self, "hidden")
        self.norm = None if norm is None else new_norm(self, "norm", norm)
        self.dropout = checks.probability("dropout", dropout)
        if self.dropout:
            self.seed_generator = keras.random.SeedGenerator(self.seed)
        self.head = self._new_head(size, bool(use_bias))

    def _new_head(self, size: int, use_bias: bool) -> keras.Layer:
        return new_projection(self, "head", size, use_bias=use_bias)

    @property
    def _state_size(self) -> int:
        return self.model_size

    @property
    def _head_layers(self) -> Iterator[keras.Layer]:
        """Not a list, under whose name Keras would save these layers."""
        return filter(None, (self.hidden, self.norm, self.head))

    def _named_outputs(self) -> dict[str, Output]:
        return {"logits": Output()}

    def build(self, input_shape: Any = None) -> None:
        super().build()
        x = keras.KerasTensor((None, self._state_size), self.compute_dtype)
        for layer in self._head_layers:
            x = layer(x)

    def _head_input(self, x: Tensor, training: bool | None) -> Tensor:
        """As a matrix, from `[B,D]` or `[B,L,D]`."""
        rows = ops.cast(ops.reshape(x, (-1, self._state_size)), self.compute_dtype)
        for layer in filter(None, (self.hidden, self.norm)):
            rows = layer(rows)
        return drop(rows, self.dropout, self.seed_generator) if training and self.dropout else rows

    def _logits(self, x: Tensor, training: bool | None) -> Tensor:
        """In at least float32."""
        logits = self.head(self._head_input(x, training))
        return widen(ops.reshape(logits, (*ops.shape(x)[:-1], self.head.units)))


class PerTokenTask(HeadedTask):
    """A task with a class for each token. A negative one, or one on padding, does not count."""

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        return self._tokens(self._named(inputs))[1]

    def _counted(self, x: Any, y: Tensor | None) -> Tensor | None:
        tokens, real = self._tokens(self._named(x))
        classes = class_labels(y, tokens)
        return real if classes is None else both(classes >= 0, real)
