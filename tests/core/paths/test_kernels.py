"""The vendors' kernels take a call only where they compute the same function."""

import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention import backend
from keras_attention.core.paths import sdpa
from tests.core.random_calls import compiled, normal, reference
from tests.helpers import gradients, to_numpy

pytestmark = [pytest.mark.jax, pytest.mark.torch]


class SeesOneAhead(ka.masks.Causal):
    def allows(self, query, key):
        return key <= query + 1


REAL = np.array([[0, 0, 1, 1, 1, 1, 1, 1], [0] * 8], bool)
OPTIONS = {  # with the backends on which a kernel takes them
    "plain": ({}, "jax torch"),
    "causal": ({"mask": ka.masks.Causal()}, "jax torch"),
    "scale": ({"score": ka.scores.Dot(0.2)}, "jax torch"),
    "padding": ({"mask": ka.masks.Padding(REAL)}, "torch"),
    "causal padding": ({"mask": ka.masks.Causal() & ka.masks.Padding(REAL)}, "torch"),
    "window": ({"mask": ka.masks.Window(2, 0)}, "torch"),
    "subclass of Causal": ({"mask": SeesOneAhead()}, "torch"),
    "negative scale": ({"mask": ka.masks.Causal(), "score": ka.scores.Dot(-0.5)}, ""),
    "soft cap": ({"score": ka.scores.Dot(soft_cap=1.0)}, ""),
    "dropout": ({"dropout": 0.5, "seed": 1}, ""),
    "bias": ({"bias": normal(9, (1, 8, 8))[0]}, ""),
}
# cuDNN takes only half precision.
DTYPE, TOLERANCE = ("float16", 1e-2) if backend.NAME == "jax" else ("float32", 1e-5)


@pytest.fixture
def kernel_calls(monkeypatch):
    """Choose as on a GPU, and list the calls that a kernel takes."""
    monkeypatch.setattr(backend, "device_of", lambda _: "gpu")
    if backend.NAME == "jax":
        from tests.core.paths import cudnn_on_cpu

        monkeypatch.setattr(backend.active, "_has_ampere", lambda: True)
        cudnn_on_cpu.install(monkeypatch)
        return cudnn_on_cpu.lowered
    calls, context = [], sdpa.context
    monkeypatch.setattr(sdpa, "context", lambda call: calls.append(call) or context(call))
    return calls


def attend(*inputs, **options):
    def run(*inputs):
        return ops.cast(ka.attend(*(ops.cast(x, DTYPE) for x in inputs), **options), "float32")

    return compiled(run)(*inputs)


@pytest.mark.parametrize("name", OPTIONS)
def test_auto_uses_a_kernel_only_for_the_same_function(name, kernel_calls):
    options, backends = OPTIONS[name]
    inputs = normal(0, (2, 8, 4, 8), (2, 8, 4, 8), (2, 8, 2, 8), (2, 8, 2, 8))

    def results(implementation):
        def loss(upstream, *inputs):  # Its gradient in `upstream` is the context itself.
            return ops.sum(upstream * attend(*inputs, implementation=implementation, **options))

        return gradients(loss, inputs, jit=True)

    for actual, expected in zip(results("auto"), results("dense"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=TOLERANCE)
    assert bool(kernel_calls) == (backend.NAME in backends)


def test_fewer_queries_than_keys_stay_aligned_to_the_end(kernel_calls):
    inputs = normal(1, (1, 4, 2, 8), (1, 8, 2, 8), (1, 8, 2, 8))
    actual = to_numpy(attend(*inputs, mask=ka.masks.Causal()))
    np.testing.assert_allclose(actual, reference(*inputs, np.tri(4, 8, 4) > 0), atol=TOLERANCE)


def test_a_long_input_gets_no_mask_over_all_pairs(kernel_calls, monkeypatch):
    monkeypatch.setattr("keras_attention.core.paths.sizes.is_long", lambda *_: True)
    attend(*normal(2, *[(1, 8, 2, 8)] * 3), mask=ka.masks.Window(2, 0))
    assert not kernel_calls


def test_a_missing_cudnn_is_passed_over(kernel_calls, monkeypatch):
    if backend.NAME != "jax":
        pytest.skip("needs the jax backend")
    from tests.core.paths import cudnn_on_cpu

    def missing():
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(cudnn_on_cpu.wrapper, "check_cudnn_version", missing)
    inputs = normal(3, *[(3, 8, 2, 8)] * 3)
    np.testing.assert_allclose(to_numpy(attend(*inputs)), reference(*inputs), atol=TOLERANCE)
    assert not kernel_calls
