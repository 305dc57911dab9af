"""Qwen3 checkpoints: Qwen2's, with a norm on each query and key head in place of the biases."""

from dataclasses import replace

from keras_attention.convert.config import Config
from keras_attention.convert.families import llama, qwen2
from keras_attention.convert.families.family import Recipe
from keras_attention.convert.files import Tensors


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    config = llama.with_defaults(config, head_dim=128)
    return qwen2.recipe_with(config, tensors, query_key_norm=llama.norm(config))


FAMILY = replace(qwen2.FAMILY, recipe=_recipe, stem="Qwen3")
