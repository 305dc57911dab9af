"""A checkpoint's head and labels, as a task model around its backbone."""

import re
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attention.convert import sentence_transformers, weights
from keras_attention.convert.config import OWN_PADDING, Config, token_list
from keras_attention.convert.families import FAMILIES
from keras_attention.convert.families.family import Family, Head
from keras_attention.convert.origin import Origin
from keras_attention.files.hub import Folder
from keras_attention.models.tasks.classifiers import Classifier, TokenClassifier
from keras_attention.models.tasks.masked_language_model import MaskedLanguageModel
from keras_attention.models.tasks.sentence_encoder import SentenceEncoder
from keras_attention.models.tasks.span_extractor import SpanExtractor
from keras_attention.models.token_encoder import TokenEncoder
from keras_attention.support import checks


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
    "masked_lm": Task(MaskedLanguageModel, "ForMaskedLM", ()),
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
    heads: weights.Shapes
    read: weights.Read


def checked_options(
    task: str | None, class_count: int | None, options: dict[str, Any], general: tuple[str, ...]
) -> dict[str, Any]:
    """Those of `options` that are for the task model."""
    checks.choice("task", task, None, *TASKS)
    own = () if task is None else TASKS[task].options
    is_classes = "class_names" in own or (task == "span" and class_count == 2)
    if checks.optional_count("class_count", class_count) and not is_classes:
        raise ValueError(
            'class_count needs task="classification" or "token_classification", or must be 2 for '
            f'the start and the end of a "span". Received {task=} and {class_count=}.'
        )
    for option in options:
        checks.choice(f"With {task=}, a further option of from_huggingface", option, *general, *own)
    shared = ("name",) if task == "embedding" else ("name", "seed")
    return {name: x for name, x in options.items() if name in (*own, *shared)}


def stated_task(folder: Folder) -> str | None:
    """The one that a checkpoint was saved for. None for a backbone, and for one that generates."""
    config = folder.json("config.json")
    family, names = FAMILIES.get(config.get("model_type", "")), config.get("architectures") or ()
    for task, (_, suffix, _) in TASKS.items():
        endings = suffix, family.class_name(suffix) if family else suffix
        if task != "embedding" and any(name.endswith(endings) for name in names):
            # sentence-transformers may keep the name of the class that it started from.
            return "embedding" if task == "masked_lm" and folder.find("modules.json") else task
    return "embedding" if folder.find("modules.json") else None


def task_model(
    backbone: keras.Model, stored: Stored, class_count: int | None, options: dict[str, Any]
) -> keras.Model:
    task, name = str(stored.config.task), stored.folder.name
    if task == "embedding":
        model = SentenceEncoder(backbone, **sentence_transformers.read(stored.folder) | options)
        model.build()
        return model

    head = stored.family.heads(stored.config).get(task, PLAIN_HEAD)
    if task == "masked_lm":
        return _masked_language_model(backbone, stored, head, options)
    modules = {x: re.sub(f"^({stored.family.any_prefix})", "", y) for x, y in head.modules.items()}
    present = {x: y for x, y in modules.items() if f"{y}.weight" in stored.heads}
    is_new = class_count is not None or not ("head" in present and _is_for_task(stored))
    if is_new and class_count is None:
        advice = "class_count=2" if task == "span" else "class_count"
        raise ValueError(f"{name} has no head for {task=}. To start one, pass {advice}.")
    arguments = dict(head.arguments)
    is_last = arguments.get("pooling") == options.get("pooling", "last") == "last"
    if is_last and isinstance(backbone, TokenEncoder):
        arguments |= _ignored_token(backbone)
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


def _masked_language_model(
    backbone: keras.Model, stored: Stored, head: Head, options: dict[str, Any]
) -> keras.Model:
    name, shapes = stored.folder.name, stored.heads
    if f"{head.modules.get('hidden')}.weight" not in shapes:
        raise ValueError(
            f"{name} has no head for task='masked_lm'. To start one, load it without a task, and "
            "give it to ka.MaskedLanguageModel."
        )
    model = MaskedLanguageModel(backbone, **head.arguments | options)
    model.build()
    is_tied, copy = stored.config.flag("tie_word_embeddings", True), f"{head.tied}.weight"
    if copy in shapes:  # As in transformers, a stored head that differs wins over the config.
        table = backbone.embedding.get_weights()[0]
        is_tied = np.array_equal(stored.read(copy).astype(table.dtype), table)
    if not is_tied:
        raise ValueError(f"The head of {name} is not tied to its embedding, as ours has to be.")
    bias = f"{head.modules['head']}.bias"
    modules = head.modules | ({} if bias in shapes else {"head": str(head.tied)})
    names = {f"{x}.{part}" for x in modules.values() for part in ("weight", "bias")} - {copy}
    own = {key: x for key, x in shapes.items() if key in names}
    weights.fill(model, weights.table(modules), own, stored.read, f"the checkpoint {name}", False)
    return model


def _ignored_token(backbone: keras.Model) -> dict[str, int]:
    """A causal classifier reads the last token other than its pad token, whatever the mask says."""
    origin = Origin.of(backbone)
    config = origin.config if origin else {}
    token = config.get("pad_token_id")
    ends = token_list(config.get("eos_token_id"))
    is_ours = config.get(OWN_PADDING) == {"pad_token_id": token, "pad_token": backbone.pad_token}
    if backbone.pad_token is not None and not is_ours and (token is None or token not in ends):
        token = backbone.pad_token
    return {"ignore_token": token} if isinstance(token, int) and token >= 0 else {}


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
        # Where none is stated, a lone output is a reranker's: sentence-transformers trains it with
        # binary cross-entropy, and transformers' pipeline gives its sigmoid.
        arguments["problem"] = PROBLEM_TYPES.get(stated)
    return arguments
