"""`MaskedLanguageModel`: its tied head, and a loss that needs logits at the labels alone."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy
from tests.references.basics import softmax
from tests.references.compare import randomize

TOKENS = np.array([[3, 1, 5, 1, 7], [1, 9, 0, 0, 0]])
LABELS = np.array([[-100, 4, -100, 6, -100], [8, -100, 5, -100, -100]])  # The 5 is on padding.


def new_model(**options):
    model = ka.MaskedLanguageModel(ka.TokenEncoder(11, 8, 2, 1), **options)
    model.build()
    return randomize(model)


def test_the_loss_counts_only_real_tokens_with_a_label():
    model = new_model()
    shares = softmax(to_numpy(model(TOKENS)).astype("float64"), True)
    model.compile(run_eagerly=True)
    expected = -np.log(shares[[0, 0, 1], [1, 3, 0], [4, 6, 8]]).mean()
    assert model.evaluate(TOKENS, LABELS, verbose=0)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("use_bias", [pytest.param(True, marks=pytest.mark.every_backend), False])
def test_a_step_without_logits_equals_one_with_all_of_them(use_bias, monkeypatch):
    lean, whole = new_model(use_bias=use_bias), new_model(use_bias=use_bias)
    whole.set_weights(lean.get_weights())
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    whole.compile(keras.optimizers.SGD(1.0), loss, run_eagerly=True)
    whole.fit(TOKENS, LABELS, verbose=0)
    if keras.backend.backend() == "tensorflow":  # The others first call it on shapes alone.
        monkeypatch.setattr(ka.MaskedLanguageModel, "_logits", None)
    lean.compile(
        keras.optimizers.SGD(1.0), jit_compile=use_bias and keras.backend.backend() != "torch"
    )
    lean.fit(TOKENS, LABELS, verbose=0)
    for found, expected in zip(lean.get_weights(), whole.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


def test_a_backbone_that_cannot_see_ahead_or_a_head_of_another_width_is_refused():
    with pytest.raises(ValueError, match="must be a TokenEncoder"):
        ka.MaskedLanguageModel(ka.LanguageModel(11, 8, 2, 1))
    causal = ka.MultiHeadAttention(2, 4, pattern=ka.masks.Causal())
    with pytest.raises(ValueError, match="causal"):
        ka.MaskedLanguageModel(ka.TokenEncoder(11, 8, 2, 1, attention=causal))
    with pytest.raises(ValueError, match="keep the width, 8"):
        new_model(hidden=keras.layers.Dense(5))
