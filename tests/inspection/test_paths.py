"""`attention_paths` as a tool. `tests/core/paths/test_choose.py` checks the paths that it names."""

import keras
import numpy as np
import pytest

import keras_attention as ka


class OwnScore(ka.DotProductSoftAttention):
    def score(self, query, key):
        return super().score(query, key)


def every_kind():
    x = keras.Input((5, 8))
    twice = ka.MultiHeadAttention(2, 4)
    heads = ka.MultiHeadedAttention(8, 8, 8, 2, ka.DotProductSoftAttention(4, axis=1))
    outputs = [
        twice(twice(x)),
        ka.TransformerDecoder(8, 2, 1, recompute=True)(x, x),
        ka.TransformerMultiheadAttention(8, 2)(x, x, x),
        ka.TransformerDotProductAttention(8)(x, x, x),
        OwnScore(8, axis=1)(x[:, 0], x, x),
        heads(x[:, 0], x, x),
        ka.AttentionDecoder(keras.layers.GRUCell(8), ka.DotProductSoftAttention(8, axis=1))(x, x),
    ]
    return keras.Model(x, outputs)


def test_layers_are_named_as_in_attention_maps():
    model, x = every_kind(), np.ones((2, 5, 8), "float32")
    paths = ka.attention_paths(model, x)
    assert list(paths) == list(ka.attention_maps(model, x)) and len(paths) == 9
    assert {path for path, _ in paths.values()} == {"dense"}


def test_a_look_at_training_changes_no_seed_and_no_statistic():
    layers = [keras.layers.BatchNormalization(), ka.TransformerEncoder(8, 2, 1, dropout=0.5)]
    model = keras.Sequential([keras.Input((5, 8)), *layers])
    before = [variable.numpy() for variable in model.variables]
    assert len(ka.attention_paths(model, np.ones((2, 5, 8), "float32"), training=True)) == 1
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)


def test_a_model_without_our_attention_is_refused():
    with pytest.raises(ValueError, match="called none"):
        ka.attention_paths(keras.layers.Dense(2), np.ones((1, 2)))
