"""The benchmark for accelerators runs, at toy size, on a CPU."""

import re

import pytest

from benchmarks.accelerator import checks
from tests.distribution.processes import launch


@pytest.mark.torch  # It traces nothing, and so takes the least time.
@pytest.mark.slow
def test_it_checks_and_times(tmp_path):
    (output,) = launch(["-m", "benchmarks.accelerator", "--toy"], tmp_path)
    assert "| Documents, as strips | strips | 0.00" in output
    timed = re.findall(r"\| [\d.]+ \| [\d.]+ \([\d.]+×\)", output)
    assert len(timed) == 6


@pytest.mark.slow
def test_a_wrong_path_fails_its_check(monkeypatch):
    check = checks.Check("Wrong", checks.STRIPS, 9)
    monkeypatch.setattr(
        "keras_attention.core.paths.strips.unrolled.StripPasses._dropped",
        lambda self, hashes, *tensors: [x * 1.1 for x in tensors],
    )
    assert checks.run("float16", [check]) == ["Wrong"]
