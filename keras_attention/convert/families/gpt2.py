"""GPT-2 checkpoints."""

from dataclasses import replace
from functools import partial

from keras.layers import LayerNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families import llama
from keras_attention.convert.families.family import Family, Recipe, is_tied, size_keys
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Source, blocks, module, table
from keras_attention.core.masks import Causal
from keras_attention.core.scores import Dot
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.language_model import LanguageModel
from keras_attention.positions import Learned

_BLOCK: dict[str, Source | str] = {
    "attention.query_projection": module("attn.c_attn", part=0, inputs_first=True),
    "attention.key_projection": module("attn.c_attn", part=1, inputs_first=True),
    "attention.value_projection": module("attn.c_attn", part=2, inputs_first=True),
    "attention.output_projection": module("attn.c_proj", inputs_first=True),
    "attention_norm": "ln_1",
    "feed_forward.hidden_projection": module("mlp.c_fc", inputs_first=True),
    "feed_forward.output_projection": module("mlp.c_proj", inputs_first=True),
    "feed_forward_norm": "ln_2",
}
_OUTSIDE_BLOCKS = {
    "embedding": "wte",
    "decoder.position": "wpe",
    "decoder.final_norm": "ln_f",
    "output_projection": "lm_head",
}


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    config.require(add_cross_attention=False, is_causal=True, layer_types=None)
    config.require(sliding_window=None, attention_chunk_size=None)
    size, depth = config.count("n_embd", 768), config.count("n_layer", 12)
    vocabulary_size, dropout = config.count("vocab_size", 50257), config.dropout("resid_pdrop", 0.1)
    activation = config.activation("activation_function", "gelu_new")
    arguments = {
        "vocabulary_size": vocabulary_size,
        "model_size": size,
        "head_count": config.count("n_head", 12),
        "layer_count": depth,
        "feed_forward_size": config.count("n_inner", 4 * size),
        **config.text_tokens(vocabulary_size, 50256, 50256),
        "tie_embeddings": is_tied(config, tensors, "wte.weight", True),
        "position": Learned(config.count("n_positions", 1024)),
        "norm_first": True,
        "dropout": dropout,
        "input_dropout": config.dropout("embd_pdrop", 0.1),
        "attention": MultiHeadAttention(
            attention_dropout_probability=config.dropout("attn_pdrop", 0.1),
            score=None if config.flag("scale_attn_weights", True) else Dot(1.0),
            pattern=Causal(),
        ),
        "feed_forward": FeedForward(size, activation=activation),
        "norm": LayerNormalization(epsilon=config.positive("layer_norm_epsilon", 1e-5)),
    }
    sources = table(_OUTSIDE_BLOCKS) | blocks(_BLOCK, depth, "decoder.blocks", "h")
    if config.flag("scale_attn_by_inverse_layer_idx", False):
        for index in range(depth):  # To scale a block's queries is to scale its scores.
            path = f"decoder.blocks.{index}.attention.query_projection"
            sources[path] = replace(sources[path], scale=1 / (index + 1))
    return LanguageModel, arguments, sources


GPT2 = Family(
    _recipe,
    "transformer.",
    r"h\.\d+\.attn\.(masked_)?bias",
    "GPT2",
    partial(llama.heads, token_head="classifier"),
    classes={"ForCausalLM": "GPT2LMHeadModel"},
    aliases=size_keys("n_embd", "n_head", "n_layer") | {"max_position_embeddings": "n_positions"},
)
