"""Numbered versions, which a polling server sees whole or not at all."""

import contextlib
import dataclasses
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_DRAFT = ".draft-"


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
    with contextlib.ExitStack() as stack:
        with _locked(base):  # No other export may meet this draft before it is locked.
            _remove_dead_drafts(base)
            private = tempfile.mkdtemp(prefix=_DRAFT, dir=base)
            stack.enter_context(_locked(Path(private)))
            stack.callback(shutil.rmtree, private)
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


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Gives whether this process holds the lock, which ends with it however it ends."""
    if os.name != "posix":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_held = False
        with contextlib.suppress(OSError):  # Another holds it, or the file system has no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_held = True
        yield is_held
    finally:
        os.close(descriptor)


def _remove_dead_drafts(base: Path) -> None:
    """Those of exports that were killed."""
    for draft in base.glob(f"{_DRAFT}*"):
        # It may have just been published, or be another user's.
        with contextlib.suppress(OSError), _locked(draft, wait=False) as is_dead:
            if is_dead:
                shutil.rmtree(draft)


def _choose_number(base: Path, version: int | None) -> int:
    taken = {int(child.name) for child in base.iterdir() if child.name.isdecimal()}
    if version in taken:
        raise ValueError(
            f"version must be new to {str(base)!r}, whose highest is {max(taken)}. "
            f"Received version={version}."
        )
    return max(taken, default=0) + 1 if version is None else version
