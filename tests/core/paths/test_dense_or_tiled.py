"""Lengths that are unknown when tracing: all scores at once if they are short, else tiles."""

import numpy as np
import pytest

import keras_attention as ka
from keras_attention.core.paths import sizes
from tests.references.compare import assert_close, normal, randomize

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("small_tiles")]
SHORT, LONG, SIZE = 3, 11, 6
LAYERS = {
    "padding": dict,
    "everything": lambda: {
        "key_value_head_count": 2,
        "pattern": ka.masks.Causal(),
        "position": ka.positions.RelativeBuckets(8, 7),
        "score": ka.scores.Dot(0.7, soft_cap=1.5),
        "sink": True,
        "attention_dropout_probability": 0.3,
    },
    "additive": lambda: {"score": ka.scores.Additive(), "attention_dropout_probability": 0.3},
}


@pytest.fixture(autouse=True)
def _low_limits(monkeypatch):
    monkeypatch.setattr(sizes, "DENSE_PAIRS", 8 * SHORT**2)
    monkeypatch.setattr(sizes, "DENSE_SIDE", 1)


def step_of(name, implementation):
    """A layer, and a function that gives its output and all gradients."""
    import tensorflow as tf

    layer = ka.MultiHeadAttention(4, 3, implementation=implementation, seed=0, **LAYERS[name]())
    layer.build((None, None, SIZE))
    randomize(layer)

    def step(x, bias, real):
        with tf.GradientTape() as tape:
            tape.watch([x, bias])
            extras = {"attention_bias": bias} if name == "everything" else {}
            output = layer(x, mask=real, training=True, **extras)
            loss = tf.reduce_sum(tf.sin(output))
        sources = [x, bias, *(weight.value for weight in layer.trainable_weights)]
        found = tape.gradient(loss, sources, unconnected_gradients="zero")
        return [output, *map(tf.convert_to_tensor, found)]

    return step


def traced(step, **options):
    import tensorflow as tf

    specs = tf.TensorSpec((None, None, SIZE)), tf.TensorSpec((1, 4, None, None))
    specs += (tf.TensorSpec((None, None), tf.bool),)
    return tf.function(step, input_signature=specs, autograph=False, **options)


def inputs_of(length):
    import tensorflow as tf

    real = np.arange(length) >= np.array([[0], [2], [length]])
    x = np.where(real[..., None], normal(3, length, SIZE), np.nan).astype("float32")
    return [*map(tf.constant, (x, normal(1, 4, length, length), real))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "jit_compile"), [*((name, False) for name in LAYERS), ("everything", True)]
)
def test_both_branches_equal_dense_in_values_and_gradients(name, jit_compile):
    step, dense = traced(step_of(name, "auto"), jit_compile=jit_compile), step_of(name, "dense")
    for length in (SHORT, LONG):
        for actual, expected in zip(*(x(*inputs_of(length)) for x in (step, dense)), strict=True):
            assert_close(actual, expected, 2e-5)


@pytest.mark.slow
def test_only_a_long_input_runs_the_loops_and_only_a_short_one_holds_all_scores():
    step = traced(step_of("padding", "auto"), jit_compile=True)
    short, long = (
        step.experimental_get_compiler_ir(*inputs_of(x))("optimized_hlo") for x in (SHORT, LONG)
    )
    assert " while(" not in short and f"f32[3,4,{SHORT},{SHORT}]" in short
    assert " while(" in long and f"f32[3,4,{LONG},{LONG}]" not in long


@pytest.mark.slow
def test_a_graph_without_xla_does_not_reuse_passes_that_were_traced_for_it():
    """TensorFlow's executor runs the loops of such a trace at half the speed."""
    step = step_of("padding", "auto")

    def lowered_loops(**options):
        graph = traced(step, **options).get_concrete_function().graph.as_graph_def()
        loops = (x for f in graph.library.function for x in f.node_def if "While" in x.op)
        return {x.attr["_lower_using_switch_merge"].b for x in loops}

    assert lowered_loops(jit_compile=True) == {False}
    assert lowered_loops() == {True}
