"""A recurrent encoder and decoder with soft attention, in place of the Transformer."""

from typing import Any

import keras
from keras import ops

import keras_attention as ka
from keras_attention.backend.types import Tensor
from keras_attention.models.base import TokenModel
from keras_attention.models.generation import Generative

from .vocabulary import END, PAD, START

EMBEDDING_SIZE = 64


@keras.saving.register_keras_serializable(package="pronunciation")
class RecurrentPronouncer(Generative, TokenModel):
    """Bidirectional LSTMs read the letters, and an `AttentionDecoder` writes the phonemes.

    The base classes give it the inputs, `generate` and serving signatures of a
    `Seq2SeqTransformer`, in return for `start_decoding` and `decode_step`.
    """

    prefixes = ("encoder_", "decoder_")
    optional_inputs = ()
    continues_prompt, end_token, max_length = False, END, None

    def __init__(
        self,
        letter_count: int,
        phoneme_count: int,
        size: int,
        layer_count: int,
        decoder_layer_count: int,
        dropout: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(size, PAD, None, kwargs)
        self.input_vocabulary_sizes = {
            "encoder_tokens": letter_count,
            "decoder_tokens": phoneme_count,
        }
        self.letter_embedding, self.phoneme_embedding = (
            keras.layers.Embedding(count, EMBEDDING_SIZE, keras.initializers.RandomNormal(0, 0.5))
            for count in (letter_count, phoneme_count)
        )
        self.encoders = [
            keras.layers.Bidirectional(
                keras.layers.LSTM(size, return_sequences=True, dropout=dropout)
            )
            for _ in range(layer_count)
        ]
        for encoder in self.encoders:  # Or Keras 3.16 warns that they drop their masks.
            for layer in (encoder, encoder.forward_layer, encoder.backward_layer):
                layer.supports_masking = True
        width = 2 * size
        self.decoder = ka.AttentionDecoder(
            [keras.layers.LSTMCell(width, dropout=dropout) for _ in range(decoder_layer_count)],
            ka.GeneralizedDotProductSoftAttention(width, width),
            name="cross_attention",
        )
        self.head = keras.layers.Dense(phoneme_count)

    def build(self, input_shape: Any = None) -> None:
        tokens = keras.KerasTensor((None, None), "int32")
        self.head(self.decoder(self.phoneme_embedding(tokens), self.encode(tokens, None)))

    def encode(self, tokens: Tensor, real: Tensor | None) -> Tensor:
        x = self.letter_embedding(tokens)
        for encoder in self.encoders:
            x = encoder(x, mask=real)
        return x

    def call(self, inputs: dict[str, Tensor], training: bool | None = None) -> Tensor:
        """`fit` turns dropout on only if this takes `training`, which Keras then hands down."""
        letters, phonemes = inputs["encoder_tokens"], inputs["decoder_tokens"]
        real_letters = inputs.get("encoder_padding_mask", letters != PAD)
        states = self.decoder(
            self.phoneme_embedding(phonemes),
            self.encode(letters, real_letters),
            mask=inputs.get("decoder_padding_mask", phonemes != PAD),
            memory_mask=real_letters,
        )
        return ops.cast(self.head(states), "float32")

    def start_decoding(
        self, tokens: Tensor, padding_mask: Tensor, max_new_tokens: int
    ) -> tuple[Tensor, Any]:
        cache = self.decoder.new_cache(self.encode(tokens, padding_mask), padding_mask)
        return ops.full(ops.shape(tokens)[:1], START, "int32"), cache

    def decode_step(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        states, cache = self.decoder.extend(self.phoneme_embedding(tokens[:, None]), cache)
        return self.head(states[:, 0]), cache
