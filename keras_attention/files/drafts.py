"""Writing in a hidden draft, and moving it into place once it is whole.

A writer locks its draft, and the lock ends with the process however that ends. So the next writer
can tell a killed writer's draft from a live one. It finishes the move if one had begun, and removes
the rest.
"""

import contextlib
import errno
import filecmp
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

# Specific enough that no folder of the user's is taken for a draft. A server passes over it too.
_PREFIX = ".keras-attention-draft-"
# A move into an existing folder is a folder in the draft, with a subfolder for each of its steps.
_MOVE, _REMOVED, _ADDED, _LAST = "move", "removed", "added", "last"


def local_folder(argument: str, location: str | os.PathLike[str]) -> Path:
    """The checked place to write to, with `~` expanded. It need not exist."""
    if not isinstance(location, str | os.PathLike):
        raise ValueError(f"{argument} must be a string or a path. Received {location!r}.")
    if "://" in os.fspath(location):
        raise ValueError(
            f"{argument} must be a local folder, where a rename is atomic; copy the result from "
            f"there. Received {argument}={location!r}."
        )
    folder = Path(location).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{argument} must be a folder. Received the file {str(folder)!r}.")
    return folder


@contextlib.contextmanager
def new_draft(home: Path) -> Iterator[Path]:
    """Yield an empty folder hidden in `home`. It is removed afterwards, unless it was renamed."""
    home.mkdir(parents=True, exist_ok=True)
    recover(home)
    with contextlib.ExitStack() as stack:
        while True:  # Until it is locked, another writer may take it for a killed writer's.
            private = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(_locked(private))
                (private / "files").mkdir()  # Unlike its parent, other users can read this.
                break
        stack.callback(_close, private)
        yield private / "files"


def rename_if_free(draft: Path, folder: Path) -> bool:
    """Make `draft` the new `folder`, unless that name is taken."""
    try:
        draft.rename(folder)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            return False
        raise
    return True


@contextlib.contextmanager
def updating(folder: Path, last: str, outdated: Collection[str] = ()) -> Iterator[Path]:
    """Yield a draft, whose files go into `folder` if the block succeeds. Other files there stay.

    Args:
        folder: is made if need be.
        last: the file by which a reader knows the folder. It leaves first and comes last, so that
            no reader meets a mix of old and new files.
        outdated: files that leave `folder`, unless the draft has new ones of their names.
    """
    folder = folder.resolve()
    is_new = not folder.exists()
    recover(folder.parent)
    with new_draft(folder.parent if is_new else folder) as draft:
        yield draft
        if is_new and rename_if_free(draft, folder):
            return
        with new_draft(folder) as plan, _locked(folder):
            _plan_move(draft, folder, plan, last, outdated)
            _move(plan.rename(plan.with_name(_MOVE)))


def recover(folder: Path) -> None:
    """Finish or remove the drafts that killed writers have left in `folder`."""
    with contextlib.suppress(OSError):  # It may not be ours to list.
        for private in folder.glob(f"{_PREFIX}*"):
            # It may have just been published, or be another user's.
            with contextlib.suppress(OSError), _locked(private, wait=False) as is_dead:
                if is_dead and not private.is_symlink():
                    _close(private)


def _close(private: Path) -> None:
    """Once a move has begun, the draft holds the only copy of some files, so it has to end."""
    if (private / _MOVE).exists():
        _move(private / _MOVE)
    shutil.rmtree(private)


def _plan_move(draft: Path, folder: Path, plan: Path, last: str, outdated: Collection[str]) -> None:
    new = _files_in(draft)
    gone = [x for x in map(Path, outdated) if x not in new and (folder / x).is_file()]
    changed = [x for x in new if not _is_same(draft / x, folder / x)]
    for name in (*new, *gone):
        if (folder / name).is_dir() or not (folder / name).parent.resolve().is_relative_to(folder):
            raise ValueError(f"{folder / name} is a folder, or lies in a link to another place.")
    if len(changed) + len(gone) > 1:  # One change is atomic as it is.
        gone.append(Path(last))
        changed = [*{*changed, Path(last)}]
    for name in gone:
        _with_parent(plan / _REMOVED / name).touch()
    for name in changed:
        (draft / name).rename(_with_parent(plan / (_LAST if name == Path(last) else _ADDED) / name))


def _move(plan: Path) -> None:
    """Each file leaves `plan` as its step is taken, so this can go on after an interruption."""
    folder = plan.parents[1].resolve()
    keys = _files_in(plan / _LAST)
    for step in (_REMOVED, _ADDED, _LAST):
        for name in sorted(_files_in(plan / step), key=lambda name: name not in keys):
            source, target = plan / step / name, folder / name
            # A folder that was downloaded may hold a false draft, with links that lead out of it.
            if not all(x.parent.resolve().is_relative_to(folder) for x in (source, target)):
                continue
            if step == _REMOVED:
                target.unlink(missing_ok=True)
                source.unlink()
            else:
                source.replace(_with_parent(target))


def _files_in(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]


def _is_same(new: Path, old: Path) -> bool:
    return old.is_file() and filecmp.cmp(new, old, shallow=False)


def _with_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Gives whether this process holds the lock."""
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
