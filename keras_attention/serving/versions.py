"""Numbered versions, which a polling server sees whole or not at all."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from keras_attention.files import drafts


@dataclasses.dataclass
class Draft:
    """A folder to write a version in. Once that is published, `path` is its final place."""

    path: Path


@contextlib.contextmanager
def new_version(base_path: str | os.PathLike[str], version: int | None) -> Iterator[Draft]:
    """Yield a draft, and publish it if the block succeeds; by default under the next number."""
    base = drafts.local_folder("base_path", base_path)
    with drafts.new_draft(base) as path:
        _choose_number(base, version)  # Checked again at the end; this fails before any work.
        draft = Draft(path)
        yield draft
        while True:  # Another export may have just taken the number.
            draft.path = base / str(_choose_number(base, version))
            if drafts.rename_if_free(path, draft.path):
                return


def _choose_number(base: Path, version: int | None) -> int:
    taken = {int(child.name) for child in base.iterdir() if child.name.isdecimal()}
    if version in taken:
        raise ValueError(
            f"version must be new to {str(base)!r}, whose highest is {max(taken)}. "
            f"Received version={version}."
        )
    return max(taken, default=0) + 1 if version is None else version
