"""The files in which sentence-transformers says how states become an embedding, and back."""

from typing import Any

import keras

from keras_attention.convert.config import Config
from keras_attention.convert.origin import Origin
from keras_attention.files.hub import Folder, read_json
from keras_attention.support import checks
from keras_attention.text.files import TokenizerFiles
from keras_attention.text.sentence_files import MODULES, SETTINGS, TRANSFORMER_FILES, SentenceFiles

_MODES = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
_STEPS = ("Transformer", "Pooling", "Normalize")
_POOLING, _NORMALIZE = "1_Pooling/config.json", "2_Normalize/config.json"
FILES = (MODULES, SETTINGS, *TRANSFORMER_FILES, _POOLING, _NORMALIZE)
"""All that sentence-transformers might read in a folder that is written here."""

_CLASSES = {"embedding": "SentenceTransformer", "classification": "CrossEncoder"}
# By our task: the first module's task, and the names of what it reads and gives.
_FIRST_MODULES = {
    "embedding": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "classification": ("sequence-classification", "logits", "scores"),
}
_WITHOUT_EFFECT = ("attn_implementation", "dtype", "torch_dtype", "trust_remote_code", "use_cache")


def find(folder: Folder, task: str | None) -> SentenceFiles | None:
    """The checked files, if sentence-transformers wrote `folder` as a model for `task`."""
    if task not in _CLASSES or not folder.find(MODULES):
        return None
    transformer_task, output, output_name = _FIRST_MODULES[task]
    settings = Config.of(folder, SETTINGS)
    if task == "classification" and settings.get("model_type") != _CLASSES[task]:
        return None  # A new head on an embedding model needs none of its modules.
    settings.require(model_type=_CLASSES[task])
    files = SentenceFiles.of(folder)
    assert files is not None
    steps = tuple(module.kind for module in files.modules)
    known = (_STEPS, _STEPS[:2]) if task == "embedding" else (_STEPS[:1],)
    checks.choice(f"The modules in {folder.name}/{MODULES}", steps, *known)
    first = Config(files.transformer, files.transformer_origin)
    first.require(transformer_task=transformer_task, module_output_name=output_name)
    modalities = files.part("modality_config")
    text = Config(modalities.get("text", {}), f"modality_config of {first.origin}")
    text.require(method="forward", method_output_name=output)
    for key in ("model_kwargs", "config_kwargs"):
        files.allow_only(key, _WITHOUT_EFFECT)
    return files


def kept(files: SentenceFiles) -> dict[str, Any]:
    """The files, by name, that a model has no attributes for and that are written back."""
    # The length may come from the tokenizer's files, which are not written.
    settings, config = TokenizerFiles(files.folder).settings, files.folder.json("config.json")
    transformer = files.transformer | {"max_seq_length": files.max_length(settings, config)}
    return {SETTINGS: files.settings, TRANSFORMER_FILES[0]: transformer}


def read(folder: Folder) -> dict[str, Any]:
    """The arguments of a `SentenceEncoder`; none for a checkpoint without these files."""
    if (files := find(folder, "embedding")) is None:
        return {}
    pooling, *normalize = (module.folder for module in files.modules[1:])
    config = Config(read_json(pooling.require("config.json")), f"{pooling.name}/config.json")
    config.require(include_prompt=True)
    by_flag = {f"pooling_mode_{flag}": mode for mode, flag in _FLAGS.items()}
    flags = [key for key, x in config.values.items() if key.startswith("pooling_mode_") and x]
    mode = config.get("pooling_mode") or [by_flag.get(flag, flag) for flag in flags] or "mean"
    mode = mode[0] if isinstance(mode, list) and len(mode) == 1 else mode
    mode = checks.choice(f"The pooling mode in {config.origin}", mode, *_MODES)
    for each in normalize:
        names = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
        Config.of(each, "config.json").require(**names)
    size = Config.of(folder, SETTINGS).optional_count("truncate_dim", None)
    return {"pooling": _MODES[mode], "normalize": bool(normalize), "embedding_size": size}


def files_for(model: keras.Model, origin: Origin, task: str | None) -> dict[str, Any]:
    """The inverse, by the files' names; none if sentence-transformers has no part in `model`."""
    own = origin.sentence_files.get(task or "", {})
    if task != "embedding":
        return own and own | {MODULES: _modules(_STEPS[:1])}
    flags = {f"pooling_mode_{x}": _MODES[mode] == model.pooling for mode, x in _FLAGS.items()}
    settings = {key: x for key, x in own.get(SETTINGS, {}).items() if key != "truncate_dim"}
    settings |= {"truncate_dim": model.embedding_size} if model.embedding_size else {}
    return own | {
        SETTINGS: settings,
        MODULES: _modules(_STEPS if model.normalize else _STEPS[:2]),
        _POOLING: {"word_embedding_dimension": model.model_size, **flags},
    }


def _modules(steps: tuple[str, ...]) -> list[dict[str, Any]]:
    modules = []
    for index, step in enumerate(steps):
        path, kind = f"{index}_{step}" if index else "", f"sentence_transformers.models.{step}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": kind})
    return modules
