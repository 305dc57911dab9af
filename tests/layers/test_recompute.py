"""Computing activations again changes no result: with `recompute=True`, `remat` or a scope."""

import contextlib
import functools

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.helpers import gradients, to_numpy
from tests.layers.variants import MEMORY_REAL, REAL, B, D, F, H, N, T
from tests.references.compare import assert_close, normal, randomize

X, Y = normal(B, F, D), normal(B, T, D)
TOKENS = (np.random.default_rng(0).integers(1, 9, REAL.shape) * REAL).astype("int32")
IS_JAX = keras.backend.backend() == "jax"


def trained(model, x, y, loss=None, **options):
    """The scores and every variable, seeds included, after two steps."""
    model.compile(keras.optimizers.SGD(0.5), loss, **options)
    losses = [model.train_on_batch(x, y) for _ in range(2)]
    return [np.array(losses), *map(to_numpy, model.variables)]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other)


def language_model(**options):
    model = ka.LanguageModel(
        9, D, N, 2, H, dropout=0.3, position=ka.positions.RelativeBuckets(8, 7), seed=1, **options
    )
    model.build()
    return randomize(model)


@functools.cache
def trained_plainly():
    return trained(language_model(), TOKENS, TOKENS[::-1], run_eagerly=not IS_JAX)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"run_eagerly": True}, marks=[pytest.mark.tensorflow, pytest.mark.torch]),
        pytest.param(
            {"jit_compile": True}, marks=[pytest.mark.tensorflow, pytest.mark.jax, pytest.mark.slow]
        ),
    ],
    ids=["eager", "xla"],
)
def test_training_with_dropout_gives_the_same_weights(options):
    found = trained(language_model(recompute=True), TOKENS, TOKENS[::-1], **options)
    assert_same(found, trained_plainly())


@pytest.mark.every_backend
def test_the_gradient_does_run_each_block_again():
    runs = []

    def noted(x):
        runs.append(x)
        return x

    def tanh_count(recompute):
        template = ka.FeedForward(D, activation=lambda x: ops.tanh(noted(x)))
        stack = ka.TransformerEncoder(D, N, 2, H, feed_forward=template, recompute=recompute)
        stack.build()
        runs.clear()
        if IS_JAX:  # It traces once, and repeats the trace.
            import jax

            return str(jax.make_jaxpr(jax.grad(lambda x: stack(x).sum()))(X)).count("tanh ")
        gradients(lambda x: ops.sum(stack(x)), [X])
        return len(runs)

    assert (tanh_count(False), tanh_count(True)) == (2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_every_input_and_weight_of_a_tiled_decoder_gets_its_gradient(dtype):
    def results(recompute):
        template = ka.MultiHeadAttention(attention_dropout_probability=0.3, implementation="tiled")
        block = ka.TransformerDecoderLayer(
            D, N, H, attention=template, recompute=recompute, seed=2, dtype=dtype
        )
        block.build()

        def loss(x, y, bias):
            masks = {"mask": REAL, "encoder_output_mask": MEMORY_REAL}
            output = block(x, y, attention_bias=bias, training=True, **masks)
            return ops.sum(ops.multiply(ops.cast(output, "float32"), normal(B, F, D, seed=1)))

        return gradients(loss, [X, Y, normal(1, N, F, F)], randomize(block).weights)

    for found, expected in zip(results(True), results(False), strict=True):
        assert_close(found, expected, 1e-5 if dtype == "float32" else 0.1)


@pytest.mark.slow
@pytest.mark.every_backend
def test_keras_layers_inside_keep_their_dropout_statistics_and_losses():
    def model(recompute):
        layers = keras.layers
        keras.utils.set_random_seed(0)
        penalized = layers.Dense(D, activity_regularizer=keras.regularizers.L2(1e-3))
        template = keras.Sequential([penalized, layers.Dropout(0.4, seed=3)])
        options = {"feed_forward": template, "norm": layers.BatchNormalization()}
        stack = ka.TransformerEncoder(D, N, 2, H, recompute=recompute, **options)
        return randomize(keras.Sequential([keras.Input((F, D)), stack]))

    options = {"run_eagerly": not IS_JAX}
    assert_same(*(trained(model(x), X, X[::-1], "mse", **options) for x in (True, False)))


def test_a_recomputing_model_saves_generates_and_shows_its_weights(tmp_path):
    model, plain = language_model(recompute=True), language_model()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert all(block.recompute for block in loaded.decoder.blocks)
    assert_same(*(ka.attention_maps(x, TOKENS).values() for x in (loaded, plain)))
    assert_close(*(x.extend(TOKENS, x.new_cache(B, F))[0] for x in (loaded, plain)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        {"mode": "full"},
        {"mode": "list_of_layers", "layer_names": ["attention", "block_1"]},
        {"mode": "larger_than", "output_size_threshold": 8},
        {"mode": "activations"},
    ],
    ids=lambda mode: mode["mode"],
)
def test_a_remat_scope_gives_the_same_weights(mode):
    with keras.RematScope(**mode):
        model = language_model()
    assert_same(trained(model, TOKENS, TOKENS[::-1], run_eagerly=not IS_JAX), trained_plainly())


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.torch
@pytest.mark.parametrize(
    "make",
    [
        lambda: ka.MultiHeadAttention(
            N, H, output_size=D, attention_dropout_probability=0.5, seed=1
        ),
        lambda: ka.TransformerEncoder(D, N, 1, H, dropout=0.5, seed=1),
    ],
    ids=["attention", "stack"],
)
def test_a_users_remat_gives_the_gradient_of_the_masks_of_the_forward_pass(make):
    """One layer is called twice inside a `remat`, in a nested one, and in a later one."""

    def gradient(remat):
        layer = make()
        layer.build(X.shape)

        def once(x):
            return layer(x, training=True)

        def loss(x):
            x = remat(lambda x: remat(once)(once(once(x))))(x)
            return ops.sum(ops.multiply(remat(once)(x), normal(B, F, D, seed=1)))

        return [*gradients(loss, [X], randomize(layer).weights), once(X)]

    assert_same(gradient(keras.remat), gradient(lambda function: function))


@pytest.mark.tensorflow
def test_a_users_remat_keeps_its_masks_in_a_graph():
    """The output is linear in the values, so the sum of value * gradient is the summed output."""
    import tensorflow as tf

    layer = ka.MultiHeadAttention(N, H, attention_dropout_probability=0.5, use_bias=False)
    layer.build(X.shape)
    randomize(layer)

    @tf.function(autograph=False)
    def sums(value):
        with tf.GradientTape() as tape:
            tape.watch(value)
            total = tf.reduce_sum(keras.remat(lambda v: layer(X, value=v, training=True))(value))
        return total, tf.reduce_sum(tape.gradient(total, value) * value)

    assert_close(*sums(tf.constant(X[::-1])), 1e-4)


@pytest.mark.tensorflow
@pytest.mark.slow
def test_nested_recomputation_trains_in_a_graph_without_xla():
    def results(scope, **options):
        with scope:
            model = ka.LanguageModel(9, 4, 1, 1, dropout=0.3, seed=1)
        return trained(model, TOKENS, TOKENS[::-1], **options)

    expected = results(contextlib.nullcontext(), run_eagerly=True)
    assert_same(results(keras.RematScope("full"), jit_compile=False), expected)


def test_under_a_scope_a_subclass_may_return_a_nest_and_weights_can_be_read():
    class Pair(ka.MultiHeadAttention):
        def call(self, source, target=None, *, value=None, training=None):
            return {"output": super().call(source), "count": ops.ones((), "int32")}

    with keras.RematScope("list_of_layers", layer_names=["pair"]):
        layer = Pair(N, H, name="pair", seed=0)
    plain = ka.MultiHeadAttention(N, H, seed=0)
    found = layer(X)
    assert to_numpy(found["count"]) == 1
    assert_close(found["output"], plain(X))
    assert_close(layer.attention_weights(X), plain.attention_weights(X))


def test_a_draw_from_the_global_seed_is_refused():
    keras.random.normal((1,))  # Makes the global seed.
    template = ka.FeedForward(D, activation=lambda x: x + keras.random.normal(()))
    with pytest.raises(ValueError, match="SeedGenerator"):
        ka.TransformerEncoderLayer(D, N, H, feed_forward=template, recompute=True)(X)


def noisy_block(noisy):
    template = ka.FeedForward(D, activation=noisy)
    block = ka.TransformerEncoderLayer(D, N, H, feed_forward=template, recompute=True)
    block.build()
    return block


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("mode", ["eager", "xla", "inner function"])
def test_a_gradient_through_a_draw_from_tf_random_is_refused(mode):
    import tensorflow as tf

    def drop(x):
        return tf.nn.dropout(x, 0.5)

    block = noisy_block(tf.function(drop) if mode == "inner function" else drop)
    assert np.isfinite(to_numpy(block(X))).all()
    with pytest.raises(ValueError, match=r"tf\.random.*SeedGenerator"):
        gradients(lambda x: ops.sum(ops.sin(block(x))), [X], xla=mode != "eager")


@pytest.mark.torch
def test_a_draw_from_torch_repeats():
    import torch

    block, found = noisy_block(lambda x: x * torch.rand_like(x)), []
    for block.recompute in (True, False):
        torch.manual_seed(0)
        found.append(gradients(lambda x: ops.sum(ops.sin(block(x))), [X], block.weights))
    assert_same(*found)


def test_nothing_made_in_one_recomputed_block_is_used_in_the_next():
    """The blocks of a stack share the scope of their cross-attention, too."""

    def results(recompute):
        cross = ka.MultiHeadAttention(position=ka.positions.RelativeBuckets(8, 7))
        stack = ka.TransformerDecoder(D, N, 2, H, cross_attention=cross, recompute=recompute)
        stack.build()

        def loss(x):
            return ops.sum(ops.sin(stack(x, Y, encoder_output_mask=MEMORY_REAL)))

        return gradients(loss, [X], randomize(stack).weights, jit=True)

    assert_same(results(True), results(False))
