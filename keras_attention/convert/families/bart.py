"""BART checkpoints, and Whisper's, which have the same blocks."""

from collections.abc import Mapping
from typing import Any

from keras.layers import Dense, LayerNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families import family
from keras_attention.convert.families.family import HEAD, Family, Head, Recipe, attention_names
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Source, Table, blocks, module, table
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models import log_mel
from keras_attention.models.seq2seq import Seq2SeqTransformer
from keras_attention.models.speech_to_text import SpeechToText
from keras_attention.positions import Learned

_PROJECTIONS = "q_proj", "k_proj", "v_proj", "out_proj"
_BLOCK = {
    **attention_names("self_attn", *_PROJECTIONS),
    **attention_names("encoder_attn", *_PROJECTIONS, ours="cross_attention"),
    "attention_norm": "self_attn_layer_norm",
    "cross_attention_norm": "encoder_attn_layer_norm",
    "feed_forward.hidden_projection": "fc1",
    "feed_forward.output_projection": "fc2",
    "feed_forward_norm": "final_layer_norm",
}
_WHISPER_OUTSIDE_STACKS = {
    "first_convolution": "encoder.conv1",
    "second_convolution": "encoder.conv2",
    "decoder_embedding": "decoder.embed_tokens",
}
_KEYS = family.size_keys("d_model", "encoder_attention_heads", "encoder_layers")


def _stack_names(outside: Table, block: Mapping[str, Source | str], sizes: dict[str, Any]) -> Table:
    """For both stacks, from the names outside the blocks and those in each."""
    sources: Table = {}
    for stack, count in ("encoder.", "layer_count"), ("decoder.", "decoder_layer_count"):
        sources |= table(outside | blocks(block, sizes[count], "blocks", "layers"), stack, stack)
    return sources


def _stack_arguments(
    config: Config, *, size: int, head_count: int, depth: int, dropout: float
) -> dict[str, Any]:
    """What the config says of both stacks. The numbers are defaults."""
    heads = config.count("encoder_attention_heads", head_count)
    hidden, size = config.count("encoder_ffn_dim", 4 * size), config.count("d_model", size)
    config.require(is_encoder_decoder=True, tie_word_embeddings=True)
    decoder_heads = config.count("decoder_attention_heads", head_count)
    decoder = config.changed(decoder_attention_heads=decoder_heads)
    decoder.require(decoder_attention_heads=heads, decoder_ffn_dim=hidden)
    config.require_no_dropout(encoder_layerdrop=0, decoder_layerdrop=0)
    return {
        "model_size": size,
        "head_count": heads,
        "layer_count": config.count("encoder_layers", depth),
        "decoder_layer_count": config.count("decoder_layers", depth),
        "feed_forward_size": hidden,
        "dropout": config.dropout("dropout", dropout),
        "attention": MultiHeadAttention(
            attention_dropout_probability=config.dropout("attention_dropout", 0.0)
        ),
        "feed_forward": FeedForward(
            size,
            activation=config.activation("activation_function", "gelu"),
            dropout=config.dropout("activation_dropout", 0.0),
        ),
        "norm": LayerNormalization(epsilon=1e-5),
    }


def _bart(config: Config, tensors: Tensors) -> Recipe:
    stacks = _stack_arguments(config, size=1024, head_count=16, depth=12, dropout=0.1)
    vocabulary_size = config.count("vocab_size", 50265)
    config.require(is_causal=None)
    for copy in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", HEAD):
        tensors.merge("shared.weight", copy)  # A table that differs is refused later.
    has_bias = tensors.discard("final_logits_bias") and config.task is None  # No task reads it.
    if has_bias and tensors.read("final_logits_bias").any():
        raise ValueError(
            f"A final_logits_bias other than 0, beside {config.origin}, is not supported."
        )
    arguments = stacks | {
        "encoder_vocabulary_size": vocabulary_size,
        "decoder_vocabulary_size": vocabulary_size,
        **config.text_tokens(vocabulary_size, 0, 2, pad=1),
        "start_token": config.get("decoder_start_token_id", 2),
        "share_embeddings": True,
        "tie_embeddings": True,
        "scale_embeddings": config.flag("scale_embedding", False),
        "position": Learned(config.count("max_position_embeddings", 1024)),
        "input_norm": True,
    }
    position = module("embed_positions", unused_rows=2)
    outside = table({"position": position, "input_norm": "layernorm_embedding"})
    sources = _stack_names(outside, _BLOCK, stacks) | table({"decoder_embedding": "shared"})
    return Seq2SeqTransformer, arguments, sources


def _whisper(config: Config, tensors: Tensors) -> Recipe:
    if files := config.tokenizer:  # The model's `log_mel` stands for the feature extractor.
        features = Config.of(files.folder, "preprocessor_config.json")
        features.require(sampling_rate=log_mel.SAMPLE_RATE, n_fft=log_mel.WINDOW)
        features.require(hop_length=log_mel.HOP, dither=0, padding_value=0, padding_side="right")
    stacks = _stack_arguments(config, size=384, head_count=6, depth=4, dropout=0.0)
    vocabulary_size = config.count("vocab_size", 51865)
    config.require(scale_embedding=False)
    config.require_no_dropout(apply_spec_augment=False)
    tensors.merge("decoder.embed_tokens.weight", "proj_out.weight")  # One that differs is refused.
    state_count = config.count("max_source_positions", 1500)
    arguments = stacks | {
        "feature_size": config.count("num_mel_bins", 80),
        "vocabulary_size": vocabulary_size,
        "max_frame_count": 2 * state_count,
        "max_length": config.count("max_target_positions", 448),
        **config.text_tokens(vocabulary_size, 50256, 50256, pad=50256),
        "start_token": config.get("decoder_start_token_id", 50257),
        "encoder_position": Learned(state_count, trainable=False),  # It holds sinusoids.
    }
    # A key's bias moves a query's scores all alike, so ours changes nothing and Whisper has none.
    block = {ours: module(x, has_bias=not x.endswith("k_proj")) for ours, x in _BLOCK.items()}
    outside = table({"position": "embed_positions", "final_norm": "layer_norm"})
    sources = _stack_names(outside, block, stacks) | table(_WHISPER_OUTSIDE_STACKS)
    return SpeechToText, arguments, sources


def heads(config: Config, default_size: int = 1024) -> dict[str, Head]:
    arguments = {
        "hidden": Dense(config.count("d_model", default_size), "tanh"),
        "dropout": config.dropout("classifier_dropout", 0.0),
        "pooling": "last",
    }
    modules = {"hidden": "classification_head.dense", "head": "classification_head.out_proj"}
    return {"classification": Head(modules, arguments), "span": Head({"head": "qa_outputs"})}


BART = Family(_bart, "model.", r"(en|de)coder\.version", "Bart", heads, aliases=_KEYS)
WHISPER = Family(_whisper, "model.", "", "Whisper", aliases=_KEYS)
