"""FlexAttention's outputs. It has no backward pass on a CPU."""

import dataclasses

import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention import backend
from keras_attention.core.paths import choose
from keras_attention.core.paths.kernels import flex, trial
from tests.core.random_calls import draw, normal, reference
from tests.helpers import gradients, to_numpy

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("on_gpu", "small_blocks", "as_a_kernel")]


@pytest.fixture
def as_a_kernel(monkeypatch):
    """Only Flex may take a call, and it follows the lists of blocks, as only its kernel would."""
    import torch
    from torch.nn.attention.flex_attention import create_mask

    def run(query, key, value, *, blocks, **options):
        if blocks is not None:
            ruled = create_mask(blocks.mask_mod, *query.shape[:3], key.shape[2], query.device)
            partly = spread(blocks.kv_num_blocks, blocks.kv_indices)
            wholly = spread(blocks.full_kv_num_blocks, blocks.full_kv_indices)
            assert torch.equal(wholly | (partly & ruled), ruled)
        return original(query, key, value, blocks=blocks, **options)

    def spread(counts, order):
        listed = order.argsort(-1) < counts[..., None]
        return listed.repeat_interleave(2, -1).repeat_interleave(2, -2)

    original = backend.kernels.flex
    monkeypatch.setattr(backend.kernels, "flex", run)
    monkeypatch.setitem(choose.TABLE, "gpu", [(flex, lambda call: None)])


@pytest.mark.parametrize("seed", range(12))
def test_flex_equals_the_reference(seed, paths_run):
    drawn = draw(seed, dot_product=True)
    np.testing.assert_allclose(to_numpy(drawn.attend(*drawn.inputs)), drawn.expected, atol=1e-5)
    assert paths_run == ["flex"]


@pytest.mark.parametrize("scheme", [ka.positions.Alibi(), ka.positions.RelativeBuckets(8, 4)])
def test_position_biases_equal_dense(scheme, paths_run):
    import torch

    (x,) = normal(1, (2, 11, 6))
    real, ids = np.arange(11) >= np.array([[0], [3]]), np.arange(11)[None] // 6

    def output(implementation):
        layer = ka.MultiHeadAttention(4, 3, position=scheme, implementation=implementation)
        layer.build(x.shape)
        layer.set_weights(normal(2, *(weight.shape for weight in layer.weights)))
        with torch.no_grad():
            return to_numpy(layer(x, mask=real, document_ids=ids))

    np.testing.assert_allclose(output("auto"), output("dense"), atol=1e-4)
    assert paths_run == ["flex", "dense"]


def test_a_bias_whose_function_is_replaced_is_not_taken_for_ours(paths_run):
    class Unbiased(ka.positions.Alibi):
        def bias(self, *arguments):
            bias = super().bias(*arguments)
            return dataclasses.replace(bias, function=lambda query, key, table: 0 * table)

    (x,) = normal(1, (1, 6, 4))
    found, expected = (
        ka.MultiHeadAttention(2, 4, position=scheme, seed=0, trainable=False)(x)
        for scheme in (Unbiased(), None)
    )
    np.testing.assert_allclose(to_numpy(found), to_numpy(expected), atol=1e-6)
    assert paths_run[0] == "dense"


class Every(ka.masks.Mask):
    def __init__(self, step):
        self.step = step

    def allows(self, query, key):
        return ops.equal(ops.mod(query - key, self.step), 0)


class SeesTheLast(ka.masks.Mask):
    def allows(self, query, key):
        return ops.take(np.arange(6) == 5, key) & (query >= 0)


@pytest.mark.parametrize(
    ("mask", "rule", "path"),
    [
        (Every(2), lambda i, j: (i - j) % 2 == 0, "flex"),
        (Every(3), lambda i, j: (i - j) % 3 == 0, "flex"),
        (Every(np.int32(2)), lambda i, j: (i - j) % 2 == 0, "flex"),
        (Every(np.array(3)), lambda i, j: (i - j) % 3 == 0, "flex"),  # It is held as a tensor.
        (SeesTheLast(), lambda i, j: j == 5, "dense"),
    ],
)
def test_a_users_mask_is_compiled_if_it_is_elementwise(mask, rule, path, paths_run):
    inputs = normal(3, *[(2, 6, 2, 4)] * 3)
    expected = reference(*inputs, rule(*np.indices((6, 6))))
    np.testing.assert_allclose(to_numpy(ka.attend(*inputs, mask=mask)), expected, atol=1e-5)
    assert paths_run == [path]


def test_new_data_compiles_nothing_new():
    import torch

    inputs = normal(4, *[(1, 8, 1, 4)] * 3)

    def attend(size):
        ka.attend(*inputs, mask=Every(2) & ka.masks.Documents(np.arange(8)[None] // size))

    attend(2)
    with torch.compiler.set_stance("fail_on_recompile"):
        attend(3)


def test_past_the_kernels_that_are_kept_a_new_shape_takes_another_path(monkeypatch, paths_run):
    monkeypatch.setattr(trial, "verdicts", {})
    monkeypatch.setattr(backend.kernels, "TRIED_KERNEL_COUNT", 1)
    for length in (6, 8, 6):
        ka.attend(*normal(5, *[(1, length, 1, 4)] * 3), mask=Every(2))
    assert paths_run == ["flex", "dense", "flex"]


def test_a_gradient_on_a_cpu_takes_another_path(paths_run):
    gradients(lambda x: ops.sum(ka.attend(x, x, x, mask=Every(2))), normal(5, (1, 6, 1, 4)))
    assert paths_run == ["dense"]


def test_a_kernel_whose_gradient_fails_is_passed_over_even_in_a_recomputed_block(
    monkeypatch, paths_run
):
    def fail(gradient):
        raise RuntimeError("out of resource: shared memory")

    def kernel(query, key, value, **options):
        output = query * key * value
        output.register_hook(fail)
        return output

    monkeypatch.setattr(backend.kernels, "flex", kernel)
    monkeypatch.setattr(backend.kernels, "flex_objection", lambda *_: None)
    block = ka.TransformerEncoderLayer(6, 1, recompute=True)
    block.build((1, 7, 6))
    with pytest.warns(UserWarning, match="shared memory") as warned:
        (gradient,) = gradients(lambda x: ops.sum(block(x) ** 3), normal(6, (1, 7, 6)))
    assert gradient.any() and set(paths_run) == {"dense"}
    assert sum("The flex path" in str(x.message) for x in warned) == 1


def test_a_kernel_that_ignores_its_mask_is_passed_over(monkeypatch, paths_run):
    flex = backend.kernels.flex
    monkeypatch.setattr(trial, "verdicts", {})
    monkeypatch.setattr(backend.kernels, "flex", lambda *x, **k: flex(*x, **k | {"blocks": None}))
    with pytest.warns(UserWarning, match="its output was off"):
        ka.attend(*normal(5, *[(1, 6, 1, 4)] * 3), mask=Every(2))
    assert paths_run == ["dense"]
