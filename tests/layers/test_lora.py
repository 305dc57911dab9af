"""LoRA and int8, through training, saving, loading and export."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.support.sublayers import all_layers
from tests.helpers import gradients, sweep, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz")  # Keras lists the layers that it skips.

X = np.random.default_rng(0).normal(size=(3, 5, 8)).astype("float32")
TOKENS = np.array([[3, 4, 5, 6, 7], [8, 9, 10, 0, 0], [1, 5, 0, 0, 0]], "int32")
PAIR = {"encoder_tokens": TOKENS, "decoder_tokens": TOKENS[:, :4]}


def around(apply):
    x = keras.Input((None, 8))
    return keras.Model(x, keras.layers.Dense(3)(apply(x))), X


def language_model():
    return ka.LanguageModel(11, 8, 2, 1, tie_embeddings=True, position=ka.positions.Learned(9))


def seq2seq():
    return ka.Seq2SeqTransformer(
        11,
        11,
        8,
        2,
        layer_count=1,
        share_embeddings=True,
        position=ka.positions.RelativeBuckets(),
        norm=keras.layers.RMSNormalization(),
        feed_forward=ka.FeedForward(8, gated=True),
    )


def recurrent(x):
    heads = ka.MultiHeadedAttention(4, 8, 8, 2, ka.ConcatSoftAttention(3, 3, hidden_size=5))
    return ka.AttentionDecoder(keras.layers.GRUCell(4), heads)(x, x)


def classifier():
    encoder = ka.TokenEncoder(11, 8, 2, 1, token_type_count=2)
    tokens = keras.Input((None,), dtype="int32")
    return keras.Sequential([tokens, encoder, keras.layers.GlobalAveragePooling1D()]), TOKENS


# Each with its inputs, and its number of attention projections.
MODELS = {
    "attention": (lambda: around(ka.MultiHeadAttention(2, 3, score=ka.scores.Additive())), 3),
    "shumai": (lambda: around(lambda x: ka.TransformerMultiheadAttention(8, 2)(x, x, x)), 4),
    "recurrent": (lambda: around(recurrent), 4),
    "classifier": (classifier, 4),
    "language model": (lambda: (language_model(), TOKENS), 4),
    "seq2seq": (lambda: (seq2seq(), PAIR), 12),
}


@pytest.fixture(autouse=True)
def _seed():
    """Rounding errors vary with the weights, so each test gets the same ones in any order."""
    keras.utils.set_random_seed(0)


def randomize(weights):
    for weight in weights:
        weight.assign(to_numpy(weight) + np.random.normal(scale=0.2, size=weight.shape))


def made(name):
    model, inputs = MODELS[name][0]()
    model(inputs)
    randomize(model.weights)
    return model, inputs


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def assert_near(actual, expected, share):
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert np.linalg.norm(actual - expected) <= share * np.linalg.norm(expected)


def layout(weights):
    return sorted((weight.name, weight.dtype, tuple(weight.shape)) for weight in weights)


@sweep("name", ["shumai", "recurrent", "classifier", "seq2seq"], slow=["recurrent", "seq2seq"])
def test_only_the_updates_train_before_and_after_saving(name, tmp_path):
    model, inputs = made(name)
    before = model(inputs)
    ka.enable_lora(model, 2, alpha=3)
    names = [weight.name for weight in model.trainable_weights]
    assert names == ["lora_kernel_a", "lora_kernel_b"] * MODELS[name][1]
    assert_near(model(inputs), before, 1e-6)

    randomize(model.trainable_weights)
    tuned = to_numpy(model(inputs))
    assert np.abs(tuned - to_numpy(before)).max() > 0.01
    again = reloaded(model, tmp_path)
    assert_near(again(inputs), tuned, 1e-5)
    assert layout(again.trainable_weights) == layout(model.trainable_weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shumai", "recurrent", "classifier", "seq2seq"])
def test_int8_is_near_float_and_survives_saving(name, tmp_path):
    model, inputs = made(name)
    before = model(inputs)
    model.quantize("int8")
    tables = keras.layers.Dense, keras.layers.Embedding
    assert {x.quantization_mode for x in all_layers(model) if isinstance(x, tables)} == {"int8"}
    assert_near(model(inputs), before, 0.05)
    again = reloaded(model, tmp_path)
    np.testing.assert_array_equal(to_numpy(again(inputs)), to_numpy(model(inputs)))
    assert layout(again.weights) == layout(model.weights)


@pytest.mark.slow
@sweep("name", ["attention", "language model"], every_backend=["attention"])
@pytest.mark.parametrize("int8_first", [True, False])
def test_both_in_either_order(name, int8_first, tmp_path):
    model, inputs = made(name)
    steps = [lambda: model.quantize("int8"), lambda: ka.enable_lora(model, 2)]
    for step in steps if int8_first else steps[::-1]:
        step()
    assert len(model.trainable_weights) == 2 * MODELS[name][1]
    randomize(model.trainable_weights)
    again = reloaded(model, tmp_path)
    np.testing.assert_array_equal(to_numpy(again(inputs)), to_numpy(model(inputs)))
    assert layout(again.trainable_weights) == layout(model.trainable_weights)


def test_the_update_is_alpha_over_rank_times_a_b():
    layer, plain = ka.MultiHeadAttention(2, 3), ka.MultiHeadAttention(2, 3)
    layer(X), plain(X)
    randomize(layer.weights)
    plain.set_weights(layer.get_weights())
    layer.trainable = False
    ka.enable_lora(layer, 2, alpha=5, projections=["value"])
    randomize(layer.trainable_weights)
    a, b = map(to_numpy, layer.trainable_weights)
    np.testing.assert_array_equal(to_numpy(layer.value_weight), to_numpy(plain.value_weight))
    plain.value_weight = to_numpy(plain.value_weight) + 2.5 * a @ b
    assert_near(layer(X), plain(X), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["language model", "seq2seq"])
def test_gradients_pass_through_int8_heads_whether_tied_or_not(name):
    model, inputs = made(name)
    ka.enable_lora(model, 2)
    randomize(model.trainable_weights)
    mixture = keras.ops.convert_to_tensor(np.random.normal(size=model(inputs).shape), "float32")

    def gradient():
        found = gradients(
            lambda: keras.ops.sum(model(inputs) * mixture), [], model.trainable_weights
        )
        return np.concatenate([x.ravel() for x in found])

    expected = gradient()
    model.quantize("int8")
    assert_near(gradient(), expected, 0.15)


def compiled_with_lora(int8):
    model = ka.LanguageModel(11, 8, 2, 1, seed=0)
    model.build()
    keras.utils.set_random_seed(0)
    randomize(model.weights)
    if int8:
        model.quantize("int8")
    ka.enable_lora(model, 2, alpha=3)
    model.compile(keras.optimizers.Adam(0.01), run_eagerly=keras.backend.backend() != "jax")
    return model


def trained(model, epochs, *callbacks):
    options = {"epochs": epochs, "callbacks": [*callbacks], "shuffle": False, "verbose": 0}
    model.fit(TOKENS[:, :-1], TOKENS[:, 1:], **options)
    return model


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise InterruptedError


@pytest.mark.slow
@pytest.mark.parametrize("int8", [True, False])
def test_a_resumed_run_goes_on_as_if_unbroken_and_moves_only_the_updates(int8, tmp_path):
    def backup():
        return keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))

    model = compiled_with_lora(int8)
    frozen = [*map(to_numpy, model.non_trainable_weights)]
    with pytest.raises(InterruptedError):
        trained(model, 2, backup(), Interrupt())
    model.save_weights(tmp_path / "run.weights.h5")
    from_weights = compiled_with_lora(int8)
    from_weights.optimizer.build(from_weights.trainable_weights)
    from_weights.load_weights(tmp_path / "run.weights.h5")
    resumed = [trained(x, 1) for x in (from_weights, reloaded(model, tmp_path))]
    resumed.append(trained(compiled_with_lora(int8), 2, backup()))

    halfway = [*map(to_numpy, model.trainable_weights)]
    unbroken = [*map(to_numpy, trained(model, 1).trainable_weights)]
    assert all(np.abs(x - y).max() > 1e-4 for x, y in zip(halfway, unbroken, strict=True))
    for other in resumed:
        for found, expected in zip(other.trainable_weights, unbroken, strict=True):
            np.testing.assert_allclose(to_numpy(found), expected, atol=1e-5)
        for found, expected in zip(other.non_trainable_weights, frozen, strict=True):
            np.testing.assert_array_equal(to_numpy(found), expected)


@pytest.mark.parametrize("options", [{"rank": 2, "alpha": 7}, {"rank": 3}, None], ids=str)
def test_weights_bring_their_update_into_a_model_with_any_lora_or_none(options, tmp_path):
    (tuned, inputs), (other, _) = made("attention"), made("attention")
    ka.enable_lora(tuned, 2, alpha=3)
    randomize(tuned.trainable_weights)
    if options:
        ka.enable_lora(other, **options)
    tuned.save_weights(tmp_path / "tuned.weights.json", max_shard_size=3e-7)
    other.load_weights(tmp_path / "tuned.weights.json")
    assert_near(other(inputs), tuned(inputs), 1e-5)
    assert all(to_numpy(x).any() for x in other.weights if x.name == "lora_kernel_a")


def wide_attention(**options):
    x = keras.Input((None, 64))
    return keras.Model(x, ka.MultiHeadAttention(2, 32, **options)(x))


@pytest.mark.parametrize("by_loading", [False, True])
def test_an_update_far_below_one_step_of_int8_is_not_rounded_away(by_loading, tmp_path):
    def kernel(model):
        projection = model.layers[-1].value_projection
        return to_numpy(projection.kernel) / to_numpy(projection.kernel_scale)

    model, merged = wide_attention(), wide_attention()
    model.quantize("int8"), merged.quantize("int8")
    before = kernel(model)
    ka.enable_lora(model, 2, projections=["value"])
    a, b = model.trainable_weights
    b.assign(np.random.normal(scale=2e-4, size=b.shape))
    update, step = to_numpy(a) @ to_numpy(b), np.abs(before).max(axis=0) / 127
    assert np.mean(np.abs(update) < step / 2) > 0.95
    model.save_weights(tmp_path / "tuned.weights.h5")
    merged.load_weights(tmp_path / "tuned.weights.h5")

    change = kernel(merged if by_loading else ka.merge_lora(model)) - before
    assert np.sum(change * update) / np.sum(update**2) == pytest.approx(1, abs=0.15)
    assert (np.abs(change - update) < 1.02 * step).all()


def test_mixed_precision_rounds_no_weight_that_is_merged():
    model = wide_attention(dtype="mixed_bfloat16")
    ka.enable_lora(model, 2, projections=["value"])
    randomize(model.trainable_weights)
    a, b = map(to_numpy, model.trainable_weights)
    weight = model.layers[-1].value_weight
    expected = to_numpy(weight) + a @ b
    ka.merge_lora(model)
    np.testing.assert_allclose(to_numpy(weight), expected, atol=1e-6)


def test_int4_keeps_its_update_in_a_file_and_refuses_to_merge_it(tmp_path):
    model, inputs = made("attention")
    model.quantize("int4")
    ka.enable_lora(model, 2)
    randomize(model.trainable_weights)
    with pytest.raises(ValueError, match="cannot be added into int4"):
        ka.merge_lora(model)
    assert len(model.trainable_weights) == 6
    assert_near(reloaded(model, tmp_path)(inputs), model(inputs), 1e-6)


@pytest.mark.slow
def test_predict_and_generate_see_the_update_and_weights_load_merged(tmp_path):
    model, _ = made("language model")
    options = {"max_new_tokens": 3, "jit_compile": False}
    model.predict(TOKENS, verbose=0), model.generate(TOKENS, **options)
    ka.enable_lora(model, 2)
    randomize(model.trainable_weights)
    model.save_weights(tmp_path / "tuned.weights.h5")
    merged = language_model()
    merged.build()
    merged.load_weights(tmp_path / "tuned.weights.h5")
    assert_near(model.predict(TOKENS, verbose=0), merged(TOKENS), 1e-5)
    scores = (x.generate(TOKENS, **options).scores for x in (model, merged))
    assert_near(*scores, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_merging_keeps_the_outputs_and_gives_back_a_plain_model(int8, tmp_path):
    model, inputs = made("seq2seq")
    if int8:
        model.quantize("int8")
    plain, trainable, before = layout(model.weights), layout(model.trainable_weights), model(inputs)
    ka.enable_lora(model, 2, alpha=3, projections=["value", "feed_forward"])
    assert len(model.trainable_weights) == 2 * (3 + 2 * 3)  # Three attentions, two gated layers.
    randomize(model.trainable_weights)
    adapted = model.predict(inputs, verbose=0)
    assert np.abs(adapted - to_numpy(before)).max() > 0.1

    assert ka.merge_lora(model) is model
    for merged in (model, reloaded(model, tmp_path)):
        assert (layout(merged.weights), layout(merged.trainable_weights)) == (plain, trainable)
        assert_near(merged.predict(inputs, verbose=0), adapted, 0.05 if int8 else 1e-5)
    with pytest.raises(ValueError, match="must have LoRA"):
        ka.merge_lora(model)
    ka.enable_lora(model, 1, projections=["gate"])
    assert [x.path.split("/")[-2] for x in model.trainable_weights] == ["gate_projection"] * 4


@pytest.mark.tensorflow
@pytest.mark.slow
def test_an_export_has_both(tmp_path):
    import tensorflow as tf

    model, _ = made("language model")
    model.quantize("int8")
    ka.enable_lora(model, 2)
    randomize(model.trainable_weights)
    served = tf.saved_model.load(ka.export_saved_model(model, tmp_path, max_new_tokens=3))
    request = {"tokens": tf.constant(TOKENS), "lengths": tf.constant([5, 3, 2])}
    logits = served.signatures["serving_default"](**request)["logits"].numpy()
    assert_near(logits[TOKENS > 0], to_numpy(model(TOKENS))[TOKENS > 0], 1e-5)
    expected = model.generate(TOKENS, max_new_tokens=3, jit_compile=True)
    np.testing.assert_array_equal(served.signatures["generate"](**request)["tokens"], expected[0])


@pytest.mark.tensorflow
@pytest.mark.slow
def test_keras_export_of_a_layer_with_both(tmp_path):
    import tensorflow as tf

    model, inputs = made("attention")
    ka.enable_lora(model, 2)
    randomize(model.trainable_weights)
    model.quantize("int8")
    model.export(tmp_path, verbose=False)
    served = tf.saved_model.load(tmp_path)
    assert_near(served.serve(inputs), model(inputs), 1e-5)


def test_mistakes_are_named_and_change_nothing():
    model = language_model()
    with pytest.raises(ValueError, match="must be built"):
        ka.enable_lora(ka.TransformerEncoder(8, 2, 1), 2)
    for options in {"rank": 0}, {"alpha": -1}, {"projections": "query"}, {"projections": []}:
        with pytest.raises(ValueError, match=next(iter(options))):
            ka.enable_lora(model, **{"rank": 2, **options})
    with pytest.raises(ValueError, match="has none"):
        ka.enable_lora(model.decoder.blocks[0].feed_forward, 2)
    assert not model.non_trainable_weights
    ka.enable_lora(model, 2)
    with pytest.raises(ValueError, match="already"):
        ka.enable_lora(model, 2)
    assert len(model.trainable_weights) == 8


def test_float8_is_refused_before_anything_is_frozen():
    model, _ = around(ka.MultiHeadAttention(2, 3))
    model.quantize("float8")
    count = len(model.trainable_weights)
    with pytest.raises(ValueError, match="quantization must .* Received 'float8'"):
        ka.enable_lora(model, 2)
    assert len(model.trainable_weights) == count > 0
