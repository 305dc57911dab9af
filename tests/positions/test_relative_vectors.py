"""`RelativeVectors` against its definition, on every path and through the cache."""

from functools import partial

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.core.paths import tiled
from keras_attention.core.paths.tiled import filled
from tests.helpers import gradients, sweep, to_numpy
from tests.layers.variants import DOCUMENT_IDS, REAL, D, H, N
from tests.references import positions
from tests.references.basics import rms_norm
from tests.references.compare import (
    assert_close,
    assert_matches,
    each_document,
    normal,
    randomize,
    weights_of,
)
from tests.references.multi_head import CAUSAL, MultiHead, dot_score

BOTH = ("query", "key")
SCHEMES = {
    "shaw": {"max_distance": 2},
    "key alone": {"max_distance": 3, "terms": ("key",), "bucket_count": 6},
    "deberta": {"max_distance": 9, "terms": BOTH, "bucket_count": 8, "projections": "shared"},
    "own, far": {"max_distance": 40, "terms": BOTH, "bucket_count": 20, "projections": "own"},
}
X = normal(*REAL.shape, D)


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiled, "TILE_SIZE", 4)
    monkeypatch.setattr(tiled, "ACCELERATOR_TILE_SIZE", 4)


def pair(name, causal=False, **options):
    """The layer, with grouped heads and a score of its own, and its reference."""
    has_norm, scheme = name == "deberta", SCHEMES[name]
    norm = keras.layers.RMSNormalization() if has_norm else None
    options |= {"score": ka.scores.Dot(0.3, 5.0), "pattern": ka.masks.Causal() if causal else None}
    position = ka.positions.RelativeVectors(**scheme, norm=norm)
    layer = ka.MultiHeadAttention(N, H, key_value_head_count=2, position=position, **options)
    layer.build((None, None, D))
    position = positions.RelativeVectors(**scheme, norm=rms_norm if has_norm else None)
    score, window = (
        partial(dot_score, scale=0.3, soft_cap=5.0),
        {"window": CAUSAL} if causal else {},
    )
    return randomize(layer), MultiHead(N, 2, score=score, position=position, **window)


@sweep("name", SCHEMES, every_backend=["deberta"])
@sweep("path", ["dense", "tiled", "strips"], slow=["tiled", "strips"])
def test_values_and_gradients_with_padding_and_documents(name, path):
    layer, reference = pair(name, implementation=path)

    def expected(w, x):
        return each_document(lambda row, at: reference(w, x[row, at]), N * H, REAL, DOCUMENT_IDS)

    def call(x):
        x = keras.ops.where(REAL[..., None], x, np.nan)
        return layer(x, mask=REAL, document_ids=DOCUMENT_IDS)

    assert_matches(layer, expected, X, call=call, real=REAL)


@pytest.mark.parametrize("name", SCHEMES)
def test_distances_beyond_the_last_vector_and_given_positions(name):
    layer, reference = pair(name)
    x, at = normal(1, 47, D), np.array([0, 1, 5, 30, 31, 70, 200])
    assert_matches(layer, reference, x)
    assert_close(
        layer(x[:, :7], positions=at[None]), reference(weights_of(layer), x[:, :7], positions=at)
    )


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("by_tiles", [False, True])
def test_the_cache_gives_the_reference(name, by_tiles, monkeypatch):
    if by_tiles:  # As under XLA, where a large cache is read up to its length.
        monkeypatch.setattr(filled, "trim", lambda call: call)
    layer, reference = pair(name, causal=True)
    x, cache, found = normal(2, 13, D), layer.new_cache(2, 200 if by_tiles else 13), []
    for new in np.split(x, [7, 8, 12], axis=1):
        output, cache = layer.extend(new, cache)
        found.append(to_numpy(output))
    assert_close(np.concatenate(found, 1), reference(weights_of(layer), x.astype("float64")))


def test_an_accelerators_16_bit_products_keep_the_scale():
    exact, _ = pair("own, far")
    narrow, _ = pair("own, far", dtype="mixed_float16", implementation="tiled")
    with ka.tuned_for("gpu"):
        assert_close(to_numpy(narrow(X)).astype("float32"), to_numpy(exact(X)), 0.02)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("xla", [False, True])
def test_unknown_lengths_in_a_graph_give_the_eager_gradients(xla, monkeypatch):
    import tensorflow as tf

    from keras_attention.core.paths import sizes

    layer, _ = pair("own, far")
    monkeypatch.setattr(sizes, "DENSE_PAIRS", 30)
    monkeypatch.setattr(sizes, "DENSE_SIDE", 1)

    @tf.function(input_signature=[tf.TensorSpec([None, None, D])], jit_compile=xla)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x) ** 2)
        return tape.gradient(loss, layer.trainable_weights)

    for x in (X[:, :4], X):  # All scores at once, and then tiles.
        expected = gradients(lambda x=x: keras.ops.sum(layer(x) ** 2), [], layer.trainable_weights)
        for found, wanted in zip(step(x), expected, strict=True):
            assert_close(tf.convert_to_tensor(found), wanted, 1e-3)


def test_dropout_acts_on_the_vectors_in_training_alone():
    layer = ka.MultiHeadAttention(N, H, position=ka.positions.RelativeVectors(3, dropout=0.5))
    layer(X)
    randomize(layer)
    assert_close(layer(X), layer(X), 0)
    assert np.abs(to_numpy(layer(X, training=True) - layer(X))).max() > 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terms": ()}, "terms must hold"),
        ({"terms": ("query", "value")}, "terms must hold"),
        ({"bucket_count": 10}, "multiple of 4"),
        ({"bucket_count": 64}, "2 \\* max_distance = 32"),
        ({"projections": True}, "projections must be"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ka.positions.RelativeVectors(16, **options)


def test_another_score_is_refused():
    options = {"score": ka.scores.Additive(), "position": ka.positions.RelativeVectors(2)}
    with pytest.raises(ValueError, match="needs the score ka.scores.Dot"):
        ka.MultiHeadAttention(N, H, **options)(X)
