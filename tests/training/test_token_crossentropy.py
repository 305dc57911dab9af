"""The default loss, whole and in chunks, against NumPy and against Keras's loss on the logits."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.models.next_token import NextTokenModel
from keras_attention.training import chunked_loss
from tests.helpers import sweep, to_numpy
from tests.models.tiny import language_model, translator
from tests.references.basics import softmax
from tests.references.compare import assert_close, normal

TEXT = np.array([[3, 4, 5, 6, 1, 2], [5, 2, 0, 0, 0, 0], [0, 0, 0, 1, 3, 2], [0, 0, 0, 0, 0, 0]])
X, Y = TEXT[:, :-1], np.where(TEXT[:, 1:] == 4, -100, TEXT[:, 1:])
COUNTED = (X != 0) & (Y > 0)
WEIGHTS = np.abs(normal(*X.shape))
QUICK = {"run_eagerly": keras.backend.backend() != "jax"}


@pytest.fixture(autouse=True)
def _chunks_of_three_tokens(monkeypatch):
    monkeypatch.setattr(chunked_loss, "CPU_CHUNK", (1, 3, 3))


@pytest.fixture
def logits_made(monkeypatch):
    """Whether a step computes logits. Before it, JAX and torch trace the model for its shapes."""
    made, logits = [], NextTokenModel._logits

    def in_a_step(step):
        def watched(*arguments):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(NextTokenModel, "_logits", lambda *x: made.append(1) or logits(*x))
                return step(*arguments)

        return watched

    monkeypatch.setattr(NextTokenModel, "_step", in_a_step(NextTokenModel._step))
    return made


def expected_loss(logits, smoothing):
    size = logits.shape[-1]
    targets = (1 - smoothing) * np.eye(size)[np.maximum(Y, 0)] + smoothing / size
    return -(targets * np.log(softmax(logits.astype("float64")))).sum(-1)


@pytest.mark.every_backend
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_loss_of_logits_leaves_out_negative_labels(smoothing):
    logits = 3 * normal(*Y.shape, 7)
    found = ka.losses.TokenCrossentropy(smoothing)(Y, logits)
    assert_close(found, np.array(expected_loss(logits, smoothing)[Y >= 0].mean()))


CASES = {
    "plain": {},
    "tied and scaled": {"options": {"tie_embeddings": True, "logit_scale": 0.5}},
    "smoothed and weighted": {"smoothing": 0.2, "weights": WEIGHTS},
    "weighted rows, summed": {"weights": WEIGHTS[:, 0], "reduction": "sum"},
    "mean over the weights": {"weights": WEIGHTS, "reduction": "mean_with_sample_weight"},
    "recomputed": {"options": {"recompute": True}},
    "frozen head": {"lora": True},
    "seq2seq": {"make": translator},
    "xla": {"smoothing": 0.2, "compile": {"jit_compile": True}},
    "graph": {"options": {"tie_embeddings": True}, "compile": {}},
}


def trained(case, is_chunked):
    """The logs of a step, and the weights after it."""
    keras.utils.set_random_seed(0)
    model = case.get("make", language_model)(**case.get("options", {}))
    if case.get("lora"):
        ka.enable_lora(model, 2)
    x = {"encoder_tokens": TEXT[::-1], "decoder_tokens": X} if "make" in case else X
    smoothing, y = case.get("smoothing", 0.0), Y
    reduction = {"reduction": case.get("reduction", "sum_over_batch_size")}
    loss = ka.losses.TokenCrossentropy(smoothing, **reduction)
    if not is_chunked:
        loss = keras.losses.CategoricalCrossentropy(True, smoothing, **reduction)
        y = np.eye(model(x).shape[-1], dtype="float32")[np.maximum(Y, 0)]
    metrics = {"metrics": ["token_accuracy"], "weighted_metrics": ["token_accuracy"]}
    options = case.get("compile", QUICK) if is_chunked else QUICK
    model.compile(keras.optimizers.SGD(0.5), loss, **metrics, **options)
    logs = model.train_on_batch(x, y, case.get("weights"), return_dict=True)
    return logs, model.get_weights()


@sweep(
    "name",
    CASES,
    every_backend=["tied and scaled", "smoothed and weighted"],
    tensorflow=["xla", "graph"],
    slow=["xla", "graph"],
)
def test_a_step_in_chunks_is_the_step_of_keras_loss(name, logits_made):
    logs, weights = trained(CASES[name], is_chunked=True)
    assert not logits_made
    expected_logs, expected_weights = trained(CASES[name], is_chunked=False)
    assert logits_made
    assert logs == pytest.approx(expected_logs, rel=1e-5)
    for actual, expected in zip(weights, expected_weights, strict=True):
        assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("mixed_bfloat16", 1e-2)])
def test_evaluate_gives_the_loss_and_accuracy_of_the_logits(dtype, tolerance, logits_made):
    model = language_model(dtype=dtype)
    model.compile(**QUICK)
    found = model.evaluate(X, Y, batch_size=3, verbose=0)
    assert not logits_made
    logits = to_numpy(model(X))
    expected = [x[COUNTED].mean() for x in (expected_loss(logits, 0), logits.argmax(-1) == Y)]
    assert found == pytest.approx(expected, rel=tolerance)


def test_a_label_far_below_the_likeliest_has_a_finite_loss():
    model = language_model(logit_scale=300.0)
    model.compile(**QUICK)
    logits = to_numpy(model(X)).astype("float64")
    own = np.take_along_axis(logits, np.maximum(Y, 0)[..., None], -1)[..., 0]
    expected = (np.logaddexp.reduce(logits, axis=-1) - own)[COUNTED].mean()
    assert expected > 200
    assert model.test_on_batch(X, Y)[0] == pytest.approx(expected, rel=1e-5)


def test_a_batch_without_labels_changes_no_weight():
    model = language_model()
    model.compile("sgd", **QUICK)
    before = model.get_weights()
    assert model.train_on_batch(X, np.full_like(Y, -100))[0] == 0
    assert all(map(np.array_equal, model.get_weights(), before))


def test_another_metric_gets_the_logits():
    model = language_model()
    model.compile(metrics=[keras.metrics.SparseTopKCategoricalAccuracy(3)], **QUICK)
    logits = to_numpy(model(X))
    is_among = (np.argsort(-logits)[..., :3] == Y[..., None]).any(-1)
    expected = [x[COUNTED].mean() for x in (expected_loss(logits, 0), is_among)]
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_step_for_a_gpu_at_unknown_shapes_is_the_step_of_keras_loss(jit_compile):
    import tensorflow as tf

    model = language_model()
    model.compile(keras.optimizers.SGD(0.5))
    specs = [(tf.TensorSpec((None, None), tf.int64),) * 2]
    step = tf.function(
        lambda x: model.train_step(x), specs, autograph=False, jit_compile=jit_compile
    )
    with ka.tuned_for("gpu"):
        step((X, Y))
    for actual, expected in zip(model.get_weights(), trained({}, False)[1], strict=True):
        assert_close(actual, expected, 2e-5)
