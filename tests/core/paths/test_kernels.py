"""cuDNN and SDPA take a call only where they compute the same function, and then do."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention import backend
from keras_attention.core import dropout
from keras_attention.core.paths.kernels import trial
from keras_attention.core.recording import listing_paths
from tests.core.random_calls import compiled, draw_padded, normal, reference
from tests.helpers import gradients, to_numpy

masks = ka.masks
pytestmark = pytest.mark.usefixtures("on_gpu")
on_both = [pytest.mark.jax, pytest.mark.torch]
KERNEL = "cudnn" if backend.NAME == "jax" else "sdpa"
# cuDNN takes only half precision.
DTYPE, TOLERANCE = ("float16", 1e-2) if backend.NAME == "jax" else ("float32", 1e-5)


def attend(*inputs, **options):
    def run(*inputs):
        return ops.cast(ka.attend(*(ops.cast(x, DTYPE) for x in inputs), **options), "float32")

    return compiled(run)(*inputs)


def compare_with_dense(inputs, **options):
    """Gives the context."""

    def results(implementation):
        def loss(upstream, *inputs):  # Its gradient in `upstream` is the context itself.
            return ops.sum(upstream * attend(*inputs, implementation=implementation, **options))

        return gradients(loss, [*normal(0, inputs[0].shape), *inputs], jit=True)

    found = results("auto")
    for actual, expected in zip(found, results("dense"), strict=True):
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual, expected, atol=TOLERANCE)
    return found[0]


@pytest.mark.parametrize("seed", [pytest.param(x, marks=on_both) for x in range(12)])
def test_any_padding_reaches_the_kernel_and_equals_dense(seed, paths_run):
    drawn = draw_padded(seed)
    context = compare_with_dense(drawn.inputs, mask=drawn.mask, score=drawn.score)
    np.testing.assert_allclose(context, drawn.expected, atol=TOLERANCE)
    assert not context[drawn.expected == 0].any()
    assert paths_run == [KERNEL, "dense"]


class SeesOneAhead(masks.Causal):
    def allows(self, query, key):
        return key <= query + 1


class HidesNothing(masks.Padding):
    def allows(self, *operands):
        return operands[0] | True


REAL = np.array([[0, 0, 1, 1, 0, 1, 1, 1], [0] * 8], bool)
OTHER = np.array([[0, 0, 0, 1, 1, 1, 0, 1], [1] * 8], bool)
OPTIONS = {  # with the backends on which a kernel takes them
    "padded queries": ({"mask": masks.Padding(None, REAL)}, "jax torch"),
    "window past the end": ({"mask": masks.Window(2**40, 0)}, "jax torch"),
    "window cut by Causal": ({"mask": masks.Window(2, 3) & masks.Causal()}, "jax torch"),
    "causal, keys padded": ({"mask": masks.Causal() & masks.Padding(REAL)}, "torch"),
    "causal, queries padded": ({"mask": masks.Causal() & masks.Padding(None, REAL)}, "torch"),
    "causal, two paddings": ({"mask": masks.Causal() & masks.Padding(REAL, OTHER)}, "torch"),
    "window on both sides": ({"mask": masks.Window(2, 1)}, "torch"),
    "subclass of Causal": ({"mask": SeesOneAhead()}, "torch"),
    "subclass of Padding": ({"mask": HidesNothing(REAL)}, "torch"),
    "mask tensor on queries": ({"mask": REAL[:, :, None]}, "torch"),
    "negative scale": ({"mask": masks.Causal(), "score": ka.scores.Dot(-0.5)}, ""),
    "soft cap": ({"score": ka.scores.Dot(soft_cap=1.0)}, ""),
    "bias": ({"bias": normal(9, (1, 8, 8))[0]}, ""),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=on_both) for x in OPTIONS])
def test_auto_uses_a_kernel_only_for_the_same_function(name, paths_run):
    options, backends = OPTIONS[name]
    compare_with_dense(normal(1, (2, 8, 4, 8), (2, 8, 2, 8), (2, 8, 2, 8)), **options)
    assert paths_run[0] == (KERNEL if backend.NAME in backends else "dense")


@pytest.mark.jax
@pytest.mark.torch
def test_fewer_queries_than_keys_stay_aligned_to_the_end():
    inputs = normal(1, (1, 4, 2, 8), (1, 8, 2, 8), (1, 8, 2, 8))
    actual = to_numpy(attend(*inputs, mask=masks.Causal()))
    np.testing.assert_allclose(actual, reference(*inputs, np.tri(4, 8, 4) > 0), atol=TOLERANCE)


@pytest.mark.jax
@pytest.mark.torch
def test_given_positions_are_not_taken_for_slots():
    (x,), positions = normal(2, (1, 6, 8)), np.array([[5, 4, 3, 2, 1, 0]])
    layer = ka.MultiHeadAttention(1, 8, pattern=masks.Causal(), dtype=DTYPE, seed=0)
    backwards = to_numpy(layer(x, positions=positions))
    np.testing.assert_allclose(backwards, to_numpy(layer(x[:, ::-1].copy()))[:, ::-1], atol=1e-3)


@pytest.mark.jax
def test_a_missing_cudnn_is_passed_over(monkeypatch, paths_run):
    from tests.core.paths import cudnn_on_cpu

    def missing():
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(cudnn_on_cpu.wrapper, "check_cudnn_version", missing)
    inputs = normal(3, *[(3, 8, 2, 8)] * 3)
    np.testing.assert_allclose(to_numpy(attend(*inputs)), reference(*inputs), atol=TOLERANCE)
    assert paths_run == ["dense"]


@pytest.fixture
def with_a_card(monkeypatch):
    """Kernels are then tried before their first use."""
    monkeypatch.setattr(trial, "verdicts", {})
    monkeypatch.setattr(backend.kernels, "has_card", lambda x: True)
    if backend.NAME == "jax":
        monkeypatch.setattr(backend.kernels, "compute_capability", lambda: 8.0)
    else:  # torch's one fused kernel for a CPU counts as its flash attention.
        monkeypatch.setattr(backend.kernels, "_fits_flash", lambda *_: True)


def path_for(inputs, mask):
    with listing_paths() as paths:
        attend(*inputs, mask=mask)
    return paths[0][1][0]


@pytest.mark.jax
def test_what_cudnn_cannot_compile_is_passed_over(monkeypatch, with_a_card):
    from tests.core.paths import cudnn_on_cpu

    def without_windows(*inputs, **options):
        if options["sliding_window_length"]:
            raise RuntimeError("This version has no window.")
        return kernel(*inputs, **options)

    kernel = cudnn_on_cpu._attention
    monkeypatch.setattr(cudnn_on_cpu, "_attention", without_windows)
    inputs = normal(3, *[(1, 8, 1, 16)] * 3)
    with pytest.warns(UserWarning, match="This version has no window"):
        assert path_for(inputs, masks.Window(2, 0)) == "dense"
    assert path_for(inputs, masks.Causal()) == "cudnn"


@pytest.mark.jax
@pytest.mark.torch
def test_a_kernel_that_gives_other_values_is_passed_over(monkeypatch, with_a_card):
    name = "cudnn_attention" if backend.NAME == "jax" else "sdpa"
    kernel = getattr(backend.kernels, name)

    def one_ahead(query, key, value, *others, **options):
        value = ops.roll(value, 1, axis=1 + (name == "sdpa")) if options["causal"] else value
        return kernel(query, key, value, *others, **options)

    monkeypatch.setattr(backend.kernels, name, one_ahead)
    inputs = normal(3, *[(2, 8, 1, 16)] * 3)
    with pytest.warns(UserWarning, match="its output was off"):
        assert path_for(inputs, masks.Causal()) == "dense"
    assert path_for(inputs, masks.Padding(REAL, REAL)) == KERNEL


@pytest.mark.jax
def test_transformations_that_cudnn_lacks_pass_it_over(paths_run):
    import jax

    def total(x, real=REAL):
        return ka.attend(x, x, x, mask=masks.Padding(real)).astype("float32").sum()

    x = ops.cast(normal(4, (2, 8, 1, 8))[0], DTYPE)
    for run in [
        lambda x: jax.vmap(total)(x[None]),
        lambda x: jax.vmap(jax.grad(total))(x[None]),
        lambda x: jax.vmap(lambda real: total(x, real))(REAL[None]),
        lambda x: jax.jvp(total, (x,), (x,)),
        jax.grad(lambda x: jax.grad(total)(x).astype("float32").sum()),
        jax.grad(total),
    ]:
        jax.eval_shape(run, x)
    assert paths_run == ["dense"] * 5 + ["cudnn"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.jax) for x in ("vmap", "second", "hessian")],
)
def test_transformations_that_a_jit_hides_from_cudnn_equal_dense(name, paths_run):
    import jax

    x, direction = normal(4, *[(2, 8, 2, 8)] * 2)
    mask = masks.Window(2, 0) & masks.Padding(REAL, REAL)

    def results(implementation):
        @jax.jit
        def means(x):
            context = attend(x, x[:, :, :1], x[:, :, 1:], mask=mask, implementation=implementation)
            return (context**2).mean(axis=(0, 1, 3))

        gradient = jax.grad(lambda x: 8 * means(x).sum())
        return {
            "vmap": lambda: jax.vmap(gradient)(np.stack([x, direction])),
            "second": lambda: jax.grad(lambda x: (gradient(x) * direction).sum())(x),
            "hessian": lambda: jax.jvp(gradient, (x,), (direction,))[1],
        }[name]()

    found, expected = results("auto"), results("dense")
    assert paths_run == ["cudnn", "dense"] and np.abs(expected).max() > 0.3
    np.testing.assert_allclose(found, expected, atol=TOLERANCE)


@pytest.mark.torch
def test_sdpa_gets_rows_that_cuda_can_read(monkeypatch):
    import torch

    def kernel(query, key, value, mask, *others, **options):
        strides.extend([query.stride(), key.stride(), value.stride(), mask.stride()[-1:]])
        return original(query, key, value, mask, *others, **options)

    strides, original = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", kernel)
    query, wider = map(torch.as_tensor, normal(5, (2, 8, 1, 8), (2, 8, 1, 9)))
    inputs = query.transpose(1, 3), wider[..., :8], wider[..., 1:]
    allowed = torch.ones((2, 8, 8), dtype=torch.bool).triu().mT
    expected = reference(*map(to_numpy, inputs), np.tri(8) > 0)
    np.testing.assert_allclose(to_numpy(ka.attend(*inputs, mask=allowed)), expected, atol=1e-5)
    assert [x[-1] for x in strides] == [1] * 4
    assert not any(step % 8 for x in strides for step in x[:-1])


@pytest.mark.torch
@pytest.mark.parametrize("name", ["plain", "causal and padded", "window"])
def test_sdpa_drops_the_right_share_and_keeps_the_mean(name, paths_run):
    import torch

    real = np.arange(64)[None] % 5 > 0
    mask = {
        "plain": None,
        "causal and padded": masks.Causal() & masks.Padding(real, real),
        "window": masks.Window(20, 0),
    }[name]
    query = np.zeros((16, 64, 4, 64), "float32")
    value = query + np.eye(64, dtype="float32")[None, :, None]  # The context is then the weights.

    def weights(**options):
        return to_numpy(ka.attend(query, query, value, mask=mask, **options))

    state = torch.get_rng_state()
    whole, dropped = weights(implementation="dense"), weights(dropout=0.25, seed=1)
    assert paths_run == ["dense", "sdpa"]
    assert np.mean(dropped[whole > 0] == 0) == pytest.approx(0.25, abs=0.01)
    np.testing.assert_allclose(dropped[dropped != 0], whole[dropped != 0] / 0.75, rtol=1e-5)
    assert dropped.mean() == pytest.approx(whole.mean(), rel=0.01)
    np.testing.assert_array_equal(weights(dropout=0.25, seed=1), dropped)
    assert (weights(dropout=0.25, seed=2) != dropped).any()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.torch
def test_a_stack_reads_one_seed_from_the_device_and_its_layers_drop_differently(monkeypatch):
    def kernel(*inputs, seed, **options):
        seeds.append(seed)
        return sdpa(*inputs, seed=seed, **options)

    seeds, draws, sdpa, new_key = [], [], backend.kernels.sdpa, dropout.new_key
    monkeypatch.setattr(backend.kernels, "sdpa", kernel)
    monkeypatch.setattr(dropout, "new_key", lambda seed: draws.append(seed) or new_key(seed))
    attention = ka.MultiHeadAttention(attention_dropout_probability=0.5)
    stack, (x,) = ka.TransformerEncoder(8, 1, 3, attention=attention), normal(0, (1, 4, 8))
    stack(x)
    seeds.clear()
    for _ in range(2):
        stack(x, training=True)
    assert len(draws) == 2 and len(set(seeds)) == 6


@pytest.mark.torch
def test_threads_leave_torchs_choice_of_kernels_as_it_was(monkeypatch, with_a_card):
    import torch

    def slow(query, *others, **options):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        time.sleep(0.02 * len(seen))  # Without a lock, the first thread would be the first to end.
        return query

    seen, x = [], torch.ones((1, 1, 4, 8))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", slow)
    options = {"mask": None, "causal": False, "scale": 1.0, "dropout": 0.0, "seed": None}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: backend.kernels.sdpa(x, x, x, **options), range(2)))
    assert seen == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.torch
def test_the_product_into_float32_keeps_its_factors_in_16_bits(monkeypatch):
    import torch

    def bmm(a, b, out_dtype):  # Only CUDA has it.
        dtypes.append((a.dtype, b.dtype, out_dtype))
        return a.to(out_dtype) @ b.to(out_dtype)

    dtypes, inputs = [], normal(0, (2, 8, 4, 8), (2, 8, 2, 8), (2, 8, 2, 8))

    def results():
        def loss(*x):
            return ops.sum(ka.attend(*(x.half() for x in x), implementation="strips").float() ** 2)

        return gradients(loss, inputs)

    expected = results()
    monkeypatch.setattr(torch, "bmm", bmm)
    monkeypatch.setattr("keras_attention.backend.on_torch.has_wide_product", lambda x: True)
    for actual, wanted in zip(results(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-2)
    assert set(dtypes) == {(torch.float16, torch.float16, torch.float32)}


@pytest.mark.torch
def test_apples_gpu_is_a_gpu_without_these_kernels():
    x = SimpleNamespace(device=SimpleNamespace(type="mps"), is_cuda=False)
    assert backend.device_of(x) == "gpu"
    assert backend.kernels.sdpa_objection(x, x, False, 0.0) == "no kernel for mps"
