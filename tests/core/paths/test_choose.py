"""Which path `"auto"` takes on a CPU. Every path is right, so no value would show a mistake."""

import keras
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.core.call import AttentionCall
from keras_attention.core.paths import dense, sdpa, tiled
from keras_attention.core.paths.choose import choose
from keras_attention.core.scope import Scope

FUSED = sdpa if keras.backend.backend() == "torch" else tiled


@pytest.mark.parametrize(
    ("lengths", "mask", "score", "expected"),
    [
        ((512, 512), None, ka.scores.Dot(), dense),
        ((513, 512), None, ka.scores.Dot(), FUSED),
        ((513, 512), None, ka.scores.Dot(soft_cap=9.0), tiled),
        ((64, 8192), None, ka.scores.Dot(), dense),
        ((400, 400), ka.masks.Causal(), ka.scores.Dot(), tiled),
        ((300, 300), ka.masks.Causal(), ka.scores.Dot(), dense),
        ((300, 300), None, ka.scores.Additive(), tiled),
    ],
)
def test_the_path_follows_the_documented_limits(lengths, mask, score, expected):
    query, key = (ops.zeros((1, length, 1, 4)) for length in lengths)
    call = AttentionCall(query, key, key, Scope(*lengths, mask), score)
    assert choose(call).path is expected
    assert (choose(call, "dense").path, choose(call, "tiled").path) == (dense, tiled)
