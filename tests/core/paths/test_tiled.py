import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.core.paths import tiled
from keras_attention.core.paths.tiling import Axis, Tiling
from keras_attention.core.scope import Scope
from tests.core.random_calls import assert_like_dense, draw, normal, reference
from tests.helpers import gradients, sweep, to_numpy

pytestmark = pytest.mark.usefixtures("small_tiles")


def weighted_sum(x):
    return ops.sum(x * ops.convert_to_tensor(normal(0, tuple(x.shape))[0]))


@sweep("seed", range(12), every_backend=[0, 1, 2])
def test_tiled_equals_dense_in_values_and_all_gradients(seed):
    assert_like_dense(draw(seed), "tiled", {"dropout": 0.3, "seed": seed} if seed % 3 == 0 else {})


@pytest.mark.parametrize(
    "scheme",
    [
        ka.positions.Alibi,
        pytest.param(ka.positions.RelativeBuckets, marks=pytest.mark.every_backend),
    ],
)
def test_position_biases_and_their_gradients_equal_dense(scheme):
    (x,) = normal(1, (2, 11, 6))
    real, ids = np.arange(11) >= np.array([[0], [3]]), np.arange(11)[None] // 6

    def results(implementation):
        layer = ka.MultiHeadAttention(4, 3, position=scheme(), implementation=implementation)
        layer.build(x.shape)
        layer.set_weights(normal(2, *(weight.shape for weight in layer.weights)))

        def loss(x):
            return weighted_sum(layer(x, mask=real, document_ids=ids))

        return gradients(loss, [x], layer.weights, jit=True)

    for actual, expected in zip(results("tiled"), results("dense"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (ka.masks.Causal(), [[1, 2, 2], [0, 1, 2], [0, 0, 1]]),
        (ka.masks.Window(1, 0), [[1, 2, 2], [1, 1, 2], [2, 1, 1]]),
        (ka.masks.Padding([np.arange(12) < 6]), [[0, 1, 2]] * 3),
        (ka.masks.Documents([np.arange(12) // 8]), [[0, 0, 2], [0, 0, 2], [2, 2, 0]]),
    ],
)
def test_tiles_are_clear_masked_or_skipped(mask, expected):
    tiling = Tiling.of(Scope(12, 12, mask), Axis.cut(12, 4), Axis.cut(12, 4))
    kinds = tiling.classify(tiling.split(tiling.operands))
    np.testing.assert_array_equal(to_numpy(kinds), expected)


def _padded_causal(query, key, value, bias, real, implementation):
    mask = ka.masks.Causal() & ka.masks.Padding(real)
    return ka.attend(query, key, value, mask=mask, bias=bias, implementation=implementation)


def _sized(length, bias_rows):
    shapes = (2, length, 4, 3), (2, length, 2, 3), (2, length, 2, 5), (1, 4, bias_rows, length)
    return normal(length, *shapes), np.arange(length) >= np.array([[0], [2]])


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize(("jit_compile", "device"), [(False, "cpu"), (True, "gpu")])
def test_lengths_unknown_at_trace_time(jit_compile, device):
    import tensorflow as tf

    def step(inputs, real, implementation="tiled"):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            context = _padded_causal(*inputs, real, implementation)
            loss = tf.reduce_sum(tf.sin(context))
        return [context, *map(tf.convert_to_tensor, tape.gradient(loss, inputs))]

    shapes = (None, None, 4, 3), (None, None, 2, 3), (None, None, 2, 5), (1, 4, None, None)
    signature = [[tf.TensorSpec(s) for s in shapes], tf.TensorSpec((None, None), tf.bool)]
    traced = tf.function(step, input_signature=signature, jit_compile=jit_compile, autograph=False)
    with ka.tuned_for(device):
        traced.get_concrete_function()
    for length, bias_rows in [(3, 3), (11, 1), (0, 0)][: 2 if jit_compile else 3]:
        inputs, real = _sized(length, bias_rows)
        expected = step([tf.constant(x) for x in inputs], real, "dense")
        for actual, wanted in zip(traced(inputs, real), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_passes_that_were_traced_without_xla_compile_with_it():
    import tensorflow as tf

    options = {"position": ka.positions.RelativeBuckets(), "attention_dropout_probability": 1e-9}
    rows = tf.data.Dataset.range(4, 12, 2).map(lambda n: (tf.range(n), tf.ones((n, 14))))

    def trained(jit_compile):
        keras.utils.set_random_seed(0)
        tokens = keras.Input((None,), dtype="int32")
        x = keras.layers.Embedding(12, 5, mask_zero=True)(tokens)
        bias = ops.matmul(x, ops.swapaxes(x, 1, 2))[:, None]
        layer = ka.MultiHeadAttention(2, 7, **options)
        model = keras.Model(tokens, layer(x, attention_bias=bias))
        model.compile("sgd", "mse", jit_compile=jit_compile)
        model.fit(rows.padded_batch(2), shuffle=False, verbose=0)
        return model.get_weights()

    for plain, compiled in zip(trained(False), trained(True), strict=True):
        np.testing.assert_allclose(compiled, plain, atol=1e-5)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_a_saved_model_has_loops_and_no_xla_op(tmp_path):
    import tensorflow as tf

    module = tf.Module()
    module.attend = tf.function(
        lambda x: ka.attend(x, x, x, mask=ka.masks.Causal()),
        input_signature=[tf.TensorSpec((None, None, 2, 3))],
    )
    tf.saved_model.save(module, str(tmp_path))
    graph = (tmp_path / "saved_model.pb").read_bytes()
    assert b"While" in graph and b"XlaDynamic" not in graph and b"_XlaMustCompile" not in graph
    (x,) = normal(3, (2, 9, 2, 3))
    actual = tf.saved_model.load(str(tmp_path)).attend(x)
    np.testing.assert_allclose(actual, reference(x, x, x, np.tri(9, dtype=bool)), atol=1e-5)


@pytest.mark.tensorflow
def test_a_second_derivative_is_refused_not_wrong():
    import tensorflow as tf

    x = tf.constant(normal(4, (1, 6, 1, 2))[0])
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            loss = tf.reduce_sum(ka.attend(x, x, x, implementation="tiled"))
        penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2)
    with pytest.raises(LookupError, match="dense"):
        outer.gradient(penalty, x)


@pytest.mark.torch
def test_a_second_derivative_is_refused_on_torch_too():
    import torch

    x = torch.tensor(normal(4, (1, 6, 1, 2))[0], requires_grad=True)
    with pytest.raises(RuntimeError, match="dense"):
        torch.autograd.grad(ka.attend(x, x, x, implementation="tiled").sum(), x, create_graph=True)


def test_a_scalar_weight_of_a_score_gets_its_gradient():
    temperature = keras.Variable(np.float32(0.5))

    class Tempered(ka.scores.Dot):
        def operands(self, head_size):
            return (temperature,)

        def pairs(self, query, key, weight):
            return super().pairs(query, key) * weight

    def gradient(implementation):
        def loss(x):
            return weighted_sum(ka.attend(x, x, x, score=Tempered(), implementation=implementation))

        return gradients(loss, normal(5, (1, 6, 2, 3)), [temperature], jit=True)[1]

    assert abs(gradient("dense")) > 0.01
    np.testing.assert_allclose(gradient("tiled"), gradient("dense"), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_on_an_accelerator_an_unknown_length_within_the_dense_limit_compiles_to_no_loop(
    monkeypatch,
):
    import tensorflow as tf

    monkeypatch.setattr(tiled, "ACCELERATOR_TILE_SIZE", 512)
    signature = [tf.TensorSpec((1, None, 1, 2), tf.bfloat16)]
    attend = tf.function(lambda x: ka.attend(x, x, x), signature, False, jit_compile=True)
    with ka.tuned_for("gpu"):
        attend.get_concrete_function()
    inputs = (tf.ones((1, length, 1, 2), tf.bfloat16) for length in (1024, 1025))
    programs = (attend.experimental_get_compiler_ir(x)("optimized_hlo") for x in inputs)
    assert [" while(" in program for program in programs] == [False, True]
