import itertools

import numpy as np
import pytest
from keras import ops

from keras_attention.decoding import Beam, generate, generate_candidates
from tests.decoding.toy import Chain, arrays, rows

PAIRS = [(0, 1), (1, 1), (2, 0)]
STOP = 2


def candidates(chain, pairs, strategy, length):
    """For each row, its possible beams as `(tokens, score)`."""
    options = {"max_new_tokens": length, "strategy": strategy, "stop_tokens": STOP, "pad_token": 9}
    result = arrays(generate_candidates(*chain.arguments(pairs), **options))
    assert (result.tokens[np.arange(length) >= result.lengths[..., None]] == 9).all()
    assert ((result.lengths == 0) == np.isneginf(result.scores)).all()
    return [
        [(beam[:count].tolist(), score) for beam, count, score in zip(*row, strict=True) if count]
        for row in zip(*result, strict=True)
    ]


def ranked(chain, pair, sequences, penalty):
    return sorted(sequences, key=lambda s: -chain.score(pair, s) / len(s) ** penalty)


def assert_same(found, chain, pair, expected):
    assert [tokens for tokens, _ in found] == expected
    scores = [chain.score(pair, tokens) for tokens in expected]
    np.testing.assert_allclose([score for _, score in found], scores, atol=1e-5)


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_a_wide_beam_equals_exhaustive_search(penalty):
    chain = Chain(3, seed=1)
    every = [
        list(tokens)
        for length in range(1, 5)
        for tokens in itertools.product(range(3), repeat=length)
        if STOP not in tokens[:-1] and (length == 4 or tokens[-1] == STOP)
    ]
    assert len(every) == 31  # Fewer than the beams, so the last ones stay void.
    for pair, found in zip(PAIRS, candidates(chain, PAIRS, Beam(37, penalty), 4), strict=True):
        assert_same(found, chain, pair, ranked(chain, pair, every, penalty))


@pytest.mark.parametrize("penalty", [0.0, 0.8])
def test_a_narrow_beam_matches_the_reference(penalty):
    chain = Chain(5, seed=2)
    for pair, found in zip(PAIRS, candidates(chain, PAIRS, Beam(3, penalty), 6), strict=True):
        beams = [[]]
        for _ in range(6):
            grown = [[*beam, token] for beam in beams if STOP not in beam for token in range(5)]
            beams = ranked(chain, pair, grown + [b for b in beams if STOP in b], penalty)[:3]
        assert_same(found, chain, pair, beams)


def test_a_beam_that_ends_early_stops_growing_and_keeps_its_score():
    chain = Chain(3, sharpening=0.0)
    chain.table[:] = np.log([0.98, 0.01, 0.01])
    chain.table[1, 1] = np.log([0.4, 0.1, 0.5])
    [found] = candidates(chain, [(1, 1)], Beam(2, length_penalty=0), 5)
    assert [tokens for tokens, _ in found] == [[STOP], [0] * 5]
    np.testing.assert_allclose([s for _, s in found], np.log([0.5, 0.4 * 0.98**4]), atol=1e-6)


def test_one_beam_is_greedy():
    arguments, options = Chain(5).arguments(PAIRS), {"max_new_tokens": 7, "stop_tokens": STOP}
    greedy = rows(generate(*arguments, **options))
    assert rows(generate(*arguments, strategy=Beam(1), **options)) == greedy


def test_forbidden_tokens_and_dead_ends_are_never_returned():
    allowed = np.array([[0, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1]], bool)
    table = np.where(allowed, 0, -np.inf).astype("float32")

    def step(tokens, state):
        return ops.take(ops.convert_to_tensor(table), tokens, axis=0), state

    result = arrays(generate_candidates(step, (), [0], max_new_tokens=3, strategy=Beam(3)))
    assert result.tokens.tolist() == [[[2, 3, 3], [0, 0, 0], [0, 0, 0]]]
    np.testing.assert_allclose(result.scores, [[np.log(0.5), -np.inf, -np.inf]], atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [((0,), "beam_size"), ((2.5,), "beam_size"), ((2, float("nan")), "length_penalty")],
)
def test_a_bad_option_is_named(arguments, name):
    with pytest.raises(ValueError, match=name):
        Beam(*arguments)
