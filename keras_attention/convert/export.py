"""Writing a model back as a checkpoint that transformers loads."""

import dataclasses
from pathlib import Path
from typing import Any

import keras

from keras_attention.convert import generation_config, peft, sentence_transformers, weights
from keras_attention.convert.files import sharded_files, write_files
from keras_attention.convert.names import Names, check_maths, task_of
from keras_attention.convert.origin import Origin
from keras_attention.convert.special_tokens import with_tokens_of
from keras_attention.convert.tasks import PROBLEM_TYPES
from keras_attention.files import drafts
from keras_attention.files.hub import Folder, Location

_OF_A_HEAD = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")
_GENERATION = "generation_config.json"


def to_huggingface(model: keras.Model, directory: Location) -> None:
    """Write a model as `config.json` and `model.safetensors`, whole or not at all.

    A LoRA update is added into the weights that are written; the model stays as it is.

    Args:
        model: one that `from_huggingface` made, also if it has since been through a `.keras` file.
        directory: is made if need be. An older checkpoint in it is replaced, with its shards and
            its files for generation and for sentence-transformers. All other files stay, such as
            a tokenizer's.

    Example:
        >>> model = ka.from_huggingface("distilbert/distilgpt2")  # doctest: +SKIP
        >>> ka.to_huggingface(model, "tuned")  # doctest: +SKIP
    """
    if (origin := Origin.of(model)) is None:
        raise ValueError(
            "model must come from from_huggingface, which knows its family and its config. "
            f"Received a {type(model).__name__} that does not."
        )
    weights.check_convertible("model", model)
    folder = drafts.local_folder("directory", directory)
    drafts.recover(folder)
    if (folder / peft.CONFIG).exists():
        raise ValueError(
            f"{directory} holds an adapter, which transformers would load on top of the weights. "
            "Write the model to a folder of its own."
        )
    task = task_of(model)
    if task == "classification":
        pooling = origin.family.poolings.get(model.pooling, {})
        origin = dataclasses.replace(origin, config=origin.config | pooling)
    names = Names.of(model, origin)
    check_maths(model, names)
    origin = with_tokens_of(origin, model, names)
    sources = names.body | names.head
    written = {id(x) for child, _ in weights.sublayers_in(model, sources) for x in child.weights}
    if others := [weight.path for weight in model.weights if id(weight) not in written]:
        listed = weights.listed(others)
        raise ValueError(f"{names.class_name} has no place for the weights {listed}.")
    contents: dict[str, Any] = {"model.safetensors": weights.stored_tensors(model, sources)}
    # A task that was put on the backbone later has not read the folder's settings for it.
    if task == "embedding" and task not in origin.sentence_files and _is_source(folder, origin):
        files = sentence_transformers.find(Folder(folder, None), task)
        origin.sentence_files |= {task: sentence_transformers.kept(files)} if files else {}
    contents |= sentence_transformers.files_for(model, origin, task)
    if hasattr(model, "generate") and (settings := generation_config.written(model, origin)):
        contents[_GENERATION] = settings
    contents["config.json"] = _config(model, origin, names)
    write_files(folder, contents, _outdated(folder, model, origin))


def _is_source(folder: Path, origin: Origin) -> bool:
    return folder.is_dir() and Path(origin.name).expanduser().resolve() == folder.resolve()


def _outdated(folder: Path, model: keras.Model, origin: Origin) -> list[str]:
    """The files of an older checkpoint that a reader would apply to the new one."""
    # Where a model came from, the files that its task does not read are still its own.
    is_elsewhere = not _is_source(folder, origin)
    names = sharded_files(folder)
    if is_elsewhere or hasattr(model, "generate"):
        names.append(_GENERATION)
    if is_elsewhere or task_of(model) == "embedding":
        names += sentence_transformers.FILES
    return names


def _config(model: keras.Model, origin: Origin, names: Names) -> dict[str, Any]:
    dropped = (*_OF_A_HEAD, "torch_dtype", "_name_or_path")
    config = {key: x for key, x in origin.config.items() if key not in dropped}
    config |= {"architectures": [names.class_name], "dtype": model.variable_dtype}
    if names.task == "masked_lm":
        config["tie_word_embeddings"] = True
    if names.task == "span":
        config["num_labels"] = 2
    if count := getattr(model, "class_count", None):
        # The list may have been changed in place.
        labels = model._checked_attribute("class_names", model.class_names)
        labels = labels or [f"LABEL_{index}" for index in range(count)]
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    if names.task == "classification":
        config["problem_type"] = {ours: x for x, ours in PROBLEM_TYPES.items()}[model.problem]
    return config
