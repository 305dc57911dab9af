"""Settings for each row, and requests that must not hurt the server."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention.decoding import Beam, MinLength, NoRepeatNgram, Sample, Suppress
from keras_attention.serving import forward, generating, microbatches
from keras_attention.serving.limits import Limits
from tests.decoding.toy import arrays
from tests.models.tiny import language_model, shaken, translator
from tests.serving.client import batched, serve

PROMPTS, NEW = [[5, 3, 9, 4, 7, 11], [8], [12, 1, 6]], 6
RULES = {"rules": [MinLength(2), NoRepeatNgram(2), Suppress([5])], "stop_sequences": [[4, 6]]}
SAMPLED = {
    "max_new_tokens": np.int32([6, 1, 3]),
    "seed": np.int32([7, 8, -9]),
    "repetition_penalty": np.float32([1, 9, 3]),
}
SEARCHED = {
    "max_new_tokens": np.int32([4, 6, 5]),
    "length_penalty": np.float32([0, 3, 1]),
    "decoder_prompt": np.int32([[3, 6], [4, 4], [6, 6]]),
    "decoder_prompt_lengths": np.int32([2, 0, 1]),
}
REFUSED = {
    "at most max_rows=20 rows. Received] [50000]": ("generate", batched([[3]] * 50_000)),
    "at most max_tokens=100. Received] [108]": ("serving_default", batched([[3] * 12] * 9)),
    "max_length=12. Received] [5001]": ("serving_default", batched([[3] * 5001])),
    "a width of 1 or more": (
        "serving_default",
        {"tokens": np.zeros((1, 0), "int32"), "lengths": [0]},
    ),
    "from 1 to 6, as exported": ("generate", batched(PROMPTS) | {"max_new_tokens": [1, 7, 1]}),
    "repetition_penalty must be above 0": (
        "generate",
        batched(PROMPTS) | {"repetition_penalty": [1, 0, 1]},
    ),
    "new tokens, given max_length=12. Received] [16]": ("generate", batched([[3] * 10] * 3)),
    "new tokens of all rows must be at most max_tokens=100. Received] [105]": (
        "generate",
        batched([[3]] * 15) | {name: np.full(15, 6, x.dtype) for name, x in SAMPLED.items()},
    ),
    "tokens must have the shape [any, any]. Received] [the shape [2]]": (
        "serving_default",
        {"tokens": [3, 4], "lengths": [2]},
    ),
    "seed must have one value for each row": ("generate", batched(PROMPTS) | {"seed": [1]}),
}
served_here = pytest.mark.skipif(sys.platform != "linux", reason="names a Linux library")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The models, and each job's answers."""
    base, pair = tmp_path_factory.mktemp("served"), translator()
    writer = language_model(position=ka.positions.Learned(12))
    with pytest.MonkeyPatch.context() as patch:  # So that three rows are several microbatches.
        patch.setattr(generating, "MICROBATCH", microbatches.MicrobatchSize(tokens=99, rows=2))
        patch.setattr(forward, "SMALL", microbatches.MicrobatchSize(tokens=99, rows=9, padding=2))
        options = {"max_new_tokens": NEW, "warmup_requests": {}, **RULES}
        limited = {"request_settings": [*SAMPLED], "max_rows": 20, "max_tokens": 100}
        sampled = ka.export_saved_model(writer, base, strategy=Sample(), **options, **limited)
        options |= {"strategy": Beam(2, finished="set_aside"), "request_settings": [*SEARCHED][:3]}
        searched = ka.export_saved_model(pair, base, **options)
    large = ka.export_saved_model(shaken(ka.LanguageModel(6000, 2, 1, 1)), base)
    wide = {"tokens": np.full((1, 100_000), 3, "int32"), "lengths": [1]}
    jobs = {
        "sampled": (sampled, "generate", batched(PROMPTS) | SAMPLED),
        "searched": (searched, "generate", batched(PROMPTS) | SEARCHED),
        "logits": (sampled, "serving_default", batched(PROMPTS * 2)),
        "short answer": (
            sampled,
            "generate",
            batched([[3] * 10] * 3) | SAMPLED | {"max_new_tokens": [2, 1, 2]},
        ),
        "neighbours": (
            sampled,
            "generate",
            batched([[3] * 10, *PROMPTS[:2]]) | SAMPLED | {"max_new_tokens": [2, 6, 6]},
        ),
        "padded": (sampled, "serving_default", batched([[3] * 12] + [[4]] * 19)),
        "no rows": (
            sampled,
            "serving_default",
            {"tokens": np.zeros((0, 1), "int32"), "lengths": []},
        ),
        "too large": (large, "serving_default", wide),
        "wide": (
            searched,
            "serving_default",
            {f"{x}_{k}": v for x in ("encoder", "decoder") for k, v in wide.items()},
        ),
    }
    for message, (name, request) in REFUSED.items():
        jobs[message] = sampled, name, (SAMPLED if name == "generate" else {}) | request
    return writer, pair, serve(jobs, base, thread_count=2)


def assert_row(answers, row, expected):
    expected = arrays(expected)
    for answer in answers:
        assert answer["lengths"][row] == expected.lengths[0], answer
        assert answer["tokens"][row].tolist() == [*expected.tokens[0], *[0] * NEW][:NEW]
        assert answer["scores"][row] == pytest.approx(expected.scores[0], abs=1e-4)


@served_here
@pytest.mark.slow
def test_each_row_samples_with_its_own_settings(served):
    writer, _, answers = served
    for row, (prompt, new, seed, penalty) in enumerate(
        zip(PROMPTS, *SAMPLED.values(), strict=True)
    ):
        strategy = Sample(repetition_penalty=penalty + 1e-7, seed=seed)
        options = {"max_new_tokens": new, "strategy": strategy, "jit_compile": False, **RULES}
        assert_row(answers["sampled"], row, writer.generate([prompt], **options))
    assert answers["short answer"][0]["lengths"].tolist() == [2, 1, 2]


@served_here
@pytest.mark.slow
def test_each_row_searches_with_its_own_settings(served):
    _, pair, answers = served
    for row, (new, penalty, begun, count) in enumerate(zip(*SEARCHED.values(), strict=True)):
        options = {"max_new_tokens": new, "decoder_prompt": [begun[:count]], "jit_compile": False}
        strategy = Beam(2, penalty, finished="set_aside")
        found = pair.generate(PROMPTS[row : row + 1], strategy=strategy, **options, **RULES)
        assert_row(answers["searched"], row, found)


@served_here
@pytest.mark.slow
def test_microbatches_come_back_in_the_order_of_the_request(served):
    writer, _, answers = served
    for found, prompt in zip(answers["logits"][0]["logits"], PROMPTS * 2, strict=True):
        np.testing.assert_allclose(found[: len(prompt)], writer(np.int32([prompt]))[0], atol=1e-5)
    assert answers["no rows"][0]["logits"].shape == (0, 1, 13)


@served_here
@pytest.mark.slow
def test_a_refusal_names_the_limit(served):
    answers = served[2]
    for message in REFUSED:
        assert all(message in answer for answer in answers[message]), answers[message][0]
    assert all("512 MB" in x and "[2400000000]" in x for x in answers["too large"])


@served_here
@pytest.mark.slow
def test_valid_requests_do_not_fail_each_other(served):
    """The longest prompt and the most new tokens, or rows times width, are above the limits."""
    writer, _, answers = served
    assert answers["padded"][0]["logits"].shape == (20, 12, 13)
    rows = [[3] * 10, *PROMPTS[:2]], [2, 6, 6], SAMPLED["seed"], SAMPLED["repetition_penalty"]
    for row, (prompt, new, seed, penalty) in enumerate(zip(*rows, strict=True)):
        strategy = Sample(repetition_penalty=penalty + 1e-7, seed=seed)
        options = {"max_new_tokens": new, "strategy": strategy, "jit_compile": False, **RULES}
        assert_row(answers["neighbours"], row, writer.generate([prompt], **options))


@served_here
@pytest.mark.slow
def test_a_wide_request_of_one_token_keeps_its_width(served):
    _, pair, answers = served
    expected = pair({"encoder_tokens": np.int32([[3]]), "decoder_tokens": np.int32([[3]])})
    logits = answers["wide"][0]["logits"]
    assert logits.shape == (1, 100_000, 7) and not logits[:, 1:].any()
    np.testing.assert_allclose(logits[:, :1], expected, atol=1e-5)


def test_a_microbatch_holds_rows_of_like_length():
    def sizes(rows):
        return {"size": tf.fill([tf.size(rows)], tf.size(rows)), "own": rows}

    lengths, most = (
        tf.constant([1, 50, 9, 50, 8, 200, 0, 50]),
        microbatches.MicrobatchSize(100, 9, padding=3),
    )
    found = microbatches.in_microbatches(sizes, lengths, lengths, most, Limits(None, None, None), 1)
    assert found["size"].numpy().tolist() == [2, 2, 2, 2, 2, 1, 2, 1]
    np.testing.assert_array_equal(found["own"], lengths)


@pytest.mark.slow
def test_a_number_for_each_token_keeps_the_width_of_the_request(tmp_path):
    class Scorer(ka.TokenEncoder):
        def call(self, inputs, training=None):
            return super().call(inputs, training)[..., 0]

    model = shaken(Scorer(13, 4, 1, 1))
    served = tf.saved_model.load(ka.export_saved_model(model, tmp_path, warmup_requests={}))
    found = served.signatures["serving_default"](**batched([[3] * 100, [4, 5]]))["states"]
    np.testing.assert_allclose(found[1], [*model(np.int32([[4, 5]]))[0], *[0] * 98], atol=1e-5)


def test_limits_hold_for_any_model_and_for_text(tmp_path):
    x = keras.Input((None, 2), name="x")
    model, limits = keras.Model(x, keras.layers.Dense(3)(x)), {"max_rows": 2, "max_tokens": 6}

    def ones(text):
        return tf.ones((tf.size(text), 1, 2))

    plain, read = (
        tf.saved_model.load(ka.export_saved_model(model, tmp_path, preprocess=each, **limits))
        for each in (None, ones)
    )
    assert plain.signatures["serving_default"](x=tf.ones((2, 3, 2)))["output"].shape == (2, 3, 3)
    requests = {
        "max_rows=2": (plain, {"x": tf.ones((3, 1, 2))}),
        "max_tokens=6": (plain, {"x": tf.ones((2, 4, 2))}),
        "at most 600 bytes": (read, {"text": tf.constant(["a" * 601])}),
    }
    for message, (served, request) in requests.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            served.signatures["serving_default"](**request)


@pytest.mark.slow
def test_an_unseeded_sample_draws_anew_after_a_restart(tmp_path):
    keras.utils.set_random_seed(0)
    options = {"max_new_tokens": 30, "strategy": Sample(9.0), "stop_tokens": ()}
    path = ka.export_saved_model(language_model(), tmp_path, warmup_requests={}, **options)

    def first_answer():
        with tf.compat.v1.Session(graph=tf.Graph()) as session:
            signature = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def[
                "generate"
            ]
            feeds = {signature.inputs[name].name: x for name, x in batched([[3]]).items()}
            return session.run(signature.outputs["tokens"].name, feeds).tolist()

    assert first_answer() != first_answer()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"request_settings": "seed"}, "request_settings must list names"),
        ({"request_settings": ["sead"]}, "Each of request_settings must"),
        ({"request_settings": ["seed"]}, "'seed' needs a Sample"),
        ({"request_settings": ["decoder_prompt"], "decoder_prompt": [[3]]}, "not both"),
        ({"decoder_prompt": [[3], [4]]}, "must have one row"),
        ({"decoder_prompt": [[7]]}, "decoder_prompt must be in the vocabulary"),
        ({"max_rows": 0}, "max_rows must"),
        ({"max_length": "long"}, 'max_length must be "auto", None or an integer'),
        ({"max_new_tokens": 10**7}, "at most 32768, since new tokens count towards max_length"),
        ({"max_new_tokens": 10**7, "max_length": None}, "count towards max_tokens=262144"),
        ({"max_new_tokens": 2**27, "max_length": None, "max_tokens": None}, "at most 512 MB"),
        ({"max_new_tokens": None, "rules": [MinLength(1)]}, "rules needs max_new_tokens"),
    ],
)
def test_a_mistake_is_named(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        ka.export_saved_model(translator(), tmp_path, **{"max_new_tokens": 2} | options)


def test_an_input_name_with_a_hyphen_is_refused_by_name(tmp_path):
    x = keras.Input((2,), name="input-ids")
    with pytest.raises(ValueError, match="letters, digits and underscores. Received 'input-ids'"):
        ka.export_saved_model(keras.Model(x, x * 2), tmp_path)
