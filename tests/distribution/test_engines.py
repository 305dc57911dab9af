"""Several devices or workers learn what one device learns.

An engine's processes run once, inside one test, so that pytest-xdist cannot start them twice.
Tracing is the cost, so the cases are shared out among the engines.
"""

import functools
import itertools
import re
import signal

import keras
import numpy as np
import pytest

from tests.distribution import runs
from tests.distribution.processes import launch
from tests.helpers import to_numpy

pytestmark = pytest.mark.slow

WORKER = ["-m", "tests.distribution.worker"]


@functools.cache
def on_one_device(case):
    eager = keras.backend.backend() == "tensorflow"  # So few steps cost it less than tracing does.
    return runs.train(case, validate=case == "language", run_eagerly=eager)


def assert_like_one_device(folder, case):
    found = np.load(folder / f"{case}-0.npz")
    model, expected = on_one_device(case)
    assert expected["loss"][-1] < expected["loss"][0] - 0.01, "The run is too short to tell."
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-4, err_msg=f"{case}: {name}")
    if case == "language":
        generated = model.generate(runs.padded(0)[:2], max_new_tokens=3).tokens
        np.testing.assert_array_equal(found["generated"], to_numpy(generated))
        loaded = keras.saving.load_model(folder / "model-0.keras")
        for weight, value in zip(loaded.get_weights(), model.get_weights(), strict=True):
            np.testing.assert_allclose(weight, value, atol=1e-4)


def assert_masks_differ(folder):  # keras 20611
    outputs = np.load(folder / "drop-0.npz")
    assert len(outputs) == 5
    for name, rows in outputs.items():
        assert len(rows) == 4  # Two replicas, and two steps.
        for one, other in itertools.combinations(rows, 2):
            assert np.abs(one - other).max() > 1e-4 * np.abs(one).max(), name  # Beyond rounding.


@pytest.mark.tensorflow
def test_mirrored_strategy_matches_one_device_and_draws_a_mask_per_replica(tmp_path):
    cases = ["language", "encoder"]
    launch([*WORKER, "mirrored", tmp_path, *cases, "drop"], tmp_path)
    for case in cases:
        assert_like_one_device(tmp_path, case)
    assert_masks_differ(tmp_path)


@pytest.mark.tensorflow
def test_two_workers_match_one_device_and_resume_after_one_is_killed(tmp_path):
    first = [*WORKER, "workers", tmp_path, "drop", "crash"]
    launch(first, tmp_path, worker_count=2, expected_code=-signal.SIGKILL)
    assert_masks_differ(tmp_path)

    launch([*WORKER, "workers", tmp_path, "resume"], tmp_path, worker_count=2)
    _, expected = on_one_device("language")
    for index in range(2):
        for name, value in np.load(tmp_path / f"resume-{index}.npz").items():
            # The first epoch is not run again.
            wanted = expected[name] if name.startswith("weight") else expected[name][1:]
            np.testing.assert_allclose(value, wanted, atol=1e-4, err_msg=name)
    assert not (tmp_path / "backup").exists()


@pytest.mark.jax
def test_jax_data_parallel_matches_one_device(tmp_path):
    launch([*WORKER, "data", tmp_path, "translator"], tmp_path)
    assert_like_one_device(tmp_path, "translator")


@pytest.mark.jax
def test_jax_model_parallel_matches_one_device_and_draws_a_mask_per_replica(tmp_path):
    launch([*WORKER, "model", tmp_path, "language", "drop", "fused"], tmp_path)
    fused = np.load(tmp_path / "fused-0.npz")
    assert np.linalg.norm(fused["gpu"] - fused["cpu"]) < 0.005 * np.linalg.norm(fused["cpu"])
    np.testing.assert_allclose(fused["odd gpu"], fused["odd cpu"], atol=5e-3)
    # The rows and heads that each device's kernel gets.
    assert fused["shapes"][:, ::2].tolist() == [[2, 2], [3, 3]]

    assert_like_one_device(tmp_path, "language")
    split = {
        "/".join(name.split("/")[-2:]): ways.tolist()
        for name, ways in np.load(tmp_path / "language-0.npz").items()
        if name.startswith("shard") and ways.max() > 1
    }
    assert_masks_differ(tmp_path)

    expected = {"output_projection/kernel": [2, 1]}
    for part in ("query", "key", "value", "hidden", "gate"):
        expected |= {f"{part}_projection/kernel": [1, 2], f"{part}_projection/bias": [2]}
    assert split == expected


@pytest.mark.jax
def test_the_example_learns(tmp_path):
    """On one engine. The workers of the tests above set up each engine by the example's code."""
    flags = "--cpus", 4, "--model-ways", 2, "--output", tmp_path
    (output,) = launch(["-m", "examples.distributed", *flags], tmp_path)
    assert "Replicas 2" in output
    assert float(re.search(r"Token accuracy ([\d.]+)%", output)[1]) > 70  # Guessing: 33%.
    assert keras.saving.load_model(tmp_path / "model.keras").vocabulary_size == 32
