"""`from_keras` against Keras's own layers."""

import keras
import numpy as np
import pytest
from keras.layers import GroupQueryAttention, MultiHeadAttention

import keras_attention as ka
from keras_attention.support import sublayers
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


def test_a_value_needs_a_target_since_keras_would_take_the_keys_from_it():
    original, value = trained(MultiHeadAttention(2, 3), QUERY, QUERY), QUERY[::-1].copy()
    layer = ka.from_keras(original)
    with pytest.raises(ValueError, match=r"value needs a target.*layer\(query, v\)"):
        layer(QUERY, value=value)
    assert_agree(layer(QUERY, value), original(QUERY, value=value))
    x, v = (keras.Input(QUERY.shape[1:]) for _ in range(2))
    actual = keras.Model([x, v], layer(x, x, value=v))([QUERY, value])
    assert_agree(actual, original(QUERY, value, QUERY))


def of_drop_in(model):
    kinds = ka.drop_in.MultiHeadAttention, ka.drop_in.GroupQueryAttention
    return [x.name for x in sublayers.all_layers(model) if isinstance(x, kinds)]


def test_a_nested_model_is_copied_with_its_sharing_state_and_freezing(tmp_path):
    x = keras.Input((5, 8))
    shared = GroupQueryAttention(4, 2, 1, name="shared")
    once = shared(x, x, use_causal_mask=True)
    inner = keras.Model(x, shared(once, value=x))
    scaling = keras.layers.Normalization()
    scaling.adapt(3 * QUERY + 1)
    doubling = keras.layers.Lambda(lambda x: 2 * x)
    sequential = keras.Sequential([keras.Input((5, 8)), scaling, doubling, inner])
    x = keras.Input((5, 8))
    outer = MultiHeadAttention(2, 3, name="outer")
    model = keras.Model({"x": x}, outer(sequential(x), x, return_attention_scores=True))
    model.compile("adam", "mse")
    trained(inner, QUERY)
    outer.key_dense.trainable = False

    copy = ka.from_keras(model, example={"x": QUERY})
    assert sorted(of_drop_in(copy)) == ["outer", "shared"] and not of_drop_in(model)
    for actual, expected in zip(copy({"x": QUERY}), model({"x": QUERY}), strict=True):
        assert_agree(actual, expected)
    assert len(copy.trainable_weights) == len(model.trainable_weights) == 14
    assert not set(map(id, copy.weights)) & set(map(id, model.weights))


def padded_model(ending):
    tokens = keras.Input((4,), dtype="int32")
    x = keras.layers.Embedding(9, 6, mask_zero=True)(tokens)
    return trained(keras.Model(tokens, ending(MultiHeadAttention(2, 3)(x, x))), np.ones((1, 4)))


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_the_example_passes_over_padding_but_not_a_model_that_reads_it():
    example = np.array([[3, 4, 0, 0]])
    for ending in (keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(2)):
        assert of_drop_in(ka.from_keras(padded_model(ending), example=example))
    if keras.backend.backend() != "torch":  # There, Keras's padded rows are zeros too.
        with pytest.raises(ValueError, match="differs .* reads padding"):
            ka.from_keras(padded_model(keras.layers.Flatten()), example=example)


class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = MultiHeadAttention(2, 3, name="hidden")

    def call(self, x):
        return self.attention(x, x)


class Tweaked(MultiHeadAttention):
    pass


def test_what_cannot_be_swapped_is_named():
    x = keras.Input((5, 8))
    blocked = Block(name="block")(x)
    tweaked = Tweaked(2, 3, name="tweaked")(blocked, x)
    model = keras.Model(x, MultiHeadAttention(2, 3, name="plain")(tweaked, x), name="model")
    with pytest.warns(UserWarning, match="model/block/hidden .*Block.* model/tweaked .*Tweaked"):
        assert of_drop_in(ka.from_keras(model, example=QUERY)) == ["plain"]
    with pytest.raises(ValueError, match="no attention layer .*block/hidden"):
        ka.from_keras(keras.Model(x, blocked))
    with pytest.raises(ValueError, match="causal is for a layer"):
        ka.from_keras(model, causal=True)
    with pytest.raises(ValueError, match="example is for a model"):
        ka.from_keras(model.layers[-1], example=QUERY)


def test_a_model_with_operators_a_frozen_weight_and_a_class_of_its_own():
    class Block(keras.Model):
        def __init__(self):
            x = keras.Input((5, 8))
            super().__init__(x, (x + keras.layers.MultiHeadAttention(2, 4)(x, x))[:, 0] * 2)

    model, x = Block(), np.random.default_rng(0).normal(size=(2, 5, 8)).astype("float32")
    model.weights[3].trainable = False
    copy = ka.from_keras(model)
    assert isinstance(copy.layers[1], ka.drop_in.MultiHeadAttention)
    np.testing.assert_allclose(to_numpy(copy(x)), to_numpy(model(x)), atol=1e-5)
    assert [x.trainable for x in copy.weights] == [x.trainable for x in model.weights]


@pytest.mark.parametrize("method", ["call", "train_step"])
def test_a_model_whose_copy_would_lose_a_method_is_refused(method):
    kind = type("Own", (keras.Sequential,), {method: lambda self, inputs: inputs})
    x = keras.Input((5, 8))
    own = kind([keras.Model(x, keras.layers.MultiHeadAttention(2, 4)(x, x))])
    own.build(x.shape)
    with pytest.raises(ValueError, match=f"would lose Own.{method}"):
        ka.from_keras(own)
