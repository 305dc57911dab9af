"""Keras's wrappers and scopes work around our layers and models, or are refused."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy
from tests.layers.variants import REAL, B, D, F, H, N
from tests.references.compare import assert_close, normal, randomize

TOKENS = (np.random.default_rng(0).integers(1, 9, REAL.shape) * REAL).astype("int32")
X = normal(B, F, D) * REAL[..., None]
CASES = {
    "attention": (lambda **o: ka.MultiHeadAttention(N, H, **o), X),
    "language model": (lambda **o: ka.LanguageModel(9, D, N, 1, H, **o), TOKENS),
}
each_case = pytest.mark.parametrize(("make", "inputs"), CASES.values(), ids=CASES)


def masked(x):
    return keras.layers.Masking()(x) if "float" in str(x.dtype) else x


@each_case
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_time_distributed_keeps_the_padding_of_each_step(make, inputs):
    layer, steps = make(), np.stack([inputs, inputs[::-1]], axis=1)
    symbol = keras.Input(steps.shape[1:], dtype=steps.dtype)
    model = randomize(keras.Model(symbol, keras.layers.TimeDistributed(layer)(masked(symbol))))
    found = to_numpy(model(steps))
    assert model.output.shape[1:] == found.shape[1:]
    assert_close(found[::-1, 1][REAL], to_numpy(layer(masked(inputs)))[REAL])


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        (keras.layers.SpectralNormalization, "MultiHeadAttention.*kernel"),
        (keras.layers.Bidirectional, "MultiHeadAttention"),
        (keras.layers.RNN, "state_size"),
    ],
)
def test_a_wrapper_for_another_kind_of_layer_is_refused(wrapper, cause):
    with pytest.raises(ValueError, match=cause):
        wrapper(ka.MultiHeadAttention(N, H))(X)


@each_case
def test_a_pipeline_can_be_cloned_and_called_inside_any_scope(make, inputs):
    layer = make()
    layer(inputs)
    expected = randomize(layer)(inputs)
    symbol = keras.Input(inputs.shape[1:], dtype=inputs.dtype)
    twin = keras.models.clone_model(keras.Model(symbol, keras.layers.Pipeline([layer])(symbol)))
    own = twin.get_weights()
    with (
        keras.name_scope("outer"),
        keras.device("cpu:0"),
        keras.SymbolicScope(),
        keras.StatelessScope(list(zip(twin.weights, layer.weights, strict=True))),
    ):
        assert_close(twin(inputs), expected)
    for after, before in zip(twin.get_weights(), own, strict=True):
        assert_close(after, before, 0)


@each_case
def test_an_activity_regularizer_adds_one_loss(make, inputs):
    layer = make(activity_regularizer=keras.regularizers.L2(0.5))
    output = to_numpy(layer(inputs))
    (loss,) = layer.losses
    assert float(to_numpy(loss)) == pytest.approx(0.5 * (output**2).sum() / B, rel=1e-5)
