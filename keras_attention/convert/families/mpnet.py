"""MPNet checkpoints: RoBERTa's layers, and relative buckets beside the learned positions."""

from keras_attention.convert.config import Config
from keras_attention.convert.families import bert, roberta
from keras_attention.convert.families.family import Family, Recipe
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import blocks, table
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.positions import RelativeBuckets

_BLOCK = {
    **{f"attention.{x}_projection": f"attention.attn.{x[0]}" for x in ("query", "key", "value")},
    "attention.output_projection": "attention.attn.o",
    "attention_norm": "attention.LayerNorm",
}


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    # transformers has these two numbers in its code, whatever the config says.
    config.require(relative_attention_num_buckets=32, is_decoder=False)
    config = config.changed(pad_token_id=1, vocab_size=config.count("vocab_size", 30527))
    kind, arguments, sources = roberta.recipe(config, tensors)
    arguments["token_type_count"] = None
    arguments["attention"] = MultiHeadAttention(
        attention_dropout_probability=config.dropout("attention_probs_dropout_prob", 0.1),
        position=RelativeBuckets(32, 128),
    )
    sources |= table({"encoder.relative_position": "encoder.relative_attention_bias"})
    depth = arguments["layer_count"]
    return kind, arguments, sources | blocks(_BLOCK, depth, "encoder.blocks", "encoder.layer")


FAMILY = Family(_recipe, "mpnet.", bert.UNUSED, "MPNet", roberta.heads, counts_from_pad_token=True)
