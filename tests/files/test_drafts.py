"""The writer of folders, when it is killed or interrupted at any step."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from keras_attention.files import drafts

pytestmark = [
    pytest.mark.tensorflow,
    pytest.mark.skipif(os.name != "posix", reason="needs a file lock"),
]

OLD = {"config": "old", "weights": "old", "stale": "old", "notes": "mine"}
NEW = {"config": "new", "weights": "new", "part/config": "new"}
# By its file, since importing the package takes seconds.
WRITER = f"""
import os, runpy, sys
from pathlib import Path

steps = iter(range(int(sys.argv[3]), -1, -1))
def die(event, _):
    if event in ("os.rename", "os.remove") and next(steps) == 0:
        os._exit(9)

with runpy.run_path(sys.argv[1])["updating"](Path(sys.argv[2]), "config", ["stale"]) as draft:
    (draft / "part").mkdir()
    for name, text in {NEW}.items():
        (draft / name).write_text(text)
    print(draft, flush=True)
    sys.stdin.read()
    sys.addaudithook(die)
"""


def writer(folder, steps):
    """A process that waits for its input to end, and dies before it moves one file too many."""
    command = [sys.executable, "-S", "-c", WRITER, drafts.__file__, folder, str(steps)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def fill(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder, hidden=True):
    files = {str(x.relative_to(folder)): x.read_text() for x in folder.rglob("*") if x.is_file()}
    return {name: text for name, text in files.items() if hidden or not name.startswith(".")}


def test_a_writer_killed_at_any_step_shows_no_mix_and_loses_nothing(tmp_path):
    whole, outcomes = [OLD, NEW | {"notes": "mine"}], set()
    for steps in itertools.count():
        fill(folder := tmp_path / str(steps), OLD)
        with writer(folder, steps) as process:
            process.communicate()
        seen = read(folder, hidden=False)
        assert seen in whole or "config" not in seen
        drafts.recover(folder)
        outcomes.add(("config" in seen, whole.index(read(folder))))
        assert not list(folder.glob(".*"))
        if process.returncode == 0:
            break
    assert outcomes == {(True, 0), (True, 1), (False, 1)}


def test_the_next_writer_removes_a_killed_ones_draft_and_nothing_else(tmp_path):
    fill(tmp_path, {".draft-of-my-novel/one": "mine"})
    with writer(tmp_path / "a", 99) as killed, writer(tmp_path / "b", 99) as live:
        paths = [Path(each.stdout.readline().strip()) for each in (killed, live)]
        killed.kill()
        killed.wait()
        assert [path.exists() for path in paths] == [True, True]
        with drafts.updating(tmp_path / "b", "config") as draft:
            assert [path.exists() for path in paths] == [False, True]
            fill(draft, OLD)
        live.communicate()  # The folder that it was going to make is there by now.
    assert sorted(os.listdir(tmp_path)) == [".draft-of-my-novel", "b"]
    assert read(tmp_path / "b") == NEW | {"notes": "mine"}


def test_an_interrupt_while_the_files_move_lets_them_arrive(tmp_path, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    fill(tmp_path, OLD)
    with pytest.raises(KeyboardInterrupt), drafts.updating(tmp_path, "config") as draft:
        fill(draft, NEW)
        monkeypatch.setattr(Path, "replace", interrupt)
    assert read(tmp_path) == OLD | NEW


def test_a_false_draft_changes_nothing_outside_its_folder(tmp_path):
    fill(tmp_path / "outside", OLD)
    move = tmp_path / "folder/.keras-attention-draft-false/move"
    fill(move, {"removed/link/notes": "", "added/link/config": "false"})
    (move / "last").symlink_to(tmp_path / "outside")
    (tmp_path / "folder/link").symlink_to(tmp_path / "outside")
    drafts.recover(tmp_path / "folder")
    assert read(tmp_path / "outside") == OLD and os.listdir(tmp_path / "folder") == ["link"]
