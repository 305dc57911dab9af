"""The task models, against NumPy on their backbones' states."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import sweep, to_numpy
from tests.models.tiny import shaken

ROWS = [[5, 3, 9, 4], [8], [12, 7, 6]]
PADDED = np.array([[5, 3, 0, 9, 4], [0, 0, 0, 0, 8], [12, 7, 6, 0, 0]])  # A hole, left and right.
REAL = PADDED > 0
TASKS = {
    "Classifier": lambda x, **options: ka.Classifier(x, 3, pooling="mean", **options),
    "TokenClassifier": lambda x, **options: ka.TokenClassifier(x, 3, **options),
    "SpanExtractor": ka.SpanExtractor,
    "SentenceEncoder": lambda x, dropout=None, **options: ka.SentenceEncoder(x, **options),
}
LABELS = {
    "Classifier": np.array([2, 0, 1]),
    "TokenClassifier": np.array([[1, 0, 99, -100, 2], [7, 7, 7, 7, 1], [0, 2, 2, -1, 5]]),
    "SpanExtractor": np.array([[1, 4], [4, 4], [1, 3]]),  # The last one ends on padding.
    "SentenceEncoder": np.array([7, 0, 7]),
}
BACKBONES = {
    "encoder": lambda **options: ka.TokenEncoder(13, 8, 2, 1, **options),
    "language": lambda: ka.LanguageModel(13, 8, 2, 1, tie_embeddings=True),
    "translator": lambda: ka.Seq2SeqTransformer(13, 13, 8, 2, 1, tie_embeddings=True),
}
encoder = BACKBONES["encoder"]


def log_softmax(x):
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


@pytest.mark.parametrize("pooling", ["first", "mean", "last", "max"])
def test_pooling_reads_the_real_tokens_wherever_the_padding_is(pooling):
    model = shaken(ka.Classifier(encoder(), 3, pooling=pooling))
    pool = {"first": lambda x: x[0], "last": lambda x: x[-1]}.get(pooling)
    states = [to_numpy(model.backbone(np.array([row])))[0] for row in ROWS]
    pooled = np.stack([pool(x) if pool else getattr(x, pooling)(axis=0) for x in states])
    kernel, bias = model.head.get_weights()
    found = to_numpy(model(np.concatenate([PADDED, 0 * PADDED[:1]])))
    np.testing.assert_allclose(found, [*(pooled @ kernel + bias), bias], atol=1e-5)


@pytest.mark.parametrize(
    ("task", "backbone"),
    [
        *((task, "encoder") for task in TASKS),
        ("Classifier", "language"),
        ("SpanExtractor", "language"),
        ("TokenClassifier", "translator"),
        ("SentenceEncoder", "translator"),
    ],
)
def test_any_backbone_gives_a_padded_row_its_result_alone_and_the_symbolic_shape(task, backbone):
    model = shaken(TASKS[task](BACKBONES[backbone]()))
    together = to_numpy(model(PADDED))
    assert model(keras.Input(batch_shape=PADDED.shape)).shape == together.shape
    for row, real, found in zip(ROWS, REAL, together, strict=True):
        found = {"TokenClassifier": lambda x, y: x[y], "SpanExtractor": lambda x, y: x[:, y]}.get(
            task, lambda x, y: x
        )(found, real)
        np.testing.assert_allclose(found, to_numpy(model(np.array([row])))[0], atol=1e-5)


def test_a_translator_as_backbone_takes_its_own_inputs_or_reads_one_text_twice():
    model = shaken(ka.TokenClassifier(BACKBONES["translator"](), 3))
    tokens, shifted = np.array([[5, 3, 9]]), np.array([[1, 5, 3]])
    pair = model({"encoder_tokens": tokens, "decoder_tokens": shifted})
    np.testing.assert_allclose(to_numpy(model(tokens)), to_numpy(pair), atol=1e-6)


def expected_logs(task, outputs):
    labels = LABELS[task]
    if task == "SentenceEncoder":
        logits = 20 * outputs @ outputs.T - 1e9 * np.eye(3)
        logits, labels = logits[[0, 2]], np.array([2, 0])
    elif task == "TokenClassifier":
        logits, labels = outputs[REAL & (labels >= 0)], labels[REAL & (labels >= 0)]
    elif task == "SpanExtractor":
        logits, labels = np.where(REAL[:2, None], outputs[:2], -np.inf), labels[:2]
    else:
        logits = outputs
    loss = -np.take_along_axis(log_softmax(logits), labels[..., None], -1).mean()
    is_right = (logits.argmax(-1) == labels).reshape(len(labels), -1).all(axis=1)
    name = {"SpanExtractor": "exact_match", "SentenceEncoder": "neighbour_accuracy"}
    return {"loss": loss, name.get(task, "accuracy"): is_right.mean()}


# Compiling is the cost, so the tasks are shared out between the backends that compile.
@pytest.mark.slow
@sweep(
    "task",
    TASKS,
    tensorflow=["SentenceEncoder"],
    jax=["Classifier", "SpanExtractor", "TokenClassifier"],
    torch=[*TASKS],
)
def test_compile_picks_the_objective_and_fit_learns_and_a_file_keeps_it(task, tmp_path):
    model = shaken(TASKS[task](encoder(seed=0), dropout=0.01), seed=2)
    model.compile(keras.optimizers.Adam(0.03), jit_compile=keras.backend.backend() != "torch")
    expected = expected_logs(task, to_numpy(model(PADDED)))
    before = model.evaluate(PADDED, LABELS[task], verbose=0, return_dict=True)
    assert before == pytest.approx(expected, rel=1e-4)

    data = np.tile(PADDED, (40, 1)), np.concatenate([LABELS[task]] * 40)
    model.fit(*data, batch_size=3, shuffle=False, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    after = loaded.evaluate(PADDED, LABELS[task], verbose=0, return_dict=True)
    assert after == pytest.approx(expected_logs(task, to_numpy(model(PADDED))), abs=1e-5)
    assert after.pop("loss") < 0.2 * before["loss"] and [*after.values()] == [1]


@pytest.mark.parametrize("problem", ["multi_label", "regression"])
def test_the_other_problems_of_a_classifier(problem):
    model = shaken(ka.Classifier(encoder(), 2, problem=problem))
    model.compile(run_eagerly=True)
    x, y = to_numpy(model(PADDED)), np.array([[1, 0], [1, 1], [0, 0]], "float32")
    expected = {
        "multi_label": [np.mean(np.logaddexp(0, x) - x * y), np.mean((x > 0) == y)],
        "regression": [np.mean((x - y) ** 2), np.mean(np.abs(x - y))],
    }
    assert model.evaluate(PADDED, y, verbose=0) == pytest.approx(expected[problem], rel=1e-5)


def test_a_classifier_weighs_rows_and_classes():
    model, labels = shaken(ka.Classifier(encoder(), 3)), LABELS["Classifier"]
    model.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    each = -log_softmax(to_numpy(model(PADDED)))[np.arange(3), labels]
    loss, _ = model.train_on_batch(PADDED, labels, class_weight={0: 1.0, 1: 0.0, 2: 5.0})
    assert loss == pytest.approx(np.mean(each * [5, 1, 0]), rel=1e-5)


def test_a_backbone_is_held_as_it_is():
    backbone = shaken(encoder(dtype="mixed_float16"))
    backbone.trainable, before = False, backbone.get_weights()
    model = ka.Classifier(backbone, 2, hidden=keras.layers.Dense(5, "tanh"))
    assert keras.backend.standardize_dtype(model(PADDED).dtype) == "float32"
    assert model.backbone is backbone and model.head.compute_dtype == "float16"
    assert [tuple(x.shape) for x in model.trainable_weights] == [(8, 5), (5,), (5, 2), (2,)]
    assert all(map(np.array_equal, before, backbone.get_weights()))


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_lora_trains_the_head_too_and_int8_survives_a_file(tmp_path):
    model = shaken(ka.Classifier(encoder(), 2, class_names=np.array(["sí", "no"])))
    expected = to_numpy(model(PADDED))
    model.quantize("int8")
    ka.enable_lora(model, rank=1, projections=["query"])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.class_names == ["sí", "no"] and loaded.head.quantization_mode == "int8"
    assert sorted(x.name for x in loaded.trainable_weights) == [
        "bias",
        "lora_kernel_a",
        "lora_kernel_b",
    ]
    np.testing.assert_allclose(to_numpy(loaded(PADDED)), expected, atol=0.2)


def test_models_read_the_dict_of_a_hugging_face_tokenizer():
    from collections import UserDict  # as its BatchEncoding is

    types, tokens = PADDED % 2, np.where(REAL, PADDED, 4)
    given = {"input_ids": tokens, "attention_mask": REAL.astype(int), "token_type_ids": types}
    given = UserDict({name: x.tolist() for name, x in given.items()})
    typed = shaken(ka.Classifier(encoder(token_type_count=2), 2))
    expected = to_numpy(typed({"tokens": PADDED, "token_types": types}))
    np.testing.assert_allclose(typed.predict(given, verbose=0), expected, atol=1e-5)
    plain = shaken(BACKBONES["language"]())
    np.testing.assert_allclose(
        to_numpy(plain(given))[REAL], to_numpy(plain(PADDED))[REAL], atol=1e-5
    )
    with pytest.raises(ValueError, match="input_ids and tokens mean the same"):
        plain({**given, "tokens": PADDED})


def test_mistakes_are_named():
    for message, make in {
        "backbone must be": lambda: ka.Classifier(keras.layers.Dense(2), 2),
        "pooling must be": lambda: ka.SentenceEncoder(encoder(), pooling="cls"),
        "class_names must list 2": lambda: ka.Classifier(encoder(), 2, class_names="ab"),
        "class_count of 2": lambda: ka.Classifier(encoder(), 1, problem="single_label"),
        "class_count must": lambda: ka.TokenClassifier(encoder(), 1),
        "gives logits": lambda: ka.Classifier(encoder(), 1).compile(loss="binary_crossentropy"),
    }.items():
        with pytest.raises(ValueError, match=message):
            make()


def test_a_causal_backbone_refuses_first_pooling_unless_a_file_has_it():
    with pytest.raises(ValueError, match='causal, so pooling="first"'):
        ka.Classifier(BACKBONES["language"](), 2)
    config = ka.Classifier(BACKBONES["language"](), 2, pooling="last").get_config()
    del config["pooling"]
    assert ka.Classifier.from_config(config).pooling == "first"


@sweep("case", ["class", "binary", "token"], every_backend=["token"])
def test_a_label_out_of_range_gives_an_error_or_nan(case):
    model, labels = {
        "class": lambda: (ka.Classifier(encoder(), 2), np.arange(len(PADDED))),
        "binary": lambda: (ka.Classifier(encoder(), 1), np.full((len(PADDED), 1), 4.5)),
        "token": lambda: (ka.LanguageModel(PADDED.max() + 1, 8, 2, 1), PADDED + PADDED.max()),
    }[case]()
    model.compile(run_eagerly=keras.backend.backend() != "jax")
    if keras.backend.backend() == "jax":
        assert np.isnan(model.evaluate(PADDED, labels, verbose=0)[0])
    else:
        with pytest.raises(ValueError, match="labels must be from 0 to"):
            model.evaluate(PADDED, labels, verbose=0)


def test_accuracy_by_name_reads_a_lone_logit_as_one():
    model = ka.Classifier(encoder(), 1)
    model.build()
    model.head.set_weights([np.zeros(model.head.kernel.shape), np.array([0.3])])
    model.compile(metrics=["accuracy"], run_eagerly=True)
    assert model.evaluate(PADDED, np.ones((len(PADDED), 1)), verbose=0)[1] == 1
