"""`ImageEncoder` and `SpeechToText` as Keras models. `tests/convert` holds them to transformers."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy
from tests.references.compare import assert_close, normal, randomize

IMAGES, FEATURES = normal(3, 4, 6, 3), normal(3, 9, 5)
TOKENS = np.array([[1, 4, 5, 6], [1, 7, 0, 0], [1, 3, 3, 0]], "int32")
HEARD = np.array([[1] * 9, [0, 0, 0, 1, 1, 0, 1, 1, 1], [1] * 4 + [0] * 5], bool)


def built(model):
    model.build()
    return randomize(model)


def seeing(**options):
    return built(ka.Classifier(ka.ImageEncoder((4, 6), 2, 8, 2, 1, **options), 3))


def hearing():
    return built(ka.SpeechToText(5, 11, 8, 2, 1, max_frame_count=10, max_length=12, end_token=None))


TASKS = {
    "images": (seeing, IMAGES, np.array([0, 2, 1])),
    "speech": (hearing, {"features": FEATURES, "decoder_tokens": TOKENS}, np.roll(TOKENS, -1, 1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_fit_lowers_the_loss_and_a_file_keeps_the_model(task, tmp_path):
    make, x, y = TASKS[task]
    model = make()
    model.compile(keras.optimizers.SGD(0.05), jit_compile=keras.backend.backend() != "torch")
    losses = model.fit(x, y, epochs=4, verbose=0).history["loss"]
    assert losses[-1] < 0.9 * losses[0]
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), model(x), 0)


@pytest.mark.parametrize("task", TASKS)
def test_it_runs_in_a_functional_model_and_in_mixed_precision(task):
    make, x, _ = TASKS[task]
    expected = to_numpy(make()(x))
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = make()
    finally:
        keras.config.set_dtype_policy("float32")
    inputs = keras.tree.map_structure(lambda y: keras.Input(y.shape[1:], dtype=y.dtype.name), x)
    whole = keras.Model(inputs, model(inputs))
    assert whole.output.shape[1:] == expected.shape[1:]
    assert 0 < np.linalg.norm(to_numpy(whole(x)) - expected) < 0.08 * np.linalg.norm(expected)


def test_a_scheme_gets_each_patchs_row_and_column():
    model = built(
        ka.ImageEncoder(
            4, 2, 8, 2, 1, class_token=False, position=ka.positions.Rotary(axis_count=2)
        )
    )
    places = [*np.ndindex(2, 3)]
    patches = [
        IMAGES[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2].transpose(0, 3, 1, 2) for i, j in places
    ]
    x = model.patch_projection(np.stack(patches, 1).reshape(3, 6, -1))
    assert_close(model(IMAGES), model.encoder(x, coordinates=np.array([places])))


@pytest.mark.slow
def test_padded_frames_change_neither_logits_nor_tokens():
    model, features = hearing(), np.where(HEARD[..., None], FEATURES, np.nan)
    logits = to_numpy(
        model({"features": features, "feature_mask": HEARD, "decoder_tokens": TOKENS})
    )
    found = to_numpy(model.generate(features, padding_mask=HEARD, max_new_tokens=3).tokens)
    rows = [x[real] for x, real in zip(FEATURES, HEARD, strict=True)]
    assert_close(model.generate(rows, max_new_tokens=3).tokens, found, 0)
    for row in (1, 2):
        own, text = FEATURES[row, HEARD[row]][None], np.array([[1, *found[row, :-1]]])
        assert_close(
            logits[row, :2],
            to_numpy(model({"features": own, "decoder_tokens": TOKENS[row : row + 1]}))[0, :2],
        )
        inputs = {"features": own, "decoder_tokens": text, "decoder_padding_mask": text >= 0}
        assert to_numpy(model(inputs))[0].argmax(-1).tolist() == found[row].tolist()


def near():
    return ka.MultiHeadAttention(pattern=ka.masks.Neighbourhood((2, 3), 1))


MISTAKES = {
    "multiples of patch_size=2": lambda: seeing()(IMAGES[:, 1:]),
    "images must be floats": lambda: seeing()(IMAGES.astype("uint8")),
    "channel_count": lambda: seeing()(IMAGES[..., :1]),
    "class_token=False": lambda: seeing(position=ka.positions.RelativeGrid((2, 3))),
    "that grid of patches": lambda: seeing(class_token=False, attention=near())(
        IMAGES.swapaxes(1, 2)
    ),
    "no cell for a class token": lambda: seeing(attention=near()),
    "needs axis_count=2": lambda: seeing(position=ka.positions.Rotary()),
    "must hold features": lambda: hearing().generate({"tokens": FEATURES}, max_new_tokens=1),
    "takes a dict with features": lambda: hearing()(FEATURES),
    "max_frame_count=10": lambda: hearing().generate(normal(1, 11, 5), max_new_tokens=1),
    "may have 1600 samples": lambda: hearing().log_mel(normal(1, 1601)),
    "samples must be floats": lambda: hearing().log_mel(np.zeros((1, 9), "int16")),
    "backbone must be": lambda: ka.Classifier(hearing(), 2),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


@pytest.mark.slow
@pytest.mark.tensorflow
def test_an_export_takes_images_of_any_size_if_told_to(tmp_path):
    import tensorflow as tf

    model, any_size = seeing(), tf.TensorSpec([None, None, None, 3], name="images")
    path = ka.export_saved_model(model, tmp_path, input_signature=any_size, max_tokens=40)
    served = tf.saved_model.load(path)
    ask = served.signatures["serving_default"]
    for images in (IMAGES, normal(2, 8, 2, 3)):
        assert_close(ask(images=tf.constant(images))["logits"], model(images))
    for images, message in [(IMAGES[:, 1:], "multiples of 2"), (normal(6, 4, 6, 3), "max_tokens")]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            ask(images=tf.constant(images))


@pytest.mark.slow
@pytest.mark.tensorflow
def test_an_export_takes_samples_padded_with_anything(tmp_path):
    import tensorflow as tf

    model, samples, lengths = hearing(), 0.2 * normal(3, 1300), np.int32([1300, 700, 0])
    features = model.log_mel(samples * (np.arange(1300) < lengths[:, None]))
    served = tf.saved_model.load(ka.export_saved_model(model, tmp_path, max_new_tokens=3))
    sound = {"samples": tf.constant(samples), "lengths": tf.constant(lengths)}
    found, expected = (
        served.signatures["generate"](**sound),
        model.generate(features, max_new_tokens=3),
    )
    assert_close(found["tokens"], expected.tokens, 0)
    assert_close(found["scores"], expected.scores)
    text = {"decoder_tokens": tf.constant(TOKENS), "decoder_lengths": tf.constant([4, 2, 3])}
    logits = served.signatures["serving_default"](**sound, **text)["logits"].numpy()
    expected = to_numpy(model({"features": features, "decoder_tokens": TOKENS}))
    assert_close(logits[TOKENS > 0], expected[TOKENS > 0])
    with pytest.raises(tf.errors.InvalidArgumentError, match="lengths must be at most 1600"):
        served.signatures["generate"](samples=tf.zeros((1, 1601)), lengths=tf.constant([1601]))
