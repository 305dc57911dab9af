"""Which weights `layout_map` splits, read from the paths of real models."""

import keras
import pytest

import keras_attention as ka

MESH = keras.distribution.DeviceMesh((1, 2), ["data", "heads"], ["cpu:0", "cpu:1"])


def test_heads_and_hidden_units_are_the_axes_that_are_split():
    # Only heads (6) and hidden units (10) make even sizes, so each of those must be split.
    model = ka.Seq2SeqTransformer(11, 13, 7, 2, 1, 3, 10, tie_embeddings=True)
    model.build()
    ka.enable_lora(model, rank=1)
    layouts = ka.layout_map(MESH, model_axis="heads")
    for weight in model.weights:
        layout = layouts[weight.path]
        axes = tuple(layout.axes) if layout else (None,) * len(weight.shape)
        assert axes == tuple(None if size % 2 else "heads" for size in weight.shape), weight.path


def test_a_bad_mesh_or_axis_is_named():
    with pytest.raises(ValueError, match=r"model_axis.*\['data', 'heads'\].*'model'"):
        ka.layout_map(MESH)
    with pytest.raises(ValueError, match=r"mesh must be.*\(1, 2\)"):
        ka.layout_map((1, 2))
