"""An encoder-decoder Transformer."""

from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.cache.full import StackCache
from keras_attention.core.arguments import checked_ids
from keras_attention.core.token_positions import real_first, take_columns, token_positions
from keras_attention.generation.inputs import Input, Tokens
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.layers.transformer.stacks import TransformerDecoder, TransformerEncoder
from keras_attention.layers.transformer.templates import Attentions
from keras_attention.models.base import STACK_OPTIONS, checked_token
from keras_attention.models.next_token import DECODING_METHODS, EndToken, NextTokenModel
from keras_attention.positions import PositionScheme
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.target_device import on_device
from keras_attention.support.templates import clone
from keras_attention.support.tensors import fill, indices

_IDS = "encoder_document_ids", "decoder_document_ids"


@register
class Seq2SeqTransformer(NextTokenModel):
    """An `encoder` and a `decoder`: two token sequences to the decoder's next-token logits.

    Their embeddings are `encoder_embedding` and `decoder_embedding`. The caller shifts the labels:
    the decoder's tokens begin with `start_token`, and the labels end with `end_token`.

    Args:
        encoder_vocabulary_size, decoder_vocabulary_size: the numbers of tokens.
        model_size, head_count, layer_count, head_size, feed_forward_size: for both stacks.
        decoder_layer_count: by default `layer_count`.
        pad_token: the token that is padding; None if there is none. The decoder's first token is
            real even if it is this one, and so is a `start_token` that begins a packed pair.
        start_token: the decoder's first token in `generate`.
        end_token: the token, or tokens, at which `generate` stops; None for none.
        share_embeddings: one embedding for both vocabularies, which must be of one size.
        tie_embeddings, scale_embeddings, logit_scale, condition_size, seed: as for `LanguageModel`.
        cross_attention: True, or a template, as for `TransformerDecoder`.
        position, input_norm, final_norm, dropout, drop_path, input_dropout, norm_first, attention,
            feed_forward, norm, norm_outputs, first_attention_norm, recompute: as for
            `TransformerEncoder`; each stack gets its own clones.

    Call arguments:
        inputs: a dict of `encoder_tokens` `[B,T]` and `decoder_tokens` `[B,L]`. It may also hold
            `encoder_padding_mask` and `decoder_padding_mask`, which win over `pad_token`, and for
            packed pairs `encoder_document_ids` and `decoder_document_ids`. As for `LanguageModel`,
            it takes `embeddings` and `coordinates` after either prefix, `decoder_prefix_lengths`,
            and one `condition` for both stacks.
        training: whether dropout acts.

    Example:
        >>> model = ka.Seq2SeqTransformer(30, 40, model_size=8, head_count=2, layer_count=1)
        >>> inputs = {"encoder_tokens": np.array([[5, 6, 7]]), "decoder_tokens": np.array([[1, 9]])}
        >>> tuple(model(inputs).shape)
        (1, 2, 40)
    """

    optional_inputs = (
        *_IDS,
        *("encoder_embeddings", "decoder_embeddings", "encoder_coordinates", "decoder_coordinates"),
        *("decoder_prefix_lengths", "condition"),
    )
    _parts = ("encoder_embedding", "encoder", "decoder_embedding", "decoder", "output_projection")
    _prompt_extras = ("embeddings", "condition", "coordinates")
    continues_prompt = False
    _has_builtin_decoding = Shortcut(*DECODING_METHODS)

    def __init__(
        self,
        encoder_vocabulary_size: int,
        decoder_vocabulary_size: int,
        model_size: int,
        head_count: int,
        layer_count: int,
        head_size: int | None = None,
        feed_forward_size: int | None = None,
        *,
        decoder_layer_count: int | None = None,
        pad_token: int | None = 0,
        start_token: int = 1,
        end_token: EndToken = 2,
        share_embeddings: bool = False,
        tie_embeddings: bool = False,
        scale_embeddings: bool | None = None,
        logit_scale: float = 1.0,
        cross_attention: MultiHeadAttention | bool = True,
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
        inputs = checks.count("encoder_vocabulary_size", encoder_vocabulary_size)
        outputs = checks.count("decoder_vocabulary_size", decoder_vocabulary_size)
        self.encoder_vocabulary_size, self.decoder_vocabulary_size = inputs, outputs
        self.input_vocabulary_sizes = {"encoder_tokens": inputs, "decoder_tokens": outputs}
        self.start_token = checked_token("start_token", start_token, outputs)
        self.share_embeddings = bool(share_embeddings)
        if share_embeddings and inputs != outputs:
            raise ValueError(
                f"share_embeddings needs vocabularies of one size. Received {inputs} and {outputs}."
            )
        if cross_attention is False:
            raise ValueError("cross_attention must be True or a template. Use a LanguageModel.")
        depth = checks.optional_count("decoder_layer_count", decoder_layer_count) or layer_count
        options = {name: x for name, x in locals().items() if name in STACK_OPTIONS}
        del options["cross_attention"]
        options["condition_size"] = condition_size
        self.encoder = self._new_stack(TransformerEncoder, "encoder", options)
        for name, x in options.items():  # Clone, or a seeded template would seed both stacks alike.
            options[name] = clone(x, self, f"decoder_{name}") if isinstance(x, keras.Layer) else x
        if isinstance(attention, list | tuple):
            options["attention"] = [clone(x, self, "decoder_attention") for x in attention]
        options |= {"cross_attention": cross_attention, "layer_count": depth}
        self.decoder = self._new_stack(TransformerDecoder, "decoder", options)
        self._choose_scale(scale_embeddings, self.decoder)
        self.decoder_embedding = self._new_embedding("decoder_embedding", outputs, tie_embeddings)
        own = None if share_embeddings else self._new_embedding("encoder_embedding", inputs)
        self.encoder_embedding = own or self.decoder_embedding
        self._add_head(tie_embeddings, logit_scale, end_token)

    def _unpadded(self, tokens: Tensor, prefix: str, inputs: dict[str, Tensor]) -> Tensor:
        real = super()._unpadded(tokens, prefix, inputs)
        if prefix == "encoder_" or isinstance(tokens, keras.KerasTensor):
            return real
        length = ops.shape(tokens)[1]
        if self.start_token == self.pad_token and self._is_packed(inputs):
            encoder_ids, ids = (checked_ids(name, inputs[name]) for name in _IDS)
            encoder_real = self._tokens(inputs, "encoder_")[1]
            if encoder_real is None:  # Embeddings may come without a mask.
                encoder_real = ops.ones(ops.shape(inputs["encoder_embeddings"])[:2], "bool")
            encoder_ids = ops.broadcast_to(encoder_ids, ops.shape(encoder_real))
            # Padding may have an id of its own, but no real token of the encoder shares that. So
            # count the encoder's real tokens of each id, by putting the decoder's after them.
            counted = ops.concatenate([encoder_real, ops.zeros_like(real)], axis=1)
            all_ids = ops.concatenate([encoder_ids, ids], axis=1)
            start = ops.shape(encoder_real)[1]
            is_pair = token_positions(start + length, counted, all_ids)[:, start:] >= 0
            real = real | (is_pair & ops.equal(token_positions(length, None, ids), 0))
        return real | (indices(length) < 1)

    def _is_packed(self, inputs: dict[str, Tensor]) -> bool:
        encoder_ids, ids = (inputs.get(name) for name in _IDS)
        if encoder_ids is None and ids is None:
            return False
        if encoder_ids is None or ids is None:
            raise ValueError(f"Packed pairs need both of {_IDS}. Received one.")
        first, second = (inputs[self._sequence_name(x, inputs)].shape[:2] for x in self._prefixes)
        checks.rows("encoder_document_ids", encoder_ids, "B, T", *first)
        checks.shape("decoder_document_ids", ids, "B, L", tuple(second))
        return True

    def _unpadded_after(self, tokens: Tensor, cached_length: Tensor) -> Tensor:
        slots = cached_length[:, None] + indices(ops.shape(tokens)[1])
        return ops.not_equal(on_device(tokens), self.pad_token) | (slots < 1)

    def _prompt(self) -> Input:
        size = self.encoder_vocabulary_size
        return Tokens(size, pad_token=self.pad_token, max_length=self.max_length)

    def _encode(
        self, inputs: dict[str, Tensor], training: bool | None, **bound: int
    ) -> tuple[Tensor, Tensor]:
        x, given = self._stack_inputs(inputs, self.encoder, "encoder_")
        return self.encoder(x, training=training, **given, **bound), given["mask"]

    def _encode_prompts(
        self, tokens: Tensor, real: Tensor | None, *, condition: Tensor | None = None, **extras: Any
    ) -> tuple[Tensor, Tensor]:
        given = {"tokens": tokens, "padding_mask": real, **extras}
        inputs = {f"encoder_{name}": x for name, x in given.items()}
        return self._encode(inputs | {"condition": condition}, False)

    def _states(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        encoded, encoder_real = self._encode(inputs, training, **bound)
        x, given = self._stack_inputs(inputs, self.decoder, "decoder_")
        given["encoder_output_mask"] = encoder_real
        if self._is_packed(inputs):
            given["encoder_document_ids"] = inputs["encoder_document_ids"]
        return self.decoder(x, encoded, training=training, **given, **bound)

    def _reading_itself(self, tokens: Tensor, real: Tensor | None) -> dict[str, Tensor]:
        """Inputs for one text: the decoder reads it too, one token later, as in BART's tasks."""
        real = ops.ones_like(tokens, "bool") if real is None else real
        before = token_positions(ops.shape(tokens)[1], real) - 1
        shifted = take_columns(take_columns(tokens, real_first(real)), ops.maximum(before, 0))
        return {
            "encoder_tokens": tokens,
            "encoder_padding_mask": real,
            "decoder_tokens": fill(before >= 0, shifted, self.start_token),
            "decoder_padding_mask": real,
        }

    @backend.untransformed
    def new_cache(
        self,
        batch_size: int | Tensor,
        max_length: int | Tensor,
        encoder_tokens: Tensor,
        encoder_padding_mask: Tensor | None = None,
        *,
        condition: Tensor | None = None,
    ) -> StackCache:
        """Run the encoder, and give a cache for `extend` for `max_length` tokens a row."""
        if not self.built:
            self.build()
        tokens, real = backend.densify(encoder_tokens)
        tokens = checks.as_exact_tensor("encoder_tokens", tokens)
        real = real if encoder_padding_mask is None else encoder_padding_mask
        encoded = self._encode_prompts(tokens, real, condition=condition)
        return self.decoder.new_cache(batch_size, max_length, *encoded)

    def start_decoding(
        self, tokens: Tensor, padding_mask: Tensor, max_new_tokens: int
    ) -> tuple[Tensor, StackCache]:
        """Encode the prompts. Every row's loop starts from `start_token`."""
        batch = ops.shape(tokens)[0]
        cache = self.new_cache(batch, max_new_tokens, tokens, padding_mask)
        return ops.full((batch,), self.start_token, "int32"), cache
