"""Numbered versions, which a polling server sees whole or not at all."""

import contextlib
import dataclasses
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@dataclasses.dataclass
class Draft:
    """A folder to write a version in. Once that is published, `path` is its final place."""

    path: Path


@contextlib.contextmanager
def new_version(base_path: str | os.PathLike[str], version: int | None) -> Iterator[Draft]:
    """Yield a draft, and publish it if the block succeeds; by default under the next number."""
    if "://" in os.fspath(base_path):
        raise ValueError(
            "base_path must be a local folder, where a rename is atomic; copy the version from "
            f"there. Received base_path={base_path!r}."
        )
    base = Path(base_path)
    if base.exists() and not base.is_dir():
        raise ValueError(f"base_path must be a folder. Received the file {str(base)!r}.")
    base.mkdir(parents=True, exist_ok=True)
    _choose_number(base, version)  # Checked again at the end; this fails before any work.
    # The server passes over a name that is no number. Being inside `base` keeps it on one device.
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=base) as private:
        draft = Draft(Path(private) / "model")  # Unlike its parent, other users can read this.
        draft.path.mkdir()
        yield draft
        while True:
            try:
                draft.path = draft.path.rename(base / str(_choose_number(base, version)))
                return
            except OSError as error:  # Try again if another export has just taken the number.
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                    raise


def _choose_number(base: Path, version: int | None) -> int:
    taken = {int(child.name) for child in base.iterdir() if child.name.isdecimal()}
    if version in taken:
        raise ValueError(
            f"version must be new to {str(base)!r}, whose highest is {max(taken)}. "
            f"Received version={version}."
        )
    return max(taken, default=0) + 1 if version is None else version
