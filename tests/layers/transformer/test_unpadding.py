"""Blocks and stacks on real tokens alone give what the padded computation gives."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.core import length_groups, unpadding
from keras_attention.core.length_groups import LengthGroups
from keras_attention.core.unpadding import Unpadding
from tests.helpers import gradients, sweep, to_numpy
from tests.layers import variants
from tests.layers.variants import MODERN, VARIANTS, D, H, N
from tests.references.compare import assert_close, normal, randomize

# Rows without padding, with it on the right, on the left and in holes, with one token and none.
REAL = np.vstack([variants.REAL, np.zeros((1, variants.F), bool)])
IDS = np.vstack([variants.DOCUMENT_IDS, variants.DOCUMENT_IDS[:1]])
MEMORY_REAL = np.vstack([np.zeros((1, variants.T), bool), variants.MEMORY_REAL])
X, MEMORY = normal(*REAL.shape, D), normal(*MEMORY_REAL.shape, D)

pytestmark = pytest.mark.tensorflow
on_torch_too = pytest.mark.torch


@pytest.fixture(autouse=True)
def _tiny_inputs_count_as_large(monkeypatch):
    monkeypatch.setattr(unpadding, "BUCKET", 4)
    monkeypatch.setattr(length_groups, "LEAST_SAVED_PAIRS", 1)


@pytest.fixture
def made(monkeypatch):
    """The class of each `Unpadding` and `LengthGroups` that is made."""
    kinds = set()

    def watch(kind, construct):
        monkeypatch.setattr(kind, "__init__", lambda *x: kinds.add(kind) or construct(*x))

    for kind in (Unpadding, LengthGroups):
        watch(kind, kind.__init__)
    return kinds


def with_nan(x, real):
    return x if real is None else np.where(real[..., None], x, np.nan).astype("float32")


def results(call, arguments, variables):
    """The output at every position, and all gradients."""

    def loss(upstream, *inputs):
        return ops.sum(upstream * call(*inputs))

    return gradients(loss, [normal(*arguments[0].shape, seed=1), *arguments], variables)


def assert_like_padded(layer, call, *arguments):
    found = results(call, arguments, layer.trainable_weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Unpadding, "of", lambda *_: None)
        expected = results(call, arguments, layer.trainable_weights)
    for actual, wanted in zip(found, expected, strict=True):
        scale = max(np.abs(wanted).max(), 1)
        assert_close(actual / scale, wanted / scale)


def built(layer, *arguments):
    layer(*arguments)
    return randomize(layer)


@sweep("name", VARIANTS, torch=[MODERN])
@pytest.mark.parametrize("training", [False, True])
def test_an_encoder_is_like_the_padded_one(name, training, made):
    stack = built(ka.TransformerEncoder(D, N, 2, H, **VARIANTS[name].options()), X)
    assert_like_padded(stack, lambda x: stack(x, mask=REAL, training=training), with_nan(X, REAL))
    assert made == {Unpadding, *[LengthGroups] * training}


@sweep("masked", ["both", "decoder", "encoder"], torch=["both"])
@pytest.mark.parametrize("training", [False, True])
def test_cross_attention_is_like_the_padded_one(masked, training, made):
    stack = built(ka.TransformerDecoder(D, N, 2, H, position=ka.positions.Rotary()), X, MEMORY)
    own = None if masked == "encoder" else REAL
    other = None if masked == "decoder" else MEMORY_REAL

    def call(x, memory):
        return stack(x, memory, mask=own, encoder_output_mask=other, training=training)

    assert_like_padded(stack, call, with_nan(X, own), with_nan(MEMORY, other))
    assert Unpadding in made


EXTRAS = {
    "documents": {"document_ids": IDS},
    "positions": {"positions": 3 * np.arange(variants.F, dtype="int32")[None]},
    "pairs": {"attention_mask": normal(len(REAL), variants.F, variants.F) > -0.5},
    "bias": {"attention_bias": normal(1, N, variants.F, variants.F)},
}


@pytest.mark.parametrize("name", EXTRAS)
def test_a_lone_block_with_more_arguments_is_like_the_padded_one(name, made):
    attention = ka.MultiHeadAttention(N, H, position=ka.positions.Rotary(), sink=True)
    block = built(ka.TransformerEncoderLayer(D, N, attention=attention), X)
    assert_like_padded(block, lambda x: block(x, mask=REAL, training=True, **EXTRAS[name]), X)
    assert Unpadding in made


@pytest.mark.parametrize("real", [REAL | True, REAL & False], ids=["no padding", "only padding"])
def test_a_batch_may_be_full_or_empty(real):
    stack = built(ka.TransformerEncoder(D, N, 1, H), X)
    assert_like_padded(stack, lambda x: stack(x, mask=real, training=True), X)


@on_torch_too
@pytest.mark.parametrize("change", ["recompute", "lora"])
def test_recomputation_and_lora_are_like_the_padded_ones(change, made):
    stack = built(ka.TransformerDecoder(D, N, 2, H, recompute=change == "recompute"), X, MEMORY)
    if change == "lora":
        ka.enable_lora(stack, 2, projections=["query", "value", "feed_forward"])
        randomize(stack)

    def call(x, memory):
        return stack(x, memory, mask=REAL, encoder_output_mask=MEMORY_REAL, training=True)

    assert_like_padded(stack, call, X, MEMORY)
    assert made == {Unpadding, LengthGroups}


@pytest.mark.slow
def test_a_graph_for_unknown_shapes_is_like_the_padded_computation(made):
    import tensorflow as tf

    stack = built(ka.TransformerDecoder(D, N, 1, H), X, MEMORY)
    specs = [tf.TensorSpec((None, None, D))] * 2 + [tf.TensorSpec((None, None), tf.bool)] * 2

    def call(x, memory, own, other):
        return stack(x, memory, mask=own, encoder_output_mask=other, training=True)

    traced = tf.function(call, input_signature=specs, autograph=False)
    for rows, columns in (slice(None), 7), (slice(1, 3), 5), (slice(5, 6), 1):
        inputs = X[rows, :columns], MEMORY[rows]
        masks = REAL[rows, :columns], MEMORY_REAL[rows]
        found = results(lambda *x, masks=masks: traced(*x, *masks), inputs, stack.weights)
        assert made >= {Unpadding, LengthGroups}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Unpadding, "of", lambda *_: None)
            expected = results(lambda *x, masks=masks: call(*x, *masks), inputs, stack.weights)
        for actual, wanted in zip(found, expected, strict=True):
            assert_close(actual, wanted)


@on_torch_too
def test_the_products_see_the_real_tokens_and_less_than_a_bucket_more(monkeypatch):
    stack, counts = built(ka.TransformerEncoder(D, N, 1, H), X), []
    call = keras.layers.Dense.call
    monkeypatch.setattr(
        keras.layers.Dense, "call", lambda *x, **k: counts.append(len(x[1])) or call(*x, **k)
    )
    stack(X, mask=REAL)
    assert len(counts) == 6
    assert all(REAL.sum() < count <= REAL.sum() + unpadding.BUCKET for count in counts)


@on_torch_too
def test_nan_in_a_real_token_stays_in_its_row():
    stack, x = built(ka.TransformerEncoder(D, N, 2, H), X), X.copy()
    x[1, 0] = np.nan
    output = to_numpy(stack(x, mask=REAL, training=True))
    assert np.isnan(output[1, REAL[1]]).all()
    assert np.isfinite(np.delete(output, 1, axis=0)).all()


@keras.saving.register_keras_serializable(package="tests")
def running_sum(x):
    return ops.cumsum(x, axis=1)


@pytest.mark.parametrize(
    "template",
    [
        lambda: {"feed_forward": keras.layers.Conv1D(D, 3, padding="same")},
        lambda: {"feed_forward": keras.layers.Dense(D, running_sum)},
        lambda: {"feed_forward": keras.layers.Dropout(0.5, noise_shape=(None, 1, D))},
        lambda: {"norm": keras.layers.BatchNormalization()},
    ],
)
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_a_template_that_may_mix_tokens_keeps_the_padded_form(template, made):
    assert ka.TransformerEncoder(D, N, 1, H, **template())(X, mask=REAL).shape == X.shape
    assert not made


@on_torch_too
def test_a_stack_can_be_vectorized_over_examples():
    stack = built(ka.TransformerEncoder(D, N, 1, H), X)

    def alone(example):
        return stack(example[0][None], mask=example[1][None])[0]

    found = ops.vectorized_map(alone, [*map(ops.convert_to_tensor, (X, REAL))])
    assert_close(found, stack(X, mask=REAL))
