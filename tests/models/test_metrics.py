"""Every metric and loss that Keras has sees the real tokens, and no others."""

import inspect

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.helpers import to_numpy
from tests.layers.variants import REAL

C = 4
RANDOM = np.random.default_rng(0)
TOKENS = (RANDOM.integers(1, 9, REAL.shape) * REAL).astype("int32")
CLASSES = RANDOM.integers(0, C, REAL.shape).astype("int32")
ONE_HOT = np.eye(C, dtype="float32")[CLASSES]
WEIGHTS = RANDOM.integers(1, 4, REAL.shape).astype("float32")


class Tagger(ka.TokenEncoder):
    """Gives probabilities, which is what most of Keras's metrics take."""

    def call(self, inputs, training=None):
        return ops.softmax(super().call(inputs, training))


def kinds(module, base, *left_out):
    found = {n: x for n, x in vars(module).items() if inspect.isclass(x) and issubclass(x, base)}
    return {name: kind for name, kind in found.items() if name not in left_out}


# Those left out are bases, or take no labels.
METRICS = kinds(keras.metrics, keras.Metric, "Metric", "Mean", "Sum", "MeanMetricWrapper")
OPTIONS = {
    "IoU": {"num_classes": C, "target_class_ids": [1, 2], "sparse_y_pred": False},
    "MeanIoU": {"num_classes": C, "sparse_y_pred": False},
    "OneHotIoU": {"num_classes": C, "target_class_ids": [0, 2]},
    "OneHotMeanIoU": {"num_classes": C},
    "BinaryIoU": {"threshold": 0.3},
    "PrecisionAtRecall": {"recall": 0.5},
    "RecallAtPrecision": {"precision": 0.26},
    "SensitivityAtSpecificity": {"specificity": 0.5},
    "SpecificityAtSensitivity": {"sensitivity": 0.5},
    "TopKCategoricalAccuracy": {"k": 2},
    "SparseTopKCategoricalAccuracy": {"k": 2},
    "Recall": {"class_id": 0, "thresholds": 0.2},
}


def takes_classes(name):
    return name.startswith("Sparse") or name in ("IoU", "MeanIoU")


def tagger():
    model = Tagger(9, C, 2, 1, seed=1)
    return model, to_numpy(model(TOKENS))[REAL]


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True], ids=["one-hot labels", "class labels"])
def test_every_metric_of_keras_counts_real_tokens_only(sparse):
    (model, predictions), labels = tagger(), CLASSES if sparse else ONE_HOT
    names = [name for name in METRICS if takes_classes(name) == sparse]

    def new(suffix):
        return [METRICS[name](**OPTIONS.get(name, {}), name=name + suffix) for name in names]

    plain, weighted = new(""), new("_weighted")
    model.compile(
        loss=lambda y, p: p[..., 0],
        metrics=plain,
        weighted_metrics=weighted,
        run_eagerly=True,
    )
    # Two batches, padded to different lengths.
    batches = [
        tuple(x[rows, :end] for x in (TOKENS, labels, WEIGHTS))
        for rows, end in (([0, 2, 3], 7), ([1, 4], 4))
    ]
    logs = model.evaluate((batch for batch in batches), verbose=0, return_dict=True)
    for suffix, weights in ("", None), ("_weighted", WEIGHTS[REAL]):
        for expected in new(suffix):
            by_element = (
                weights is not None
                and not isinstance(
                    expected,
                    keras.metrics.Mean
                    | keras.metrics.FBetaScore
                    | keras.metrics.R2Score
                    | keras.metrics.OneHotIoU
                    | keras.metrics.OneHotMeanIoU,
                )
                and not sparse
            )
            own = np.repeat(weights[:, None], C, axis=1) if by_element else weights
            if expected.name.startswith("Recall_"):
                own = weights[:, None]
            expected.update_state(labels[REAL], predictions, own)
            np.testing.assert_allclose(
                logs[expected.name],
                to_numpy(expected.result()),
                rtol=1e-4,
                atol=1e-6,
                err_msg=expected.name,
            )


# Those left out compare whole sequences or images, or the rows of a batch with each other.
LOSSES = kinds(keras.losses, keras.Loss, "Loss", "CTC", "Dice", "Tversky", "Circle")


def test_every_loss_of_keras_for_single_tokens_counts_real_ones_only():
    model, predictions = tagger()
    output = model(TOKENS)
    for name, kind in LOSSES.items():
        labels = CLASSES if takes_classes(name) or "Generalized" in name else ONE_HOT
        model.compile(loss=kind())
        expected = to_numpy(kind()(labels[REAL], predictions))
        found = to_numpy(model.compute_loss(TOKENS, labels, output))
        np.testing.assert_allclose(found, expected, rtol=1e-5, err_msg=name)


class TokenCount(keras.Metric):
    def __init__(self):
        super().__init__(name="tokens")
        self.count = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        weights = ops.ones_like(y_pred[..., 0]) if sample_weight is None else sample_weight
        self.count.assign_add(ops.sum(weights))

    def result(self):
        return self.count.value


class Share(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_true[..., 1], sample_weight)


class Length(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.sum(sample_weight, axis=1))


def test_a_metric_of_a_users_class_counts_real_tokens_however_they_are_padded():
    model, _ = tagger()
    own = [TokenCount(), Share("share"), Length("length")]
    model.compile(loss="mse", metrics=own, weighted_metrics=[Share("weighted")])
    batches = [
        tuple(x[rows, :end] for x in (TOKENS, ONE_HOT, WEIGHTS))
        for rows, end in (([0, 2, 3], 7), ([1, 4], 4))
    ]
    for batch in batches:
        logs = model.compute_metrics(*batch[:2], model(batch[0]), batch[2])
    is_one = CLASSES[REAL] == 1
    expected = {
        "tokens": REAL.sum(),
        "share": is_one.mean(),
        "length": REAL.sum(1).mean(),
        "weighted": np.average(is_one, weights=WEIGHTS[REAL]),
    }
    assert {name: float(to_numpy(logs[name])) for name in expected} == pytest.approx(expected)


def test_a_metric_that_cannot_leave_out_padding_is_refused():
    class Careless(keras.metrics.Mean):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true)

    model, _ = tagger()
    model.compile(loss="mse", metrics=[Careless()])
    with pytest.raises(ValueError, match="Careless.update_state never reads sample_weight"):
        model.compute_metrics(TOKENS, ONE_HOT, model(TOKENS))


def logs_of(model, labels, logits, metrics, loss=None, tokens=None):
    model.compile(loss=loss, metrics=metrics)
    tokens = np.ones((len(labels), 1), "int32") if tokens is None else tokens
    logs = model.compute_metrics(tokens, labels, ops.convert_to_tensor(logits))
    return [to_numpy(x) for name, x in logs.items() if name != "loss"]


LOGITS = np.array([0.3, 0.2, -0.1, 3.0, -2.0, -0.4, 0.1, 0.4], "float32")
IS_POSITIVE = np.array([1, 0, 1, 1, 0, 0, 1, 1])


@pytest.mark.parametrize("coding", ["one logit", "two classes", "two classes, one-hot"])
def test_keras_metrics_of_yes_and_no_read_probabilities(coding):
    count, labels, loss = 1 if coding == "one logit" else 2, IS_POSITIVE, None
    logits = LOGITS[:, None] if count == 1 else np.stack([0 * LOGITS, LOGITS], 1) - 7
    if coding.endswith("one-hot"):
        labels, loss = np.eye(2)[labels], keras.losses.CategoricalCrossentropy(from_logits=True)
    for_logits = [keras.metrics.Recall(thresholds=0), keras.metrics.AUC(from_logits=True)]
    metrics = ["recall", "precision", "auc", keras.metrics.binary_accuracy, *for_logits]
    model = ka.Classifier(ka.TokenEncoder(9, 4, 2, 1), count)
    *found, f1 = logs_of(model, labels, logits, [*metrics, keras.metrics.F1Score()], loss)
    auc = (LOGITS[IS_POSITIVE == 1, None] > LOGITS[IS_POSITIVE == 0]).mean()
    assert found == pytest.approx([4 / 5, 4 / 5, auc, 6 / 8, 4 / 5, auc], rel=1e-4)
    assert np.ravel(f1)[-1] == pytest.approx(4 / 5)


@pytest.mark.parametrize("kind", ["tagger", "language model"])
def test_keras_metrics_of_classes_read_the_probabilities_of_real_tokens(kind):
    is_tagger = kind == "tagger"
    encoder = ka.TokenEncoder(9, 4, 2, 1)
    model = ka.TokenClassifier(encoder, C) if is_tagger else ka.LanguageModel(C, 4, 2, 1)
    logits = np.random.default_rng(1).normal(size=ONE_HOT.shape).astype("float32")
    metrics = [
        "sparse_categorical_crossentropy",
        keras.metrics.Recall(class_id=2, thresholds=0.2),
        keras.metrics.F1Score(average="micro"),
        keras.metrics.Accuracy(),
    ]
    counted = REAL if is_tagger else REAL & (CLASSES != 0)
    chances, labels = np.exp(logits[counted]), CLASSES[counted]
    chances /= chances.sum(-1, keepdims=True)
    accuracy = (chances.argmax(-1) == labels).mean()
    expected = [
        -np.log(chances[np.arange(len(labels)), labels]).mean(),
        (chances[labels == 2, 2] > 0.2).mean(),
        *(accuracy, accuracy),
    ]
    found = logs_of(model, CLASSES, logits, metrics, tokens=TOKENS)
    assert found == pytest.approx(expected, rel=1e-4)


def test_weights_in_a_column_and_then_no_metrics():
    model, x = ka.Classifier(ka.TokenEncoder(9, 4, 1, 1), 3), np.array([[3, 4], [5, 6]])
    right = to_numpy(model(x)).argmax(axis=1)
    y, weights = (right + [0, 1]) % 3, np.array([[3.0], [1.0]])
    model.compile("sgd", metrics=[], weighted_metrics=["accuracy"], run_eagerly=True)
    assert model.test_on_batch(x, y, weights, return_dict=True)["accuracy"] == pytest.approx(0.75)
    model.compile("sgd", metrics=[], run_eagerly=True)
    assert [*model.test_on_batch(x, y, return_dict=True)] == ["loss"]
