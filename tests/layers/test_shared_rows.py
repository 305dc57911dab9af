"""A query or a mask with one row gives the result of its tiled copy."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.support.keras_masks import padding_of
from tests.helpers import gradients, to_numpy
from tests.references.compare import assert_close, coin_flips, normal, randomize

B, F, T, D = 3, 4, 5, 8
MEMORY = normal(B, T, D)
SEQUENCES = normal(1, F, D), np.array([[1, 0, 1, 1]], bool), coin_flips(1, F, T)
VECTORS = normal(1, D), np.array([True]), coin_flips(1, T)
KEYS = np.array([[0, 1, 1, 0, 1]], bool)


def across(layer, x, memory, mask, keys, pairs):
    return layer(x, memory, mask=mask, target_mask=keys, attention_mask=pairs)


def with_values(layer, x, memory, mask, keys, pairs):
    return layer(x, memory, memory, mask=mask, key_mask=keys, attention_mask=pairs)


def decoding(layer, x, memory, mask, keys, pairs):
    return layer(x, memory, mask=mask, encoder_output_mask=keys, cross_attention_mask=pairs)


def as_keras(layer, x, memory, mask, keys, pairs):
    return layer(x, memory, query_mask=mask, value_mask=keys, attention_mask=pairs)


def recurrent(layer, x, memory, mask, keys, pairs):
    return layer(x, memory, mask=mask, memory_mask=keys)


CASES = {
    "dense": (lambda: ka.MultiHeadAttention(2, 4, position=ka.positions.Rotary()), across),
    "tiled": (lambda: ka.MultiHeadAttention(2, 4, implementation="tiled"), across),
    "dot product": (lambda: ka.TransformerDotProductAttention(D), with_values),
    "multihead": (lambda: ka.TransformerMultiheadAttention(D, 2), with_values),
    "block": (lambda: ka.TransformerDecoderLayer(D, 2), decoding),
    "stack": (lambda: ka.TransformerDecoder(D, 2, 2), decoding),
    "drop-in": (lambda: ka.drop_in.MultiHeadAttention(2, 4), as_keras),
    "grouped drop-in": (lambda: ka.drop_in.GroupQueryAttention(4, 2, 1), as_keras),
    "recurrent": (
        lambda: ka.AttentionDecoder(keras.layers.GRUCell(D), ka.DotProductSoftAttention(D)),
        recurrent,
    ),
    "soft dot": (lambda: ka.DotProductSoftAttention(D), with_values),
    "soft general": (lambda: ka.GeneralizedDotProductSoftAttention(D, D), with_values),
    "soft concat": (lambda: ka.ConcatSoftAttention(D, D, hidden_size=3), with_values),
    "soft heads": (
        lambda: ka.MultiHeadedAttention(D, D, D, 2, ka.DotProductSoftAttention(4)),
        with_values,
    ),
}


def tiled(x):
    return np.repeat(x, B, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_one_row_serves_the_batch(name):
    (make, call), (x, mask, pairs) = CASES[name], VECTORS if "soft" in name else SEQUENCES
    layer, masks = make(), (mask, KEYS, pairs)
    call(layer, x, MEMORY, *masks)
    real = tiled(mask)
    expected = to_numpy(call(randomize(layer), tiled(x), MEMORY, *map(tiled, masks)))[real]
    for query, given in [(x, masks), (tiled(x), masks), (x, map(tiled, masks))]:
        assert_close(to_numpy(call(layer, query, MEMORY, *given))[real], expected)

    def total(query):
        return keras.ops.sum(call(layer, query, MEMORY, *masks) ** 2)

    assert_close(gradients(total, [x])[0][0], gradients(total, [tiled(x)])[0].sum(axis=0), 1e-4)

    inputs = [keras.Input(batch_shape=y.shape, dtype=y.dtype.name) for y in (x, *masks)]
    inputs.insert(1, keras.Input((T, D)))
    model = keras.Model(inputs, call(layer, *inputs))
    assert model.output.shape[0] is None
    assert_close(to_numpy(model([x, MEMORY, *masks]))[real], expected)


@pytest.mark.parametrize(
    "make", [lambda: ka.MultiHeadAttention(2, 4), lambda: ka.TransformerEncoder(D, 2, 1)]
)
def test_self_attention_gives_each_row_the_shared_mask(make):
    layer = make()
    output = layer(MEMORY, mask=KEYS)
    np.testing.assert_array_equal(to_numpy(padding_of(output)), tiled(KEYS))
    assert_close(output, layer(MEMORY, mask=tiled(KEYS)))
    extended = (layer.extend(MEMORY, layer.new_cache(B, T), x)[0] for x in (KEYS, tiled(KEYS)))
    assert_close(*extended)


def test_attend_and_pooling_take_one_row():
    query, key = normal(1, F, 2, 4), normal(B, T, 2, 4)
    assert_close(ka.attend(query, key, key), ka.attend(tiled(query), key, key))
    layer = ka.AttentionPooling(2, 4)
    assert_close(layer(MEMORY, mask=KEYS), layer(MEMORY, mask=tiled(KEYS)))
