"""The files in which sentence-transformers says how states become an embedding."""

from typing import Any

from keras_attention.convert.config import Config
from keras_attention.support import checks
from keras_attention.support.hub import Folder, read_json

_MODES = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
_STEPS = ("Transformer", "Pooling", "Normalize")


def read(folder: Folder) -> dict[str, Any]:
    """The arguments of a `SentenceEncoder`; none for a checkpoint without these files."""
    if (path := folder.find("modules.json")) is None:
        return {}
    modules = read_json(path, list)
    steps = tuple(str(module.get("type")).rpartition(".")[2] for module in modules)
    checks.choice(f"The modules in {folder.name}/modules.json", steps, _STEPS, _STEPS[:2])
    file = f"{modules[1].get('path')}/config.json"
    config = Config(read_json(folder.require(file)), f"{folder.name}/{file}")
    config.require(include_prompt=True)
    by_flag = {f"pooling_mode_{flag}": mode for mode, flag in _FLAGS.items()}
    flags = [key for key, x in config.values.items() if key.startswith("pooling_mode_") and x]
    mode = config.get("pooling_mode") or [by_flag.get(flag, flag) for flag in flags]
    mode = mode[0] if isinstance(mode, list) and len(mode) == 1 else mode
    pooling = _MODES[checks.choice(f"The pooling mode in {config.origin}", mode, *_MODES)]
    return {"pooling": pooling, "normalize": steps == _STEPS}


def files_for(model: Any) -> dict[str, Any]:
    """The inverse."""
    steps = _STEPS if model.normalize else _STEPS[:2]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{step}" if index else "",
            "type": f"sentence_transformers.models.{step}",
        }
        for index, step in enumerate(steps)
    ]
    flags = {f"pooling_mode_{x}": _MODES[mode] == model.pooling for mode, x in _FLAGS.items()}
    pooling = {"word_embedding_dimension": model.model_size, **flags}
    return {"modules.json": modules, "1_Pooling/config.json": pooling}
