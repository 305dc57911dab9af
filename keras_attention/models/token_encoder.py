"""A Transformer encoder from tokens to states."""

from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.layers.transformer.stacks import TransformerEncoder
from keras_attention.layers.transformer.templates import Attentions
from keras_attention.models.base import TransformerModel
from keras_attention.models.embedding import embed, new_embedding
from keras_attention.positions import PositionScheme
from keras_attention.support import checks
from keras_attention.support.configured import register


@register
class TokenEncoder(TransformerModel):
    """An `embedding` and an `encoder`: tokens `[B,L]` to states `[B,L,model_size]`, as in BERT.

    The output carries the padding as its Keras mask, so a pooling layer after it ignores padding.

    Args:
        vocabulary_size: the number of tokens.
        model_size, head_count, layer_count, head_size, feed_forward_size: as for
            `TransformerEncoder`.
        pad_token: the token that is padding; None if there is none.
        token_type_count: adds a `token_type_embedding` of this many types.
        scale_embeddings: multiply them by √model_size; by default, under sinusoidal positions.
        condition_size: the width of `condition`, if a template takes one; by default `model_size`.
        seed: for the initial weights and for dropout.
        position, input_norm, final_norm, dropout, drop_path, input_dropout, norm_first, attention,
            feed_forward, norm, norm_outputs, first_attention_norm, recompute: as for
            `TransformerEncoder`.

    Call arguments:
        inputs: the tokens, or a dict of `tokens` and any of `padding_mask` (which wins over
            `pad_token`), `document_ids`, `positions` and `token_types` (else 0), each `[B,L]`.
            Unless the attention is causal, only `document_ids` keep packed documents apart.
            It may also hold the stack's `coordinates`, `prefix_lengths` and `condition`, and in
            place of the tokens `embeddings` `[B,L,model_size]`, such as `embed(tokens)` gives.
        training: whether dropout acts.

    Example:
        >>> model = ka.TokenEncoder(100, model_size=16, head_count=4, layer_count=2)
        >>> tuple(model(np.array([[5, 6, 7, 0]])).shape)
        (1, 4, 16)
    """

    optional_inputs = (*TransformerModel.optional_inputs, "token_types")
    _parts = ("embedding", "token_type_embedding", "encoder")

    def __init__(
        self,
        vocabulary_size: int,
        model_size: int,
        head_count: int,
        layer_count: int,
        head_size: int | None = None,
        feed_forward_size: int | None = None,
        *,
        pad_token: int | None = 0,
        token_type_count: int | None = None,
        scale_embeddings: bool | None = None,
        position: PositionScheme | str | None = "auto",
        input_norm: bool | keras.Layer = False,
        final_norm: bool | keras.Layer | None = None,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        input_dropout: float | None = None,
        norm_first: bool | None = None,
        attention: Attentions = None,
        feed_forward: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        norm_outputs: bool | keras.Layer = False,
        first_attention_norm: bool = True,
        condition_size: int | None = None,
        recompute: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_size, pad_token, seed, kwargs)
        self.vocabulary_size = checks.count("vocabulary_size", vocabulary_size)
        self.input_vocabulary_sizes = {"tokens": self.vocabulary_size}
        self.token_type_count = checks.optional_count("token_type_count", token_type_count)
        self._token_type_count = self.token_type_count
        self.encoder = self._new_stack(TransformerEncoder, "encoder", locals())
        self._choose_scale(scale_embeddings, self.encoder)
        self.embedding = self._new_embedding("embedding", vocabulary_size)
        self.token_type_embedding = token_type_count and new_embedding(
            self, "token_type_embedding", token_type_count, scaled=False
        )

    def _outputs(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        x, given = self._stack_inputs(inputs, self.encoder)
        if self.token_type_embedding is not None:
            types = inputs.get("token_types", ops.zeros(ops.shape(x)[:2], "int32"))
            types = checks.integers("token_types", types)
            checks.shape("token_types", types, "B, L", tuple(x.shape[:2]))
            x = x + embed(self.token_type_embedding, "token_types", types, given["mask"])
        elif "token_types" in inputs:
            raise ValueError("Received token_types, but this model has no token_type_count.")
        states = self.encoder(x, training=training, **given, **bound)
        return ops.cast(states, self.compute_dtype)  # The stack may have a wider policy.

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        return keras.KerasTensor((*rows, self.model_size), self.compute_dtype)
