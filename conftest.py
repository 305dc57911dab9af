"""Shared by the tests and by the package's doctests: backend marks and the doctests' names.

Keras is imported late, so that pytest-xdist's own process, which runs no test, does without it.
"""

import gc
import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np
import pytest

# On tiny inputs, tracing and compiling are the cost. Tracing makes millions of objects, which
# the collector would walk again and again. `XLA_FLAGS=""` brings back optimized machine code.
gc.set_threshold(100_000, 20, 100)
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

BACKENDS = ("tensorflow", "jax", "torch")
CORE = Path(__file__).parent / "tests" / "core"
SERVING = Path(__file__).parent / "keras_attention" / "serving"

# A backend's module imports its framework, which may not be installed. They have no doctests.
collect_ignore_glob = ["keras_attention/backend/on_*.py", "tests/core/paths/cudnn_on_cpu.py"]
if importlib.util.find_spec("tensorflow_text") is None:
    collect_ignore_glob.append("keras_attention/text/*")


def pytest_runtest_setup() -> None:
    # What outlives a test mostly stays for good: modules, and TensorFlow's graphs. Frozen, it is
    # not walked again by each collection, of which Keras asks for one per quantized layer.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects, so that it sees the marks added here.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Skip a test that has backend marks, unless one of them names the running backend."""
    import keras

    seen = set()
    for item in items:
        if SERVING in item.path.parents:  # A doctest cannot carry a mark of its own.
            item.add_marker(pytest.mark.tensorflow)
        backends = [name for name in BACKENDS if item.get_closest_marker(name)]
        if backends and keras.backend.backend() not in backends:
            item.add_marker(pytest.mark.skip(reason=f"needs the {' or '.join(backends)} backend"))
        elif keras.backend.backend() == "jax" and not backends and CORE not in item.path.parents:
            # JAX compiles each operation for each shape. All that differs between backends lies
            # under the core, so above it JAX takes one case of each test, and the others take all.
            test = (
                item.nodeid.partition("[")[0],
                *(x.args for x in item.iter_markers("also_on_jax")),
            )
            if test in seen:
                item.add_marker(pytest.mark.skip(reason="JAX runs this test's first case"))
            seen.add(test)


@pytest.fixture(autouse=True)
def _prepare_doctest(request: pytest.FixtureRequest, doctest_namespace: dict[str, Any]) -> None:
    """Give a doctest `ka`, `keras` and `np`, and an empty folder to write in."""
    if isinstance(request.node, pytest.DoctestItem):
        import keras

        import keras_attention

        doctest_namespace.update(ka=keras_attention, keras=keras, np=np)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
