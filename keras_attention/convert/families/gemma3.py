"""Gemma 3's text checkpoints: Llama's layers with more norms, and a window in most of them."""

from dataclasses import replace

from keras_attention.convert.config import LOCAL, Config
from keras_attention.convert.families import llama
from keras_attention.convert.families.family import Family, Recipe, as_encoder
from keras_attention.convert.files import Tensors
from keras_attention.convert.rope import rotary_for_layer
from keras_attention.convert.weights import blocks
from keras_attention.core.masks import Window
from keras_attention.core.scores import Dot
from keras_attention.layers.multi_head import MultiHeadAttention

_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "feed_forward_output_norm": "post_feedforward_layernorm",
}
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
    "tie_word_embeddings": True,
}


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    config.require(final_logit_softcapping=None, attn_logit_softcapping=None, mlp_bias=False)
    config = config.with_defaults(**_DEFAULTS)
    activation = config.activation_name("hidden_activation", "gelu_new")
    window, period = config.count("sliding_window", 4096), config.count("sliding_window_pattern", 6)
    sees_ahead = config.flag("use_bidirectional_attention", False)

    def template(layer_type: str) -> MultiHeadAttention:
        is_local = layer_type == LOCAL
        key, default = ("rope_local_base_freq", 1e4) if is_local else ("rope_theta", 1e6)
        position = rotary_for_layer(config, layer_type, config.positive(key, default), not is_local)
        both_ways = {"pattern": Window(window // 2, window // 2) if is_local else None}
        return llama.attention(
            config,
            window if is_local else None,
            score=Dot(config.positive("query_pre_attn_scalar", 256) ** -0.5),
            position=position,
            query_key_norm=llama.norm(config),
            **(both_ways if sees_ahead else {}),
        )

    as_llama = config.changed(hidden_act=activation, rope_scaling=None, rope_parameters=None)
    kind, arguments, sources = llama.recipe_with(
        as_llama, tensors, template, lambda index: (index + 1) % period > 0
    )
    arguments.update(position=None, norm_outputs=True, scale_embeddings=True)
    sources |= blocks(_NORMS, arguments["layer_count"], "decoder.blocks", "layers")
    for path, source in sources.items():
        if path.endswith("norm"):  # It multiplies by one more than its weights.
            sources[path] = replace(source, offset=1.0)
    return as_encoder((kind, arguments, sources)) if sees_ahead else (kind, arguments, sources)


GEMMA3 = Family(
    _recipe,
    "model.",
    llama.UNUSED,
    "Gemma3Text",
    lambda config: {"classification": llama.heads(config)["classification"]},
    classes={"ForCausalLM": "Gemma3ForCausalLM"},
    overflows_float16=True,
)
