"""Writing a model back as a checkpoint that transformers loads."""

from pathlib import Path
from typing import Any

import keras

from keras_attention.convert import generation_config, sentence_transformers, weights
from keras_attention.convert.files import write_files
from keras_attention.convert.names import Names
from keras_attention.convert.origin import Origin
from keras_attention.convert.tasks import PROBLEM_TYPES
from keras_attention.support import sublayers
from keras_attention.support.hub import Location

_OF_A_HEAD = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


def to_huggingface(model: keras.Model, directory: Location) -> None:
    """Write a model as `config.json` and `model.safetensors`, whole or not at all.

    A LoRA update is added into the weights that are written; the model stays as it is.

    Args:
        model: one that `from_huggingface` made, also if it has since been through a `.keras` file.
        directory: is made if need be. Files of other names in it stay, such as a tokenizer's.

    Example:
        >>> model = ka.from_huggingface("distilbert/distilgpt2")  # doctest: +SKIP
        >>> ka.to_huggingface(model, "tuned")  # doctest: +SKIP
    """
    if (origin := Origin.of(model)) is None:
        raise ValueError(
            "model must come from from_huggingface, which knows its family and its config. "
            f"Received a {type(model).__name__} that does not."
        )
    if not model.built:
        raise ValueError(f"model must be built, but {model.name!r} is not: call it first.")
    if any(layer.quantization_mode for layer in sublayers.all_layers(model)):
        raise ValueError("model must not be quantized: write it first, and then quantize.")
    if (Path(directory).expanduser() / "adapter_config.json").exists():
        raise ValueError(
            f"{directory} holds an adapter, which transformers would load on top of the weights. "
            "Write the model to a folder of its own."
        )
    names = Names.of(model, origin)
    sources = names.body | names.head
    written = {id(x) for child, _ in weights.sublayers_in(model, sources) for x in child.weights}
    if others := [weight.path for weight in model.weights if id(weight) not in written]:
        raise ValueError(
            f"{names.class_name} has no place for the weights {weights.listed(others)}."
        )
    contents: dict[str, Any] = {"model.safetensors": weights.stored_tensors(model, sources)}
    if names.task == "embedding":
        contents |= sentence_transformers.files_for(model)
    if hasattr(model, "generate") and (settings := generation_config.written(model, origin)):
        contents["generation_config.json"] = settings
    write_files(directory, contents | {"config.json": _config(model, origin, names)})


def _config(model: keras.Model, origin: Origin, names: Names) -> dict[str, Any]:
    dropped = (*_OF_A_HEAD, "torch_dtype", "_name_or_path")
    config = {key: x for key, x in origin.config.items() if key not in dropped}
    config |= {"architectures": [names.class_name], "dtype": model.variable_dtype}
    if config.get("pad_token_id") is None and model.pad_token is not None:
        config["pad_token_id"] = model.pad_token  # By it, a causal classifier finds a row's end.
    if names.task == "span":
        config["num_labels"] = 2
    if count := getattr(model, "class_count", None):
        labels = model.class_names or [f"LABEL_{index}" for index in range(count)]
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    if names.task == "classification":
        config["problem_type"] = {ours: x for x, ours in PROBLEM_TYPES.items()}[model.problem]
    return config
