"""A checkpoint's files: JSON and safetensors, which hold data and no code."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from keras_attention.support.extras import import_extra

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")


class Folder:
    """A directory, or a repository on the hub whose files are fetched as they are asked for."""

    def __init__(self, name_or_directory: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(name_or_directory, str | os.PathLike):
            raise ValueError(
                f"name_or_directory must be a string or a path. Received {name_or_directory!r}."
            )
        self.name = os.fspath(name_or_directory)
        self.directory, self.revision = Path(self.name).expanduser(), revision
        self.is_local = self.directory.is_dir()
        is_name = isinstance(name_or_directory, str) and re.fullmatch(
            r"(\w[\w.-]*/)?\w[\w.-]*", self.name
        )
        if not self.is_local and (self.directory.exists() or not is_name):
            raise ValueError(
                "name_or_directory must be a directory that holds config.json, or a name on the "
                f"hub such as 'distilbert/distilgpt2'. Received {self.name!r}."
            )
        if self.is_local and revision is not None:
            raise ValueError(f"revision is for the hub, but {self.name} is a directory.")

    def find(self, file: str) -> Path | None:
        if self.is_local:
            return self.directory / file if (self.directory / file).is_file() else None
        hub = import_extra("huggingface_hub", "huggingface")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except hub.errors.EntryNotFoundError as error:
            # Offline, the hub cannot say whether a file exists, unless it has said so before.
            is_offline = isinstance(error, hub.errors.LocalEntryNotFoundError)
            if is_offline and not hub.try_to_load_from_cache(self.name, file, None, self.revision):
                raise
            return None

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise ValueError(f"The checkpoint {self.name} has no {file}.")
        return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object. Received a {type(content).__name__}.")
    return content


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = import_extra("safetensors", "huggingface")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is no safetensors file: {error}") from error


def _weight_files(folder: Folder) -> list[Path]:
    if single := folder.find(_SINGLE):
        return [single]
    index = folder.find(_INDEX)
    if index is None:
        raise ValueError(
            f"The checkpoint {folder.name} has neither {_SINGLE} nor {_INDEX}. A pickle such as "
            "pytorch_model.bin can run code, so it is not read: save it as safetensors first."
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(x)).name != x for x in shards.values()):
        raise ValueError(f"{index} must have a weight_map from tensors to the files beside it.")
    return [folder.require(file) for file in sorted(set(shards.values()))]


class Tensors:
    """The tensors of a checkpoint, known from the files' headers and read one at a time.

    A name loses `prefix`, which a model with a task head puts before the names of its body.
    """

    def __init__(self, folder: Folder, prefix: str) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in _weight_files(folder):
            with _opened(path) as file:
                for stored in file.keys():  # noqa: SIM118 (It is no dict.)
                    name = re.sub(r"\.gamma$", ".weight", stored.removeprefix(prefix))
                    name = re.sub(r"\.beta$", ".bias", name)  # As early BERT checkpoints name them.
                    if name in self.shapes:
                        raise ValueError(f"{folder.name} holds {name} twice, again in {path.name}.")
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

    def discard(self, pattern: str) -> list[str]:
        """Forget the tensors whose names match, and give those names."""
        names = [name for name in self.shapes if re.fullmatch(pattern, name)]
        for name in names:
            del self.shapes[name]
        return names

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
