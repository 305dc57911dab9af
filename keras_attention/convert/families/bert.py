"""BERT checkpoints."""

from keras.layers import Dense, LayerNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families.family import Family, Head, Recipe, pad_token_of
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import blocks, table
from keras_attention.core.masks import Causal
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.token_encoder import TokenEncoder
from keras_attention.positions import Learned

_BLOCK = {
    "attention.query_projection": "attention.self.query",
    "attention.key_projection": "attention.self.key",
    "attention.value_projection": "attention.self.value",
    "attention.output_projection": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward.hidden_projection": "intermediate.dense",
    "feed_forward.output_projection": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}
_OUTSIDE_BLOCKS = {
    "embedding": "embeddings.word_embeddings",
    "token_type_embedding": "embeddings.token_type_embeddings",
    "encoder.position": "embeddings.position_embeddings",
    "encoder.input_norm": "embeddings.LayerNorm",
}


UNUSED = r"embeddings\.(position|token_type)_ids"


def recipe(config: Config, tensors: Tensors) -> Recipe:
    """Also for the families that differ from BERT in their names and little else."""
    config.require(position_embedding_type="absolute", add_cross_attention=False)
    config.require(is_causal=config.flag("is_decoder", False))
    size, depth = config.count("hidden_size", 768), config.count("num_hidden_layers", 12)
    vocabulary_size = config.count("vocab_size", 30522)
    arguments = {
        "vocabulary_size": vocabulary_size,
        "model_size": size,
        "head_count": config.count("num_attention_heads", 12),
        "layer_count": depth,
        "feed_forward_size": config.count("intermediate_size", 3072),
        "pad_token": pad_token_of(config, vocabulary_size, 0),
        "token_type_count": config.count("type_vocab_size", 2),
        "position": Learned(config.count("max_position_embeddings", 512)),
        "input_norm": True,
        "dropout": config.dropout("hidden_dropout_prob", 0.1),
        "attention": MultiHeadAttention(
            attention_dropout_probability=config.dropout("attention_probs_dropout_prob", 0.1),
            pattern=Causal() if config.flag("is_decoder", False) else None,
        ),
        "feed_forward": FeedForward(size, activation=config.activation("hidden_act", "gelu")),
        "norm": LayerNormalization(epsilon=config.positive("layer_norm_eps", 1e-12)),
    }
    sources = table(_OUTSIDE_BLOCKS) | blocks(_BLOCK, depth, "encoder.blocks", "encoder.layer")
    return TokenEncoder, arguments, sources


def head_dropout(config: Config) -> float:
    return config.dropout("classifier_dropout", config.get("hidden_dropout_prob", 0.1))


def heads(config: Config) -> dict[str, Head]:
    dropout = {"dropout": head_dropout(config)}
    pooler = {"hidden": Dense(config.count("hidden_size", 768), "tanh"), "pooling": "first"}
    return {
        "classification": Head(
            {"hidden": "bert.pooler.dense", "head": "classifier"}, pooler | dropout
        ),
        "token_classification": Head({"head": "classifier"}, dropout),
        "span": Head({"head": "qa_outputs"}),
    }


FAMILY = Family(recipe, "bert.", UNUSED, "Bert", heads)
