"""`attention_maps` in any model."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy

X = np.random.default_rng(0).normal(size=(2, 5, 6)).astype("float32")
PAIR = {"encoder_tokens": np.array([[5, 6, 7, 0, 0]]), "decoder_tokens": np.array([[1, 9, 0]])}


def attention(name):
    wide = keras.initializers.RandomNormal(stddev=1.0)
    return ka.MultiHeadAttention(
        2, 3, query_weight_initializer=wide, key_weight_initializer=wide, name=name
    )


def softmax_weights(layer, x):
    query, key = (
        (x @ to_numpy(weight)).reshape(2, 5, 2, 3)
        for weight in (layer.query_weight, layer.key_weight)
    )
    powers = np.exp(np.einsum("bfnh,btnh->bnft", query, key).astype("float64") / np.sqrt(3))
    return powers / powers.sum(axis=-1, keepdims=True)


def test_a_layer_called_twice_gives_the_weights_of_both_calls():
    layer, x = attention("shared"), keras.Input((5, 6))
    maps = ka.attention_maps(keras.Model(x, layer(layer(x))), X)
    assert list(maps) == ["shared", "shared:2"]
    np.testing.assert_allclose(maps["shared"], softmax_weights(layer, X), atol=1e-5)
    second = softmax_weights(layer, to_numpy(layer(X)))
    np.testing.assert_allclose(maps["shared:2"], second, atol=1e-5)


def test_names_follow_the_calls_and_survive_saving(tmp_path):
    model = ka.Seq2SeqTransformer(11, 11, model_size=8, head_count=2, layer_count=1)
    maps = ka.attention_maps(model, PAIR)
    assert [(name, weights.shape) for name, weights in maps.items()] == [
        ("encoder/block_0/attention", (1, 2, 5, 5)),
        ("decoder/block_0/attention", (1, 2, 3, 3)),
        ("decoder/block_0/cross_attention", (1, 2, 3, 5)),
    ]
    cross = maps["decoder/block_0/cross_attention"]
    np.testing.assert_allclose(cross[:, :, :2, :3].sum(axis=-1), 1, atol=1e-6)
    assert not cross[:, :, 2:].any() and not cross[..., 3:].any()

    model.save(tmp_path / "model.keras")
    again = ka.attention_maps(keras.saving.load_model(tmp_path / "model.keras"), PAIR)
    assert list(again) == list(maps)
    np.testing.assert_array_equal(again["decoder/block_0/cross_attention"], cross)


def test_an_unbuilt_subclass_with_nested_and_namesake_layers():
    class Twins(keras.Model):
        def __init__(self):
            super().__init__()
            self.twins = [attention("twin"), attention("twin")]
            self.inner = keras.Sequential([attention("last")], name="inner")

        def call(self, x):
            return self.inner(self.twins[0](x) + self.twins[1](x))

    model = Twins()
    maps = ka.attention_maps(model, X)
    assert list(maps) == ["twin", "twin:2", "inner/last"]
    np.testing.assert_allclose(maps["twin:2"], softmax_weights(model.twins[1], X), atol=1e-5)


def test_a_layer_of_its_own_takes_further_arguments():
    real = np.array([[True] * 5, [True, True, False, False, False]])
    weights = ka.attention_maps(attention("alone"), X[:, :3], X, target_mask=real)["alone"]
    assert isinstance(weights, np.ndarray)
    np.testing.assert_array_equal(weights > 0, np.broadcast_to(real[:, None, None], (2, 2, 3, 5)))


def test_a_wrapper_gives_one_entry_not_also_its_inner_layers():
    x = keras.Input((5, 6))
    heads = ka.MultiHeadedAttention(4, 6, 6, 3, ka.DotProductSoftAttention(2))
    y = ka.TransformerMultiheadAttention(6, 2, name="shumai")(x, x, x)
    y = ka.AttentionDecoder(keras.layers.GRUCell(4), heads, name="recurrent")(x, y)
    maps = ka.attention_maps(keras.Model(x, y), X)
    shapes = {name: weights.shape for name, weights in maps.items()}
    assert shapes == {"shumai": (2, 2, 5, 5), "recurrent": (2, 3, 5, 5)}


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="called none"):
        ka.attention_maps(keras.Sequential([keras.layers.Dense(2)]), X)
    with pytest.raises(ValueError, match="model must be a Keras"):
        ka.attention_maps("model.keras", X)
    with pytest.raises(ValueError, match="symbolic"):
        ka.attention_maps(attention("a"), keras.Input((5, 6)))


@pytest.mark.tensorflow
def test_a_layer_in_compiled_code_is_named():
    import tensorflow as tf

    layer = attention("hidden")
    layer.build(X.shape)
    model = keras.layers.Lambda(tf.function(lambda x: layer(x)))
    model.build(X.shape)
    with pytest.raises(ValueError, match="hidden ran in compiled code"):
        ka.attention_maps(model, X)
