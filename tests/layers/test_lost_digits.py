"""Coordinates that Keras has cut to 32 bits give the right value or an error, or NaN under XLA."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.helpers import to_numpy
from tests.layers.test_beyond_tokens import Fading
from tests.references.compare import assert_close, normal, randomize

X = normal(1, 4, 4).astype("float32")
SECONDS = np.array([[0, 1, 3, 20]])
IS_JAX = keras.backend.backend() == "jax"
EAGER = {"run_eagerly": True}


def model_of(dtype, layer=None, **options):
    x, times = keras.Input((4, 4)), keras.Input((4,), dtype=dtype)
    layer = layer or ka.MultiHeadAttention(1, 4, position=ka.positions.Rotary())
    model = randomize(keras.Model([x, times], layer(x, coordinates=times)))
    model.compile("sgd", "mse", **options)
    return model


def refused():
    return pytest.raises(Exception, match="coordinates have lost digits")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_unix_times_are_refused_by_predict_evaluate_and_fit(dtype):
    inputs = [X, SECONDS + 1.8e9]
    for step, labels in ("predict", []), ("evaluate", [X]), ("fit", [X]):
        model = model_of(dtype, jit_compile=False, run_eagerly=IS_JAX)
        with refused():
            getattr(model, step)(inputs, *labels, verbose=0)


@pytest.mark.parametrize(
    ("dtype", "times", "make"),
    [
        ("float64", SECONDS + 1.8e9, lambda: ka.TransformerEncoder(4, 1, 1)),
        ("float64", SECONDS / 24 + 2_460_000, ka.positions.Sinusoidal),  # Julian days
        ("int32", SECONDS + 401 * 2**32 + 2**31 - 2, lambda: None),  # Milliseconds that wrap
    ],
    ids=["stack", "fractions", "integers"],
)
def test_every_cut_is_refused_in_every_layer(dtype, times, make):
    with refused():
        model_of(dtype, make(), **EAGER).predict([X, times], verbose=0)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.jax
def test_compiled_code_gives_nan():
    model = model_of("float64", jit_compile=True)
    assert np.isnan(model.predict([X, SECONDS + 1.8e9], verbose=0)).all()
    assert_close(model.predict([X, SECONDS + 1e6], verbose=0), model([X, SECONDS * 1.0]))


@pytest.mark.slow
@pytest.mark.tensorflow
def test_a_dataset_keeps_float64_and_a_direct_call_takes_round_numbers():
    import tensorflow as tf

    model, days = model_of("float64", jit_compile=True), SECONDS * 86_400.0
    batches = tf.data.Dataset.from_tensors(((X, SECONDS + 1.8e9),))
    assert_close(model.predict(batches, verbose=0), model([X, SECONDS * 1.0]))

    def train_step():  # A loop of one's own hands on its data as it is.
        return model([X, days + 20_000 * 86_400])

    assert_close(train_step(), model([X, days]))


def test_what_fits_is_taken():
    """Unix seconds in int32, a long series that starts at zero, and anything in the padding."""
    whole, floats = model_of("int32", **EAGER), model_of("float32", **EAGER)
    assert_close(whole.predict([X, SECONDS + 1_800_000_000], verbose=0), whole([X, SECONDS]))
    long = SECONDS * 10_000.25
    assert_close(floats.predict([X, long], verbose=0), floats.layers[-1](X, coordinates=long))
    layer, real = floats.layers[-1], SECONDS < 20
    padded = ops.convert_to_tensor(np.where(real, SECONDS, 1e30), "float32")
    expected = to_numpy(layer(X[:, :3], coordinates=SECONDS[:, :3]))
    assert_close(layer(X, mask=real, coordinates=padded)[:, :3], expected)


class Adding(ka.positions.PositionScheme):
    takes_coordinates = is_absolute = True

    def add(self, x, positions):
        return x + ops.sin(positions)


@pytest.mark.parametrize("scheme", [Fading, Adding])
def test_a_scheme_of_ones_own_never_gets_rounded_times(scheme):
    layer, ids = ka.MultiHeadAttention(1, 4, position=scheme()), np.array([[0, 0, 1, 1]])
    with pytest.raises(ValueError, match="gets coordinates in float32"):
        layer(X, coordinates=SECONDS + ids * 10**9, document_ids=ids)
