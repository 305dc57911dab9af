"""Rules, stop sequences and beams that are set aside, against plain Python on lists."""

import itertools

import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.decoding import (
    Beam,
    Force,
    MinLength,
    NoRepeatNgram,
    RepetitionPenalty,
    Rule,
    Sample,
    Suppress,
)
from tests.decoding.toy import Chain, arrays, rows
from tests.helpers import sweep

CHAIN, NEW = Chain(5), 7
PAIRS = list(itertools.product(range(5), repeat=2))


class AfterEven(Rule):
    def apply(self, logits, text):
        return logits + ops.where(text.tokens[:, -1:] % 2 == 0, ops.one_hot(3, 5), 0.0)


def repeats(size):
    def changes(text):
        seen = {tuple(text[i : i + size]) for i in range(len(text) - size + 1)}
        return only([x for x in range(5) if (*text[len(text) - size + 1 :], x) in seen])

    return changes


def only(tokens, value=-np.inf):
    return np.where(np.isin(range(5), tokens), value, 0)


# The options, and what they add to the log-probabilities after a text.
CASES = {
    "none": ({}, lambda text: 0),
    "min length": ({"rules": [MinLength(3)]}, lambda text: only([1] * (len(text) < 2 + 3))),
    "no pair twice": ({"rules": [NoRepeatNgram(2)]}, repeats(2)),
    "no triple twice, and no 4": (
        {"rules": [NoRepeatNgram(3), Suppress([4])]},
        lambda text: repeats(3)(text) + only([4]),
    ),
    "a user's": ({"rules": [AfterEven()]}, lambda text: only([3], text[-1] % 2 == 0)),
    "stop sequences": ({"stop_sequences": [[2, 2], [0, 3, 4], [4] * 9]}, lambda text: 0),
}


def has_ended(new, options):
    endings = [[1], *options.get("stop_sequences", ())]
    return len(new) == NEW or any(new[-len(x) :] == x for x in endings)


def decoded(options, **others):
    """The prompts have padding in the middle."""
    prompt = np.insert(PAIRS, 1, 4, axis=1)
    mask = np.broadcast_to([True, False, True], prompt.shape).copy()
    others |= {"prompt": prompt, "prompt_mask": mask, "max_new_tokens": NEW, "stop_tokens": 1}
    return arrays(ka.decoding.generate_candidates(*CHAIN.arguments(PAIRS), **options, **others))


@sweep("name", CASES, every_backend=["no triple twice, and no 4"])
def test_greedy_decoding(name):
    options, changes = CASES[name]
    found = decoded(options)
    for pair, tokens, length, score in zip(PAIRS, *found, strict=True):
        new, total = [], 0
        while not has_ended(new, options):
            gains = CHAIN.log_probabilities([*pair, *new]) + changes([*pair, *new])
            new, total = [*new, int(gains.argmax())], total + gains.max()
        assert tokens[0, : length[0]].tolist() == new
        assert score[0] == pytest.approx(total, abs=1e-4)


def set_aside(pair, options, changes, size, penalty):
    def rank(beam):
        return beam[0] / len(beam[1]) ** penalty

    running, aside = [(0.0, [])], []
    while running and not (len(aside) == size and rank(running[0]) <= rank(aside[-1])):
        grown = []
        for score, new in running:
            gains = CHAIN.log_probabilities([*pair, *new]) + changes([*pair, *new])
            grown += [(score + x, [*new, token]) for token, x in enumerate(gains) if x > -np.inf]
        grown.sort(reverse=True)
        aside += [x for x in grown[:size] if has_ended(x[1], options)]
        aside = sorted(aside, key=rank, reverse=True)[:size]
        running = [x for x in grown if not has_ended(x[1], options)][:size]
    return aside


@sweep("name", CASES, every_backend=["stop sequences"])
def test_finished_beams_are_set_aside(name):
    options, changes = CASES[name]
    penalty = [1.0, 0.0, 2.0][list(CASES).index(name) % 3]
    found = decoded(options, strategy=Beam(3, penalty, finished="set_aside"))
    for pair, tokens, lengths, scores in zip(PAIRS, *found, strict=True):
        expected = set_aside(pair, options, changes, 3, penalty)
        assert [x[:n].tolist() for x, n in zip(tokens, lengths, strict=True)] == [
            x for _, x in expected
        ]
        np.testing.assert_allclose(scores, [x for x, _ in expected], atol=1e-4)


def test_competing_beams_rank_by_the_models_own_probabilities_under_a_rule():
    options = {"max_new_tokens": 2, "strategy": Beam(9), "rules": [Suppress([0, 1])]}
    found = arrays(ka.decoding.generate_candidates(*CHAIN.arguments([(2, 3)]), **options))
    every = sorted(itertools.product([2, 3, 4], repeat=2), key=lambda x: -CHAIN.score((2, 3), x))
    np.testing.assert_array_equal(found.tokens[0], every)


def test_sampling_obeys_rules():
    options = {"max_new_tokens": 4, "strategy": Sample(9.0, seed=0), "rules": [NoRepeatNgram(1)]}
    found = rows(ka.decoding.generate(*CHAIN.arguments(PAIRS), **options))
    assert all(
        sorted([pair[1], *x]) == [0, 1, 2, 3, 4] for pair, x in zip(PAIRS, found, strict=True)
    )


class Shrinking(Rule):
    def apply(self, logits, text):
        return logits[:, 1:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"rules": MinLength(2)}, "rules must list"),
        (lambda: {"rules": [Suppress([5])]}, "Suppress must be below the vocabulary size, 5"),
        (lambda: {"rules": [Suppress("ab")]}, "tokens must"),
        (lambda: {"rules": [NoRepeatNgram(0)]}, "size must"),
        (lambda: {"rules": [Shrinking()]}, "Shrinking.apply must return logits of shape"),
        (lambda: {"stop_sequences": [2, 2]}, "stop_sequences must list sequences"),
        (lambda: {"stop_sequences": ["\n\n"]}, "stop_sequences must list sequences"),
        (lambda: {"stop_sequences": [[]]}, "one or more tokens"),
        (lambda: {"stop_sequences": [[2, 5]]}, "stop_sequences must be below"),
        (lambda: {"strategy": Beam(2, finished="aside")}, "finished must"),
        (lambda: {"strategy": Beam(2, early_stopping=True)}, 'needs finished="set_aside"'),
        (lambda: {"rules": [Force(5, 0)]}, "Force must be below the vocabulary size, 5"),
        (lambda: {"rules": [Force([], 0)]}, "one token or more"),
        (lambda: {"rules": [Force(3, -1, counts_prompt=True)]}, "step must"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ka.decoding.generate(*CHAIN.arguments(PAIRS), max_new_tokens=2, **options())


def test_a_forced_token_is_certain_whatever_other_rules_say():
    rules = [Force(3, 0), Force(4, -1), Force(0, 4, counts_prompt=True), Suppress([1, 4])]
    found = decoded({"rules": rules})
    for pair, [tokens], [score] in zip(PAIRS, found.tokens.tolist(), found.scores, strict=True):
        assert (tokens[0], tokens[2], tokens[-1]) == (3, 0, 4)
        free = [CHAIN.log_probabilities([*pair, *tokens[:i]])[tokens[i]] for i in (1, 3, 4, 5)]
        assert score == pytest.approx(sum(free), abs=1e-4)


def test_a_repetition_penalty_acts_once_and_is_no_part_of_a_greedy_score():
    own = Sample(0.0, repetition_penalty=3.0)
    expected, found = decoded({"strategy": own}), decoded({"rules": [RepetitionPenalty(3.0)]})
    assert not np.array_equal(found.tokens, decoded({}).tokens)
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)
    both = decoded({"strategy": own, "rules": [RepetitionPenalty(0.1)]})
    np.testing.assert_array_equal(both.tokens, expected.tokens)
