"""Whisper checkpoints."""

from keras.layers import LayerNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families import bart
from keras_attention.convert.families.family import Family, Recipe, text_tokens
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Source, Table, blocks, module, table
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.speech_to_text import SpeechToText
from keras_attention.positions import Learned

# A key's bias moves all of a query's scores alike, so ours changes nothing and Whisper has none.
_BLOCK: dict[str, Source | str] = {
    ours: module(theirs, has_bias=not theirs.endswith("k_proj"))
    for ours, theirs in bart.BLOCK.items()
}
_OUTSIDE_STACKS = {
    "first_convolution": "encoder.conv1",
    "second_convolution": "encoder.conv2",
    "decoder_embedding": "decoder.embed_tokens",
}


def _stack(stack: str, depth: int) -> Table:
    own = table({"position": "embed_positions", "final_norm": "layer_norm"})
    return table(own | blocks(_BLOCK, depth, "blocks", "layers"), f"{stack}.", f"{stack}.")


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    size, vocabulary_size = config.count("d_model", 384), config.count("vocab_size", 51865)
    heads, hidden = (
        config.count("encoder_attention_heads", 6),
        config.count("encoder_ffn_dim", 1536),
    )
    depths = config.count("encoder_layers", 4), config.count("decoder_layers", 4)
    config.require(is_encoder_decoder=True, tie_word_embeddings=True, scale_embedding=False)
    config.changed(decoder_attention_heads=config.count("decoder_attention_heads", 6)).require(
        decoder_attention_heads=heads, decoder_ffn_dim=hidden
    )
    if not config.replaces_dropout:
        config.require(encoder_layerdrop=0, decoder_layerdrop=0, apply_spec_augment=False)
    tensors.merge("decoder.embed_tokens.weight", "proj_out.weight")  # One that differs is refused.
    start, state_count = (
        config.get("decoder_start_token_id", 50257),
        config.count("max_source_positions", 1500),
    )
    arguments = {
        "feature_size": config.count("num_mel_bins", 80),
        "vocabulary_size": vocabulary_size,
        "model_size": size,
        "head_count": heads,
        "layer_count": depths[0],
        "decoder_layer_count": depths[1],
        "max_frame_count": 2 * state_count,
        "max_length": config.count("max_target_positions", 448),
        **text_tokens(config, vocabulary_size, 50256, 50256, pad=50256),
        "start_token": start,
        "encoder_position": Learned(state_count, trainable=False),  # It holds sinusoids.
        "dropout": config.dropout("dropout", 0.0),
        "attention": MultiHeadAttention(
            attention_dropout_probability=config.dropout("attention_dropout", 0.0)
        ),
        "feed_forward": FeedForward(
            size,
            hidden,
            activation=config.activation("activation_function", "gelu"),
            dropout=config.dropout("activation_dropout", 0.0),
        ),
        "norm": LayerNormalization(epsilon=1e-5),
    }
    sources = _stack("encoder", depths[0]) | _stack("decoder", depths[1])
    return SpeechToText, arguments, sources | table(_OUTSIDE_STACKS)


FAMILY = Family(_recipe, "model.", "", "Whisper", aliases=bart.ALIASES)
