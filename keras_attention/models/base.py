"""What this package's Transformer models share: their parts, their `call`, and their origin."""

import dataclasses
import inspect
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, ClassVar

import keras
import numpy as np

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.recording import is_recording
from keras_attention.layers.transformer.stacks import Stack
from keras_attention.models.embedding import embed, new_embedding
from keras_attention.models.signature import Signature
from keras_attention.models.token_model import TokenModel
from keras_attention.positions import Sinusoidal
from keras_attention.support import checks, sublayers
from keras_attention.support.overrides import Shortcut
from keras_attention.support.target_device import on_device
from keras_attention.support.templates import as_child, checked_seed, derive_seed

STACK_OPTIONS = set(inspect.signature(Stack.__init__).parameters) - {"self", "kwargs"}


def checked_token(name: str, token: Any, vocabulary_size: int) -> int:
    if checks.count(name, token, minimum=0) >= vocabulary_size:
        raise ValueError(
            f"{name} must be in the vocabulary of {vocabulary_size}. Received {token}."
        )
    return int(token)


def class_labels(y: Tensor | None, tokens: Tensor) -> Tensor | None:
    """`[B,L]`, the class of each token; None if the labels are distributions."""
    if y is None or (len(y.shape) == 3 and y.shape[-1] != 1):
        return None
    y = y[..., 0] if len(y.shape) == 3 else y
    checks.shape("y", y, "B, L", tuple(tokens.shape))
    return on_device(keras.ops.cast(y, "int32"))


class TransformerModel(TokenModel):
    """A subclass writes `_outputs`, and hands its stacks `bound`, which may hold `max_width`."""

    optional_inputs: ClassVar[tuple[str, ...]] = ("document_ids", "positions")
    _settable: ClassVar[tuple[str, ...]] = ("pad_token", "start_token", "end_token", "logit_scale")
    _origin: str | None = None  # JSON from `from_huggingface`, by which the model is written back.
    _has_builtin_call = Shortcut("__call__", "call")
    max_length: int | None

    def __init__(
        self, model_size: int, pad_token: int | None, seed: int | None, kwargs: dict[str, Any]
    ) -> None:
        super().__init__({}, pad_token=pad_token, **kwargs)
        self.model_size = checks.count("model_size", model_size)
        self.seed = checked_seed(seed)

    def _checked_attribute(self, name: str, value: Any) -> Any:
        if name == "logit_scale":
            return checks.positive(name, value)
        if name == "end_token" and np.ndim(value) == 1:
            return tuple(self._checked_output_token(name, token) for token in value)
        if name == "start_token" or (name == "end_token" and value is not None):
            return self._checked_output_token(name, value)
        return super()._checked_attribute(name, value)

    def _checked_output_token(self, name: str, token: Any) -> int:
        return checked_token(name, token, self._output_spec((None, None)).shape[-1])

    def _new_stack(self, kind: Any, name: str, arguments: dict[str, Any], **others: Any) -> Any:
        """A stack with those of the constructor's `arguments` that it takes, unless `others` do."""
        options = {key: x for key, x in arguments.items() if key in STACK_OPTIONS} | others
        return kind(**options | as_child(self, name) | {"seed": derive_seed(name, self.seed)})

    def _choose_scale(self, scale_embeddings: bool | None, stack: Stack) -> None:
        checks.choice("scale_embeddings", scale_embeddings, None, True, False)
        swamped = isinstance(stack.position, Sinusoidal)
        self.scale_embeddings = swamped if scale_embeddings is None else scale_embeddings
        self.max_length = None if stack.position is None else stack.position.max_length

    def _new_embedding(self, name: str, count: int, tied: bool = False) -> keras.layers.Embedding:
        return new_embedding(self, name, count, self.scale_embeddings, tied)

    def _embed(self, embedding: keras.Layer, name: str, tokens: Tensor, real: Tensor) -> Tensor:
        x = embed(embedding, name, tokens, real)
        return x * self.model_size**0.5 if self.scale_embeddings else x

    def build(self, input_shape: Any = None) -> None:
        """Make all weights. The constructor's sizes are enough, so no shape is needed."""
        for _, child in sublayers.children(self):
            if not child.built:
                takes_tokens = isinstance(child, keras.layers.Embedding)
                child.build((None, None) if takes_tokens else (None, None, self.model_size))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"origin": self._origin} if self._origin else {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        model = super().from_config({name: x for name, x in config.items() if name != "origin"})
        model._origin = config.get("origin")
        return model

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        return self._outputs(self._named(inputs), training)

    def _outputs(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        raise NotImplementedError

    def _call_within(self, inputs: Any, training: bool | None, **bound: int) -> Tensor:
        """A call that uses `bound`, unless an override might make the sequences longer."""
        if bound and self._has_builtin_call:
            return self._outputs(self._named(inputs), training, **bound)
        return self(inputs, training=training)

    def _states(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        """`[B,L,model_size]`, which a task's head reads."""
        return self._call_within(inputs, training, **bound)

    def _recomputed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_recording():  # Recorded weights have to outlive the call.
            return function(*args, **kwargs)
        # The second run may be in another thread, and has to give states if the first did.
        return super()._recomputed(partial(copy_context().run, function), *args, **kwargs)

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        raise NotImplementedError

    def compute_output_shape(self, input_shape: Any) -> Shape:
        inputs = keras.tree.map_shape_structure(keras.KerasTensor, input_shape)
        return tuple(self.compute_output_spec(inputs).shape)

    def compute_output_spec(self, inputs: Any, *_: Any, **__: Any) -> keras.KerasTensor:
        inputs = self._named(inputs)
        tokens = [self._tokens(inputs, prefix)[0] for prefix in self._prefixes]
        return self._output_spec(tuple(tokens[-1].shape))

    def _signature(self) -> Signature:
        def call(inputs: dict[str, Tensor], is_bounded: bool) -> Tensor:
            bound = {"max_width": self.max_length} if is_bounded and self.max_length else {}
            return self._call_within(inputs, False, **bound)

        signature = dataclasses.replace(super()._signature(), call=call, max_length=self.max_length)
        return dataclasses.replace(signature, token_type_count=self._token_type_count)

    def _compile_with_defaults(self, optimizer: Any, loss: Any, *args: Any, **kwargs: Any) -> None:
        """For a subclass that has `_default_objective` and `_metric_named`."""
        if loss is None:
            loss, metric = self._default_objective()
            if len(args) < 2 and kwargs.get("metrics") is None:
                kwargs["metrics"] = [metric]
        args, kwargs = keras.tree.map_structure(
            lambda x: self._metric_named(x) if isinstance(x, str) else x, (args, kwargs)
        )
        super().compile(optimizer, loss, *args, **kwargs)

    @property
    def _has_a_label_per_token(self) -> bool:
        return self.pad_token is not None or self._has_builtin_call  # A subclass may pool.
