"""The same tokens count, however labels are coded, batches are cut or the step is written."""

import h5py
import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.helpers import to_numpy
from tests.models.tiny import language_model, shaken
from tests.references.models import cross_entropy

BACKEND = keras.backend.backend()
TEXT = np.array([[3, 4, 5, 6, 7, 2], [5, 2, 0, 0, 0, 0], [0, 0, 0, 7, 8, 2], [4, 4, 2, 0, 0, 0]])
X, Y = TEXT[:, :-1], TEXT[:, 1:]
COUNTED = (X != 0) & (Y != 0)
QUICK = {"run_eagerly": BACKEND != "jax"}


def encoder():
    return ka.TokenEncoder(13, 8, 2, 1)


@pytest.fixture(scope="module")
def model():
    return language_model()


def loss_of(model, *arguments, **named):
    return float(to_numpy(model.compute_loss(*arguments, **named)))


def mean_loss(model, counted=COUNTED):
    return cross_entropy(to_numpy(model(X)), Y)[counted].mean()


@pytest.mark.parametrize("coding", ["one-hot", "smoothed", "zeros", "ignore_class", "floats"])
def test_the_padding_of_labels_does_not_count_in_any_coding(model, coding):
    losses, one_hot, counted = keras.losses, np.eye(13, dtype="float32")[Y], COUNTED
    loss = losses.CategoricalCrossentropy(from_logits=True)
    labels = {"smoothed": 0.87 * one_hot + 0.01, "zeros": one_hot * (Y != 0)[..., None]}.get(
        coding, one_hot
    )
    logits = to_numpy(model(X))
    each = -(labels * (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))).sum(-1)
    if coding == "ignore_class":
        loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=4)
        labels, counted = Y, COUNTED & (Y != 4)
    elif coding == "floats":
        loss, labels = None, np.where(X == 0, np.nan, Y)[..., None]
    model.compile(loss=loss, metrics=[lambda y, logits: logits[..., 1]])
    assert loss_of(model, X, labels, model(X)) == pytest.approx(each[counted].mean(), rel=1e-5)
    *_, seen = model.compute_metrics(X, labels, model(X)).values()
    assert to_numpy(seen) == pytest.approx(logits[counted, 1].mean(), rel=1e-5)


@pytest.mark.parametrize("kind", ["ends", "tagger", "span"])
def test_the_loss_needs_no_inputs(kind):
    model, x, y = {
        "ends": lambda: (
            language_model(pad_token=2, end_token=2),
            *(x + 2 * (x == 0) for x in (X, Y)),
        ),
        "tagger": lambda: (shaken(ka.TokenClassifier(encoder(), 3)), X, Y % 3),
        "span": lambda: (shaken(ka.SpanExtractor(encoder())), X, np.array([[0, 2]] * 4)),
    }[kind]()
    model.compile()
    expected = loss_of(model, x, y, model(x))
    assert loss_of(model, y=y, y_pred=model(x)) == expected
    state = model.trainable_variables, model.non_trainable_variables
    assert loss_of(model, y=y, y_pred=model.stateless_call(*state, x)[0]) == pytest.approx(expected)
    with pytest.raises(ValueError, match="cannot tell the padding.*Pass the inputs as x"):
        model.compute_loss(y=y, y_pred=model(x) * 1)


def test_without_inputs_one_token_of_padding_on_the_left_is_not_missed(model):
    model.compile()
    x, y = np.array([[0, 7, 8]]), np.array([[7, 8, 2]])
    with pytest.raises(ValueError, match="cannot tell the padding"):
        model.compute_loss(y=y, y_pred=to_numpy(model(x)))


def each_loss(y, logits):
    return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


def plain_mean(y, logits):
    return ops.mean(each_loss(y, logits))


def masked_loss(y, logits):
    mask = ops.cast(ops.not_equal(y, 0), "float32")
    return ops.sum(each_loss(y, logits) * mask) / ops.sum(mask)


class PlainMean(keras.Loss):
    def call(self, y, logits):
        return plain_mean(y, logits)


@pytest.mark.parametrize("loss", [plain_mean, PlainMean()], ids=["function", "class"])
def test_a_scalar_loss_that_counts_padding_is_refused(model, loss):
    model.compile(loss=loss)
    expected = cross_entropy(to_numpy(model(X)), Y)[0].mean()  # This row has no padding.
    assert loss_of(model, X[:1], Y[:1], model(X[:1])) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="reduces over the tokens itself"):
        model.compute_loss(X, Y, model(X))


@pytest.mark.slow
def test_a_scalar_loss_may_mask_by_itself_also_in_compiled_code(model):
    model.compile(loss=masked_loss, jit_compile=BACKEND != "torch")
    found = model.test_on_batch(X, Y, return_dict=True)["loss"]
    assert found == pytest.approx(mean_loss(model), rel=1e-5)
    if BACKEND != "torch":
        model.compile(loss=plain_mean, jit_compile=True)
        assert np.isnan(model.test_on_batch(X, Y, return_dict=True)["loss"])


class OwnStep(ka.LanguageModel):
    """The step of Keras's guide for each backend, with a further term in the loss."""

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + ops.sum(self.output_projection.kernel**2)

    def train_step(self, *arguments):
        if BACKEND == "jax":
            return self.stateless_step(*arguments)
        (x, y), weights = arguments[0], self.trainable_weights
        if BACKEND == "torch":
            self.zero_grad()
            loss = self.compute_loss(y=y, y_pred=(y_pred := self(x, training=True)))
            loss.backward()
            gradients = [weight.value.grad for weight in weights]
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=y, y_pred=(y_pred := self(x, training=True)))
            gradients = tape.gradient(loss, weights)
        self.optimizer.apply(gradients, weights)
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, y_pred]))
        return self.get_metrics_result()

    def stateless_step(self, state, data):
        import jax

        (weights, others, slots, sums), (x, y) = state, data

        def loss_at(weights):
            y_pred = self.stateless_call(weights, others, x, training=True)[0]
            loss, new = self.stateless_compute_loss(weights, others, sums, y=y, y_pred=y_pred)
            return loss, (y_pred, new[2])

        (loss, (y_pred, sums)), gradients = jax.value_and_grad(loss_at, has_aux=True)(weights)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        with keras.StatelessScope(list(zip(self.metrics_variables, sums, strict=True))) as scope:
            self.metrics[0].update_state(loss)
            logs = self.compute_metrics(x, y, y_pred)
        return logs, (
            weights,
            others,
            slots,
            [*map(scope.get_current_value, self.metrics_variables)],
        )


def flat_weights(model):
    return np.concatenate([x.ravel() for x in model.get_weights()])


def trained(make, labels, batch_size, steps=None, **options):
    model = make()
    optimizer = keras.optimizers.SGD(0.1, global_clipnorm=50.0, gradient_accumulation_steps=steps)
    model.compile(optimizer, **options or QUICK)
    logs = model.fit(X, labels, batch_size=batch_size, shuffle=False, verbose=0).history
    return flat_weights(model), {name: x[0] for name, x in logs.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("own step", marks=pytest.mark.every_backend),
        pytest.param("float16", marks=pytest.mark.tensorflow),
        pytest.param("xla", marks=pytest.mark.tensorflow),
        "classifier",
    ],
)
def test_accumulated_batches_give_the_step_and_the_logs_of_one_large_batch(kind):
    make = {
        "own step": lambda: shaken(OwnStep(13, 8, 2, 1)),
        "xla": language_model,
        "classifier": lambda: shaken(ka.Classifier(encoder(), 3)),
        "float16": lambda: language_model(dtype="mixed_float16"),
    }[kind]
    labels = np.array([0, 2, 1, 1]) if kind == "classifier" else Y
    whole, expected = trained(make, labels, 4)
    options = {"jit_compile": True} if kind == "xla" else {}
    is_eager = QUICK["run_eagerly"] and not options  # Or else each shape is compiled.
    pieces, logs = trained(make, labels, 3 if is_eager else 2, steps=2, **options)
    tolerance = 1e-3 if kind == "float16" else 1e-5
    assert np.abs(whole - flat_weights(make())).max() > 0.02
    np.testing.assert_allclose(pieces, whole, atol=tolerance)
    assert logs == pytest.approx(expected, rel=tolerance)


@pytest.mark.slow
def test_accumulation_goes_on_after_a_file_and_one_without_counts_loads(tmp_path):
    model = language_model()
    model.compile(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2), **QUICK)
    model.train_on_batch(X[:2], Y[:2])
    model.save_weights(path := tmp_path / "model.weights.h5")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.train_on_batch(X[2:], Y[2:])
    np.testing.assert_allclose(flat_weights(loaded), trained(language_model, Y, 4)[0], atol=1e-5)

    with h5py.File(path, "a") as file:
        del file["optimizer/vars/accumulated_label_count_0"]
        plain = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
        plain.build(model.trainable_weights)
        assert len(file["optimizer/vars"]) == len(plain.variables)
    loaded.load_weights(path)
    assert to_numpy(loaded.optimizer.iterations) == 0


@pytest.mark.tensorflow
@pytest.mark.torch
def test_large_ids_keep_their_groups_apart():
    model, groups = shaken(ka.SentenceEncoder(encoder())), np.array([0, 0, 1, 1])
    model.compile(**QUICK)
    expected = loss_of(model, X, groups, model(X))
    tensor = ops.convert_to_tensor(groups + 10**8, "int32")
    assert loss_of(model, X, tensor, model(X)) == expected
    for ids in (groups * 2**40, groups + 1e12):
        assert model.evaluate(X, ids, verbose=0)[0] == pytest.approx(expected)
    with pytest.raises(ValueError, match="integer ids of groups"):
        model.compute_loss(X, np.float32(groups + 1e8), model(X))


def test_the_contrastive_loss_is_a_mean_over_the_texts_that_have_a_partner():
    model, groups = shaken(ka.SentenceEncoder(encoder())), np.array([0, 0, 1, 2])
    model.compile(**QUICK)
    expected = loss_of(model, X[:3], groups[:3], model(X[:3]))
    assert model.evaluate(X, groups, batch_size=3, verbose=0)[0] == pytest.approx(expected)


def test_labels_that_a_task_cannot_have_are_refused():
    backbone = encoder()
    classes, tags = ka.Classifier(backbone, 3), ka.TokenClassifier(backbone, 3)
    values, binary = (ka.Classifier(backbone, 4, problem=x) for x in ("regression", "multi_label"))
    for model, labels, message in [
        (classes, [0.9, 0, 1, 2], "not integers"),
        (classes, np.eye(3)[[0, 1, 2, 0]], r"y must have shape \(4,\)"),
        (classes, [1], r"y must have shape \(4,\)"),
        (tags, np.where(Y == 5, np.nan, 1), "not integers"),
        (tags, np.where(Y == 5, -1.5, 1), "not integers"),
        (tags, [[0], [1], [2], [0]], r"y must have shape \(4, 5\)"),
        (values, [1.0, 2, 3, 4], r"y must have shape \(4, 4\)"),
        (binary, [[0], [1], [1], [0]], r"y must have shape \(4, 4\)"),
        (ka.SpanExtractor(backbone), [[0.5, 1]] * 4, "not integers"),
        (ka.SentenceEncoder(backbone), [0.9, 0.1, 0.5, 0.5], "integer ids of groups"),
    ]:
        model.compile()
        with pytest.raises(ValueError, match=message):
            model.compute_loss(X, np.array(labels), model(X))


@pytest.mark.jax
def test_under_xla_a_fraction_of_a_class_gives_nan():
    model = ka.Classifier(encoder(), 3)
    model.compile(jit_compile=True)
    assert np.isnan(model.evaluate(X, np.array([0.9, 0, 1, 2]), verbose=0)[0])
