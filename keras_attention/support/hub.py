"""A checkpoint's folder, here or on the Hugging Face hub, and its JSON files."""

import json
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

from keras_attention.support.extras import import_extra

Location: TypeAlias = str | os.PathLike[str]


class Folder:
    """A directory, or a repository on the hub whose files are fetched as they are asked for."""

    def __init__(
        self,
        name_or_directory: Location,
        revision: str | None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: Location | None = None,
    ) -> None:
        if not isinstance(name_or_directory, str | os.PathLike):
            raise ValueError(
                f"name_or_directory must be a string or a path. Received {name_or_directory!r}."
            )
        self.repository, self.subfolder = os.fspath(name_or_directory), subfolder or ""
        self.name = f"{self.repository}/{subfolder}" if subfolder else self.repository
        self.directory = Path(self.repository).expanduser()
        self.is_local = self.directory.is_dir()
        is_name = isinstance(name_or_directory, str) and re.fullmatch(
            r"(\w[\w.-]*/)?\w[\w.-]*", self.repository
        )
        if not self.is_local and (self.directory.exists() or not is_name):
            raise ValueError(
                "name_or_directory must be a directory that holds a checkpoint, or a name on the "
                f"hub such as 'distilbert/distilgpt2'. Received {self.repository!r}."
            )
        if self.is_local and revision is not None:
            raise ValueError(f"revision is for the hub, but {self.name} is a directory.")
        self._options = {"revision": revision, "token": token, "cache_dir": cache_dir}
        self._offline_error: Exception | None = None
        self._is_cached = False

    def find(self, file: str) -> Path | None:
        if self.is_local:
            path = self.directory / self.subfolder / file
            return path if path.is_file() else None
        hub = import_extra("huggingface_hub", "huggingface")
        file = f"{os.fspath(self.subfolder).strip('/')}/{file}".lstrip("/")
        try:
            path = Path(hub.hf_hub_download(self.repository, file, **self._options))
        except hub.errors.EntryNotFoundError as error:
            # Offline, nobody can say whether a file exists, so the cache's files are all there is.
            if isinstance(error, hub.errors.LocalEntryNotFoundError):
                self._offline_error = error
            return None
        self._is_cached = True
        return path

    def require(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise self.lacking(f"has no {file}.")
        return path

    def lacking(self, complaint: str) -> Exception:
        """The error for a file that is not there."""
        if self._offline_error is not None and not self._is_cached:
            return self._offline_error
        cause = " The hub is out of reach, so only the cache was searched."
        return ValueError(
            f"The checkpoint {self.name} {complaint}{cause * bool(self._offline_error)}"
        )

    def json(self, file: str) -> dict[str, Any]:
        """The object in `file`; an empty one if there is no such file."""
        return read_json(path) if (path := self.find(file)) else {}


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, kind):
        wanted = "object" if kind is dict else "list"
        raise ValueError(f"{path} must hold a JSON {wanted}. Received a {type(content).__name__}.")
    return content
