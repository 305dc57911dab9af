import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.core.call import AttentionCall
from keras_attention.core.paths.strips import partitions
from keras_attention.core.paths.tiling import Tiling
from keras_attention.core.scope import Scope
from tests.core.random_calls import assert_like_dense, draw, normal, reference
from tests.helpers import gradients, sweep, to_numpy

masks = ka.masks
pytestmark = pytest.mark.usefixtures("on_gpu")


@sweep("seed", range(100, 112), every_backend=[100, 102])
def test_strips_equal_dense_in_values_and_all_gradients(seed, small_blocks, paths_run):
    assert_like_dense(draw(seed), "strips", {"dropout": 0.3, "seed": seed} if seed % 3 == 0 else {})
    assert paths_run == ["strips", "dense"]


@pytest.mark.parametrize("scheme", [ka.positions.Alibi, ka.positions.RelativeBuckets])
def test_position_biases_and_their_gradients_equal_dense(scheme, small_blocks):
    x, upstream = normal(1, (2, 11, 6), (2, 11, 12))
    real, ids = np.arange(11) >= np.array([[0], [3]]), np.arange(11)[None] // 3

    def results(implementation):
        layer = ka.MultiHeadAttention(4, 3, position=scheme(), implementation=implementation)
        layer.build(x.shape)
        layer.set_weights(normal(2, *(weight.shape for weight in layer.weights)))

        def loss(upstream, x):
            return ops.sum(upstream * layer(x, mask=real, document_ids=ids))

        return gradients(loss, [upstream, x], layer.weights, jit=True)

    for actual, expected in zip(results("strips"), results("dense"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-4)


class SharesTheFirstDocument(masks.Documents):
    def allows(self, query, key):
        return ops.equal(query, key) | ops.equal(key, 0)


class HidesNothing(masks.Padding):
    def allows(self, *operands):
        return operands[0] | True


@pytest.mark.parametrize(
    "mask",
    [SharesTheFirstDocument(np.array([[1] * 9 + [0] * 3])), HidesNothing(np.arange(12)[None] < 3)],
)
def test_a_subclass_may_let_a_causal_query_see_later_slots(mask, small_blocks):
    inputs = normal(3, *[(1, 12, 1, 4)] * 3)
    found, expected = (
        to_numpy(ka.attend(*inputs, mask=masks.Causal() & mask, implementation=name))
        for name in ("strips", "dense")
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


SLOTS = np.arange(4096)[None]


def padded(real):
    return masks.Padding(real, real)


class Nearby(masks.Mask):
    def allows(self, query, key):
        return ops.abs(query - key) < 200


@pytest.mark.parametrize(
    ("mask", "plan_count", "widest"),
    [
        (lambda: None, 1, 4096),
        (lambda: masks.Causal() & padded(SLOTS > 9), 1, 4096),
        (lambda: masks.Window(255, 0), 1, 256 + 256),
        (lambda: masks.Window(255, 0) & padded(SLOTS > 999), 2, 256 + 256),
        (lambda: masks.Window(255, 0) & padded(SLOTS % 2 > 0), 2, 4096),
        (lambda: masks.Causal() & masks.Documents(-((SLOTS + 7) // 250) % 99), 3, 256 + 256),
        (lambda: masks.Causal() & masks.Documents(SLOTS // 1000), 3, 256 + 1024),
        (lambda: masks.Causal() & masks.Documents((SLOTS // 100) % 40), 3, 4096),
        (Nearby, 3, 256 + 2 * 256),
    ],
)
def test_keys_out_of_reach_are_skipped(mask, plan_count, widest):
    scope, x = Scope(4096, 4096, mask(), same=True), ops.zeros((1, 4096, 1, 1))
    plans = partitions.candidates(scope, 4096, 4096)
    assert len(plans) == plan_count and all(len(plan) <= 16 for plan in plans)
    blocks = Tiling.in_blocks(AttentionCall(x, x, x, scope))
    plan = plans[int(partitions.first_that_fits(plans, blocks)) if plan_count > 1 else 0]
    assert max(len(strip.keys) for strip in plan) == widest
    assert len(plan[0].keys) < 4096 or scope.mask is None


@pytest.mark.parametrize("far", [(0, 11), (11, 0), (6, 3), (3, 6), (5, 5)])
def test_one_pair_beyond_a_narrow_plan_is_not_lost(far, small_blocks):
    inputs, allowed = normal(2, *[(2, 12, 1, 2)] * 3), np.tile(np.eye(12, dtype=bool), (2, 1, 1))
    allowed[1, *far] = True
    actual = ka.attend(*inputs, mask=allowed, implementation="strips")
    np.testing.assert_allclose(to_numpy(actual), reference(*inputs, allowed[:, None]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [("dense", "float16"), ("strips", "bfloat16"), ("tiled", "float16")],
)
def test_narrow_factors_give_scores_that_neither_overflow_nor_round(implementation, dtype):
    # The two scores are 65,536 and 65,537: too large for float16, and equal in bfloat16.
    query = np.array([256, 1], "float32").reshape(1, 1, 1, 2)
    key = np.array([[256, 0], [256, 1]], "float32").reshape(1, 2, 1, 2)
    value = np.eye(2, dtype="float32").reshape(1, 2, 1, 2)

    def second_weight(*inputs):
        narrow = (ops.cast(x, dtype) for x in inputs)
        context = ka.attend(*narrow, score=ka.scores.Dot(1.0), implementation=implementation)
        return ops.cast(context[0, 0, 0, 1], "float32")

    weight = 1 / (1 + np.exp(-1))
    _, d_key, d_value = gradients(second_weight, [query, key, value], jit=True, xla=True)
    np.testing.assert_allclose(d_value[0, :, 0, 1], [1 - weight, weight], rtol=1e-2)
    slope = weight * (1 - weight)
    np.testing.assert_allclose(d_key[0, :, 0], np.outer([-slope, slope], [256, 1]), rtol=2e-2)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("xla", [False, True])
def test_a_graph_of_unknown_batch_size_picks_its_plan_as_it_runs(xla, small_blocks):
    import tensorflow as tf

    def step(x, ids, implementation="strips"):
        with tf.GradientTape() as tape:
            tape.watch(x)
            options = {"dropout": 0.2, "seed": 1, "implementation": implementation}
            context = ka.attend(x, x, x, mask=masks.Causal() & masks.Documents(ids), **options)
            loss = tf.reduce_sum(tf.sin(context))
        return context, tape.gradient(loss, x)

    signature = tf.TensorSpec((None, 15, 2, 3)), tf.TensorSpec((None, 15), tf.int32)
    traced = tf.function(step, input_signature=signature, jit_compile=xla, autograph=False)
    dense = tf.function(lambda *x: step(*x, "dense"), jit_compile=xla, autograph=False)
    x = tf.constant(normal(3, (2, 15, 2, 3))[0])
    for size in (2, 15):
        ids = tf.constant(np.tile(np.arange(15, dtype="int32") // size, (2, 1)))
        for actual, expected in zip(traced(x, ids), dense(x, ids), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
