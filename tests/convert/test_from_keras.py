"""`from_keras` against Keras's own layers."""

import keras
import numpy as np
import pytest
from keras.layers import GroupQueryAttention, MultiHeadAttention

import keras_attention as ka
from tests.helpers import to_numpy

RANDOM = np.random.default_rng(0)
QUERY, KEY, VALUE = (
    RANDOM.normal(size=shape).astype("float32") for shape in ((3, 5, 8), (3, 7, 6), (3, 7, 9))
)


def trained(layer, *inputs):
    layer(*inputs)
    for weight in layer.weights:
        weight.assign(RANDOM.normal(scale=0.3, size=weight.shape))
    return layer


def assert_agree(actual, expected):
    np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        (MultiHeadAttention, (2, 3), {}),
        (MultiHeadAttention, (2, 3), {"value_dim": 5, "output_shape": 11, "attention_axes": 1}),
        (MultiHeadAttention, (2, 3), {"use_bias": False, "dropout": 0.5, "seed": 3}),
        (GroupQueryAttention, (3, 4, 2), {}),
        (GroupQueryAttention, (3, 4, 1), {"use_bias": False, "dropout": 0.5}),
    ],
)
def test_cross_attention_with_masks(kind, sizes, options):
    original = trained(kind(*sizes, **options), QUERY, VALUE, KEY)
    pairs = (RANDOM.random((3, 5, 7)) < 0.6) | (np.arange(7) == 0)
    real = np.arange(7) < np.array([[4], [7], [2]])
    layer = ka.from_keras(original)
    actual = layer(QUERY, KEY, value=VALUE, attention_mask=pairs, target_mask=real)
    assert_agree(actual, original(QUERY, VALUE, KEY, attention_mask=pairs, value_mask=real))
    assert layer.attention_dropout_probability == options.get("dropout", 0)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("options", [{}, {"sliding_window": 2}], ids=str)
def test_causal_and_windowed_self_attention(causal, options):
    original = trained(MultiHeadAttention(2, 3, **options), QUERY, QUERY)
    expected = original(QUERY, QUERY, use_causal_mask=causal)
    assert_agree(ka.from_keras(original, causal=causal)(QUERY), expected)


def test_the_regularizer_and_a_lora_update_come_along_and_survive_saving(tmp_path):
    original = MultiHeadAttention(2, 3, kernel_regularizer=keras.regularizers.L2(0.1))
    trained(original, QUERY, VALUE)
    assert_agree(sum(ka.from_keras(original).losses), sum(original.losses))
    original.query_dense.enable_lora(2)
    trained(original, QUERY, VALUE)
    inputs = [keras.Input((5, 8)), keras.Input((7, 9))]
    keras.Model(inputs, ka.from_keras(original)(*inputs)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert_agree(model([QUERY, VALUE]), original(QUERY, VALUE))


@pytest.mark.parametrize(
    "options",
    [{"use_gate": True}, {"output_shape": (2, 3)}, {"kernel_constraint": "non_neg"}]
    + [{"bias_regularizer": "l2"}, {"activity_regularizer": "l2"}],
    ids=str,
)
def test_an_unsupported_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ka.from_keras(trained(MultiHeadAttention(2, 3, **options), QUERY, QUERY))


def test_other_mistakes_are_named():
    image, quantized = QUERY[None], trained(MultiHeadAttention(2, 3), QUERY, QUERY)
    quantized.key_dense.quantize("int8")
    cases = {
        "must be built": MultiHeadAttention(2, 3),
        "Received keras.*Dense": keras.layers.Dense(2),
        "attention_axes": trained(MultiHeadAttention(2, 3), image, image),
        "quantized": quantized,
    }
    for message, layer in cases.items():
        with pytest.raises(ValueError, match=message):
            ka.from_keras(layer)
