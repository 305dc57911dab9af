"""Shared by the tests and by the package's doctests: the marks, and the doctests' names.

How to mark a test:

| The test | Its mark | Where it runs |
|---|---|---|
| Most tests | none | `make test`, on TensorFlow |
| Takes a second or more, or needs the `dev` extra | `slow` | CI, on TensorFlow |
| Needs the Hugging Face hub | `download` | CI, on TensorFlow |
| Checks something that differs by backend | `every_backend` | Also on JAX and torch, in CI |
| Makes sense on some backends only | `tensorflow`, `jax`, `torch` | On those that it names |
| Repeats a CI test, on more data or another costly case | `manual` | `pytest -m manual`, by hand |

What differs by backend is the code in `keras_attention/backend/` and what rests on it: the paths
and kernels, custom gradients, recomputation, random bits, integer widths, compiled loops, training
steps and saving. Mark one case of such a mechanism, not a sweep: JAX compiles each operation for
each shape, so a case costs seconds there. `tests.helpers.sweep` marks single cases. CI looks for
these marks outside `tests/convert` and `tests/text`. Any test that names no backend can still be
run on another by hand, with `KERAS_BACKEND=jax pytest FILE`.

On tiny inputs the cost is tracing: a `fit`, a `generate` or an export takes seconds, and an eager
call a hundredth of one. So sweep options eagerly, and compile or export one case. Look at
`--durations=10` before adding a test.

Keras is imported late, so that pytest-xdist's own process, which runs no test, does without it.
"""

import doctest
import gc
import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np
import pytest

# Tracing makes millions of objects, which the collector would walk again and again.
gc.set_threshold(100_000, 20, 100)
# Optimizing takes longer than running tiny inputs. `XLA_FLAGS=""` brings back optimized code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

BACKENDS = ("tensorflow", "jax", "torch")
PACKAGE = Path(__file__).parent / "keras_attention"
# A doctest cannot carry a mark of its own, so it gets those of its folder.
DOCTEST_MARKS = {
    "decoding": ["slow"],
    "generation": ["slow"],
    "models": ["slow"],
    "serving": ["slow", "tensorflow"],
}

# A backend's module imports its framework, which may not be installed. They have no doctests.
collect_ignore_glob = ["keras_attention/backend/on_*.py", "tests/core/paths/cudnn_*.py"]
if importlib.util.find_spec("tensorflow_text") is None:
    modules = (
        "text/*",
        "serving/answers/*",
        "serving/on_text.py",
        "serving/pipeline_*",
        "serving/reading.py",
    )
    collect_ignore_glob += [f"keras_attention/{x}" for x in modules]


def _is_defined_in(finder: doctest.DocTestFinder, module: Any, x: Any) -> bool:
    """Collect a public class's doctests from its own file, which `__module__` does not name."""
    from keras_attention.support.public_paths import DEFINING_MODULES

    if isinstance(x, type) and x in DEFINING_MODULES:
        return DEFINING_MODULES[x] == module.__name__
    return _from_module(finder, module, x)


_from_module = doctest.DocTestFinder._from_module
doctest.DocTestFinder._from_module = _is_defined_in


def pytest_runtest_setup() -> None:
    # What outlives a test mostly stays for good: modules, and TensorFlow's graphs. Frozen, it is
    # not walked again by each collection, of which Keras asks for one per quantized layer.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects, so that it sees the marks added here.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Mark the doctests, and skip a test that names backends but not the running one."""
    import keras

    for item in items:
        if item.path.is_relative_to(PACKAGE):
            for name in DOCTEST_MARKS.get(item.path.relative_to(PACKAGE).parts[0], ()):
                item.add_marker(name)
        backends = [name for name in BACKENDS if item.get_closest_marker(name)]
        if backends and keras.backend.backend() not in backends:
            item.add_marker(pytest.mark.skip(reason=f"needs the {' or '.join(backends)} backend"))


@pytest.fixture(autouse=True)
def _prepare_doctest(request: pytest.FixtureRequest, doctest_namespace: dict[str, Any]) -> None:
    """Give a doctest `ka`, `keras` and `np`, and an empty folder to write in."""
    if isinstance(request.node, pytest.DoctestItem):
        import keras

        import keras_attention

        doctest_namespace.update(ka=keras_attention, keras=keras, np=np)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
