"""Which path takes a call. Every path is right, so no value would show a mistake."""

import dataclasses
import threading

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention import backend
from keras_attention.core.call import AttentionCall
from keras_attention.core.paths.choose import TABLE, choose
from keras_attention.core.scope import Scope
from tests.core.random_calls import compiled, normal
from tests.helpers import gradients

FUSED = "sdpa" if backend.NAME == "torch" else "tiled"


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("lengths", "mask", "score", "expected"),
    [
        ((512, 512), None, ka.scores.Dot(), "dense"),
        ((513, 512), None, ka.scores.Dot(), FUSED),
        ((513, 512), None, ka.scores.Dot(soft_cap=9.0), "tiled"),
        ((64, 8192), None, ka.scores.Dot(), "dense"),
        ((400, 400), ka.masks.Causal(), ka.scores.Dot(), "tiled"),
        ((300, 300), ka.masks.Causal(), ka.scores.Dot(), "dense"),
        ((300, 300), None, ka.scores.Additive(), "tiled"),
    ],
)
def test_the_path_follows_the_documented_limits(lengths, mask, score, expected):
    query, key = (ops.zeros((1, length, 1, 4)) for length in lengths)
    call = AttentionCall(query, key, key, Scope(*lengths, mask), score)
    assert choose(call).name == expected
    assert all(choose(call, name).name == name for name in ("dense", "tiled", "strips"))


WINDOW, DROPOUT = {"pattern": ka.masks.Window(9, 0)}, {"attention_dropout_probability": 0.1}
HALF, CAPPED = {"dtype": "mixed_float16"}, {"score": ka.scores.Dot(soft_cap=5.0)}
ALL = "tensorflow jax torch"
ROWS = [  # backends, device, length, the layer's options, its path, part of the reason
    (ALL, "cpu", 9, {}, "dense", "tiled: short"),
    ("torch", "cpu", 600, {}, "sdpa", "first choice"),
    ("torch", "cpu", 600, DROPOUT, "tiled", "sdpa: dropout"),
    ("tensorflow jax", "cpu", 600, {}, "tiled", "first choice"),
    ("tensorflow jax", "gpu", 9, HALF | WINDOW, "cudnn", "first choice"),
    ("tensorflow jax", "gpu", 9, {}, "dense", "cudnn: float32; use mixed_bfloat16"),
    ("jax", "gpu", 1100, HALF | DROPOUT, "strips", "cudnn: dropout"),
    ("tensorflow", "gpu", 1024, {}, "dense", "strips: short"),
    ("tensorflow", "gpu", 724, WINDOW, "dense", "strips: short"),
    ("tensorflow", "gpu", 725, WINDOW, "strips", "cudnn: float32"),
    ("tensorflow", "gpu", 1025, {}, "strips", "cudnn: float32"),
    ("torch", "gpu", 9, DROPOUT, "sdpa", "first choice"),
    ("torch", "gpu", 130, WINDOW, "flex", "sdpa: a mask over all pairs"),
    ("torch", "gpu", 130, WINDOW | DROPOUT, "sdpa", "flex: dropout"),
    ("torch", "gpu", 9, CAPPED, "dense", "sdpa: a soft cap"),
    ("torch", "gpu", 2100, WINDOW | DROPOUT, "strips", "flex: dropout"),
    (ALL, "gpu", 8300, WINDOW | DROPOUT, "tiled", "strips: too"),
    (ALL, "tpu", 9, HALF, "dense", "strips: short"),
    (ALL, "tpu", 1100, {}, "strips", "first choice"),
    (ALL, "tpu", 8300, WINDOW, "tiled", "strips: too long"),
    (ALL, "tpu", 9, {"implementation": "strips"}, "strips", 'implementation="strips"'),
    (ALL, "portable", 1100, {"implementation": "tiled"}, "dense", "portable"),
]
ROWS = [row[1:] for row in ROWS if backend.NAME in row[0]]


@pytest.mark.slow
@pytest.mark.every_backend
@pytest.mark.parametrize(("device", "length", "options", "path", "reason"), ROWS)
def test_attention_paths_names_the_path_that_runs(
    device, length, options, path, reason, on_gpu, paths_run
):
    layer = ka.MultiHeadAttention(1, 8, name="layer", **options)
    layer.build((1, length, 2))
    x, real = ops.ones((1, length, 2)), np.arange(length)[None] > 0

    def run(x):
        with keras.StatelessScope():  # No gradient is wanted, which Flex lacks on a CPU.
            return layer(x, mask=real, training=True)

    layer.trainable = False
    with ka.tuned_for(device):
        named = ka.attention_paths(layer, x, training=True, mask=real)
        paths_run.clear()
        assert ops.all(ops.isfinite(compiled(run)(x)))
    assert [named["layer"][0]] == paths_run == [path]
    assert reason in named["layer"][1]


@pytest.mark.every_backend
def test_those_cases_cover_the_table():
    rows = {
        (device, path.__name__.rpartition(".")[2]) for device in TABLE for path, _ in TABLE[device]
    }
    assert rows <= {(row[0], row[3]) for row in ROWS}


def path_here():
    x = ops.zeros((1, 1100, 1, 4))
    return choose(AttentionCall(x, x, x, Scope(1100, 1100), **CAPPED)).name


def test_a_block_ends_with_its_setting_even_on_an_error_and_holds_for_its_thread_alone():
    found = []
    with ka.tuned_for("tpu"):
        with pytest.raises(KeyError), ka.tuned_for("portable"):
            found.append(path_here())
            raise KeyError
        found.append(path_here())
        thread = threading.Thread(target=lambda: found.append(path_here()))
        thread.start()
        thread.join()
    assert [*found, path_here()] == ["dense", "strips", "tiled", "tiled"]


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="device must be one of.*'cuda'"), ka.tuned_for("cuda"):
        pass


@pytest.mark.tensorflow
def test_the_threads_of_a_strategy_follow_the_block():
    import tensorflow as tf

    found = []
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])

    def unrelated():
        with strategy.scope():
            found.append(path_here())

    with ka.tuned_for("tpu"):
        strategy.run(lambda: found.append(path_here()))
        thread = threading.Thread(target=unrelated)
        thread.start()
        thread.join()
    assert found == ["strips", "tiled"]


@pytest.mark.torch
def test_attention_paths_knows_that_training_needs_a_gradient(on_gpu):
    layer, x = ka.MultiHeadAttention(1, 8, name="layer", **WINDOW), np.ones((1, 130, 2))
    named = [ka.attention_paths(layer, x, training)["layer"][0] for training in (False, True)]
    assert named == ["flex", "sdpa"]


@pytest.mark.tensorflow
@pytest.mark.parametrize("implementation", ["strips", "tiled"])
def test_a_users_bias_gets_int32_after_ours_got_the_devices_integers(implementation, on_gpu):
    def function(query, key, table):
        dtypes.add(query.dtype.name)
        return table

    dtypes, x, scope = set(), ops.zeros((1, 4, 1, 4)), Scope(4, 4)
    ours = ka.positions.Alibi().bias(1, False)
    for bias in (ours, dataclasses.replace(ours, function=function)):
        call = AttentionCall(x, x, x, scope, position_bias=bias)
        choose(call, implementation).path.context(call)
    assert dtypes == {"int32"}


@pytest.mark.every_backend
def test_a_recomputed_block_takes_its_path_again_after_the_block_has_ended(paths_run):
    block = ka.TransformerEncoderLayer(4, 1, recompute=True)
    block.build((1, 600, 4))

    def loss(x):
        with ka.tuned_for("tpu"):
            return ops.sum(block(x) ** 3)

    gradients(loss, normal(0, (1, 600, 4)), block.trainable_variables, jit=True)
    assert set(paths_run) == {"dense"}  # A CPU would take tiles.


@pytest.mark.slow
@pytest.mark.tensorflow  # torch traces nothing, and the next test has JAX.
def test_generate_does_not_reuse_a_loop_that_was_traced_for_another_device(paths_run):
    model, prompt = ka.LanguageModel(5, 4, 1, 1), np.ones((1, 600), "int32")
    found = []
    for device in ("cpu", "tpu"):
        paths_run.clear()
        with ka.tuned_for(device):
            model.generate(prompt, max_new_tokens=1)
        found.append(paths_run[:1])
    assert found == [["filled"], ["strips"]]  # On a TPU the prompt is one chunk of 1,024.


@pytest.mark.jax
def test_a_users_jit_is_traced_again_for_another_device(paths_run):
    import jax

    attend, x = (
        jax.jit(lambda x: ka.attend(x, x, x)),
        jax.ShapeDtypeStruct((1, 1100, 1, 4), "float32"),
    )
    attend.lower(x)
    with ka.tuned_for("tpu"):
        attend.lower(x)
    assert paths_run == ["tiled", "strips"]
