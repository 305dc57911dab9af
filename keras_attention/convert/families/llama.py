"""Llama checkpoints, and those of its variants: Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from keras.layers import RMSNormalization

from keras_attention.convert.config import FULL, LOCAL, Config
from keras_attention.convert.families.family import Family, Head, Recipe, attention_names, is_tied
from keras_attention.convert.files import Tensors
from keras_attention.convert.rope import rotary
from keras_attention.convert.weights import blocks, table
from keras_attention.core.masks import Causal, Window
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.language_model import LanguageModel

_BLOCK = {
    **attention_names("self_attn", "q_proj", "k_proj", "v_proj", "o_proj"),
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
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "bos_token_id": None,
    "eos_token_id": None,
}
UNUSED = r".*rotary_emb\.inv_freq"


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
    activation, has_bias = config.activation("hidden_act", "silu"), config.flag("mlp_bias", False)
    arguments = {
        "vocabulary_size": vocabulary_size,
        "model_size": size,
        "head_count": heads,
        "layer_count": depth,
        "head_size": config.count("head_dim", size // heads),
        "feed_forward_size": config.count("intermediate_size", 11008),
        **config.text_tokens(vocabulary_size, 1, 2),
        "tie_embeddings": is_tied(config, tensors, "embed_tokens.weight", False),
        "position": rotary(config),
        "norm_first": True,
        "dropout": config.dropout("", 0.0),  # Llama has none here, unless the caller asks.
        "attention": config.for_each_layer([*map(is_local, range(depth))], template),
        "feed_forward": FeedForward(size, activation=activation, gated=True, use_bias=has_bias),
        "norm": norm(config),
    }
    sources = table(_OUTSIDE_BLOCKS) | blocks(_BLOCK, depth, "decoder.blocks", "layers")
    return LanguageModel, arguments, sources


def _llama(config: Config, tensors: Tensors) -> Recipe:
    config.require(sliding_window=None, layer_types=[FULL] * config.count("num_hidden_layers", 32))
    return recipe_with(config, tensors, lambda layer_type: attention(config))


def _mistral(config: Config, tensors: Tensors) -> Recipe:
    """Llama's layers, all with one window or all with none."""
    config.require(layer_types=None, attention_bias=False, mlp_bias=False)
    config = config.with_defaults(
        intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072
    )
    window = config.optional_count("sliding_window", 4096)
    return recipe_with(config, tensors, lambda layer_type: attention(config, window))


def _qwen(config: Config, tensors: Tensors, **options: Any) -> Recipe:
    """Llama's layers, the later ones perhaps with a window. `options` are the attention's."""
    config.require(mlp_bias=False)
    config = config.with_defaults(**_QWEN_DEFAULTS)
    has_window = config.flag("use_sliding_window", False)
    window = config.optional_count("sliding_window", 4096) if has_window else None
    first = config.count("max_window_layers", 28, minimum=0)

    def template(layer_type: str) -> MultiHeadAttention:
        if layer_type == LOCAL and window is None:
            raise ValueError(f"layer_types in {config.origin} needs use_sliding_window=True.")
        return attention(config, window if layer_type == LOCAL else None, **options)

    return recipe_with(config, tensors, template, lambda x: bool(window) and x >= first)


def _qwen3(config: Config, tensors: Tensors) -> Recipe:
    """It has a norm on each query and key head, in place of Qwen2's three biases."""
    return _qwen(config.with_defaults(head_dim=128), tensors, query_key_norm=norm(config))


def heads(config: Config, token_head: str = "score") -> dict[str, Head]:
    dropout = config.dropout("classifier_dropout", config.get("hidden_dropout", 0.1))
    return {
        "classification": Head({"head": "score"}, {"pooling": "last", "use_bias": False}),
        "token_classification": Head({"head": token_head}, {"dropout": dropout}),
        "span": Head({"head": "qa_outputs"}),
    }


_SPAN_PREFIX = {"ForQuestionAnswering": "transformer."}

LLAMA = Family(_llama, "model.", UNUSED, "Llama", heads, prefixes=_SPAN_PREFIX)
MISTRAL = Family(_mistral, "model.", UNUSED, "Mistral", heads)
QWEN2 = replace(LLAMA, recipe=partial(_qwen, use_bias=True, use_output_bias=False), stem="Qwen2")
QWEN3 = replace(LLAMA, recipe=_qwen3, stem="Qwen3")
