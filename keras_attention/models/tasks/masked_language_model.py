"""A model that predicts the tokens which are hidden from an encoder."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.models.embedding import table_of
from keras_attention.models.signature import Signature
from keras_attention.models.tasks.base import PerTokenTask, is_causal
from keras_attention.models.token_encoder import TokenEncoder
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.templates import as_child
from keras_attention.support.tensors import wide_dtype, widen
from keras_attention.training.chunked_loss import Head
from keras_attention.training.losses import TokenCrossentropy
from keras_attention.training.token_metrics import TokenAccuracy

# For the loss, the bias is one more column of the table. So many keep its rows aligned.
_BIAS_COLUMNS = 8


class TokenBias(keras.Layer):
    """The only weight of a tied head."""

    def __init__(self, size: int, use_bias: bool, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.size, self.use_bias = size, use_bias

    def build(self, input_shape: Any = None) -> None:
        if self.use_bias:
            self.bias = self.add_weight((self.size,), "zeros", autocast=False, name="bias")

    def call(self, logits: Tensor) -> Tensor:
        return logits + ops.cast(self.bias, logits.dtype) if self.use_bias else logits


@register
class MaskedLanguageModel(PerTokenTask):
    """A `backbone` and a head that is tied to its embedding: tokens `[B,L]` to logits `[B,L,V]`.

    The labels are `[B,L]`, and negative wherever nothing is to be predicted, as `tokenizer.mask`
    makes them. With the default loss, `fit` and `evaluate` compute logits only at the others.

    Args:
        backbone: a `TokenEncoder` that is not causal. It is held as it is, with its weights.
        hidden, norm: templates of the layers before the head, which must keep the width. By
            default they are BERT's: a `Dense` with GELU, and a `LayerNormalization`.
        use_bias: whether the logits have a bias.
        seed: for the initial weights of `hidden`.

    Call arguments:
        As for `Classifier`.

    Example:
        >>> model = ka.MaskedLanguageModel(ka.TokenEncoder(20, 8, 2, 1))
        >>> model.compile(optimizer="adam")
        >>> tokens, labels = np.array([[3, 1, 5, 0]]), np.array([[-100, 4, -100, -100]])
        >>> sorted(model.fit(tokens, labels, verbose=0).history)
        ['loss', 'token_accuracy']
    """

    _answers = "masks"
    _has_builtin_objective = Shortcut("__call__", "call", "compute_loss", "compute_metrics")

    def __init__(
        self,
        backbone: TokenEncoder,
        *,
        hidden: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        use_bias: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(backbone, TokenEncoder):
            raise ValueError(
                f"backbone must be a TokenEncoder. Received {type(backbone).__name__}."
            )
        if is_causal(backbone.encoder):
            raise ValueError("The backbone is causal, so a mask would see nothing after itself.")
        super().__init__(backbone, seed, kwargs)
        hidden = keras.layers.Dense(self.model_size, "gelu") if hidden is None else hidden
        norm = keras.layers.LayerNormalization(epsilon=1e-5) if norm is None else norm
        self._add_head(backbone.embedding.input_dim, hidden, norm, 0.0, use_bias)

    def _new_head(self, size: int, use_bias: bool) -> keras.Layer:
        return TokenBias(size, use_bias, **as_child(self, "head"))

    @property
    def _head_layers(self) -> Iterator[keras.Layer]:
        """Without the bias, which belongs to the table: an adapter leaves both as they are."""
        return filter(None, (self.hidden, self.norm))

    def build(self, input_shape: Any = None) -> None:
        super().build()
        shape = None, self.model_size
        for layer in self._head_layers:
            shape = layer.compute_output_shape(shape)
        if shape[-1] != self.model_size:
            raise ValueError(
                f"hidden must keep the width, {self.model_size}. It gives {shape[-1]}."
            )
        if not self.head.built:
            self.head.build(None)

    def _logits(self, x: Tensor, training: bool | None) -> Tensor:
        rows = self._head_input(x, training)
        table = ops.cast(table_of(self.backbone.embedding), rows.dtype)
        logits = backend.matmul(rows, table, transpose_b=True)
        return ops.reshape(self.head(widen(logits)), (*ops.shape(x)[:-1], self.head.size))

    def _outputs(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        states = self._read(inputs, training, **bound)[0]
        if not self._gives_states:
            return self._logits(states, training)
        states = ops.reshape(self._head_input(states, training), ops.shape(states))
        widths = [(0, 0), (0, 0), (0, _BIAS_COLUMNS * self.head.use_bias)]
        return ops.pad(states, widths, constant_values=1)

    @property
    def _can_skip_logits(self) -> bool:
        return self._has_builtin_objective and not self.activity_regularizer

    def _head(self) -> tuple[Head, bool]:
        table = table_of(self.backbone.embedding)
        if self.head.use_bias:
            bias = ops.cast(self.head.bias, table.dtype)[:, None]
            table = ops.concatenate([table, ops.pad(bias, [(0, 0), (0, _BIAS_COLUMNS - 1)])], 1)
        is_trained = self.backbone.embedding.trainable_weights or self.head.trainable_weights
        return Head(table, True, self.compute_dtype), bool(is_trained)

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        return keras.KerasTensor((*rows, self.head.size), wide_dtype(self.compute_dtype))

    def _signature(self) -> Signature:
        whole = super()._signature()

        def states(inputs: dict[str, Tensor], is_bounded: bool) -> Tensor:
            return self.backbone._signature().call(inputs, is_bounded)

        return dataclasses.replace(whole, in_two=(states, lambda x: self._logits(x, False)))

    @property
    def _problem(self) -> str | None:
        return "single_label"

    def _default_objective(self) -> tuple[Any, Any]:
        return TokenCrossentropy(), TokenAccuracy("token_accuracy")
