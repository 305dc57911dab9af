"""RoBERTa checkpoints: BERT's layers, with positions that count from after the pad token."""

from dataclasses import replace

from keras_attention.convert.config import Config
from keras_attention.convert.families import bert
from keras_attention.convert.families.family import Family, Head, Recipe, pad_token_of
from keras_attention.convert.files import Tensors
from keras_attention.positions import Learned
from keras_attention.support import checks


def recipe(config: Config, tensors: Tensors) -> Recipe:
    size = config.count("vocab_size", 50265)
    kind, arguments, sources = bert.recipe(config.changed(vocab_size=size), tensors)
    unused = checks.count(f"pad_token_id in {config.origin}", config.get("pad_token_id", 1), 0) + 1
    arguments["position"] = Learned(config.count("max_position_embeddings", 512) - unused)
    arguments["pad_token"] = pad_token_of(config, size, 1)
    sources["encoder.position"] = replace(sources["encoder.position"], unused_rows=unused)
    return kind, arguments, sources


def heads(config: Config) -> dict[str, Head]:
    found = bert.heads(config)
    modules = {"hidden": "classifier.dense", "head": "classifier.out_proj"}
    return found | {"classification": replace(found["classification"], modules=modules)}


FAMILY = Family(recipe, "roberta.", bert.UNUSED, "Roberta", heads, counts_from_pad_token=True)
