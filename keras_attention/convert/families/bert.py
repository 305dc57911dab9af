"""BERT checkpoints, and those of its variants: DistilBERT, RoBERTa, XLM-R and MPNet."""

from dataclasses import replace
from functools import partial
from typing import Any

from keras.layers import Dense, LayerNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families.family import Family, Head, Recipe, attention_names, size_keys
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import blocks, table
from keras_attention.core.masks import Causal
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.token_encoder import TokenEncoder
from keras_attention.positions import Learned, RelativeBuckets

_BLOCK = {
    **attention_names("attention", "self.query", "self.key", "self.value", "output.dense"),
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
_DISTILBERT_BLOCK = {
    **attention_names("attention", "q_lin", "k_lin", "v_lin", "out_lin"),
    "attention_norm": "sa_layer_norm",
    "feed_forward.hidden_projection": "ffn.lin1",
    "feed_forward.output_projection": "ffn.lin2",
    "feed_forward_norm": "output_layer_norm",
}
_UNUSED = r"embeddings\.(position|token_type)_ids"
# The modules of a masked language model's head. RoBERTa's has GELU, whatever its layers have.
PREDICTIONS = tuple(
    f"cls.predictions{x}" for x in (".transform.dense", ".transform.LayerNorm", "", ".decoder")
)
_LM_HEAD = "lm_head.dense", "lm_head.layer_norm", "lm_head", "lm_head.decoder", "gelu"
_DISTILBERT_KEYS = size_keys("dim", "n_heads", "n_layers")


def recipe(config: Config, tensors: Tensors) -> Recipe:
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
        "pad_token": config.pad_token(vocabulary_size, 0),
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


def _distilbert(config: Config, tensors: Tensors) -> Recipe:
    """BERT's layers under other names, and no token types."""
    config.require(is_decoder=False)
    as_bert = config.changed(
        hidden_size=config.count("dim", 768),
        num_attention_heads=config.count("n_heads", 12),
        num_hidden_layers=config.count("n_layers", 6),
        intermediate_size=config.count("hidden_dim", 3072),
        hidden_act=config.activation_name("activation", "gelu"),
        hidden_dropout_prob=config.dropout("dropout", 0.1),
        attention_probs_dropout_prob=config.dropout("attention_dropout", 0.1),
        layer_norm_eps=1e-12,
    )
    kind, arguments, sources = recipe(as_bert, tensors)
    own = blocks(_DISTILBERT_BLOCK, arguments["layer_count"], "encoder.blocks", "transformer.layer")
    return kind, arguments | {"token_type_count": None}, sources | own


def _roberta(config: Config, tensors: Tensors) -> Recipe:
    """BERT's layers, with positions that count from after the pad token."""
    size = config.count("vocab_size", 50265)
    kind, arguments, sources = recipe(config.changed(vocab_size=size), tensors)
    unused = config.count("pad_token_id", 1, minimum=0) + 1
    arguments["position"] = Learned(config.count("max_position_embeddings", 512) - unused)
    arguments["pad_token"] = config.pad_token(size, 1)
    sources["encoder.position"] = replace(sources["encoder.position"], unused_rows=unused)
    return kind, arguments, sources


def _mpnet(config: Config, tensors: Tensors) -> Recipe:
    """RoBERTa's layers, and relative buckets beside the learned positions."""
    # transformers has these two numbers in its code, whatever the config says.
    config.require(relative_attention_num_buckets=32, is_decoder=False)
    config = config.changed(pad_token_id=1, vocab_size=config.count("vocab_size", 30527))
    kind, arguments, sources = _roberta(config, tensors)
    arguments["token_type_count"] = None
    arguments["attention"] = MultiHeadAttention(
        attention_dropout_probability=config.dropout("attention_probs_dropout_prob", 0.1),
        position=RelativeBuckets(32, 128),
    )
    sources |= table({"encoder.relative_position": "encoder.relative_attention_bias"})
    block = attention_names("attention.attn", "q", "k", "v", "o")
    block["attention_norm"] = "attention.LayerNorm"
    sources |= blocks(block, arguments["layer_count"], "encoder.blocks", "encoder.layer")
    return kind, arguments, sources


def masked_head(
    config: Config, hidden: str, norm: str, head: str, tied: str, activation: Any = None
) -> Head:
    """The arguments name the modules. `config` has BERT's keys."""
    arguments = {
        "hidden": Dense(
            config.count("hidden_size", 768), activation or config.activation("hidden_act", "gelu")
        ),
        "norm": LayerNormalization(epsilon=config.positive("layer_norm_eps", 1e-12)),
    }
    return Head({"hidden": hidden, "norm": norm, "head": head}, arguments, tied)


def _heads(
    config: Config, pooler: str, classifier: str, masked: tuple[str, ...]
) -> dict[str, Head]:
    rate = config.dropout("classifier_dropout", config.get("hidden_dropout_prob", 0.1))
    hidden = Dense(config.count("hidden_size", 768), "tanh")
    pooled = {"hidden": hidden, "pooling": "first", "dropout": rate}
    return {
        "classification": Head({"hidden": pooler, "head": classifier}, pooled),
        "token_classification": Head({"head": "classifier"}, {"dropout": rate}),
        "span": Head({"head": "qa_outputs"}),
        "masked_lm": masked_head(config, *masked),
    }


def _distilbert_heads(config: Config) -> dict[str, Head]:
    pooled = {"hidden": Dense(config.count("dim", 768), "relu"), "pooling": "first"}
    pooled["dropout"] = config.dropout("seq_classif_dropout", 0.2)
    rate = config.dropout("dropout", 0.1)
    return {
        "classification": Head({"hidden": "pre_classifier", "head": "classifier"}, pooled),
        "token_classification": Head({"head": "classifier"}, {"dropout": rate}),
        "span": Head({"head": "qa_outputs"}, {"dropout": config.dropout("qa_dropout", 0.1)}),
        "masked_lm": masked_head(
            config.changed(hidden_size=config.count("dim", 768), layer_norm_eps=1e-12),
            *("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector"),
            config.activation("activation", "gelu"),
        ),
    }


_bert_heads = partial(
    _heads, pooler="bert.pooler.dense", classifier="classifier", masked=PREDICTIONS
)
_roberta_heads = partial(
    _heads, pooler="classifier.dense", classifier="classifier.out_proj", masked=_LM_HEAD
)

BERT = Family(recipe, "bert.", _UNUSED, "Bert", _bert_heads)
DISTILBERT = Family(
    _distilbert, "distilbert.", _UNUSED, "DistilBert", _distilbert_heads, aliases=_DISTILBERT_KEYS
)
ROBERTA = Family(
    _roberta, "roberta.", _UNUSED, "Roberta", _roberta_heads, counts_from_pad_token=True
)
XLM_ROBERTA = replace(ROBERTA, stem="XLMRoberta")
MPNET = replace(ROBERTA, recipe=_mpnet, prefix="mpnet.", stem="MPNet")
