"""From `fit` to an export, which CI also runs on the oldest Keras and TensorFlow that we allow."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]


def test_a_model_learns_reloads_generates_and_exports(tmp_path):
    import tensorflow as tf

    text = np.array([[3, 4, 5, 6, 7, 2], [8, 9, 10, 2, 0, 0]], "int32")
    attention = ka.MultiHeadAttention(2, 8, implementation="tiled")
    options = {"position": ka.positions.Rotary(), "dropout": 0.02, "tie_embeddings": True}
    model = ka.LanguageModel(11, 16, 2, 1, attention=attention, end_token=2, seed=0, **options)
    model.compile(keras.optimizers.Adam(0.02), jit_compile=True)
    rows = np.tile(text, (100, 1))
    model.fit(rows[:, :-1], rows[:, 1:], batch_size=2, shuffle=False, verbose=0)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.evaluate(text[:, :-1], text[:, 1:], verbose=0)[1] == pytest.approx(1)

    beam = model.generate(text[:, :1], max_new_tokens=5, strategy=ka.decoding.Beam(2))
    np.testing.assert_array_equal(to_numpy(beam.tokens), text[:, 1:])
    strategy = ka.decoding.Sample(top_k=1)
    path = ka.export_saved_model(model, tmp_path / "export", max_new_tokens=5, strategy=strategy)
    served = tf.saved_model.load(str(path))
    answer = served.signatures["generate"](tokens=text[:, :1], lengths=np.ones(2, "int32"))
    np.testing.assert_array_equal(answer["tokens"], text[:, 1:])
