"""A checkpoint's weights, in safetensors files, which hold data and no code."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from keras_attention.files import drafts
from keras_attention.files.hub import Folder, read_json
from keras_attention.support.extras import import_extra

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = import_extra("safetensors", "huggingface")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is no safetensors file: {error}") from error


def weight_files(folder: Folder) -> list[Path]:
    if single := folder.find(_SINGLE):
        return [single]
    index = folder.find(_INDEX)
    if index is None:
        raise folder.error(
            f"has neither {_SINGLE} nor {_INDEX}. A pickle such as pytorch_model.bin can run "
            "code, so it is not read: save it as safetensors first."
        )
    return [folder.require(file) for file in _shards(index)]


def _shards(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(x)).name != x for x in shards.values()):
        raise ValueError(f"{index} must have a weight_map from tensors to the files beside it.")
    return sorted(set(shards.values()))


def sharded_files(directory: Path) -> list[str]:
    """The index of a sharded checkpoint in `directory`, and the shards that it names."""
    if not (directory / _INDEX).is_file():
        return []
    return [_INDEX, *(x for x in _shards(directory / _INDEX) if x.endswith(".safetensors"))]


class Tensors:
    """The tensors of a checkpoint, known from the files' headers and read one at a time.

    A name loses what the pattern `prefix` matches at its start: a model with a task head puts that
    before the names of its body.
    """

    def __init__(self, paths: Sequence[Path] = (), prefix: str = "") -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in paths:
            with _opened(path) as file:
                for stored in file.keys():  # noqa: SIM118 (It is no dict.)
                    name = re.sub(r"\.gamma$", ".weight", re.sub(f"^({prefix})", "", stored))
                    name = re.sub(r"\.beta$", ".bias", name)  # As early BERT checkpoints name them.
                    if name in self.shapes:
                        raise ValueError(f"{path.parent} holds {name} twice, again in {path.name}.")
                    self.shapes[name] = tuple(file.get_slice(stored).get_shape())
                    self._places[name] = path, stored

    def read(self, name: str) -> np.ndarray:
        path, stored = self._places[name]
        with _opened(path) as file:  # An open file would keep all that was read in memory.
            if (dtype := file.get_slice(stored).get_dtype()) not in _FLOATS:
                raise ValueError(
                    f"The tensor {stored} in {path} must be one of {_FLOATS}. Received {dtype}."
                )
            return file.get_tensor(stored)

    def discard(self, pattern: str) -> dict[str, tuple[int, ...]]:
        """Take the tensors whose names match out of `shapes`, and give theirs."""
        names = [name for name in self.shapes if re.fullmatch(pattern, name)]
        return {name: self.shapes.pop(name) for name in names}

    def merge(self, name: str, copy: str) -> bool:
        """Whether `copy` is `name` again. A file may hold a shared tensor under either, or both."""
        if copy not in self.shapes:
            return True
        if name not in self.shapes:
            self.shapes[name], self._places[name] = self.shapes[copy], self._places[copy]
        elif not np.array_equal(self.read(name), self.read(copy)):
            return False
        del self.shapes[copy]
        return True


def write_files(
    directory: Path, contents: Mapping[str, Any], outdated: Collection[str] = ()
) -> None:
    """Write tensors by name to each `.safetensors` file, and JSON to the others: all, or none.

    The last of `contents` is the one by which a reader knows the folder. Other files in
    `directory` stay, unless they are `outdated`.
    """
    save_file = import_extra("safetensors.numpy", "huggingface").save_file
    with drafts.updating(directory, [*contents][-1], outdated) as draft:
        for name, content in contents.items():
            path = draft / name
            path.parent.mkdir(exist_ok=True)
            if name.endswith(".safetensors"):
                save_file(content, path, {"format": "pt"})
                path.chmod(draft.stat().st_mode & 0o666)  # It starts as its owner's alone.
            else:
                text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
                path.write_text(text, encoding="utf-8")


def recover(folder: Folder) -> None:
    """Finish a write that was killed while its files were moving into `folder`."""
    if folder.is_local:
        drafts.recover(folder.directory / folder.subfolder)
