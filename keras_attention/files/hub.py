"""A checkpoint's folder, here or on the Hugging Face hub, and its JSON files."""

import copy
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
        cache_dir = cache_dir and Path(cache_dir).expanduser()
        self._options = {"revision": revision, "token": token, "cache_dir": cache_dir}
        self._fetched: dict[str, Path | None] = {}  # by the name in the repository

    def below(self, subfolder: str) -> "Folder":
        """The folder `subfolder` of this one."""
        if not subfolder:
            return self
        other = copy.copy(self)
        other.name, other.subfolder = f"{self.name}/{subfolder}", self._in_repository(subfolder)
        return other

    def _in_repository(self, file: str) -> str:
        return f"{os.fspath(self.subfolder).strip('/')}/{file}".lstrip("/")

    def find(self, file: str) -> Path | None:
        """None only if `file` is known not to exist: an optional one can change the result."""
        if self.is_local:
            path = self.directory / self.subfolder / file
            return path if path.is_file() else None
        file = self._in_repository(file)
        if file not in self._fetched:
            self._fetched[file] = self._fetch(file)
        return self._fetched[file]

    def _fetch(self, file: str) -> Path | None:
        hub = import_extra("huggingface_hub", "huggingface")
        try:
            return Path(hub.hf_hub_download(self.repository, file, **self._options))
        except hub.errors.LocalEntryNotFoundError as error:
            # A mirror's 404 lacks the header by which the client knows a missing file.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status == 404 or self._is_cached_as_absent(hub, file):
                return None
            cause = "is out of reach" if status is None else f"answered with the status {status}"
            raise hub.errors.LocalEntryNotFoundError(
                f"The hub {cause}, and the cache neither has {file} of {self.repository} nor "
                "knows that there is no such file. Try again when the hub answers, or pass a "
                "directory that holds all of the checkpoint's files. To work offline, first run "
                f"`hf download {self.repository}`."
            ) from error
        except hub.errors.EntryNotFoundError:
            return None

    def _is_cached_as_absent(self, hub: Any, file: str) -> bool:
        place = {key: self._options[key] for key in ("revision", "cache_dir")}
        if hub.try_to_load_from_cache(self.repository, file, **place) is hub._CACHED_NO_EXIST:
            return True
        if not hasattr(hub, "get_cached_repo_tree"):  # Newer clients keep a list of all files.
            return False
        try:
            return all(x.path != file for x in hub.get_cached_repo_tree(self.repository, **place))
        except hub.errors.CachedRepoTreeNotFoundError:
            return False

    def require(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise self.error(f"has no {file}.")
        return path

    def error(self, complaint: str) -> ValueError:
        """An error that names the checkpoint."""
        return ValueError(f"The checkpoint {self.name} {complaint}")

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
