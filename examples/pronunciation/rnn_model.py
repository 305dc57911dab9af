"""A recurrent encoder and decoder with soft attention, in place of the Transformer."""

from typing import Any

import keras
from keras import ops

import keras_attention as ka

from .vocabulary import END, PAD, START

EMBEDDING_SIZE = 64
Tensor = Any  # Of whichever backend.


@keras.saving.register_keras_serializable(package="pronunciation")
class RecurrentPronouncer(ka.Generative, ka.TokenModel):
    """Bidirectional LSTMs read the letters, and an `AttentionDecoder` writes the phonemes.

    `ka.TokenModel` gives it the inputs and the loss of a `Seq2SeqTransformer`, and `ka.Generative`
    gives it `generate`, in return for `make_decoder`. Both reach its export.
    """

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
        sizes = {"encoder_tokens": letter_count, "decoder_tokens": phoneme_count}
        super().__init__(sizes, pad_token=PAD, **kwargs)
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

    def make_decoder(self) -> ka.generation.Decoder:
        return RecurrentDecoder(self)


class RecurrentDecoder(ka.generation.Decoder):
    """The cache holds the LSTM's state, and the encoded letters that it attends to."""

    start_token, end_token, pad_token = START, END, PAD

    def __init__(self, model: RecurrentPronouncer) -> None:
        letter_count, self.vocabulary_size = model.input_vocabulary_sizes.values()
        self.model, self.prompt = model, ka.generation.Tokens(letter_count, pad_token=PAD)

    def start(
        self, prompt: ka.generation.Rows, decoder_prompt: Any, capacity: int
    ) -> tuple[Any, ...]:
        cache = self.model.decoder.new_cache(self.model.encode(*prompt), prompt.mask)
        return None, cache, decoder_prompt

    def step(self, context: None, cache: Any, tokens: Tensor) -> tuple[Tensor, Any]:
        x = self.model.phoneme_embedding(tokens[:, None])
        states, cache = self.model.decoder.extend(x, cache)
        return self.model.head(states[:, 0]), cache
