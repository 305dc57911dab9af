"""An encoder-decoder Transformer from sound to tokens."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.cache.full import StackCache
from keras_attention.core.token_positions import real_first, take_columns
from keras_attention.generation.decoder import Decoder
from keras_attention.generation.inputs import Audio, Input
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.transformer.stacks import TransformerDecoder, TransformerEncoder
from keras_attention.layers.transformer.templates import Attentions
from keras_attention.models import log_mel
from keras_attention.models.base import checked_token
from keras_attention.models.next_token import DECODING_METHODS, EndToken, NextTokenModel
from keras_attention.positions import Learned, PositionScheme
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.keras_masks import padding_of
from keras_attention.support.overrides import Shortcut
from keras_attention.support.templates import as_child, clone, fresh_initializer
from keras_attention.support.tensors import indices, with_axes, zero_rows

_THEIR_NAMES = {
    "decoder_input_ids": "decoder_tokens",
    "decoder_attention_mask": "decoder_padding_mask",
}


@register
class SpeechToText(NextTokenModel):
    """Frames of features and a decoder's tokens to next-token logits, as in Whisper.

    From https://arxiv.org/abs/2212.04356. `first_convolution` and `second_convolution` halve the
    number of frames for the `encoder`. The `decoder` reads `decoder_embedding`, which also gives
    the logits. The caller shifts the labels, as for `Seq2SeqTransformer`. `generate` and `stream`
    take the features in place of tokens, and their `padding_mask` marks the real frames.

    Args:
        feature_size: the numbers in a frame, such as 80 mels.
        vocabulary_size: the number of tokens.
        model_size, head_count, layer_count, head_size: for both stacks.
        feed_forward_size: by default, with the default `feed_forward`, 4 times `model_size`.
        decoder_layer_count: by default `layer_count`.
        max_frame_count: the most real frames in a row. `log_mel` gives just as many.
        max_length: the most tokens that the decoder reads.
        pad_token, start_token, end_token: as for `Seq2SeqTransformer`; the first two must differ.
        encoder_position: the encoder's scheme, as for `TransformerEncoder`. The decoder's is
            `Learned(max_length)`.
        feed_forward: a template; by default one with GELU.
        condition_size: the width of `condition`, if a template takes one; by default `model_size`.
        seed: for the initial weights and for dropout.
        dropout, drop_path, attention, norm, recompute: as for `TransformerEncoder`, for both
            stacks.

    Call arguments:
        inputs: a dict of `features` `[B,frames,feature_size]` and `decoder_tokens` `[B,L]`. It may
            also hold `feature_mask` `[B,frames]`, `decoder_padding_mask` and `condition`.
            Hugging Face's `input_features` `[B,feature_size,frames]` and `decoder_input_ids` are
            read too.
        training: whether dropout acts.

    Example:
        >>> model = ka.SpeechToText(6, 20, 8, head_count=2, layer_count=1, max_frame_count=10)
        >>> features = model.log_mel(np.zeros((1, 1200), "float32"))
        >>> tuple(model({"features": features, "decoder_tokens": np.array([[1, 7]])}).shape)
        (1, 2, 20)
        >>> tuple(model.generate(features, max_new_tokens=3).tokens.shape)
        (1, 3)
    """

    optional_inputs = ("features", "feature_mask", "condition")
    _parts = ("first_convolution", "second_convolution", "encoder", "decoder_embedding", "decoder")
    continues_prompt = False
    _has_builtin_decoding = Shortcut(*DECODING_METHODS)

    def __init__(
        self,
        feature_size: int,
        vocabulary_size: int,
        model_size: int,
        head_count: int,
        layer_count: int,
        head_size: int | None = None,
        feed_forward_size: int | None = None,
        *,
        decoder_layer_count: int | None = None,
        max_frame_count: int = 3000,
        max_length: int = 448,
        pad_token: int | None = 0,
        start_token: int = 1,
        end_token: EndToken = 2,
        encoder_position: PositionScheme | str | None = "auto",
        dropout: float = 0.0,
        drop_path: float = 0.0,
        attention: Attentions = None,
        feed_forward: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        condition_size: int | None = None,
        recompute: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_size, pad_token, seed, kwargs)
        self.feature_size = checks.count("feature_size", feature_size)
        self.vocabulary_size = checks.count("vocabulary_size", vocabulary_size)
        self.input_vocabulary_sizes = {"decoder_tokens": self.vocabulary_size}
        self.max_frame_count = checks.count("max_frame_count", max_frame_count, minimum=2)
        self.start_token = checked_token("start_token", start_token, vocabulary_size)
        if start_token == pad_token:
            raise ValueError(f"start_token must differ from pad_token. Received {pad_token} twice.")
        if feed_forward is None:
            hidden_size = feed_forward_size or 4 * model_size
            feed_forward = FeedForward(model_size, hidden_size, activation="gelu")
        self.first_convolution = self._new_convolution("first_convolution", stride=1)
        self.second_convolution = self._new_convolution("second_convolution", stride=2)
        arguments = dict(locals())

        def new_stack(kind: Any, name: str, depth: int, position: Any) -> Any:
            # Clone, or a seeded template would seed both stacks alike.
            templates = keras.tree.map_structure(
                lambda x: clone(x, self, f"{name}_part") if isinstance(x, keras.Layer) else x,
                {"attention": attention, "feed_forward": feed_forward, "norm": norm},
            )
            own = {"layer_count": depth, "position": position, "norm_first": True}
            return self._new_stack(kind, name, arguments, **own, **templates)

        depth = checks.optional_count("decoder_layer_count", decoder_layer_count) or layer_count
        self.encoder = new_stack(TransformerEncoder, "encoder", layer_count, encoder_position)
        self.decoder = new_stack(TransformerDecoder, "decoder", depth, Learned(max_length))
        self._choose_scale(False, self.decoder)
        self.decoder_embedding = self._new_embedding("decoder_embedding", vocabulary_size, True)
        self._add_head(True, 1.0, end_token)

    def _new_convolution(self, name: str, stride: int) -> keras.layers.Conv1D:
        options = {"data_format": "channels_last", "activation": "gelu", **as_child(self, name)}
        options["kernel_initializer"] = fresh_initializer("glorot_uniform", name, self.seed)
        return keras.layers.Conv1D(self.model_size, 3, stride, **options)

    def build(self, input_shape: Any = None) -> None:
        """Make any weights that are missing. The model does so by itself when they are needed."""
        if not self.first_convolution.built:
            self.first_convolution.build((None, None, self.feature_size))
        super().build()

    @backend.untransformed
    def log_mel(self, samples: Tensor) -> Tensor:
        """Whisper's features `[B,max_frame_count,feature_size]` of sound at 16 kHz.

        `samples` is `[B,S]`, floats from -1 to 1, padded on the right with zeros. Each frame is 160
        samples; the rest of the frames are silence, which a published Whisper expects.
        Longer sound is refused: cut it into pieces.
        """
        if isinstance(samples, keras.KerasTensor):
            raise ValueError(
                "log_mel takes real tensors. In a functional model, call it in a layer."
            )
        samples = checks.as_exact_tensor("samples", backend.densify(samples)[0])
        checks.shape("samples", samples, "B, S", (None, None))
        if "float" not in (dtype := checks.dtype_of(samples)):
            raise ValueError(f"samples must be floats from -1 to 1. Received {dtype}.")
        most = self.max_frame_count * log_mel.HOP
        missing = most - ops.shape(samples)[1]
        backend.check(missing >= 0, f"A row may have {most} samples, but has more.")
        samples = ops.pad(ops.cast(samples, "float32"), [[0, 0], [0, missing]])
        return log_mel.log_mel(ops.reshape(samples, (-1, most)), self.feature_size)

    def _prompt(self) -> Input:
        return Audio(self.feature_size, self.max_frame_count, log_mel.HOP, self.log_mel)

    def _inputs(self) -> dict[str, Input]:
        return {"features": self._prompt(), **super()._inputs()}

    def make_decoder(self) -> Decoder:
        """The `ka.generation.Decoder` through which `generate` and an export use this model."""
        decoder = super().make_decoder()
        decoder._max_default_length = self.max_length  # Whisper's counts the last token too.
        return decoder

    def _named(self, inputs: Any) -> dict[str, Tensor]:
        received = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
        inputs = self._prompt().with_our_names(inputs) if isinstance(inputs, Mapping) else {}
        inputs = {_THEIR_NAMES.get(name, name): x for name, x in inputs.items()}
        needed = {"features", "decoder_tokens"}
        optional = {"feature_mask", "decoder_padding_mask", "condition"}
        if not needed <= set(inputs) <= needed | optional:
            raise ValueError(
                "SpeechToText takes a dict with features and decoder_tokens, and optionally "
                f"feature_mask, decoder_padding_mask and condition. Received {received}."
            )
        features, real = backend.densify(inputs["features"])
        if checks.is_tensor(features):
            inputs = {"feature_mask": padding_of(features) if real is None else real} | inputs
        named = super()._named(inputs)
        self._check_features(named["features"], named["decoder_tokens"].shape[0])
        return named

    def _check_features(self, features: Tensor, batch: int | None = None) -> None:
        shape = batch, None, self.feature_size
        checks.shape("features", features, "B, frames, feature_size", shape)

    def _encode_prompts(
        self, features: Tensor, real: Tensor | None, training: bool | None = False, **extras: Any
    ) -> tuple[Tensor, Tensor | None]:
        x, count = ops.cast(features, self.compute_dtype), ops.shape(features)[1]
        if real is not None:  # A convolution must meet the real frames side by side.
            real = checks.boolean("feature_mask", real)
            checks.shape("feature_mask", real, "B, frames", features.shape[:2])
            x = take_columns(x, real_first(real))
            count = ops.sum(ops.cast(real, "int32"), axis=1, keepdims=True)
            real = with_axes(indices(ops.shape(x)[1]), 0) < count
        most = self.max_frame_count
        backend.check(count <= most, f"A row may have max_frame_count={most} frames, but has more.")
        for convolution in (self.first_convolution, self.second_convolution):
            x = convolution(ops.pad(zero_rows(x, real), [[0, 0], [1, 1], [0, 0]]))
        real = None if real is None else real[:, ::2]
        return self.encoder(
            x, mask=real, condition=extras.get("condition"), training=training
        ), real

    def _states(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        x, given = self._stack_inputs(inputs, self.decoder, "decoder_")
        features = inputs["features"], inputs.get("feature_mask")
        encoded, frames = self._encode_prompts(*features, training, condition=given["condition"])
        return self.decoder(x, encoded, encoder_output_mask=frames, training=training, **given)

    @backend.untransformed
    def new_cache(
        self,
        batch_size: int | Tensor,
        max_length: int | Tensor,
        features: Tensor,
        feature_mask: Tensor | None = None,
        *,
        condition: Tensor | None = None,
    ) -> StackCache:
        """Run the encoder, and give a cache for `extend` for `max_length` tokens a row."""
        if not self.built:
            self.build()
        features = checks.as_exact_tensor("features", features)
        self._check_features(features)
        real = padding_of(features, feature_mask, "feature_mask")
        encoded = self._encode_prompts(features, real, condition=condition)
        return self.decoder.new_cache(batch_size, max_length, *encoded)

    def start_decoding(
        self, features: Tensor, padding_mask: Tensor, max_new_tokens: int
    ) -> tuple[Tensor, StackCache]:
        """Encode the features. Every row's loop starts from `start_token`."""
        batch = ops.shape(features)[0]
        cache = self.new_cache(batch, max_new_tokens, features, padding_mask)
        return ops.full((batch,), self.start_token, "int32"), cache
