"""Keras's `model.export` to LiteRT and to ONNX gives Keras's values."""

import contextlib

import keras
import numpy as np
import pytest

import keras_attention as ka

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]
TOKENS = np.array([[3, 4, 5, 6, 0, 0, 0], [0, 0, 7, 8, 9, 3, 4], [5, 0, 6, 0, 7, 8, 0], [0] * 7])


def in_litert(model, x, folder, **options):
    from ai_edge_litert.interpreter import Interpreter  # It has built-in ops only.

    model.export(str(folder / "model.tflite"), format="litert", verbose=False, **options)
    runner = Interpreter(str(folder / "model.tflite")).get_signature_runner()
    (output,) = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
    return output


def in_onnx(model, x, folder, **options):
    import onnxruntime

    model.export(str(folder / "model.onnx"), format="onnx", verbose=False, **options)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def scrambled(inputs, outputs):
    model, rng = keras.Model(inputs, outputs), np.random.default_rng(0)
    model.set_weights([rng.normal(scale=0.4, size=weight.shape) for weight in model.weights])
    return model


@pytest.mark.parametrize(
    ("run", "length", "is_tuned"),
    [(in_litert, 600, True), (in_litert, None, True), (in_onnx, 7, False)],
    ids=["litert_long", "litert_any_length", "onnx_with_padding"],
)
def test_a_padded_encoder(run, length, is_tuned, tmp_path):
    tokens = keras.Input((length,), batch_size=4, dtype="int32")
    model = scrambled(tokens, ka.TokenEncoder(11, 16, 2, 1)(tokens))
    x = np.pad(TOKENS, [(0, 0), ((length or 7) - 7, 0)]).astype("int32")
    expected = model(x)
    with ka.tuned_for("portable") if is_tuned else contextlib.nullcontext():
        np.testing.assert_allclose(run(model, x, tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize("run", [in_litert, in_onnx])
def test_the_options_of_layers_at_any_size_with_nan_in_the_padding(run, tmp_path):
    inputs = keras.Input((None, 8))
    real, ids = keras.ops.equal(inputs, inputs)[..., 0], keras.ops.cast(inputs[..., 0] > 0, "int32")
    window = ka.MultiHeadAttention(pattern=ka.masks.Window(2, 1), key_value_head_count=1)
    gelu = ka.FeedForward(8, 8, activation="gelu")
    x = ka.TransformerEncoder(8, 2, 1, position=ka.positions.RelativeBuckets(), feed_forward=gelu)(
        inputs, mask=real, document_ids=ids
    )
    x = ka.TransformerEncoder(8, 2, 1, position=ka.positions.Rotary(), attention=window)(
        x, mask=real
    )
    x = ka.TransformerDecoder(8, 2, 1)(x, inputs, mask=real, encoder_output_mask=real)
    heads = ka.MultiHeadedAttention(8, 8, 8, 2, ka.DotProductSoftAttention(4, axis=1))
    model = scrambled(inputs, heads(keras.ops.max(x, axis=1), x, x))

    values = np.random.default_rng(1).normal(size=(*TOKENS.shape, 8)).astype("float32")
    values[TOKENS == 0] = np.nan
    expected = model(values).numpy()
    assert np.isfinite(expected).all() and expected.any()
    with ka.tuned_for("portable"):
        actual = run(
            model,
            values,
            tmp_path,
            input_signature=[keras.InputSpec(shape=(None, None, 8), dtype="float32")],
        )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
