"""Streams, prefix caches, long prompts and the few sizes that are compiled."""

import itertools

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.decoding import Beam, PrefixCache, Sample
from keras_attention.generation import buckets, programs
from keras_attention.layers.transformer.shared_traces import representatives
from tests.decoding.toy import arrays, rows
from tests.helpers import sweep, to_numpy
from tests.models.test_generation import PROMPTS, assert_greedy, log_probabilities
from tests.models.tiny import language_model, shaken, translator

TEXT = np.random.default_rng(0).integers(1, 13, 400).tolist()


@pytest.fixture(scope="module")
def model():
    return language_model(position=ka.positions.Rotary())


@pytest.fixture
def compiled(monkeypatch):
    """A list that grows by one for each program that is compiled."""
    made, compile_update = [], programs.compile_update
    monkeypatch.setattr(programs, "compile_update", lambda *x: made.append(1) or compile_update(*x))
    return made


@pytest.mark.slow
@pytest.mark.every_backend
def test_a_stream_gives_the_tokens_of_generate_and_ends_with_the_last_row(model, compiled):
    options = {"max_new_tokens": 50, "stop_tokens": 4, "strategy": Sample(2.0, seed=[1, 2, 3])}
    expected = arrays(model.generate(PROMPTS, **options))
    assert len(set(expected.lengths)) > 1 and expected.lengths.max() < 50
    compiled.clear()
    streams = [model.stream(PROMPTS, **options) for _ in range(2)]
    for steps in zip(*zip(*streams, strict=True), strict=True):  # They take turns.
        assert steps[0].dtype == "int32"
        np.testing.assert_array_equal(
            np.stack(steps, 1), expected.tokens[:, : expected.lengths.max()]
        )
    assert not compiled


@pytest.mark.jax  # It compiles these programs in half of TensorFlow's time.
def test_random_sizes_and_new_settings_seldom_compile(model, compiled):
    draw, counts = np.random.default_rng(0), []
    for seed in range(31):
        batch, length, new = draw.integers(1, [9, 61, 61])
        strategy = Sample(temperature=1 + seed, top_k=3, top_p=1 / (2 + seed), seed=seed)
        found = model.generate(np.full((batch, length), 3), max_new_tokens=new, strategy=strategy)
        assert tuple(found.tokens.shape) == (batch, new)
        counts.append(len(compiled))
    assert 0 < np.count_nonzero(np.diff(counts)) <= 6


@pytest.mark.slow
def test_few_programs_are_kept(monkeypatch):
    monkeypatch.setattr(programs, "KEPT_PROGRAM_COUNT", 2)
    model = language_model()
    assert_greedy(model, jit_compile=False)
    assert len(model._programs._kept) == 2


def test_sizes_are_rounded_up_to_few():
    assert sorted({buckets.bucket(n) for n in range(1, 49)}) == [1, 2, 4, 8, 12, 16, 24, 32, 48]
    capacities = [buckets.capacity_bucket(count, 2) for count in (1, 128, 129, 2049, 4097, 9000)]
    assert capacities == [128, 128, 256, 4096, 6144, 12288]
    widths = [ka.generation.Tokens(9).bucket(n, 16) for n in (1, 16, 17, 100, 129, 257, 1000)]
    assert widths == [16, 16, 32, 128, 256, 384, 1024]
    assert [ka.generation.Tokens(9, max_length=20).bucket(n, 16) for n in (3, 17, 21)] == [
        16,
        20,
        21,
    ]


def alternating():
    local = ka.MultiHeadAttention(pattern=ka.masks.Window(6, 0))
    return shaken(ka.LanguageModel(13, 8, 2, 4, attention=[local, ka.MultiHeadAttention()]))


@pytest.mark.slow
def test_long_prompts_are_prefilled_in_chunks():
    assert_greedy(alternating(), [TEXT[:300], TEXT[5:50], TEXT[:1]], atol=1e-3)


def test_only_blocks_that_are_alike_share_a_program():
    class Own(keras.layers.LayerNormalization):
        pass

    local = ka.MultiHeadAttention(pattern=ka.masks.Window(6, 0))
    options = {"attention": [local, ka.MultiHeadAttention()], "position": ka.positions.Rotary()}
    model = shaken(ka.LanguageModel(13, 8, 2, 8, dropout=0.1, seed=0, **options))
    blocks = model.decoder.blocks
    blocks[4].attention.score = ka.scores.Dot(0.1)
    blocks[5].feed_forward.activation = keras.activations.tanh
    blocks[6].feed_forward_norm.epsilon = 0.5
    assert representatives(blocks) == [0, 1, 0, 1, 4, 5, 6, 1]
    assert representatives(shaken(ka.LanguageModel(13, 8, 2, 2, norm=Own())).decoder.blocks) is None


@pytest.mark.slow
def test_a_users_layer_may_read_a_variable_of_the_model():
    gate = keras.layers.Dense(8)
    gate.build((None, 8))
    model = ka.LanguageModel(13, 8, 2, 2)
    model.gate = gate
    for block in model.decoder.blocks:
        block.feed_forward.activation = lambda x: keras.ops.matmul(x, gate.kernel)
    for seed in range(2):
        assert_greedy(shaken(model, seed), PROMPTS[:1])


def test_a_users_rule_sees_the_rows_that_were_given(model):
    class Only(ka.decoding.Rule):
        def apply(self, logits, text):
            return keras.ops.where(np.eye(3, 13, 4, dtype=bool), logits, -np.inf)

    found = model.generate(PROMPTS, max_new_tokens=1, rules=[Only()], jit_compile=False)
    assert rows(found) == [[4], [5], [6]]


class SeesItsBlock(ka.masks.Causal):
    def allows(self, query, key):
        return (key <= query) | (key < 40)


@pytest.mark.slow
def test_a_prompt_that_sees_ahead_is_read_whole():
    model = shaken(
        ka.LanguageModel(13, 8, 2, 2, attention=ka.MultiHeadAttention(pattern=SeesItsBlock()))
    )
    assert_greedy(model, [TEXT[:45]], jit_compile=False)
    with pytest.raises(ValueError, match="never see ahead"):
        model.generate([[3]], max_new_tokens=1, prefix_cache=PrefixCache())


def turn(model, cache, prompts, reused, **options):
    """The new tokens, which must be those without a cache."""
    options = {"max_new_tokens": 5, "stop_tokens": ()} | options
    found = model.generate(prompts, prefix_cache=cache, **options)
    assert cache.reused_lengths == reused
    expected = model.generate(prompts, **options)
    assert rows(found) == rows(expected)
    np.testing.assert_allclose(to_numpy(found.scores), to_numpy(expected.scores), atol=1e-4)
    return rows(found)[0]


@pytest.mark.every_backend
def test_a_prefix_cache_reuses_what_still_holds(monkeypatch):
    monkeypatch.setattr("keras_attention.generation.call.STREAM_SECONDS", 0)  # Step by step.
    model, cache, text = language_model(position=ka.positions.Rotary()), PrefixCache(), TEXT[:20]
    text = [*text, *turn(model, cache, [text], [0]), 7, 7]
    turn(model, cache, [text], [24])  # The last new token was never read.
    turn(model, cache, [text], [26])
    text[9] = text[9] % 12 + 1
    turn(model, cache, [text], [9])

    stream = model.stream([text], max_new_tokens=9, stop_tokens=(), prefix_cache=cache)
    text = [*text, *(int(step[0]) for step in itertools.islice(stream, 3))]
    expected = turn(model, cache, [text], [len(text) - 3])  # Of an open stream, only the prompt.
    assert [int(step[0]) for step in stream][:5] == expected  # The stream is unharmed.

    weight = model.decoder.blocks[0].attention.key_weight

    def flip(count=1):
        for _ in range(count):  # The same numbers, in another order.
            weight.assign(keras.ops.flip(weight, axis=1))

    for flips in (0, 1):  # The rest of the stream has other weights, which are then put back.
        stream = model.stream([text], max_new_tokens=3, stop_tokens=(), prefix_cache=cache)
        longer = [*text, int(next(stream)[0])]
        flip(flips)
        longer += [int(step[0]) for step in stream]
        flip(flips)
        turn(model, cache, [longer], [len(text) + (0 if flips else 2)])
    flip()
    turn(model, cache, [text], [0])
    cache.clear()
    turn(model, cache, [text], [0])


@pytest.mark.torch  # It traces nothing.
def test_a_prefix_cache_with_other_rows_sizes_and_models():
    model, cache, options = alternating(), PrefixCache(), {"jit_compile": False}
    text = TEXT[:120] + turn(model, cache, [TEXT[:120]], [0], **options)
    # A window that has come round serves only a text that goes on from its very end.
    turn(model, cache, [text + TEXT[:30], text[:99], [5]], [124, 0, 0], **options)
    other = language_model()
    turn(other, cache, [text], [0], **options)
    turn(other, cache, [text[:9], text[:40]], [8, 39], strategy=Beam(2), **options)
    turn(other, cache, [text], [40], **options)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["one row", "each row"])
def test_a_translation_goes_on_from_the_decoders_prompt(form):
    model, begun = translator(), [[4, 5]] * 3 if form == "one row" else [[4, 5], [], [6, 3, 3]]
    given = begun[:1] if form == "one row" else [[model.start_token, *begun[0]], *begun[1:]]
    options = {"max_new_tokens": 3, "stop_tokens": (), "jit_compile": False}
    found = arrays(model.generate(PROMPTS, decoder_prompt=given, **options))
    for prompt, start, new, score in zip(PROMPTS, begun, found.tokens, found.scores, strict=True):
        table = log_probabilities(model, [prompt], [[*start, *new]])[0, len(start) :]
        np.testing.assert_array_equal(new, table.argmax(axis=1))
        assert score == pytest.approx(table.max(axis=1).sum(), abs=1e-4)


@pytest.mark.slow
def test_a_users_decode_step_is_not_passed_by():
    class Contrary(ka.Seq2SeqTransformer):
        def decode_step(self, tokens, state):
            logits, state = super().decode_step(tokens, state)
            return -logits, state

    model = shaken(Contrary(17, 7, 8, 2, 1))
    options = {"max_new_tokens": 3, "stop_tokens": (), "jit_compile": False}
    new = np.stack([*model.stream(PROMPTS, decoder_prompt=[[4]], **options)], axis=1)
    table = log_probabilities(model, PROMPTS, np.insert(new, 0, 4, axis=1))
    np.testing.assert_array_equal(new, table[:, 1:].argmin(axis=-1))


def test_mistakes_are_named_at_the_call(model):
    pair, one = ka.Seq2SeqTransformer(17, 7, 8, 2, 1), {"max_new_tokens": 1}
    calls = {
        "cannot take back a token": lambda: model.stream([[3]], strategy=Beam(2), **one),
        "from 0 to 12": lambda: model.stream([[13]], **one),
        "one for each of the 3 rows. Received 2": lambda: model.stream(
            PROMPTS, strategy=Sample(seed=[1, 2]), **one
        ),
        "must be a ka.decoding.PrefixCache": lambda: model.generate([[3]], prefix_cache={}, **one),
        "needs a LanguageModel": lambda: pair.generate([[3]], prefix_cache=PrefixCache(), **one),
        "needs a Seq2SeqTransformer": lambda: model.generate([[3]], decoder_prompt=[[3]], **one),
        "decoder_prompt must be integers": lambda: pair.generate([[3]], decoder_prompt=[3], **one),
        "must have 1 or 3 rows": lambda: pair.generate(PROMPTS, decoder_prompt=[[3], [4]], **one),
        "decoder_prompt must be in the vocab": lambda: pair.generate(
            [[3]], decoder_prompt=[[7]], **one
        ),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*quantiz")
@sweep("jit_compile", [True, False], every_backend=[True])
def test_int8_generates_what_the_whole_pass_of_keras_says(jit_compile):
    model = shaken(ka.LanguageModel(13, 8, 2, 2, tie_embeddings=True))
    model.quantize("int8")
    ka.enable_lora(model, 1, projections=["value"])
    for weight in model.trainable_weights:
        weight.assign(weight + 0.3)
    assert_greedy(model, PROMPTS[:1], atol=1e-3, jit_compile=jit_compile)
