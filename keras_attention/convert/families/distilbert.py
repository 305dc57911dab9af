"""DistilBERT checkpoints: BERT's layers under other names, and no token types."""

from keras.layers import Dense

from keras_attention.convert.config import Config
from keras_attention.convert.families import bert
from keras_attention.convert.families.family import Family, Head, Recipe
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import blocks

_BLOCK = {
    **{f"attention.{x}_projection": f"attention.{x[0]}_lin" for x in ("query", "key", "value")},
    "attention.output_projection": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "feed_forward.hidden_projection": "ffn.lin1",
    "feed_forward.output_projection": "ffn.lin2",
    "feed_forward_norm": "output_layer_norm",
}
_ALIASES = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    config.require(is_decoder=False)
    config.activation("activation", "gelu")  # so that an error has this key's own name
    as_bert = config.changed(
        hidden_size=config.count("dim", 768),
        num_attention_heads=config.count("n_heads", 12),
        num_hidden_layers=config.count("n_layers", 6),
        intermediate_size=config.count("hidden_dim", 3072),
        hidden_act=config.get("activation", "gelu"),
        hidden_dropout_prob=config.dropout("dropout", 0.1),
        attention_probs_dropout_prob=config.dropout("attention_dropout", 0.1),
        layer_norm_eps=1e-12,
    )
    kind, arguments, sources = bert.recipe(as_bert, tensors)
    own = blocks(_BLOCK, arguments["layer_count"], "encoder.blocks", "transformer.layer")
    return kind, arguments | {"token_type_count": None}, sources | own


def _heads(config: Config) -> dict[str, Head]:
    pooler = {"hidden": Dense(config.count("dim", 768), "relu"), "pooling": "first"}
    return {
        "classification": Head(
            {"hidden": "pre_classifier", "head": "classifier"},
            pooler | {"dropout": config.dropout("seq_classif_dropout", 0.2)},
        ),
        "token_classification": Head(
            {"head": "classifier"}, {"dropout": config.dropout("dropout", 0.1)}
        ),
        "span": Head({"head": "qa_outputs"}, {"dropout": config.dropout("qa_dropout", 0.1)}),
    }


FAMILY = Family(_recipe, "distilbert.", bert.UNUSED, "DistilBert", _heads, aliases=_ALIASES)
