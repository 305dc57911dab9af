"""What an export refuses as it comes."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention.serving.limits import Limits
from tests.models.tiny import language_model, shaken


def served(model, folder, **options):
    loaded = tf.saved_model.load(ka.export_saved_model(model, folder, **options))
    return lambda **x: loaded.signatures["serving_default"](
        **{name: tf.constant(value) for name, value in x.items()}
    )


def refuses(ask, message, **request):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        ask(**request)


def rows(lengths, width=None):
    tokens = np.ones((len(lengths), width or max(lengths)), "int32")
    return {"tokens": tokens, "lengths": np.int32(lengths)}


@pytest.mark.slow
def test_a_default_export_limits_rows_real_tokens_length_and_the_answer(tmp_path):
    ask = served(shaken(ka.LanguageModel(32_128, 2, 1, 1)), tmp_path)
    refuses(ask, "max_rows=1024", **rows([2] * 200_000))
    refuses(ask, "max_length=32768", **rows([40_000]))
    refuses(ask, "max_tokens=262144", **rows([300] * 1000))
    refuses(ask, "at most 512 MB", **rows([1], width=16_000))
    refuses(ask, r"lengths must have the shape \[any\].*the shape \[\]", tokens=[[3]], lengths=1)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, 32_768),
        ({"n_positions": 512}, 512),
        ({"max_position_embeddings": 131_072}, 131_072),
        ({"max_position_embeddings": 64, "rope_scaling": {"type": "yarn", "factor": 4.0}}, 256),
    ],
)
def test_the_default_length_is_the_checkpoints(config, expected):
    model = ka.LanguageModel(13, 8, 2, 1)
    model._origin = json.dumps({"name": "tiny", "config": config})
    for each in (model, ka.Classifier(model, 2, pooling="last")):
        assert Limits.of(each, "auto", "auto", "auto", None)[:3] == (1024, 262_144, expected)
    assert Limits.of(model, None, None, None, None)[:3] == (None, None, None)


def test_learned_positions_bound_any_limit():
    model = language_model(position=ka.positions.Learned(12))
    lengths = [
        Limits.of(model, 1, 1, x, model._signature().max_length).max_length
        for x in ("auto", None, 99, 5)
    ]
    assert lengths == [12, 12, 12, 5]


@pytest.mark.slow
def test_another_models_answer_is_sized_before_it_is_computed(tmp_path):
    """Its width follows the target, at half its length, and not the longer source."""
    source, target = keras.Input((None, 1), name="source"), keras.Input((None, 1), name="target")
    read = keras.layers.GlobalAveragePooling1D(keepdims=True)(source)
    logits = keras.layers.Dense(2**20)(keras.layers.MaxPooling1D(2)(target) + read)
    ask = served(keras.Model([source, target], logits), tmp_path, warmup_requests={})

    def request(source_length, target_length, row_count=1):
        lengths = {"source": source_length, "target": target_length}
        return {name: np.ones((row_count, n, 1), "float32") for name, n in lengths.items()}

    assert ask(**request(30_000, 4))["output"].shape == (1, 2, 2**20)
    refuses(ask, r"512 MB.*\[62914560000\]", **request(2, 30_000))
    refuses(ask, "max_length=32768", **request(40_000, 2))
    refuses(ask, "max_tokens=262144", **request(300, 2, row_count=1000))


@pytest.mark.slow
def test_features_are_no_tokens_and_what_preprocess_makes_is_limited(tmp_path):
    features = keras.Sequential([keras.Input([40_000]), keras.layers.Dense(1)])
    assert served(features, tmp_path)(input=np.ones((8, 40_000), "float32"))["output"].shape[0] == 8

    def letters(text):
        return tf.strings.unicode_decode(text, "UTF-8").to_tensor()

    model = keras.Sequential([keras.Input([None], dtype="int32"), keras.layers.Embedding(128, 1)])
    ask = served(model, tmp_path, preprocess=letters)
    refuses(ask, "max_length=32768", text=["a" * 40_000])
    refuses(ask, "One string of text must have at most 8388608 bytes", text=["a" * 9_000_000])
    refuses(ask, "times the bytes of the longest", text=["a" * 1_000_000] + [""] * 1000)
    refuses(ask, r"text must have the shape \[any\].*the shape \[\]", text="a")


@pytest.mark.slow
def test_images_have_the_models_size_and_get_each_label_that_applies(tmp_path):
    names = ["cat", "dog", "owl", "elk"]
    encoder = ka.ImageEncoder((4, 6), 2, 8, 2, 1)
    model = shaken(ka.Classifier(encoder, 4, class_names=names, problem="multi_label"))
    images = np.random.default_rng(0).normal(size=(3, 4, 6, 3)).astype("float32")
    model.head.bias.assign(model.head.bias - model(images)[0] + np.float32([1, -1, 0.1, -0.1]))
    ask = served(model, tmp_path)
    labels = ask(images=images)["labels"].numpy()
    assert labels[0].tolist() == [b"cat", b"", b"owl", b""]
    np.testing.assert_array_equal(labels != b"", keras.ops.sigmoid(model(images)) > 0.5)
    padded = np.pad(images, [(0, 0), (0, 2), (0, 0), (0, 0)])
    refuses(ask, r"images must have the shape \[any, 4, 6, 3\].*\[3, 6, 6, 3\]", images=padded)


def test_an_export_that_would_refuse_one_row_is_refused(tmp_path):
    x = keras.Input((480_000, 1))
    with pytest.raises(ValueError, match="max_tokens=262144 would refuse every request"):
        ka.export_saved_model(keras.Model(x, x[:, 0]), tmp_path)


@pytest.mark.slow
def test_a_pair_of_two_huge_texts_is_refused(tmp_path):
    from tests.text.peers import write_wordpiece

    write_wordpiece(tmp_path, model_max_length=12)
    tokenizer = ka.text.Tokenizer.from_huggingface(tmp_path)
    model = shaken(ka.Classifier(ka.TokenEncoder(tokenizer.vocabulary_size, 4, 1, 1), 2))
    ask, huge = served(model, tmp_path / "out", tokenizer=tokenizer, pairs=True), "a " * 200_000
    assert ask(text=["a"], text_pair=[huge])["logits"].shape == (1, 2)
    refuses(ask, "shorter text of a pair", text=[huge], text_pair=[huge])
