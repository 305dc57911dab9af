"""Published checkpoints as this package's models."""

import os
import warnings
from typing import Any

import keras

from keras_attention.convert import weights
from keras_attention.convert.config import Config
from keras_attention.convert.families import FAMILIES
from keras_attention.convert.files import Folder, Tensors, read_json
from keras_attention.support import checks

_OPTIONS = ("dtype", "name", "pad_token", "end_token", "seed")
_TASK_HEADS = (
    r"(pooler|cls|classifier|classification_head|qa_outputs|score|multiple_choice_head|v_head"
    r"|linear)\..*"
)
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def from_huggingface(
    name_or_directory: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dropout: float | None = None,
    **options: Any,
) -> keras.Model:
    """Load a checkpoint of the BERT, GPT-2, T5 or Llama architecture, with the `huggingface` extra.

    Only JSON and safetensors files are read, so a checkpoint cannot run code. What is not supported
    is named in a `ValueError`, and a task head that is left out in a warning.

    Args:
        name_or_directory: a name on the Hugging Face hub, or a directory with `config.json` and
            the weights, in one file or in shards.
        revision: a branch, tag or commit on the hub.
        dropout: replaces every dropout rate of the checkpoint.
        dtype, name, pad_token, end_token, seed: as for the model's constructor. The two tokens
            are by default the checkpoint's.

    Returns:
        A built `TokenEncoder`, `LanguageModel` or `Seq2SeqTransformer`.

    Example:
        >>> model = ka.from_huggingface("distilbert/distilgpt2")  # doctest: +SKIP
        >>> result = model.generate([[464, 3139, 286]], max_new_tokens=8)  # doctest: +SKIP
    """
    for option in options:
        checks.choice("An option of from_huggingface", option, "revision", "dropout", *_OPTIONS)
    dropout = None if dropout is None else checks.probability("dropout", dropout)
    weights.check_dtype(options.get("dtype"))
    folder = Folder(name_or_directory, revision)
    config = Config(read_json(folder.require("config.json")), f"{folder.name}/config.json", dropout)
    family = FAMILIES[config.choice("model_type", None, *FAMILIES)]
    config.require(auto_map={}, quantization_config=None, pruned_heads={}, per_layer_config={})
    config.require(transformers_weights=None)  # It names another file of weights to read.
    if config.get("model_type") != "bert":
        config.require(is_causal=True)
        if path := folder.find("generation_config.json"):
            stated = {key: x for key, x in read_json(path).items() if x is not None}
            config.values.update({key: stated[key] for key in _SPECIAL_TOKENS if key in stated})

    tensors = Tensors(folder, family.prefix)
    tensors.discard(family.strays)
    left_out = tensors.discard(_TASK_HEADS)
    kind, arguments, sources = family.recipe(config, tensors)
    model = kind(**{**arguments, **options})
    weights.fill(model, sources, tensors.shapes, tensors.read, f"the checkpoint {folder.name}")
    if left_out:
        warnings.warn(
            f"The {kind.__name__} leaves out the task head of {folder.name}: "
            f"{weights.listed(left_out, most=12)}.",
            stacklevel=2,
        )
    return model
