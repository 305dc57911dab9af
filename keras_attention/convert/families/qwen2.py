"""Qwen2 checkpoints: Llama's layers with three biases, and perhaps a window in the later ones."""

from typing import Any

from keras_attention.convert.config import Config
from keras_attention.convert.families import llama
from keras_attention.convert.families.family import LOCAL, Family, Recipe
from keras_attention.convert.files import Tensors
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.support import checks

_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "bos_token_id": None,
    "eos_token_id": None,
}


def recipe_with(config: Config, tensors: Tensors, **options: Any) -> Recipe:
    """`options` are those of the attention."""
    config.require(mlp_bias=False)
    config = llama.with_defaults(config, **_DEFAULTS)
    has_window = config.flag("use_sliding_window", False)
    window = config.optional_count("sliding_window", 4096) if has_window else None
    first = checks.count(
        f"max_window_layers in {config.origin}", config.get("max_window_layers", 28), 0
    )

    def template(layer_type: str) -> MultiHeadAttention:
        if layer_type == LOCAL and window is None:
            raise ValueError(f"layer_types in {config.origin} needs use_sliding_window=True.")
        return llama.attention(config, window if layer_type == LOCAL else None, **options)

    return llama.recipe_with(config, tensors, template, lambda x: bool(window) and x >= first)


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    return recipe_with(config, tensors, use_bias=True, use_output_bias=False)


FAMILY = Family(
    _recipe, "model.", llama.UNUSED, "Qwen2", llama.heads, prefixes=llama.FAMILY.prefixes
)
