"""What XLA is handed by TensorFlow. `benchmarks/first_step.py` has the time that it then takes."""

import re

import numpy as np
import pytest

import keras_attention as ka
from keras_attention.core.paths import sizes, tiled
from tests.core.paths.conftest import paths_run, small_blocks  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]

LENGTH = 12
SLOTS = np.arange(LENGTH, dtype="int32")[None]
GIVEN = {
    "mask": SLOTS < 9,
    "document_ids": SLOTS // 5,
    "attention_mask": SLOTS[:, :, None] - SLOTS[:, None] < 3,
}


@pytest.fixture(autouse=True)
def _all_is_long(monkeypatch, small_blocks):  # noqa: F811
    monkeypatch.setattr(sizes, "is_long", lambda call, limit: True)
    monkeypatch.setattr(tiled, "TILE_SIZE", 4)
    monkeypatch.setattr(tiled, "ACCELERATOR_TILE_SIZE", 4)


def lowered(name, device, length):
    """The graph of a forward and backward pass, and the shapes of its program's parameters."""
    import tensorflow as tf

    pattern = ka.masks.Window(1, 0) if name == "mask" else ka.masks.Causal()
    layer, given = ka.MultiHeadAttention(1, 2, pattern=pattern), GIVEN[name]
    layer.build((None, None, 3))
    specs = (
        tf.TensorSpec((None, length, 3)),
        tf.TensorSpec((None, *[length] * (given.ndim - 1)), given.dtype),
    )

    @tf.function(input_signature=specs, jit_compile=True, autograph=False)
    def step(x, given):
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = layer(x, **{name: given})
        return output, tape.gradient(output, x)

    with ka.tuned_for(device):
        program = step.experimental_get_compiler_ir(tf.ones((1, LENGTH, 3)), tf.constant(given))()
        graph = step.get_concrete_function().graph.as_graph_def()
    return graph, re.findall(r"\w+\[[\d,]*\]", program.partition("->")[0])


@pytest.mark.parametrize(
    ("name", "device", "length", "path"),
    [
        *((name, "gpu", LENGTH, "strips") for name in GIVEN),
        ("document_ids", "gpu", None, "dense_or_tiled"),
        ("attention_mask", "cpu", LENGTH, "tiled"),
    ],
)
def test_nothing_of_a_batch_is_worked_out_while_compiling(name, device, length, path, paths_run):  # noqa: F811
    """XLA interprets all that a `Case` reads, and compiles anew for each value of a constant."""
    graph, parameters = lowered(name, device, length)
    assert set(paths_run) == {path}
    nodes = [*graph.node, *(node for x in graph.library.function for node in x.node_def)]
    kinds = {node.op.removeprefix("Stateless") for node in nodes}
    assert "Case" not in kinds and ("If" in kinds or device == "cpu")
    dtype = "s32" if name == "document_ids" else "pred"
    assert parameters[1] == f"{dtype}[{','.join(map(str, GIVEN[name].shape))}]"
