"""Models take what their stacks take, and embeddings: in a call, in training, and to generate."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.generation import driver
from keras_attention.models.embedding import tokens_of
from tests.helpers import gradients, sweep, to_numpy
from tests.models.tiny import language_model, shaken, translator
from tests.references.basics import softmax
from tests.references.compare import assert_close, normal

TOKENS = np.array([[3, 4, 5, 6, 7], [0, 0, 8, 9, 3], [12, 0, 0, 0, 0]], "int32")
REAL, C = TOKENS != 0, normal(3, 2)
TIMES = np.cumsum(np.abs(normal(3, 14)), axis=1)


def conditioned(make=language_model, **options):
    return make(norm=ka.AdaptiveNorm(), condition_size=2, **options)


def embedded(table, tokens):
    return np.where((tokens != 0)[..., None], to_numpy(table(tokens)), np.nan).astype("float32")


def test_a_model_hands_its_stack_what_that_takes():
    model = conditioned(position=ka.positions.Rotary())
    extras = {"coordinates": TIMES[:, :5], "prefix_lengths": np.array([3, 2, 1]), "condition": C}
    states = model.decoder(model.embedding(TOKENS), mask=REAL, **extras)
    expected = to_numpy(model.output_projection(states))
    assert_close(to_numpy(model({"tokens": TOKENS, **extras}))[REAL], expected[REAL])
    found, _ = model.extend(TOKENS, model.new_cache(3, 5), **extras)
    assert_close(to_numpy(found)[REAL], expected[REAL])


@pytest.mark.parametrize("name", ["language", "encoder", "classifier"])
def test_embeddings_give_what_their_tokens_give(name):
    encoder = shaken(ka.TokenEncoder(13, 8, 2, 1, token_type_count=2))
    model = {"language": language_model(), "encoder": encoder}.get(name) or ka.Classifier(
        encoder, 3
    )
    vectors = embedded(getattr(model, "backbone", model).embedding, TOKENS)
    found = to_numpy(model({"embeddings": vectors, "padding_mask": REAL}))
    rows = REAL if found.ndim == 3 else ...
    assert_close(found[rows], to_numpy(model(TOKENS))[rows])


def test_both_sides_of_a_translator_take_embeddings():
    model, answer = conditioned(translator), np.array([[1, 3, 0]] * 3)
    expected = model({"encoder_tokens": TOKENS, "decoder_tokens": answer, "condition": C})
    inputs = {"encoder_padding_mask": REAL, "decoder_padding_mask": answer != 0, "condition": C}
    inputs["encoder_embeddings"] = embedded(model.encoder_embedding, TOKENS)
    inputs["decoder_embeddings"] = embedded(model.decoder_embedding, answer)
    assert_close(model(inputs)[:, :2], expected[:, :2])


def test_the_keras_mask_of_embeddings_flows_through_a_functional_model():
    backbone, tokens = shaken(ka.TokenEncoder(13, 8, 2, 1)), keras.Input((None,), dtype="int32")
    states = backbone({"embeddings": keras.layers.Embedding(13, 8, mask_zero=True)(tokens)})
    model = keras.Model(tokens, keras.layers.GlobalAveragePooling1D()(states))
    assert_close(model(TOKENS)[1:2], model(TOKENS[1:2, 2:]))


def test_a_soft_prompt_in_a_functional_model_is_saved_with_one_table(tmp_path):
    frozen, tokens = language_model(), keras.Input((None,), dtype="int32")
    vectors = [keras.layers.Embedding(13, 8)(tokens[:, :1]), frozen.embed(tokens)]
    model = keras.Model(tokens, frozen({"embeddings": keras.layers.Concatenate(1)(vectors)}))
    assert_close(model(TOKENS)[2, :2], model(TOKENS[:, :1])[2])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.weights) == len(model.weights)
    assert_close(loaded(TOKENS), model(TOKENS))


@sweep("dtype", ["float32", "mixed_bfloat16"], every_backend=["float32"])
def test_only_a_tokens_own_vector_counts_as_that_token(dtype):
    table = shaken(ka.LanguageModel(13, 32, 2, 1, dtype=dtype)).embedding
    vectors = to_numpy(table.embeddings)[TOKENS]
    np.testing.assert_array_equal(to_numpy(tokens_of(table, vectors)), TOKENS)
    vectors[..., 20] += 1
    others = to_numpy(tokens_of(table, vectors))
    assert others.max() < -1 and len(np.unique(others)) == len(np.unique(TOKENS))


def test_images_and_sound_take_a_condition():
    options = {"norm": ka.AdaptiveNorm(), "condition_size": 2}
    images = {"images": normal(3, 2, 2, 3)}
    sound = {"features": normal(3, 6, 4), "decoder_tokens": TOKENS[:, :1] + 1}
    for model, inputs in [
        (ka.Classifier(ka.ImageEncoder(2, 2, 8, 2, 1, **options), 2), images),
        (ka.SpeechToText(4, 14, 8, 2, 1, **options), sound),
    ]:
        first, second = (to_numpy(shaken(model)(inputs | {"condition": x})) for x in (C, -C))
        assert np.abs(first - second).max() > 0.01


def test_the_loss_skips_labels_that_the_prefix_shows_and_trains_a_soft_prompt():
    model, labels = language_model(), np.roll(TOKENS, -1, axis=1) + 1
    model.compile()
    given = {"padding_mask": REAL, "prefix_lengths": np.array([4, 2, 0])}

    def loss(vectors):
        inputs = given | {"embeddings": vectors}
        return model.compute_loss(inputs, labels % 13, model(inputs))

    vectors = embedded(model.embedding, TOKENS)
    chances = softmax(to_numpy(model(given | {"tokens": TOKENS})).astype("float64"))
    counted = [(0, 3), (0, 4), (1, 3), (1, 4), (2, 0)]
    expected = -np.mean([np.log(chances[at][labels[at]]) for at in counted])
    assert float(loss(ops.convert_to_tensor(vectors))) == pytest.approx(expected, rel=1e-5)
    (gradient,) = gradients(loss, [vectors])
    assert np.all(gradient[REAL].any(-1)) and not gradient[~REAL].any()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"tokens": TOKENS, "embeddings": normal(3, 5, 8)}, "Received both"),
        ({"embeddings": normal(3, 5, 7)}, r"embeddings must have shape"),
        ({"tokens": TOKENS, "condition": C}, "condition has no effect"),
        ({"tokens": TOKENS, "prefix_lengths": [1, 1]}, "prefix_lengths"),
    ],
)
def test_a_wrong_input_is_named_in_a_call_and_in_generate(inputs, message):
    model = language_model()
    for run in (model, lambda x: model.generate(x, max_new_tokens=1)):
        with pytest.raises(ValueError, match=message):
            run(inputs)


def test_generate_refuses_what_it_could_only_guess():
    model = language_model()
    for extras, options, message in [
        ({"coordinates": TIMES[:, :5]}, {}, "new_coordinates"),
        ({"coordinates": TIMES[:, :5], "new_coordinates": TIMES[:, :1]}, {}, "max_new_tokens=2"),
        ({"prefix_lengths": [5, 4, 1]}, {}, "at most the lengths of the prompts"),
        ({"prefix_lengths": [1, 1, 1]}, {"prefix_cache": ka.decoding.PrefixCache()}, "compares"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.generate({"tokens": TOKENS, **extras}, max_new_tokens=2, **options)
    with pytest.raises(ValueError, match="condition_size has no effect"):
        language_model(condition_size=2)


STRATEGIES = {
    "beam": ka.decoding.Beam(2),
    "sample": ka.decoding.Sample(repetition_penalty=3.0, seed=1),
}


@pytest.mark.slow
@sweep("case", ["sample", "beam"], every_backend=["sample"])
def test_generate_from_embeddings_equals_generate_from_their_tokens(case):
    model = language_model() if case == "sample" else translator()
    table = model.embedding if case == "sample" else model.encoder_embedding
    options = {"max_new_tokens": 6, "strategy": STRATEGIES[case]}
    found = model.generate({"embeddings": embedded(table, TOKENS), "padding_mask": REAL}, **options)
    for actual, expected in zip(found, model.generate(TOKENS, **options), strict=True):
        assert_close(actual, expected)


def by_whole_passes(model, count, extras):
    """Greedy tokens, each from a call on all the text so far."""
    tokens, real = TOKENS, REAL
    for _ in range(count):
        inputs = extras | {"tokens": tokens, "padding_mask": real}
        if "coordinates" in extras:
            inputs["coordinates"] = TIMES[:, : tokens.shape[1]]
        last = np.where(real, np.arange(real.shape[1]), 0).max(1)
        new = to_numpy(model(inputs))[np.arange(3), last].argmax(-1)
        tokens, real = np.column_stack([tokens, new]), np.column_stack([real, [True] * 3])
    return tokens[:, 5:]


@pytest.mark.slow
def test_generate_with_everything_gives_what_whole_passes_give_while_the_cache_grows(monkeypatch):
    monkeypatch.setattr(driver.buckets, "capacity_bucket", lambda capacity, _: capacity)
    monkeypatch.setattr(driver, "FIRST_STEP_COUNT", 3)
    monkeypatch.setattr(driver, "FIRST_SLOT_COUNT", 1)
    attention = ka.MultiHeadAttention(pattern=ka.masks.Window(3, 0))
    model = conditioned(position=ka.positions.Rotary(), attention=attention)
    extras = {"coordinates": TIMES[:, :5], "prefix_lengths": np.array([5, 3, 1]), "condition": C}
    prompts = {"tokens": TOKENS, "new_coordinates": TIMES[:, 5:], **extras}
    found = model.generate(prompts, max_new_tokens=9)
    np.testing.assert_array_equal(found.tokens, by_whole_passes(model, 9, extras))


@pytest.mark.slow
@pytest.mark.tensorflow
def test_a_condition_survives_saving_and_is_an_input_of_the_export(tmp_path):
    import tensorflow as tf

    conditioned(position=ka.positions.RelativeVectors(2)).save(tmp_path / "model.keras")
    model, lengths = keras.saving.load_model(tmp_path / "model.keras"), REAL.sum(1, dtype="int32")
    path = ka.export_saved_model(
        model, tmp_path, max_new_tokens=4, request_settings=["prefix_lengths"]
    )
    served = tf.saved_model.load(path)
    tokens = np.array([[3, 4, 5, 6, 7], [8, 9, 3, 0, 0], [12, 0, 0, 0, 0]], "int32")
    request = {"tokens": tokens, "lengths": lengths, "condition": C}
    logits = served.signatures["serving_default"](**request)["logits"].numpy()
    assert_close(
        logits[tokens != 0], to_numpy(model({"tokens": TOKENS, "condition": C}))[REAL], 1e-4
    )
    found = served.signatures["generate"](**request, prefix_lengths=lengths)["tokens"]
    extras = {"condition": C, "prefix_lengths": lengths}
    np.testing.assert_array_equal(found, by_whole_passes(model, 4, extras))
    with pytest.raises(tf.errors.InvalidArgumentError, match="one value for each row"):
        served.signatures["serving_default"](**request | {"condition": C[:2]})
