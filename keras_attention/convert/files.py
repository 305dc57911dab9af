"""A checkpoint's weights, in safetensors files, which hold data and no code."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from keras_attention.support.extras import import_extra
from keras_attention.support.hub import Folder, Location, read_json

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
        raise folder.lacking(
            f"has neither {_SINGLE} nor {_INDEX}. A pickle such as pytorch_model.bin can run "
            "code, so it is not read: save it as safetensors first."
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(x)).name != x for x in shards.values()):
        raise ValueError(f"{index} must have a weight_map from tensors to the files beside it.")
    return [folder.require(file) for file in sorted(set(shards.values()))]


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


def write_files(directory: Location, contents: Mapping[str, Any]) -> None:
    """Write tensors by name to each `.safetensors` file, and JSON to the others: all, or none.

    Other files in `directory` stay. The last of `contents` is the one by which a reader knows the
    folder, so it leaves first and comes last, and no reader meets a mix of old and new files.
    """
    save_file = import_extra("safetensors.numpy", "huggingface").save_file
    directory = Path(directory).expanduser()
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"directory must be a folder. Received the file {str(directory)!r}.")
    home = directory if directory.exists() else directory.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=home) as private:
        draft = Path(private) / "files"
        for name, content in contents.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".safetensors"):
                save_file(content, draft / name, {"format": "pt"})
                (draft / name).chmod(
                    draft.stat().st_mode & 0o666
                )  # It starts as its owner's alone.
            else:
                text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
                (draft / name).write_text(text, encoding="utf-8")
        if not directory.exists():
            draft.rename(directory)
            return
        (directory / [*contents][-1]).unlink(missing_ok=True)
        for name in contents:
            (directory / name).parent.mkdir(exist_ok=True)
            (draft / name).replace(directory / name)
