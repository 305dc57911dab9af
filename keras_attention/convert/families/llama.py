"""Llama checkpoints, and the recipe that the families of its shape start from."""

from collections.abc import Callable
from typing import Any

from keras.layers import RMSNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families.family import (
    FULL,
    Family,
    Head,
    Recipe,
    for_each_layer,
    is_tied,
    text_tokens,
)
from keras_attention.convert.files import Tensors
from keras_attention.convert.rope import rotary
from keras_attention.convert.weights import blocks, table
from keras_attention.core.masks import Causal, Window
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.language_model import LanguageModel

_BLOCK = {
    "attention.query_projection": "self_attn.q_proj",
    "attention.key_projection": "self_attn.k_proj",
    "attention.value_projection": "self_attn.v_proj",
    "attention.output_projection": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention_norm": "input_layernorm",
    "feed_forward.gate_projection": "mlp.gate_proj",
    "feed_forward.hidden_projection": "mlp.up_proj",
    "feed_forward.output_projection": "mlp.down_proj",
    "feed_forward_norm": "post_attention_layernorm",
}
_OUTSIDE_BLOCKS = {
    "embedding": "embed_tokens",
    "decoder.final_norm": "norm",
    "output_projection": "lm_head",
}
UNUSED = r".*rotary_emb\.inv_freq"


def with_defaults(config: Config, **defaults: Any) -> Config:
    """For a family whose defaults are not Llama's. A null in the file stays."""
    return config.changed(**{key: x for key, x in defaults.items() if key not in config.values})


def norm(config: Config) -> RMSNormalization:
    return RMSNormalization(epsilon=config.positive("rms_norm_eps", 1e-6))


def attention(config: Config, window: int | None = None, **options: Any) -> MultiHeadAttention:
    """`window` counts the keys that a query sees, its own included."""
    heads = config.count("num_attention_heads", 32)
    usual: dict[str, Any] = {
        "key_value_head_count": config.count("num_key_value_heads", heads),
        "attention_dropout_probability": config.dropout("attention_dropout", 0.0),
        "use_bias": config.flag("attention_bias", False),
        "pattern": Causal() if window is None else Window(window - 1, 0),
    }
    return MultiHeadAttention(**usual | options)


def recipe_with(
    config: Config,
    tensors: Tensors,
    template: Callable[[str], MultiHeadAttention],
    is_local: Callable[[int], bool] = lambda index: False,
) -> Recipe:
    """`template` gives the attention for a type of layer, and `is_local` a layer's default type."""
    config.require(attention_chunk_size=None, is_causal=True)
    size, depth = config.count("hidden_size", 4096), config.count("num_hidden_layers", 32)
    vocabulary_size = config.count("vocab_size", 32000)
    heads = config.count("num_attention_heads", 32)
    arguments = {
        "vocabulary_size": vocabulary_size,
        "model_size": size,
        "head_count": heads,
        "layer_count": depth,
        "head_size": config.count("head_dim", size // heads),
        "feed_forward_size": config.count("intermediate_size", 11008),
        **text_tokens(config, vocabulary_size, 1, 2),
        "tie_embeddings": is_tied(config, tensors, "embed_tokens.weight", False),
        "position": rotary(config),
        "norm_first": True,
        "dropout": config.dropout("", 0.0),  # Llama has none here, unless the caller asks.
        "attention": for_each_layer(config, [*map(is_local, range(depth))], template),
        "feed_forward": FeedForward(
            size,
            activation=config.activation("hidden_act", "silu"),
            gated=True,
            use_bias=config.flag("mlp_bias", False),
        ),
        "norm": norm(config),
    }
    sources = table(_OUTSIDE_BLOCKS) | blocks(_BLOCK, depth, "decoder.blocks", "layers")
    return LanguageModel, arguments, sources


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    config.require(sliding_window=None, layer_types=[FULL] * config.count("num_hidden_layers", 32))
    return recipe_with(config, tensors, lambda layer_type: attention(config))


def heads(config: Config) -> dict[str, Head]:
    dropout = config.dropout("classifier_dropout", config.get("hidden_dropout", 0.1))
    return {
        "classification": Head({"head": "score"}, {"pooling": "last", "use_bias": False}),
        "token_classification": Head({"head": "score"}, {"dropout": dropout}),
        "span": Head({"head": "qa_outputs"}),
    }


FAMILY = Family(
    _recipe, "model.", UNUSED, "Llama", heads, prefixes={"ForQuestionAnswering": "transformer."}
)
