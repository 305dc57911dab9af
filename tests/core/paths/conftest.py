import traceback

import pytest

import keras_attention as ka
from keras_attention import backend
from keras_attention.core.paths import dense, dense_or_tiled, sizes, strips, tiled
from keras_attention.core.paths.kernels import cudnn, flex, sdpa, trial
from keras_attention.core.paths.strips import partitions
from keras_attention.core.paths.tiled import filled


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of two tokens and few strips, so that tiny inputs have several of each."""
    monkeypatch.setattr(sizes, "BLOCK", 2)
    monkeypatch.setattr(partitions, "STRIP_COUNT", 2)
    monkeypatch.setattr(partitions, "GUESSES", (1, 2))


@pytest.fixture
def on_gpu(monkeypatch):
    """Choose as on a GPU; on TensorFlow and JAX, one that has cuDNN."""
    if backend.NAME == "jax":
        from tests.core.paths import cudnn_on_cpu

        cudnn_on_cpu.install(monkeypatch.setattr)
    elif backend.NAME == "tensorflow":
        from tests.core.paths import cudnn_for_tensorflow

        cudnn_for_tensorflow.install(monkeypatch.setattr)
    with ka.tuned_for("gpu"):
        yield


@pytest.fixture
def paths_run(monkeypatch):
    """The name of each path whose `context` is called, other than in a kernel's trial."""
    names = []

    def watch(path, name, context):
        def noted(call):
            callers = (x.f_globals for x, _ in traceback.walk_stack(None))
            names.extend([] if any(x is vars(trial) for x in callers) else [name])
            return context(call)

        monkeypatch.setattr(path, "context", noted)

    for path in (cudnn, dense, dense_or_tiled, filled, flex, sdpa, strips, tiled):
        watch(path, path.__name__.rpartition(".")[2], path.context)
    return names
