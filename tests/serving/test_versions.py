import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import keras
import pytest

import keras_attention as ka
from keras_attention.serving import versions
from keras_attention.serving.versions import new_version


def test_a_version_is_out_of_sight_until_it_is_whole(tmp_path):
    with new_version(tmp_path, None) as draft:
        (draft.path / "file").write_text("whole")
        assert not [name for name in os.listdir(tmp_path) if name.isdigit()]
    assert (tmp_path / "1" / "file").read_text() == "whole"


def test_an_interrupted_export_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_version(tmp_path, None) as draft:
        (draft.path / "file").write_text("half")
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)


def test_exports_at_the_same_time_get_a_number_each(tmp_path):
    barrier = Barrier(8)

    def export(text):
        with new_version(tmp_path, None) as draft:
            (draft.path / "file").write_text(text)
            barrier.wait()
        return draft.path

    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(export, "abcdefgh"))
    assert sorted(os.listdir(tmp_path)) == list("12345678")
    assert [(path / "file").read_text() for path in paths] == list("abcdefgh")


@pytest.mark.jax
@pytest.mark.torch
def test_another_backend_is_told_how_to_export(tmp_path):
    with pytest.raises(ValueError, match="KERAS_BACKEND=tensorflow"):
        ka.export_saved_model(keras.Sequential(), tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="needs a signal and a file lock")
def test_the_next_export_removes_a_killed_ones_draft_and_not_a_live_one(tmp_path):
    # By its file, since importing the package takes seconds.
    code = """
import runpy, sys
with runpy.run_path(sys.argv[1])["new_version"](sys.argv[2], None) as draft:
    print(draft.path, flush=True)
    input()
"""
    command = [sys.executable, "-c", code, versions.__file__, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as killed, subprocess.Popen(command, **pipes) as live:
        drafts = [Path(each.stdout.readline().strip()) for each in (killed, live)]
        killed.terminate()
        killed.wait()
        assert [draft.exists() for draft in drafts] == [True, True]
        with new_version(tmp_path, None):
            assert [draft.exists() for draft in drafts] == [False, True]
        live.communicate("go on\n")
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]
