"""What this package's Transformer models share: their parts, their `call`, and their origin."""

import dataclasses
import inspect
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.recording import is_recording
from keras_attention.layers.transformer.stacks import Stack
from keras_attention.models.embedding import embed, new_embedding
from keras_attention.models.embedding_node import EmbeddingNode
from keras_attention.models.signature import Signature
from keras_attention.models.token_model import TokenModel
from keras_attention.positions import Sinusoidal
from keras_attention.support import checks, sublayers
from keras_attention.support.configured import builtin_class
from keras_attention.support.keras_masks import padding_of, with_mask
from keras_attention.support.overrides import Shortcut
from keras_attention.support.target_device import on_device
from keras_attention.support.templates import as_child, checked_seed, derive_seed
from keras_attention.support.tensors import zero_rows

STACK_OPTIONS = set(inspect.signature(Stack.__init__).parameters) - {"self", "kwargs"}
PLACES = (
    "document_ids",
    "positions",
    "coordinates",
    "prefix_lengths",
)  # They go to a stack as given.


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

    optional_inputs: ClassVar[tuple[str, ...]] = ("embeddings", *PLACES, "condition")
    _parts: ClassVar[
        tuple[str, ...]
    ]  # The attributes that may hold sublayers, as they act in turn.
    _settable: ClassVar[tuple[str, ...]] = ("pad_token", "start_token", "end_token", "logit_scale")
    _origin: str | None = None  # JSON from `from_huggingface`, by which the model is written back.
    _has_builtin_call = Shortcut("__call__", "call")
    max_length: int | None
    condition_size: int | None = None
    _builds_on_demand = _is_built = False

    def __init__(
        self, model_size: int, pad_token: int | None, seed: int | None, kwargs: dict[str, Any]
    ) -> None:
        super().__init__({}, pad_token=pad_token, **kwargs)
        self.model_size = checks.count("model_size", model_size)
        self.seed = checked_seed(seed)

    def _constructed(self) -> None:
        super()._constructed()
        self._builds_on_demand = self._has_builtin_build

    @property
    def _has_builtin_build(self) -> bool:
        """A subclass's own may need a shape, or may run only once."""
        builtin: Any = builtin_class(self)
        return type(self).build is builtin.build

    @property
    def built(self) -> bool:
        """True, since a model that has no weights yet makes them when this is first read.

        Keras's tools read it before they start. Until then, the sublayers can still be changed.
        """
        if self._builds_on_demand:
            self._builds_on_demand = False
            if not self._is_built:
                with backend.variable_scope_of(self):
                    self.build()  # Keras would take a shape of None for its export's signature.
        return self._is_built

    @built.setter
    def built(self, is_built: bool) -> None:
        self._is_built = is_built

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Keras's `summary`."""
        _ = self.built  # Keras asks only the sublayers.
        super().summary(*args, **kwargs)

    @property
    def layers(self) -> list[keras.Layer]:
        """Keras's, in the order in which they act."""
        # Keras names saved weights by their place among layers of one class, which this keeps.
        ranks = {id(getattr(self, name, None)): -i for i, name in enumerate(self._parts[::-1], 1)}
        return sorted(super().layers, key=lambda layer: ranks.get(id(layer), 0))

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
        stack = kind(**options | as_child(self, name) | {"seed": derive_seed(name, self.seed)})
        size = checks.optional_count("condition_size", arguments.get("condition_size"))
        if "condition" in stack._extras_in_use:
            self.condition_size = size or self.model_size
        elif size and (name == "decoder" or "decoder" not in self._parts):  # The last stack.
            raise ValueError(
                "condition_size has no effect without a template whose call takes condition, such "
                "as norm=ka.AdaptiveNorm()."
            )
        return stack

    def _choose_scale(self, scale_embeddings: bool | None, stack: Stack) -> None:
        checks.choice("scale_embeddings", scale_embeddings, None, True, False)
        swamped = isinstance(stack.position, Sinusoidal)
        self.scale_embeddings = swamped if scale_embeddings is None else scale_embeddings
        self.max_length = None if stack.position is None else stack.position.max_length

    def _new_embedding(self, name: str, count: int, tied: bool = False) -> keras.layers.Embedding:
        return new_embedding(self, name, count, self.scale_embeddings, tied)

    def _embedding_of(self, prefix: str) -> keras.layers.Embedding:
        return getattr(self, f"{prefix}embedding")

    @backend.untransformed
    def embed(self, tokens: Tensor) -> Tensor:
        """The `embeddings` `[B,L,model_size]` that stand for `tokens`; in a pair, the encoder's.

        The padding is their Keras mask. In a functional model, use this and not the sublayer
        `embedding`, of which Keras would load a second copy.
        """
        if not self.input_vocabulary_sizes:
            raise ValueError(f"This {type(self).__name__} reads no tokens.")
        if not self.built:
            self.build()
        if isinstance(tokens, keras.KerasTensor):
            return EmbeddingNode(self, dtype=self.compute_dtype)(tokens)
        tokens, extent = backend.densify(tokens)
        tokens = checks.integers("tokens", checks.as_exact_tensor("tokens", tokens))
        checks.shape("tokens", tokens, "B, L", (None, None))
        real = self._real_tokens(tokens) if extent is None else extent
        return with_mask(embed(self._embedding_of(self._prefixes[0]), "tokens", tokens, real), real)

    def _real_tokens(self, tokens: Tensor) -> Tensor | None:
        return None if self.pad_token is None else ops.not_equal(tokens, self.pad_token)

    def _embed(
        self, prefix: str, tokens: Tensor, real: Tensor | None, embeddings: Tensor | None = None
    ) -> Tensor:
        """The input of a stack. `embeddings` stand for what the table would give."""
        table = self._embedding_of(prefix)
        if embeddings is None:
            x = embed(table, f"{prefix}tokens", tokens, real)
        else:
            x = zero_rows(ops.cast(embeddings, table.compute_dtype), real)  # Padding may hold NaN.
        return x * self.model_size**0.5 if self.scale_embeddings else x

    def _stack_inputs(
        self, inputs: dict[str, Tensor], stack: Stack, prefix: str = ""
    ) -> tuple[Tensor, dict[str, Tensor | None]]:
        """The vectors of one sequence, and the keywords with which its `stack` is called."""
        tokens, real = self._tokens(inputs, prefix)
        given = {name: inputs.get(prefix + name) for name in PLACES}
        given |= {"mask": real, "condition": self._condition(inputs, stack)}
        return self._embed(prefix, tokens, real, inputs.get(f"{prefix}embeddings")), given

    def _condition(self, inputs: dict[str, Tensor], stack: Stack) -> Tensor | None:
        """The one for `stack`, which refuses it if no other stack of the model takes it either."""
        if (condition := inputs.get("condition")) is None or not self.condition_size:
            return condition
        checks.shape("condition", condition, "B, condition_size", (None, self.condition_size))
        return condition if "condition" in stack._extras_in_use else None

    def _tokens(self, inputs: dict[str, Tensor], prefix: str = "") -> tuple[Tensor, Tensor | None]:
        """For embeddings, stand-ins that are no token."""
        name, mask_name = f"{prefix}embeddings", f"{prefix}padding_mask"
        if (x := inputs.get(name)) is None:
            return super()._tokens(inputs, prefix)
        checks.shape(name, x, "B, L, model_size", (None, None, self.model_size))
        if "float" not in (dtype := checks.dtype_of(x)):
            raise ValueError(f"{name} must be floats. Received {dtype}.")
        if (real := padding_of(x, inputs.get(mask_name), mask_name)) is not None:
            checks.shape(mask_name, real, "B, L", tuple(x.shape[:2]))
        if isinstance(x, keras.KerasTensor):
            return keras.KerasTensor(x.shape[:2], "int32"), real
        return ops.full(ops.shape(x)[:2], -checks.INT32_MAX, "int32"), real

    def build(self, input_shape: Any = None) -> None:
        """Make any weights that are missing. The model does so by itself when they are needed."""
        for _, child in sublayers.children(self):
            if not child.built:
                takes_tokens = isinstance(child, keras.layers.Embedding)
                shape = (None, None) if takes_tokens else (None, None, self.model_size)
                is_conditioned = isinstance(child, Stack) and self.condition_size
                child.build(shape, *([None, (None, self.condition_size)] if is_conditioned else []))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"origin": self._origin} if self._origin else {})

    def build_from_config(self, config: dict[str, Any]) -> None:
        if self._has_builtin_build:  # As in `built`.
            config = {"shapes_dict": {}, "frozen": config.get("frozen", [])}
        super().build_from_config(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        model = super().from_config({name: x for name, x in config.items() if name != "origin"})
        model._origin = config.get("origin")
        model._builds_on_demand = False  # Keras would skip `build_from_config`.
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
        if input_shape is None:  # As `summary` asks of a backbone.
            return tuple(self._output_spec((None, None)).shape)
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
        return dataclasses.replace(
            signature, token_type_count=self._token_type_count, row_inputs=self._row_inputs
        )

    @property
    def _row_inputs(self) -> dict[str, Shape]:
        return {"condition": (None, self.condition_size)} if self.condition_size else {}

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
