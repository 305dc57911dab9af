"""DeBERTa-v2 and v3 checkpoints: BERT's layers, with relative vectors in their attention."""

from keras.layers import Dense, LayerNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families import bert
from keras_attention.convert.families.family import Family, Head, Recipe, attention_names
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import blocks, table
from keras_attention.core.scores import Dot
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.positions import RelativeVectors

_PROJECTIONS = "self.query_proj", "self.key_proj", "self.value_proj", "output.dense"
_BLOCK = {
    **attention_names("attention", *_PROJECTIONS),
    "attention.position_key_projection": "attention.self.pos_key_proj",
    "attention.position_query_projection": "attention.self.pos_query_proj",
}
_LM_PREDICTIONS = tuple(f"lm_predictions.lm_head{x}" for x in (".dense", ".LayerNorm", "", ""))
_TERMS = {"c2p": "query", "p2c": "key"}
_UNUSED = r"embeddings\.(position_ids|word_embeddings\._weight|position_embeddings\._weight)"


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    size, head_count = config.count("hidden_size", 1536), config.count("num_attention_heads", 24)
    config.require(conv_kernel_size=0, embedding_size=size, attention_head_size=size // head_count)
    as_bert = config.changed(
        vocab_size=config.count("vocab_size", 128100),
        hidden_size=size,
        num_hidden_layers=config.count("num_hidden_layers", 24),
        num_attention_heads=head_count,
        intermediate_size=config.count("intermediate_size", 6144),
        layer_norm_eps=config.positive("layer_norm_eps", 1e-7),
        type_vocab_size=None,
        is_decoder=False,
    )
    kind, arguments, sources = bert.recipe(as_bert, tensors)
    arguments["token_type_count"] = config.count("type_vocab_size", 0, minimum=0) or None
    is_absolute = config.flag("position_biased_input", True)
    if not is_absolute:  # Published files hold the table all the same.
        arguments["position"] = None
        tensors.discard(r"embeddings\.position_embeddings\.weight")
        del sources["encoder.position"]

    terms = [_TERMS[x] for x in _TERMS if x in _words(config, "pos_att_type")]
    arguments["attention"] = MultiHeadAttention(
        attention_dropout_probability=config.dropout("attention_probs_dropout_prob", 0.1),
        score=Dot((size // head_count * (1 + len(terms))) ** -0.5),
        position=_vectors(as_bert, terms) if config.flag("relative_attention", False) else None,
    )
    if not config.flag("relative_attention", False):
        tensors.discard(r"encoder\.LayerNorm\..*")
    scheme = "encoder.relative_position" if is_absolute else "encoder.position"
    sources |= table({scheme: "encoder.rel_embeddings", f"{scheme}.norm": "encoder.LayerNorm"})
    sources |= blocks(_BLOCK, arguments["layer_count"], "encoder.blocks", "encoder.layer")
    return kind, arguments, sources


def _words(config: Config, key: str) -> list[str]:
    """A list, which a config may also write as "a|b"."""
    given = config.get(key, [])
    return [x.strip() for x in given.lower().split("|")] if isinstance(given, str) else given


def _vectors(config: Config, terms: list[str]) -> RelativeVectors:
    if not terms:
        raise ValueError(f"relative_attention in {config.origin} needs c2p or p2c in pos_att_type.")
    distance = config.count("max_relative_positions", -1, minimum=-1)
    distance = distance if distance > 0 else config.count("max_position_embeddings", 512)
    side = config.count("position_buckets", -1, minimum=-1)
    if side > 0 and side not in range(4, distance, 2):
        raise ValueError(
            f"position_buckets in {config.origin} must be even, at least 4, and below the farthest "
            f"distance, {distance}. Received {side}."
        )
    has_norm = "layer_norm" in _words(config, "norm_rel_ebd")
    return RelativeVectors(
        distance,
        terms=terms,
        bucket_count=2 * (side if side > 0 else distance),
        projections="shared" if config.flag("share_att_key", False) else "own",
        norm=LayerNormalization(epsilon=config.positive("layer_norm_eps")) if has_norm else None,
        dropout=config.dropout("hidden_dropout_prob", 0.1),
    )


def _heads(config: Config) -> dict[str, Head]:
    size, rate = config.count("hidden_size", 1536), config.dropout("hidden_dropout_prob", 0.1)
    if config.task == "classification":
        config.require(pooler_hidden_size=size)
        config.require_no_dropout(pooler_dropout=0)
    hidden = Dense(size, config.activation("pooler_hidden_act", "gelu"))
    pooled = {"hidden": hidden, "pooling": "first", "dropout": config.dropout("cls_dropout", rate)}
    return {
        "classification": Head({"hidden": "pooler.dense", "head": "classifier"}, pooled),
        "token_classification": Head({"head": "classifier"}, {"dropout": rate}),
        "span": Head({"head": "qa_outputs"}),
        "masked_lm": bert.masked_head(
            config.changed(
                hidden_size=size, layer_norm_eps=config.positive("layer_norm_eps", 1e-7)
            ),
            *(bert.PREDICTIONS if config.flag("legacy", True) else _LM_PREDICTIONS),
        ),
    }


DEBERTA = Family(_recipe, "deberta.", _UNUSED, "DebertaV2", _heads)
