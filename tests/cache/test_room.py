"""Caches with far more room than tokens, and those of windows, which have less."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.backend.compilation import compile_function
from keras_attention.core.paths.tiled import filled
from tests.cache.test_cache import extend_in_pieces
from tests.helpers import gradients, to_numpy
from tests.layers.variants import D, H, N, attention
from tests.references import positions
from tests.references.compare import assert_close, each_document, normal, randomize, weights_of
from tests.references.multi_head import CAUSAL, MultiHead

B, L = 3, 23
X = normal(B, L, D)
PIECES = np.digitize(np.arange(L), [9, 10, 15])
REAL = np.arange(L) % np.array([[L + 1], [3], [2]]) != np.array([[L], [1], [0]])


def built(**options):
    layer = attention(**options)
    layer.build(X.shape)
    return randomize(layer)


def whole(layer, reference, at=None):
    w = weights_of(layer)

    def alone(row, columns):
        return reference(w, X[row, columns], positions=None if at is None else at[columns])

    return each_document(alone, N * H, REAL)[REAL]


@pytest.mark.parametrize(
    "cuts", [tuple(range(1, L)), (9, 10, 11, 13, 22), (2, 3)], ids=["ones", "mixed", "long"]
)
def test_a_window_keeps_only_itself_and_gives_what_a_whole_pass_does(cuts):
    options = {"key_value_head_count": 2, "position": ka.positions.RelativeBuckets(8, 7)}
    layer = built(pattern=ka.masks.Window(3, 0), **options)
    cache = layer.new_cache(B, 10**9)
    assert tuple(cache["key"].shape) == (B, 2, 4, H)
    output = extend_in_pieces(layer, cache, np.where(REAL[..., None], X, np.nan), REAL, cuts)
    reference = MultiHead(N, 2, window=(3, 0), position=positions.RelativeBuckets(8, 7))
    assert_close(output[REAL], whole(layer, reference))


@pytest.mark.parametrize("counted", [0, 9])
def test_a_window_follows_given_positions_even_those_that_repeat(counted):
    """The first `counted` tokens come without positions."""
    stack = ka.TransformerDecoder(
        D, N, 2, H, cross_attention=False, attention=attention(pattern=ka.masks.Window(2, 0))
    )
    stack.build(X.shape)
    at = np.tile(np.minimum(np.arange(L), (np.arange(L) + counted) // 2).astype("int32"), (B, 1))
    cache, outputs = randomize(stack).new_cache(B, L), []
    for part in np.split(np.arange(L), [9, 10, 15]):
        given = at[:, part] if part[0] >= counted else None
        output, cache = stack.extend(X[:, part], cache, positions=given)
        outputs.append(to_numpy(output))
    # A piece does not see the next one's tokens, even at its own last position.
    expected = stack(X, positions=at, attention_mask=(PIECES[:, None] >= PIECES)[None])
    assert_close(np.concatenate(outputs, 1), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_two_windows_in_a_graph_that_is_given_the_room():
    import tensorflow as tf

    templates = [attention(pattern=ka.masks.Window(left, 0)) for left in (2, 5)]
    stack = ka.TransformerDecoder(D, N, 2, cross_attention=False, attention=templates)
    stack.build(X.shape)

    @tf.function(input_signature=[tf.TensorSpec((), tf.int32)], autograph=False)
    def last(room):
        return stack.extend(X[:, -1:], stack.extend(X[:, :-1], stack.new_cache(B, room))[1])[0]

    expected = randomize(stack)(X)[:, -1:]
    assert_close(last(L), expected, 1e-4)


def test_a_cache_smaller_than_the_window_can_still_be_full():
    layer = built(pattern=ka.masks.Window(9, 0))
    with pytest.raises(ValueError, match="max_length"):
        layer.extend(X[:, :4], layer.new_cache(B, 3))


# The options of a layer and of its reference.
ROOMY = {
    "grouped": (
        lambda: {"key_value_head_count": 2, "position": ka.positions.Rotary()},
        {"key_value_head_count": 2, "position": positions.Rotary(), "window": CAUSAL},
    ),
    "window and buckets": (
        lambda: {"pattern": ka.masks.Window(10, 0), "position": ka.positions.RelativeBuckets(8, 7)},
        {"window": (10, 0), "position": positions.RelativeBuckets(8, 7)},
    ),
}


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(filled, "SMALL_CACHE", 4)
    monkeypatch.setattr(filled, "STEP_TILE", 3)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("name", "is_compiled"),
    [
        pytest.param("grouped", True, marks=pytest.mark.every_backend),
        ("window and buckets", True),
        ("grouped", False),
    ],
)
def test_free_slots_are_not_read(name, is_compiled):
    options, reference = ROOMY[name]
    layer = built(**{"pattern": ka.masks.Causal()} | options())
    extend = compile_function(layer.extend, layer.variables, True) if is_compiled else layer.extend
    cache, outputs = layer.new_cache(B, 31), []
    if name == "grouped":  # A weight of 0 would not remove these, so they show any reading.
        cache["value"] = ops.where(ops.arange(31)[:, None] < 28, cache["value"], np.nan)
    for part in np.split(np.arange(L), [10, 11, 12, 22]):
        output, cache = extend(ops.convert_to_tensor(X[:, part]), cache, ops.array(REAL[:, part]))
        outputs.append(to_numpy(output))
    assert_close(np.concatenate(outputs, 1)[REAL], whole(layer, MultiHead(N, **reference)))


@pytest.mark.every_backend
@pytest.mark.usefixtures("small_tiles")
def test_gradients_pass_through_a_roomy_cache():
    layer = built(pattern=ka.masks.Causal(), position=ka.positions.RelativeBuckets(8, 7))

    def compiled(loss):
        is_tensorflow = keras.backend.backend() == "tensorflow"
        return compile_function(loss, (), False) if is_tensorflow else loss

    losses = (
        lambda x: ops.sum(ops.sin(layer.extend(x, layer.new_cache(B, 29))[0])),
        lambda x: ops.sum(ops.sin(layer(x))),
    )
    found, expected = (gradients(compiled(x), [X], layer.weights, jit=True) for x in losses)
    keras.tree.map_structure(lambda x, y: assert_close(x, y, 1e-4), found, expected)
