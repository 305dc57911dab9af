"""The vendors' kernels, or their CPU twins, must keep the library's conventions."""

import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.core import attend, backend
from tests.core.problems import compiled, normal
from tests.support import gradients, to_numpy

pytestmark = [pytest.mark.jax, pytest.mark.torch]

REAL = np.array([[0, 0, 1, 1, 1, 1, 1], [0] * 7], bool)
OPTIONS = {  # with the backends on which a kernel takes them
    "plain": ({}, "jax torch"),
    "causal": ({"mask": ka.masks.Causal()}, "jax torch"),
    "scale": ({"score": ka.scores.Dot(0.2)}, "jax torch"),
    "padding": ({"mask": ka.masks.Padding(REAL)}, "torch"),
    "causal padding": ({"mask": ka.masks.Causal() & ka.masks.Padding(REAL)}, ""),
    "negative scale": ({"mask": ka.masks.Causal(), "score": ka.scores.Dot(-0.5)}, ""),
    "window": ({"mask": ka.masks.Window(2, 0)}, ""),
    "soft cap": ({"score": ka.scores.Dot(soft_cap=1.0)}, ""),
    "dropout": ({"dropout": 0.5, "seed": 1}, ""),
}


@pytest.fixture
def used(monkeypatch):
    """Make every input long, and note whether a kernel answered."""
    answers, kernel = [], backend.fused_attention

    def spy(*args, **kwargs):
        answers.append(kernel(*args, **kwargs))
        return answers[-1]

    monkeypatch.setattr(attend, "_is_long", lambda *_: True)
    monkeypatch.setattr(backend, "fused_attention", spy)
    if hasattr(backend._active, "_fused_implementation"):
        monkeypatch.setattr(backend._active, "_fused_implementation", lambda _: "xla")
    return lambda: any(answer is not None for answer in answers)


@pytest.mark.parametrize("name", OPTIONS)
def test_auto_uses_a_kernel_only_for_the_same_function(name, used):
    options, backends = OPTIONS[name]
    inputs = normal(0, (2, 7, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8))

    def results(implementation):
        @compiled
        def run(*inputs):
            return ka.attend(*inputs, implementation=implementation, **options)

        return [to_numpy(run(*inputs)), *gradients(lambda *x: ops.sum(ops.sin(run(*x))), inputs)]

    for actual, expected in zip(results("auto"), results("dense"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert used() == (backend._NAME in backends)


def test_fewer_queries_than_keys_stay_aligned_to_the_end(used):
    inputs = normal(1, (1, 3, 2, 8), (1, 7, 2, 8), (1, 7, 2, 8))
    expected = ka.attend(*inputs, mask=np.tri(3, 7, 4)[None], implementation="dense")
    actual = ka.attend(*inputs, mask=ka.masks.Causal())
    np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-5)
    assert not used()
