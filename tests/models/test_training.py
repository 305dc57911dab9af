"""`compile`, `fit`, `evaluate` and `predict`: padding counts in neither loss nor metrics."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy
from tests.layers.variants import MEMORY_REAL, REAL, VARIANTS, B, D, H, N
from tests.references.compare import assert_close, each_document, normal, randomize, weights_of
from tests.references.models import Model, cross_entropy

V = 4  # Few tokens, so that a random model gets some labels right and some wrong.
RANDOM = np.random.default_rng(0)
WORDS, NEXT_WORDS = RANDOM.integers(1, V, (2, *REAL.shape)).astype("int32")
ENCODER_TOKENS = (RANDOM.integers(1, V, MEMORY_REAL.shape) * MEMORY_REAL).astype("int32")
STACK = VARIANTS["sinusoidal"].reference


def language_model(**options):
    model = ka.LanguageModel(V, D, N, 1, head_size=H, **options)
    model.build()
    return randomize(model)


def language_logits(w):
    reference = Model(decoder=STACK(causal=True))
    return each_document(lambda row, at: reference.language_model(w, WORDS[row, at]), V, REAL)


def assert_scores(logs, logits, labels, counted, weights=1.0):
    """The logs hold the loss and the accuracy over the `counted` labels alone."""
    losses = cross_entropy(logits, np.where(counted, labels, 0)) * weights
    assert logs["loss"] == pytest.approx(losses[counted].mean(), rel=1e-5)
    if np.isscalar(weights):
        accuracy = (logits.argmax(-1) == labels)[counted].mean()
        assert 0 < accuracy < 1
        assert logs["token_accuracy"] == pytest.approx(accuracy)


@pytest.mark.every_backend
def test_language_model_trains_on_the_labels_that_are_not_padding():
    model = language_model()
    counted = REAL & (np.arange(REAL.shape[1]) != 6)  # A real token may have no label.
    tokens, labels, w = WORDS * REAL, NEXT_WORDS * counted, weights_of(model)
    logits = language_logits(w)
    model.compile(keras.optimizers.SGD(1.0), jit_compile=keras.backend.backend() != "torch")
    assert_close(model.predict(tokens, verbose=0)[REAL], logits[REAL])
    assert_scores(
        model.evaluate(tokens, labels, verbose=0, return_dict=True), logits, labels, counted
    )

    history = model.fit(tokens, labels, verbose=0).history
    assert_scores({name: values[0] for name, values in history.items()}, logits, labels, counted)

    # The step was the gradient, so along it the reference loss falls by its squared length.
    step = keras.tree.map_structure(np.subtract, weights_of(model), w)

    def loss_at(distance):
        moved = keras.tree.map_structure(lambda x, dx: x + distance * dx, w, step)
        return cross_entropy(language_logits(moved), labels)[counted].mean()

    squared_length = sum((x**2).sum() for x in keras.tree.flatten(step))
    assert squared_length > 0.01
    assert (loss_at(-1e-6) - loss_at(1e-6)) / 2e-6 == pytest.approx(squared_length, rel=1e-4)


def test_seq2seq_scores_the_labels_that_are_not_padding():
    model = ka.Seq2SeqTransformer(V, V, D, N, 1, head_size=H)
    model.build()
    w, reference = weights_of(randomize(model)), Model(STACK(), STACK(causal=True, cross=True))
    real = np.sort(REAL, axis=1)[:, ::-1]

    def alone(row, columns):
        return reference.seq2seq(w, ENCODER_TOKENS[row, MEMORY_REAL[row]], WORDS[row, columns])

    inputs = {"encoder_tokens": ENCODER_TOKENS, "decoder_tokens": WORDS * real}
    model.compile(run_eagerly=True)
    logs = model.evaluate(inputs, NEXT_WORDS * real, verbose=0, return_dict=True)
    assert_scores(logs, each_document(alone, V, real), NEXT_WORDS, real)


def evaluate(model, *data, compile_options=None, **options):
    model.compile(run_eagerly=True, **compile_options or {})
    return model.evaluate(*data, verbose=0, return_dict=True, **options)


def test_the_label_of_a_padded_token_does_not_count():
    """Shifting a left-padded row gives its last padded token the first real one as label."""
    model = language_model()
    logs = evaluate(model, WORDS * REAL, NEXT_WORDS)
    assert_scores(logs, language_logits(weights_of(model)), NEXT_WORDS, REAL)


def test_without_a_pad_token_the_padding_mask_decides_and_label_zero_counts():
    model, labels = language_model(pad_token=None), NEXT_WORDS - 1
    logs = evaluate(model, {"tokens": WORDS, "padding_mask": REAL}, labels)
    assert_scores(logs, language_logits(weights_of(model)), labels, REAL)


def test_scores_do_not_depend_on_how_rows_are_batched():
    model = language_model()
    logs = evaluate(model, WORDS * REAL, NEXT_WORDS * REAL, batch_size=1)
    assert_scores(logs, language_logits(weights_of(model)), NEXT_WORDS, REAL)


def test_a_users_own_loss_and_metrics_ignore_padding_too():
    model = language_model()
    own = {
        "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "metrics": [
            keras.metrics.SparseCategoricalAccuracy("token_accuracy"),
            keras.metrics.IoU(V, [2], name="iou", sparse_y_pred=False),  # It reads no Keras mask.
        ],
    }
    logs = evaluate(model, WORDS * REAL, NEXT_WORDS * REAL, compile_options=own)
    logits = language_logits(weights_of(model))
    assert_scores(logs, logits, NEXT_WORDS, REAL)
    is_guess, is_label = logits.argmax(-1)[REAL] == 2, NEXT_WORDS[REAL] == 2
    assert (
        0 < logs["iou"] == pytest.approx((is_guess & is_label).sum() / (is_guess | is_label).sum())
    )
    assert to_numpy(own["metrics"][1].total_cm).sum() == REAL.sum()


@pytest.mark.parametrize("shape", [(B,), REAL.shape], ids=["per row", "per token"])
def test_sample_weights_multiply_the_losses(shape):
    model, weights = language_model(), np.abs(normal(*shape))
    logs = evaluate(model, WORDS * REAL, NEXT_WORDS * REAL, sample_weight=weights)
    logits = language_logits(weights_of(model))
    assert_scores(logs, logits, NEXT_WORDS, REAL, weights.reshape(B, -1))


def test_a_batch_of_nothing_but_padding_moves_no_weight():
    model = language_model()
    before = [to_numpy(variable) for variable in model.trainable_weights]
    model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    assert model.train_on_batch(WORDS * 0, WORDS * 0, return_dict=True)["loss"] == 0
    for variable, old in zip(model.trainable_weights, before, strict=True):
        assert_close(variable, old, 0)


def test_a_reloaded_model_goes_on_training_where_it_stopped(tmp_path):
    model, data = language_model(), (WORDS * REAL, NEXT_WORDS * REAL)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), run_eagerly=True)
    model.train_on_batch(*data)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    logits = language_logits(weights_of(model))
    assert_scores(loaded.train_on_batch(*data, return_dict=True), logits, NEXT_WORDS, REAL)
    model.train_on_batch(*data)
    for found, expected in zip(loaded.weights, model.weights, strict=True):
        assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_batches_of_different_lengths_weigh_each_token_alike():
    import tensorflow as tf

    model = language_model()
    rows = [tf.ragged.boolean_mask(x, REAL) for x in (WORDS, NEXT_WORDS)]
    model.compile(weighted_metrics=["accuracy"])
    batches = tf.data.Dataset.from_tensor_slices(tuple(rows)).batch(2)
    logs = model.evaluate(batches, verbose=0, return_dict=True)
    assert logs["accuracy"] == logs["token_accuracy"]
    assert_scores(logs, language_logits(weights_of(model)), NEXT_WORDS, REAL)


def test_a_regularizer_adds_to_the_loss():
    template = ka.FeedForward(D, weight_regularizer=keras.regularizers.L2(0.1))
    model = language_model(feed_forward=template)
    w = weights_of(model)
    kernels = [part["kernel"] for part in w["decoder"]["blocks"][0]["feed_forward"].values()]
    expected = cross_entropy(language_logits(w), NEXT_WORDS)[REAL].mean()
    expected += 0.1 * sum((kernel**2).sum() for kernel in kernels)
    logs = evaluate(model, WORDS * REAL, NEXT_WORDS, batch_size=2)
    assert logs["loss"] == pytest.approx(expected, rel=1e-5)


def test_one_hot_labels_and_a_summed_loss():
    model = language_model()
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, reduction="sum")
    logs = evaluate(model, WORDS * REAL, np.eye(V)[NEXT_WORDS], compile_options={"loss": loss})
    expected = cross_entropy(language_logits(weights_of(model)), NEXT_WORDS)[REAL].sum()
    assert logs["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_token_encoders_loss_ignores_padding():
    model = ka.TokenEncoder(V, D, N, 1, head_size=H)
    model.build()
    w, reference = weights_of(randomize(model)), Model(encoder=STACK())
    states = each_document(lambda row, at: reference.token_encoder(w, WORDS[row, at]), D, REAL)
    target = np.where(REAL[..., None], normal(*states.shape), np.nan)
    logs = evaluate(model, WORDS * REAL, target, compile_options={"loss": "mse"})
    assert logs["loss"] == pytest.approx(((states - target)[REAL] ** 2).mean(), rel=1e-5)


@pytest.mark.jax  # test_counting.py has float16 on TensorFlow.
@pytest.mark.torch
def test_an_unbuilt_model_with_dropout_learns_to_count_in_mixed_precision():
    keras.utils.set_random_seed(0)
    model = ka.LanguageModel(V, 16, 2, 1, dropout=0.1, dtype="mixed_float16")
    model.compile(keras.optimizers.Adam(0.02))
    history = model.fit(WORDS * REAL, (WORDS % (V - 1) + 1) * REAL, epochs=40, verbose=0).history
    assert history["token_accuracy"][0] < 0.7 < 0.9 < max(history["token_accuracy"])
