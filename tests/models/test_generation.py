"""`generate` against whole passes of the model, which use no cache and no loop."""

import dataclasses
import gc
import itertools
import weakref

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.decoding import Beam, Choice, Greedy, Sample, Strategy
from tests.decoding.toy import arrays, rows
from tests.helpers import sweep, to_numpy
from tests.models.tiny import language_model, shaken, translator

PROMPTS = [[5, 3, 9, 4, 7], [8], [12, 6, 6]]
NEW = 4


def log_probabilities(model, prompts, continuations):
    """`[B, L, V]`: what one whole pass gives each of the L new tokens."""
    width = max(map(len, prompts))
    tokens = np.int32([[0] * (width - len(row)) + row for row in prompts])
    mask, fed = tokens != 0, np.int32(continuations)[:, :-1]
    if model.continues_prompt:
        real = np.hstack([mask, np.ones(fed.shape, bool)])
        logits = model({"tokens": np.hstack([tokens, fed]), "padding_mask": real})[:, width - 1 :]
    else:
        fed = np.pad(fed, [(0, 0), (1, 0)], constant_values=model.start_token)
        real = np.ones(fed.shape, bool)
        inputs = {"encoder_tokens": tokens, "decoder_tokens": fed, "decoder_padding_mask": real}
        logits = model(inputs)
    logits = to_numpy(logits).astype("float64")
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def assert_greedy(model, prompts=PROMPTS, atol=1e-4, **options):
    result = arrays(model.generate(prompts, max_new_tokens=NEW, stop_tokens=(), **options))
    expected = log_probabilities(model, prompts, result.tokens)
    np.testing.assert_array_equal(result.tokens, expected.argmax(axis=-1))
    np.testing.assert_allclose(result.scores, expected.max(axis=-1).sum(axis=-1), atol=atol)
    return result


@pytest.fixture(scope="module")
def model():
    return language_model(position=ka.positions.Learned(40), dropout=0.5)


@sweep("jit_compile", [True, False], every_backend=[True])
def test_a_language_model_continues_as_its_whole_pass_says(model, jit_compile):
    assert len(np.unique(assert_greedy(model, jit_compile=jit_compile).tokens)) > 2


def test_each_row_may_have_its_own_count_of_new_tokens(model):
    whole, counts = assert_greedy(model).tokens.tolist(), [1, NEW, 2]
    result = model.generate(PROMPTS, max_new_tokens=counts, stop_tokens=())
    assert rows(result) == [row[:count] for row, count in zip(whole, counts, strict=True)]
    with pytest.raises(ValueError, match="one for each of the 3 rows"):
        model.generate(PROMPTS, max_new_tokens=[1, 2])


@pytest.mark.slow
def test_a_translator_does_too_and_stops_at_its_end_token():
    endless = assert_greedy(translator()).tokens.tolist()
    end_token = endless[0][1]
    result = translator(end_token=end_token).generate(PROMPTS, max_new_tokens=NEW)
    assert rows(result) == [r[: r.index(end_token) + 1] if end_token in r else r for r in endless]


def test_every_way_to_give_prompts_means_the_same(model):
    left = np.array([[0] * (50 - len(row)) + row for row in PROMPTS])  # Wider than max_length.
    right = np.array([row + [0] * (5 - len(row)) for row in PROMPTS], "uint8")
    forms = [
        (left, None),
        (right.tolist(), None),
        (keras.ops.convert_to_tensor(right), None),
        (np.where(left, left, -99), (left > 0).astype("float32")),
        ([np.array(row) for row in PROMPTS], None),
        ([[7, *row] for row in PROMPTS], [[0] + [1] * len(row) for row in PROMPTS]),
    ]
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        forms.append((tf.ragged.constant(PROMPTS), None))
    expected = rows(assert_greedy(model))
    for tokens, mask in forms:
        options = {"max_new_tokens": NEW, "padding_mask": mask, "stop_tokens": ()}
        assert rows(model.generate(tokens, **options)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [Sample(1.5, repetition_penalty=2, seed=3), Beam(3)], ids=repr)
def test_a_row_decodes_the_same_alone_and_in_a_batch(model, strategy):
    options = {"max_new_tokens": NEW, "strategy": strategy, "stop_tokens": 4}
    prompts = [*PROMPTS, [7] * 20]  # The batch is in another bucket, too.
    alone = [rows(model.generate([prompt], **options))[0] for prompt in PROMPTS]
    assert rows(model.generate(prompts, **options))[:3] == alone


@pytest.mark.every_backend
@pytest.mark.slow
def test_a_wide_beam_ranks_every_translation():
    model, every = translator(), list(itertools.product(range(7), repeat=2))
    options = {"max_new_tokens": 2, "strategy": Beam(49), "stop_tokens": ()}
    result = arrays(model.generate_candidates(PROMPTS[:2], **options))
    for prompt, tokens, scores in zip(PROMPTS[:2], result.tokens, result.scores, strict=True):
        table = log_probabilities(model, [prompt] * 49, every)
        expected = np.take_along_axis(table, np.array(every)[..., None], -1).sum(axis=(1, 2))
        np.testing.assert_array_equal(tokens, np.array(every)[np.argsort(-expected)])
        np.testing.assert_allclose(scores, np.sort(expected)[::-1], atol=1e-4)


@pytest.mark.parametrize("base", [Strategy, Greedy, Sample, Beam])
def test_objects_of_a_users_strategy_share_no_compiled_loop(base):
    @dataclasses.dataclass  # Which makes it unhashable.
    class Forced(base):
        token: int
        top_k = None

    first, second = Forced(3), Forced(4)
    assert len({first.structure(), first.structure(), second.structure()}) == 2


def test_a_users_strategy_decodes_with_its_own_attributes(model):
    class Forced(Greedy):
        def __init__(self, token):
            self.token = token

        def choose(self, logits, *_):
            return Choice(keras.ops.full_like(logits[:, 0], self.token, "int32"))

    for token in (3, 4):
        result = model.generate([[5]], max_new_tokens=1, strategy=Forced(token), jit_compile=False)
        assert rows(result) == [[token]]


@pytest.mark.slow
def test_the_compiled_loop_follows_the_weights_and_is_not_saved(tmp_path):
    model = language_model()
    scores = [assert_greedy(model).scores]
    scores.append(assert_greedy(shaken(model, seed=1)).scores)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(assert_greedy(loaded).scores, scores[-1], atol=1e-5)

    loaded.quantize("int8")
    scores.append(assert_greedy(loaded).scores)
    model.output_projection.enable_lora(2)
    for weight in model.trainable_weights:
        weight.assign(weight + 0.3)
    scores.append(assert_greedy(model).scores)
    assert all(np.abs(a - b).max() > 1e-3 for a, b in itertools.combinations(scores, 2))


def test_a_model_that_has_generated_can_be_freed():
    model = ka.LanguageModel(13, 8, 2, 1)
    model.generate([[3]], max_new_tokens=1, jit_compile=False)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.tensorflow
@pytest.mark.slow
def test_generate_works_inside_a_callers_graph(model):
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([None, None], "int32")])
    def run(tokens):
        return model.generate(tokens, max_new_tokens=NEW, stop_tokens=())

    assert rows(run(tf.ragged.constant(PROMPTS).to_tensor())) == rows(assert_greedy(model))


@pytest.mark.tensorflow
@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "row_count", "message"),
    [
        ({"max_new_tokens": [1, 2, 3]}, 1, "max_new_tokens must be .* each row. Received 3"),
        ({"strategy": Sample(seed=[1])}, 2, "seed must be .* one for each row. Received 1"),
    ],
)
def test_a_graph_refuses_settings_for_other_rows(model, options, row_count, message):
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([None, None], "int32")])
    def run(tokens):
        return model.generate(tokens, **{"max_new_tokens": NEW, **options})

    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run([[5, 3]] * row_count)


@pytest.mark.slow
def test_a_text_may_fill_the_learned_positions_exactly(model):
    assert_greedy(model, [list(range(1, 13)) * 3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [3, 4]}, r"tokens must be integers \[B, P\]"),
        ({"tokens": [[[3, 4]]]}, r"tokens must be integers \[B, P\]"),
        ({"tokens": [[[3, 4], [5]]]}, r"tokens must be \[B, P\]"),
        ({"max_new_tokens": 2**31 - 1}, "max_new_tokens must be at most 268435456"),
        ({"tokens": ["A text."]}, "tokenize it first"),
        ({"tokens": [[3.5]]}, "tokens must be integers"),
        ({"tokens": []}, "at least one row"),
        ({"tokens": "a text"}, "Received a str"),
        ({"tokens": [[3, 13]]}, "from 0 to 12. Received 13"),
        ({"tokens": [[3, -1]]}, "from 0 to 12. Received -1"),
        ({"tokens": [[2**32 + 3]]}, "from 0 to 12"),
        ({"tokens": [[3], []]}, "needs a real token"),
        ({"tokens": [[0, 0]]}, "needs a real token"),
        ({"tokens": [[3] * 37]}, "at most 36 real tokens.*Received 37"),
        ({"max_new_tokens": 40}, "max_new_tokens must be at most 39"),
        ({"padding_mask": [[0, -1e9]]}, "padding_mask must"),
        ({"padding_mask": [1, 1]}, "padding_mask must have"),
        ({"stop_tokens": 13}, "stop_tokens must be below the vocabulary size"),
        ({"jit_compile": "auto"}, "jit_compile must be True or False"),
    ],
)
def test_a_mistake_is_named(model, change, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**{"tokens": [[3, 4]], "max_new_tokens": NEW} | change)


@pytest.mark.parametrize("tokens", [[3, 4], [[[3, 4]]], [[3, 4], [5]]], ids=str)
def test_tokens_of_the_wrong_shape_are_named_by_every_method(model, tokens):
    for method in (model, lambda x: model.extend(x, model.new_cache(1, 4))):
        with pytest.raises(ValueError, match="tokens must"):
            method(tokens)


@pytest.mark.tensorflow
def test_an_input_of_unknown_rank_is_named(model):
    import tensorflow as tf

    calls = {
        "tokens": [model, lambda tokens: model.generate(tokens, max_new_tokens=1)],
        "x": [model.decoder],
    }
    for name, functions in calls.items():
        for function in functions:
            with pytest.raises(ValueError, match=f"{name} must have a known rank"):
                tf.function(function, autograph=False).get_concrete_function(
                    tf.TensorSpec(None, "int32")
                )
