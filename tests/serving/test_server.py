"""Exports, run as the server runs them, against the Python model on each row alone."""

import sys

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.decoding import Beam, Sample
from tests.decoding.toy import arrays
from tests.helpers import to_numpy
from tests.models.tiny import language_model, translator
from tests.serving.client import batched, serve

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="names a Linux library"),
]

PROMPTS = [[5, 3, 9, 4, 7, 11], [8], [12, 0, 6]]  # The 0 is real, since the lengths say so.
BATCHES = [[0], [1], [2, 1, 0, 2]]
SAMPLE = {"temperature": 1.3, "top_k": 6, "top_p": 0.9, "repetition_penalty": 1.4, "seed": 5}
SETTINGS = [(1.5, 0, 1.0, 1), (0.7, 4, 1.0, -2), (2.0, 9, 0.8, 3)]  # One for each prompt.
SETTING_TYPES = {"temperature": "float32", "top_k": "int32", "top_p": "float32", "seed": "int32"}
NEW = 5


def sampled(batch):
    columns = zip(*(SETTINGS[index] for index in batch), strict=True)
    pairs = zip(SETTING_TYPES.items(), columns, strict=True)
    return {name: np.array(column, dtype) for (name, dtype), column in pairs}


GOOD = batched(PROMPTS) | sampled([0, 1, 2])
BAD_REQUESTS = {
    "from 0 to 12. Received] [13]": GOOD | batched([[3], [4, 13], [5]]),
    "from 0 to 12. Received] [-1]": GOOD | batched([[3], [4, -1], [5]]),
    "at most 7 real tokens": GOOD | batched([[3], [4] * 8, [5]]),
    "A prompt needs a real token": GOOD | {"lengths": np.int32([1, 0, 1])},
    "lengths must be from 0 to the width": GOOD | {"lengths": np.int32([1, 7, 1])},
    "lengths must have one value for each row": GOOD | {"lengths": np.int32([1])},
    "seed must have one value for each row": GOOD | {"seed": np.int32([1, 2])},
    "temperature must be 0 or more": GOOD | {"temperature": np.float32([1, np.nan, 1])},
    "top_k must be 0": GOOD | {"top_k": np.int32([1, -1, 1])},
    "top_p must be in (0, 1]": GOOD | {"top_p": np.float32([1, 0, 1])},
}


@pytest.fixture(scope="module")
def models():
    return {
        "learned": language_model(position=ka.positions.Learned(12), end_token=2),
        "translator": translator(),
    }


@pytest.fixture(scope="module")
def answers(models, tmp_path_factory):
    """Export, then send every request of this file to one fresh process."""
    base = tmp_path_factory.mktemp("served")

    def export(name, **options):
        return ka.export_saved_model(
            models[name], base, max_new_tokens=NEW, warmup_requests={}, **options
        )

    exports = {
        "sample": export("learned", strategy=Sample(**SAMPLE)),
        "beam": export("translator", strategy=Beam(3)),
    }
    plain = keras.Sequential([keras.Input([2]), keras.layers.Dense(3)])
    compiled = ka.export_saved_model(plain, base, jit_compile=True)

    jobs = {"xla": (compiled, "serving_default", {"input": np.ones((1, 2), "float32")})}
    for number, batch in enumerate(BATCHES):
        rows = [PROMPTS[index] for index in batch]
        for name, directory in exports.items():
            jobs[name, number] = directory, "generate", batched(rows)
        jobs["settings", number] = exports["sample"], "sample", batched(rows) | sampled(batch)
        jobs["logits", number] = exports["sample"], "serving_default", batched(rows)
        pair = batched(rows, "encoder_") | batched([[1, 4, 5][: len(r)] for r in rows], "decoder_")
        jobs["pair", number] = exports["beam"], "serving_default", pair
    for message, request in BAD_REQUESTS.items():
        jobs[message] = exports["sample"], "sample", request
    jobs["long"] = exports["sample"], "serving_default", batched([[3] * 13])
    wide = {"tokens": np.int32([PROMPTS[0] + [-7] * 20]), "lengths": np.int32([6])}
    jobs["wide"] = exports["sample"], "generate", wide

    return serve(jobs, base)


def alone(model, prompt, strategy=None):
    mask = np.ones((1, len(prompt)), bool)
    options = {"max_new_tokens": NEW, "strategy": strategy, "jit_compile": False}
    return arrays(model.generate([prompt], padding_mask=mask, **options))


def assert_rows(answers, generations):
    assert len(answers) == 8
    for answer in answers:
        assert set(answer) == {"tokens", "lengths", "scores"}, answer
        for name, found in answer.items():
            expected = np.concatenate([getattr(each, name) for each in generations])
            np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)


def test_this_server_cannot_run_xla(answers):
    assert all("XLA compilation disabled" in answer for answer in answers["xla"])


@pytest.mark.parametrize(
    ("name", "model", "strategy"),
    [
        ("sample", "learned", Sample(**SAMPLE)),
        ("beam", "translator", Beam(3)),
    ],
)
def test_generate_gives_the_python_answers(answers, models, name, model, strategy):
    expected = [alone(models[model], prompt, strategy) for prompt in PROMPTS]
    assert len({each.scores[0] for each in expected}) == len(PROMPTS)
    for number, batch in enumerate(BATCHES):
        assert_rows(answers[name, number], [expected[index] for index in batch])


def test_sample_takes_settings_for_each_row(answers, models):
    expected = []
    for prompt, (temperature, top_k, top_p, seed) in zip(PROMPTS, SETTINGS, strict=True):
        strategy = Sample(temperature, top_k or None, top_p, repetition_penalty=1.4, seed=seed)
        expected.append(alone(models["learned"], prompt, strategy))
    for number, batch in enumerate(BATCHES):
        assert_rows(answers["settings", number], [expected[index] for index in batch])


def test_padding_may_hold_anything_and_pass_the_length_limit(answers, models):
    assert_rows(answers["wide"], [alone(models["learned"], PROMPTS[0], Sample(**SAMPLE))])


@pytest.mark.parametrize("name", ["logits", "pair"])
def test_serving_default_gives_logits_and_zeros_at_padding(answers, models, name):
    def logits(row):
        tokens, mask = np.int32([row]), np.ones((1, len(row)), bool)
        if name == "logits":
            return models["learned"]({"tokens": tokens, "padding_mask": mask})
        inputs = {"encoder_tokens": tokens, "encoder_padding_mask": mask}
        return models["translator"](inputs | {"decoder_tokens": np.int32([[1, 4, 5][: len(row)]])})

    expected = [to_numpy(logits(row))[0] for row in PROMPTS]
    for number, batch in enumerate(BATCHES):
        for answer in answers[name, number]:
            for found, index in zip(answer["logits"], batch, strict=True):
                length = len(expected[index])
                np.testing.assert_allclose(found[:length], expected[index], atol=1e-4)
                assert not found[length:].any()


@pytest.mark.parametrize("message", BAD_REQUESTS)
def test_a_bad_request_gets_a_clear_error(answers, message):
    assert all(message in answer for answer in answers[message]), answers[message]


def test_serving_default_has_a_length_limit_too(answers):
    assert all("at most 12 real tokens" in answer for answer in answers["long"])
