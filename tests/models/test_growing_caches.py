"""A cache starts small and grows with the tokens that are generated."""

import numpy as np
import pytest

import keras_attention as ka
from keras_attention.cache import full
from keras_attention.generation import buckets, driver
from keras_attention.models.decoders import StackDecoder
from tests.decoding.toy import arrays
from tests.helpers import to_numpy
from tests.models.test_generation import PROMPTS, log_probabilities
from tests.models.tiny import language_model, shaken, translator


def windowed():
    """The window's cache keeps every token at first, and becomes a ring as it grows."""
    local = ka.MultiHeadAttention(pattern=ka.masks.Window(9, 0))
    options = {"attention": [local, ka.MultiHeadAttention()], "position": ka.positions.Rotary()}
    return shaken(ka.LanguageModel(13, 8, 2, 2, tie_embeddings=False, **options))


@pytest.fixture
def early_growth(monkeypatch):
    """The first capacity is for 4 new tokens, and is not rounded."""
    monkeypatch.setattr(driver, "FIRST_STEP_COUNT", 4)
    monkeypatch.setattr(driver, "FIRST_SLOT_COUNT", 1)
    monkeypatch.setattr(buckets, "capacity_bucket", lambda count, rows: count)


def assert_scores_are_a_whole_passes(model, found):
    table = log_probabilities(model, PROMPTS, found["tokens"])
    chosen = np.take_along_axis(table, to_numpy(found["tokens"])[..., None], axis=2)
    np.testing.assert_allclose(to_numpy(found["scores"]), chosen.sum(axis=(1, 2)), atol=1e-3)
    return table


@pytest.mark.slow
@pytest.mark.every_backend
def test_tokens_are_those_of_a_whole_pass_across_each_growth(early_growth):
    model, options = windowed(), {"max_new_tokens": 12, "stop_tokens": ()}
    found = arrays(model.generate(PROMPTS, **options))
    table = assert_scores_are_a_whole_passes(model, found._asdict())
    np.testing.assert_array_equal(found.tokens, table.argmax(axis=-1))
    np.testing.assert_array_equal(np.stack([*model.stream(PROMPTS, **options)], 1), found.tokens)


@pytest.mark.slow
def test_beams_grow_too(early_growth):
    model, beam = translator(), ka.decoding.Beam(2, finished="set_aside")
    options = {"max_new_tokens": 7, "stop_tokens": (), "jit_compile": False}
    found = arrays(model.generate(PROMPTS, strategy=beam, **options))
    assert_scores_are_a_whole_passes(model, found._asdict())


def test_a_text_that_ends_early_gets_a_small_cache_whatever_max_new_tokens(monkeypatch):
    capacities, empty = [], full.empty
    monkeypatch.setattr(full, "empty", lambda *x: capacities.append(x[1]) or empty(*x))
    options = {"max_new_tokens": 10**7, "stop_tokens": range(13), "jit_compile": False}
    found = arrays(language_model().generate([[3, 4]], **options))
    assert found.tokens.shape == (1, 10**7) and found.lengths.tolist() == [1]
    assert not found.tokens[0, 1:].any()
    assert max(capacities) <= 4096


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize(("make", "beam_size"), [(windowed, 2)])
def test_an_exports_caches_grow(make, beam_size, early_growth, monkeypatch, tmp_path):
    import tensorflow as tf

    from tests.serving.client import batched

    capacities, grown = tf.Variable([0] * 64), StackDecoder.grow

    def recording(decoder, caches, capacity):
        capacities.scatter_nd_add([[tf.shape(caches[-1]["key"])[2]]], [1])
        return grown(decoder, caches, capacity)

    monkeypatch.setattr(StackDecoder, "grow", recording)
    model = make()
    model.capacities = capacities  # So that the export saves it.
    options = {"max_new_tokens": 14, "stop_tokens": (), "warmup_requests": {}}
    strategy = ka.decoding.Beam(beam_size) if beam_size > 1 else None
    served = tf.saved_model.load(
        ka.export_saved_model(model, tmp_path, strategy=strategy, **options)
    )
    request = {name: tf.constant(x) for name, x in batched(PROMPTS).items()}
    assert_scores_are_a_whole_passes(model, served.signatures["generate"](**request))
    (seen,) = (x for x in served.signatures["generate"].variables if x.shape == (64,))
    # The text and 3 more tokens, then twice as many, up to the text and 13.
    assert np.flatnonzero(seen).tolist() == ([8, 16, 18] if model.continues_prompt else [4, 8, 14])
