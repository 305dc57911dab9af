"""A checkpoint's head and labels, as a task model around its backbone."""

import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attention.convert import sentence_transformers, weights
from keras_attention.convert.config import Config
from keras_attention.convert.families.family import Family, Head
from keras_attention.models.tasks import Classifier, SentenceEncoder, SpanExtractor, TokenClassifier
from keras_attention.support import checks
from keras_attention.support.hub import Folder


class Task(NamedTuple):
    model: type
    suffix: str  # of the name of transformers' class
    options: tuple[str, ...]  # that `from_huggingface` hands on


TASKS = {
    "classification": Task(
        Classifier, "ForSequenceClassification", ("class_names", "problem", "pooling")
    ),
    "token_classification": Task(TokenClassifier, "ForTokenClassification", ("class_names",)),
    "span": Task(SpanExtractor, "ForQuestionAnswering", ()),
    "embedding": Task(SentenceEncoder, "Model", ("pooling", "normalize")),
}
PROBLEM_TYPES = {
    "single_label_classification": "single_label",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}
PLAIN_HEAD = Head({"head": "classifier"})  # For a task that transformers lacks in a family.


class Stored(NamedTuple):
    """A checkpoint, whose `heads` are the shapes of the tensors that its backbone left over."""

    folder: Folder
    family: Family
    config: Config
    heads: dict[str, tuple[int, ...]]
    read: Callable[[str], np.ndarray]


def checked_options(
    task: str | None, class_count: int | None, options: dict[str, Any], general: tuple[str, ...]
) -> dict[str, Any]:
    """Those of `options` that are for the task model."""
    checks.choice("task", task, None, *TASKS)
    own = () if task is None else TASKS[task].options
    if checks.optional_count("class_count", class_count) and "class_names" not in own:
        raise ValueError(
            f'class_count needs task="classification" or "token_classification". Received {task=}.'
        )
    for option in options:
        checks.choice(f"With {task=}, a further option of from_huggingface", option, *general, *own)
    shared = ("name",) if task == "embedding" else ("name", "seed")
    return {name: x for name, x in options.items() if name in (*own, *shared)}


def task_model(
    backbone: keras.Model, stored: Stored, class_count: int | None, options: dict[str, Any]
) -> keras.Model:
    task, name = str(stored.config.task), stored.folder.name
    if task == "embedding":
        model = SentenceEncoder(backbone, **sentence_transformers.read(stored.folder) | options)
        model.build()
        return model

    head = stored.family.heads(stored.config).get(task, PLAIN_HEAD)
    modules = {x: re.sub(f"^({stored.family.any_prefix})", "", y) for x, y in head.modules.items()}
    present = {x: y for x, y in modules.items() if f"{y}.weight" in stored.heads}
    is_new = class_count is not None or not ("head" in present and _is_for_task(stored))
    if is_new and class_count is None:
        if task != "span":
            raise ValueError(f"{name} has no head for {task=}. To start one, pass class_count.")
        warnings.warn(f"{name} has no head for {task=}, so a new one is started.", stacklevel=3)
    arguments = dict(head.arguments)
    if task != "span":
        arguments |= {"class_count": class_count} if is_new else _classes(stored, modules["head"])
    model = TASKS[task].model(backbone, **arguments | options)
    model.build()

    # As in transformers, a new head still starts from a trained pooler.
    loaded = {x: y for x, y in present.items() if x != "head"} if is_new else modules
    shapes = {x: y for x, y in stored.heads.items() if x.rpartition(".")[0] in loaded.values()}
    origin = f"the checkpoint {name}"
    weights.fill(model, weights.table(loaded), shapes, stored.read, origin, whole=False)
    return model


def _is_for_task(stored: Stored) -> bool:
    """The heads of several tasks have one name, so only the class that wrote them tells."""
    names, suffix = stored.config.get("architectures"), TASKS[str(stored.config.task)].suffix
    endings = suffix, stored.family.class_name(suffix)
    return not names or any(name.endswith(endings) for name in names)


def _classes(stored: Stored, head: str) -> dict[str, Any]:
    config, count = stored.config, stored.heads[f"{head}.weight"][0]
    names = config.get("id2label")
    arguments: dict[str, Any] = {"class_count": count}
    if names is not None:
        if not (isinstance(names, dict) and set(names) == set(map(str, range(count)))):
            raise ValueError(
                f"id2label in {config.origin} must name the head's classes 0 … {count - 1}. "
                f"Received {names!r}."
            )
        arguments["class_names"] = [str(names[str(index)]) for index in range(count)]
    if config.task == "classification":
        stated = config.choice("problem_type", None, None, *PROBLEM_TYPES)
        # transformers trains a lone output as a regression.
        arguments["problem"] = PROBLEM_TYPES.get(stated, "regression" if count == 1 else None)
    return arguments
