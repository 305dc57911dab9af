"""Llama checkpoints."""

from keras.layers import RMSNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families.family import HEAD, Family, Recipe, is_tied, text_tokens
from keras_attention.convert.files import Tensors
from keras_attention.convert.rope import rotary
from keras_attention.convert.weights import blocks, table
from keras_attention.core.masks import Causal
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.language_model import LanguageModel
from keras_attention.models.token_encoder import TokenEncoder

_BLOCK = {
    "attention.query_projection": "self_attn.q_proj",
    "attention.key_projection": "self_attn.k_proj",
    "attention.value_projection": "self_attn.v_proj",
    "attention.output_projection": "self_attn.o_proj",
    "attention_norm": "input_layernorm",
    "feed_forward.gate_projection": "mlp.gate_proj",
    "feed_forward.hidden_projection": "mlp.up_proj",
    "feed_forward.output_projection": "mlp.down_proj",
    "feed_forward_norm": "post_attention_layernorm",
}


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    config.require(sliding_window=None, attention_chunk_size=None)
    size, depth = config.count("hidden_size", 4096), config.count("num_hidden_layers", 32)
    vocabulary_size, heads = (
        config.count("vocab_size", 32000),
        config.count("num_attention_heads", 32),
    )
    tied = is_tied(config, tensors, "embed_tokens.weight", False)
    predicts = tied or HEAD in tensors.shapes or config.is_one_of("LlamaForCausalLM")
    arguments = {
        "vocabulary_size": vocabulary_size,
        "model_size": size,
        "head_count": heads,
        "layer_count": depth,
        "head_size": config.count("head_dim", size // heads),
        "feed_forward_size": config.count("intermediate_size", 11008),
        **text_tokens(config, vocabulary_size, 1, 2),
        "position": rotary(config),
        "norm_first": True,
        "dropout": config.dropout("", 0.0),  # Llama has none here, unless the caller asks.
        "attention": MultiHeadAttention(
            key_value_head_count=config.count("num_key_value_heads", heads),
            attention_dropout_probability=config.dropout("attention_dropout", 0.0),
            use_bias=config.flag("attention_bias", False),
            pattern=Causal(),
        ),
        "feed_forward": FeedForward(
            size,
            activation=config.activation("hidden_act", "silu"),
            gated=True,
            use_bias=config.flag("mlp_bias", False),
        ),
        "norm": RMSNormalization(epsilon=config.positive("rms_norm_eps", 1e-6)),
    }
    stack = "decoder" if predicts else "encoder"
    own = {
        "embedding": "embed_tokens",
        f"{stack}.final_norm": "norm",
        "output_projection": "lm_head",
    }
    sources = table(own) | blocks(_BLOCK, depth, f"{stack}.blocks", "layers")
    if predicts:
        return LanguageModel, {**arguments, "tie_embeddings": tied}, sources
    del arguments["end_token"]  # With nothing to compute logits from, it is a causal encoder.
    return TokenEncoder, arguments, sources


FAMILY = Family(_recipe, "model.", r".*rotary_emb\.inv_freq")
