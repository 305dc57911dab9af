"""Mistral checkpoints: Llama's layers, all with one window or all with none."""

from keras_attention.convert.config import Config
from keras_attention.convert.families import llama
from keras_attention.convert.families.family import Family, Recipe
from keras_attention.convert.files import Tensors


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    config.require(layer_types=None, attention_bias=False, mlp_bias=False)
    config = llama.with_defaults(
        config, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072
    )
    window = config.optional_count("sliding_window", 4096)
    return llama.recipe_with(config, tensors, lambda layer_type: llama.attention(config, window))


FAMILY = Family(_recipe, "model.", llama.UNUSED, "Mistral", llama.heads)
