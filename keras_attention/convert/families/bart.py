"""BART checkpoints."""

from typing import Any

from keras.layers import Dense, LayerNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families.family import HEAD, Family, Head, Recipe, text_tokens
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Source, Table, blocks, module, table
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.seq2seq import Seq2SeqTransformer
from keras_attention.positions import Learned

_PARTS = {"query": "q", "key": "k", "value": "v", "output": "out"}
_ATTENTIONS = {"attention": "self_attn", "cross_attention": "encoder_attn"}
BLOCK = {
    **{
        f"{ours}.{part}_projection": f"{theirs}.{short}_proj"
        for ours, theirs in _ATTENTIONS.items()
        for part, short in _PARTS.items()
    },
    **{f"{ours}_norm": f"{theirs}_layer_norm" for ours, theirs in _ATTENTIONS.items()},
    "feed_forward.hidden_projection": "fc1",
    "feed_forward.output_projection": "fc2",
    "feed_forward_norm": "final_layer_norm",
}
_OUTSIDE_BLOCKS: dict[str, Source | str] = {
    "position": module("embed_positions", unused_rows=2),
    "input_norm": "layernorm_embedding",
}
ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "encoder_attention_heads",
    "num_hidden_layers": "encoder_layers",
}


def _stack(stack: str, depth: int) -> Table:
    own = table(_OUTSIDE_BLOCKS) | blocks(BLOCK, depth, "blocks", "layers")
    return table(own, f"{stack}.", f"{stack}.")


def stack_arguments(
    config: Config, *, size: int, head_count: int, depth: int, dropout: float
) -> dict[str, Any]:
    """What BART's config says of both stacks, as Whisper's does too. The numbers are defaults."""
    heads = config.count("encoder_attention_heads", head_count)
    hidden, size = config.count("encoder_ffn_dim", 4 * size), config.count("d_model", size)
    config.require(is_encoder_decoder=True, tie_word_embeddings=True)
    decoder_heads = config.count("decoder_attention_heads", head_count)
    config.changed(decoder_attention_heads=decoder_heads).require(
        decoder_attention_heads=heads, decoder_ffn_dim=hidden
    )
    if not config.replaces_dropout:
        config.require(encoder_layerdrop=0, decoder_layerdrop=0)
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


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    stacks = stack_arguments(config, size=1024, head_count=16, depth=12, dropout=0.1)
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
        **text_tokens(config, vocabulary_size, 0, 2, pad=1),
        "start_token": config.get("decoder_start_token_id", 2),
        "share_embeddings": True,
        "tie_embeddings": True,
        "scale_embeddings": config.flag("scale_embedding", False),
        "position": Learned(config.count("max_position_embeddings", 1024)),
        "input_norm": True,
    }
    sources = _stack("encoder", stacks["layer_count"])
    sources |= _stack("decoder", stacks["decoder_layer_count"])
    return Seq2SeqTransformer, arguments, sources | table({"decoder_embedding": "shared"})


def heads(config: Config, default_size: int = 1024) -> dict[str, Head]:
    arguments = {
        "hidden": Dense(config.count("d_model", default_size), "tanh"),
        "dropout": config.dropout("classifier_dropout", 0.0),
        "pooling": "last",
    }
    modules = {"hidden": "classification_head.dense", "head": "classification_head.out_proj"}
    return {"classification": Head(modules, arguments), "span": Head({"head": "qa_outputs"})}


FAMILY = Family(_recipe, "model.", r"(en|de)coder\.version", "Bart", heads, aliases=ALIASES)
