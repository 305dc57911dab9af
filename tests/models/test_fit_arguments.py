"""The arguments of `compile` and `fit`, and the callbacks, work or are refused by name."""

import inspect

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy
from tests.models.tiny import language_model
from tests.references.compare import assert_close
from tests.references.models import cross_entropy

TEXT = np.array([[3, 4, 5, 6, 7, 2], [5, 2, 0, 0, 0, 0], [9, 8, 7, 2, 0, 0], [4, 4, 2, 0, 0, 0]])
X, Y = TEXT[:, :-1], TEXT[:, 1:]
EAGER = {"run_eagerly": keras.backend.backend() != "jax"}  # Whichever is quicker.


def mean_loss(model, rows=slice(None), counted=Y != 0, labels=Y, inputs=X):
    return cross_entropy(to_numpy(model(inputs)), labels)[rows][counted[rows]].mean()


def logits_loss(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def step_of(optimizer, batch_size, **options):
    model = language_model()
    before = model.get_weights()
    model.compile(optimizer, **EAGER, **options)
    model.fit(X, Y, batch_size=batch_size, shuffle=False, verbose=0)
    return np.concatenate(
        [(a - b).ravel() for a, b in zip(model.get_weights(), before, strict=True)]
    )


@pytest.mark.slow
def test_the_arguments_that_cut_up_the_data_leave_the_loss_per_token():
    model = language_model()
    model.compile(keras.optimizers.SGD(0.0), loss_weights=3.0, steps_per_execution=2, **EAGER)
    options = {"batch_size": 1, "verbose": 0}
    history = model.fit(X, Y, validation_split=0.5, validation_batch_size=1, **options).history
    assert history["loss"] == pytest.approx([3 * mean_loss(model, slice(2))])
    assert history["val_loss"] == pytest.approx([3 * mean_loss(model, slice(2, 4))])

    steps = {"steps_per_epoch": 2, "validation_steps": 2, "validation_freq": 2, "shuffle": False}
    history = model.fit(
        X, Y, validation_data=(X[::-1], Y[::-1]), initial_epoch=1, epochs=2, **steps, **options
    ).history
    assert history["loss"] == pytest.approx([3 * mean_loss(model, slice(2))])
    assert history["val_loss"] == pytest.approx([3 * mean_loss(model, slice(2, 4))])


@pytest.mark.parametrize("scale", [True, False])
def test_auto_scale_loss_is_followed(scale):
    model = ka.LanguageModel(13, 8, 2, 1, dtype="mixed_float16")
    model.compile("sgd", auto_scale_loss=scale)
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == scale


def test_a_summed_loss_accumulates_as_in_keras():
    summed = {"loss": logits_loss(reduction="sum"), "loss_weights": 2 / (Y != 0).sum()}
    found = step_of(keras.optimizers.SGD(1.0, gradient_accumulation_steps=2), 2, **summed)
    assert_close(found, step_of(keras.optimizers.SGD(1.0), 4))


@pytest.mark.parametrize("method", ["fit", "train_on_batch"])
def test_class_weight_is_refused_with_what_to_do(method):
    model = language_model()
    model.compile()
    with pytest.raises(ValueError, match="class_weight.*sample_weight"):
        getattr(model, method)(X, Y, class_weight={2: 5.0})


@pytest.mark.tensorflow
def test_class_weight_weighs_the_tokens_of_a_dataset_with_a_class_axis():
    import tensorflow as tf

    model = language_model()
    model.compile(keras.optimizers.SGD(0.0), **EAGER)
    weights = dict.fromkeys(range(13), 1.0) | {2: 5.0}
    data = tf.data.Dataset.from_tensors((X, Y[..., None]))
    losses = cross_entropy(to_numpy(model(X)), Y) * np.where(Y == 2, 5, 1)
    history = model.fit(data, class_weight=weights, shuffle=False, verbose=0).history
    assert history["loss"] == pytest.approx([losses[Y != 0].mean()])


@pytest.mark.parametrize("one_hot", [False, True])
def test_token_accuracy_can_be_named_beside_a_users_loss(one_hot, tmp_path):
    model = language_model()
    best = to_numpy(model(X)).argmax(-1)
    labels = np.where(np.arange(5) % 2, np.maximum(best, 1), Y + 1)
    loss = keras.losses.CategoricalCrossentropy(from_logits=True) if one_hot else logits_loss()
    model.compile("sgd", loss, metrics=["token_accuracy"], **EAGER)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    logs = loaded.evaluate(
        X, np.eye(13)[labels] if one_hot else labels, verbose=0, return_dict=True
    )
    assert 0 < logs["token_accuracy"] == pytest.approx((best == labels)[X != 0].mean())


def test_a_subclass_that_adds_to_the_loss_reports_the_sum():
    class Penalized(ka.LanguageModel):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + 10

    model = Penalized(13, 8, 2, 1)
    model.compile(**EAGER)
    assert model.evaluate(X, Y, batch_size=3, verbose=0)[0] == pytest.approx(mean_loss(model) + 10)


@pytest.mark.parametrize("end_token", [2, (11, 2)])
@pytest.mark.parametrize("with_mask", [False, True])
def test_if_padding_is_the_end_token_the_first_one_is_a_label(end_token, with_mask):
    model = language_model(pad_token=2, end_token=end_token)
    text = np.array([[3, 4, 5, 2, 2, 2], [6, 7, 8, 9, 4, 2], [2, 2, 7, 8, 2, 2]])
    labels = text[:, 1:].copy()
    labels[1, 0] = 2  # As padding, in the middle of a text, it leaves out a prompt's label.
    counted = np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1], [0, 0, 1, 1, 0]], bool)
    inputs = {"tokens": text[:, :-1]}
    if with_mask:  # As a tokenizer's is, it is True at the end token too.
        inputs["padding_mask"] = np.array([[1, 1, 1, 1, 0], [1] * 5, [0, 0, 1, 1, 1]], bool)
    model.compile(**EAGER)
    expected = mean_loss(model, counted=counted, labels=labels, inputs=inputs)
    assert model.evaluate(inputs, labels, verbose=0)[0] == pytest.approx(expected)


def test_the_callbacks_of_keras_follow_a_fit(tmp_path):
    callbacks, seen = keras.callbacks, []
    chosen = [
        callbacks.BackupAndRestore(tmp_path / "backup"),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.EarlyStopping(
            "val_token_accuracy", mode="max", min_delta=2, restore_best_weights=True
        ),
        callbacks.History(),
        callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs["val_loss"])),
        callbacks.LearningRateScheduler(lambda _, rate: rate),
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras", "val_loss"),
        callbacks.ProgbarLogger(),
        callbacks.ReduceLROnPlateau(min_delta=100, patience=1),
        callbacks.SwapEMAWeights(swap_on_epoch=True),
        callbacks.TerminateOnNaN(),
    ]

    model = language_model()
    model.compile(keras.optimizers.SGD(0.1, use_ema=True), **EAGER)
    model.fit(X, Y, validation_data=(X, Y), epochs=5, callbacks=chosen, verbose=0)
    assert len(seen) == 2 == len((tmp_path / "log.csv").read_text().splitlines()) - 1
    assert float(to_numpy(model.optimizer.learning_rate)) == pytest.approx(0.01)
    assert seen[0] == pytest.approx(mean_loss(keras.saving.load_model(tmp_path / "1.keras")))


@pytest.mark.parametrize("kind", [ka.LanguageModel, ka.TokenEncoder, ka.Seq2SeqTransformer])
def test_a_models_signature_has_the_options_of_its_stack(kind):
    stack = inspect.signature(ka.TransformerEncoder.__init__).parameters
    own = inspect.signature(kind.__init__).parameters
    for name, parameter in stack.items():
        # A model scales its own embeddings, with `scale_embeddings`.
        if parameter.kind == parameter.KEYWORD_ONLY and name not in (
            "cross_attention",
            "input_scale",
        ):
            assert own[name].default == parameter.default


def test_the_summary_shows_the_real_shapes():
    model, lines = ka.Seq2SeqTransformer(13, 11, 8, 2, 1), []
    model.build()
    model.summary(line_length=120, print_fn=lambda text, **_: lines.extend(text.splitlines()))
    rows = [line for line in lines if "(None" in line]
    assert ["(None, None, 8) " in row for row in rows] == [True] * 4 + [False]
    assert "(None, None, 11) " in rows[4]


@keras.saving.register_keras_serializable(package="tests")
class Regressor(ka.TokenEncoder):
    """One number for each row, and a `compile` with other arguments than Keras's."""

    def call(self, inputs, training=None):
        return super().call(inputs, training)[:, 0, 0]

    def compile(self, rate):
        super().compile(keras.optimizers.SGD(rate), "mse", **EAGER)


def test_a_subclass_with_a_label_for_each_row_trains_as_in_keras(tmp_path):
    model, labels = Regressor(13, 8, 2, 1, pad_token=None), np.array([0, 1, 1, 0])
    errors = (to_numpy(model(X)) - labels) ** 2
    model.compile(0.0)
    logs = model.fit(X, labels, batch_size=1, class_weight={0: 3.0, 1: 1.0}, verbose=0).history
    assert logs["loss"] == pytest.approx([(errors * [3, 1, 1, 3]).mean()])
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="compile"):
        assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), model(X))


@pytest.mark.jax
@pytest.mark.torch
@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_ids_that_keras_would_cut_down_for_a_batch_are_refused(method):
    model = language_model()
    model.compile()
    with pytest.raises(ValueError, match="document_ids must fit in 32 bits"):
        getattr(model, method)({"tokens": X, "document_ids": X * 2**32})
