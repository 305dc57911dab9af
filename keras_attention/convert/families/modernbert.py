"""ModernBERT checkpoints: pre-norm, rotary positions, and a window in most layers."""

from keras.layers import Dense, LayerNormalization

from keras_attention.convert.config import LOCAL, Config
from keras_attention.convert.families.family import Family, Head, Recipe
from keras_attention.convert.files import Tensors
from keras_attention.convert.rope import rotary_for_layer
from keras_attention.convert.weights import Source, blocks, module, table
from keras_attention.core.masks import Window
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.token_encoder import TokenEncoder

_BLOCK: dict[str, Source | str] = {
    "attention.query_projection": module("attn.Wqkv", part=0),
    "attention.key_projection": module("attn.Wqkv", part=1),
    "attention.value_projection": module("attn.Wqkv", part=2),
    "attention.output_projection": "attn.Wo",
    "attention_norm": "attn_norm",
    "feed_forward.gate_projection": module("mlp.Wi", part=0, part_count=2),
    "feed_forward.hidden_projection": module("mlp.Wi", part=1, part_count=2),
    "feed_forward.output_projection": "mlp.Wo",
    "feed_forward_norm": "mlp_norm",
}
_OUTSIDE_BLOCKS = {
    "embedding": "embeddings.tok_embeddings",
    "encoder.input_norm": "embeddings.norm",
    "encoder.final_norm": "final_norm",
}
_UNUSED = r".*rotary_emb\.inv_freq"
_POOLINGS = {"first": {"classifier_pooling": "cls"}, "mean": {"classifier_pooling": "mean"}}


def _norm(config: Config) -> LayerNormalization:
    epsilon = config.positive("norm_eps", 1e-5)
    return LayerNormalization(epsilon=epsilon, center=config.flag("norm_bias", False))


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    config.require(is_causal=False)
    size, depth = config.count("hidden_size", 768), config.count("num_hidden_layers", 22)
    vocabulary_size = config.count("vocab_size", 50368)
    period = config.count("global_attn_every_n_layers", 3)
    reach = config.count("sliding_window", config.count("local_attention", 128) // 2)

    def attention(layer_type: str) -> MultiHeadAttention:
        is_local = layer_type == LOCAL
        key, default = ("local_rope_theta", 1e4) if is_local else ("global_rope_theta", 1.6e5)
        return MultiHeadAttention(
            attention_dropout_probability=config.dropout("attention_dropout", 0.0),
            use_bias=config.flag("attention_bias", False),
            position=rotary_for_layer(config, layer_type, config.positive(key, default), True),
            pattern=Window(reach, reach) if is_local else None,
        )

    arguments = {
        "vocabulary_size": vocabulary_size,
        "model_size": size,
        "head_count": config.count("num_attention_heads", 12),
        "layer_count": depth,
        "feed_forward_size": config.count("intermediate_size", 1152),
        "pad_token": config.pad_token(vocabulary_size, 50283),
        "input_norm": True,
        "first_attention_norm": False,
        "norm_first": True,
        "dropout": config.dropout("", 0.0),
        "input_dropout": config.dropout("embedding_dropout", 0.0),
        "attention": config.for_each_layer([x % period > 0 for x in range(depth)], attention),
        "feed_forward": FeedForward(
            size,
            activation=config.activation("hidden_activation", "gelu"),
            gated=True,
            use_bias=config.flag("mlp_bias", False),
            dropout=config.dropout("mlp_dropout", 0.0),
        ),
        "norm": _norm(config),
    }
    sources = table(_OUTSIDE_BLOCKS) | blocks(_BLOCK, depth, "encoder.blocks", "layers")
    return TokenEncoder, arguments, sources


def _heads(config: Config) -> dict[str, Head]:
    modules = {"hidden": "head.dense", "norm": "head.norm", "head": "classifier"}
    activation = config.activation("classifier_activation", "gelu")
    size, has_bias = config.count("hidden_size", 768), config.flag("classifier_bias", False)
    hidden = Dense(size, activation, use_bias=has_bias)
    dropout = config.dropout("classifier_dropout", 0.0)
    arguments = {"hidden": hidden, "norm": _norm(config), "dropout": dropout}
    is_mean = config.choice("classifier_pooling", "cls", "cls", "mean") == "mean"
    return {
        "classification": Head(modules, arguments | {"pooling": "mean" if is_mean else "first"}),
        "token_classification": Head(modules, arguments),
        "span": Head(modules, arguments),
        "masked_lm": Head(
            modules | {"head": "decoder"},
            {
                "hidden": hidden,
                "norm": _norm(config),
                "use_bias": config.flag("decoder_bias", True),
            },
            tied="decoder",
        ),
    }


MODERNBERT = Family(_recipe, "model.", _UNUSED, "ModernBert", _heads, poolings=_POOLINGS)
