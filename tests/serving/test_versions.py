import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import keras
import pytest

import keras_attention as ka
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


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with new_version("~/served", None) as draft:
        (draft.path / "file").write_text("whole")
    assert draft.path == tmp_path / "home/served/1" and os.listdir(tmp_path) == ["home"]
