import keras
import numpy as np
import pytest
from keras import ops

from keras_attention.decoding import Sample, generate
from tests.decoding.toy import Chain, arrays, rows

LOGITS = np.array([0.3, 2.0, -1.0, 1.1, -0.2, 1.6, -np.inf], "float32")
DRAW_COUNT = 20_000


def fixed_step(tokens, state):
    return ops.zeros((ops.shape(tokens)[0], 1)) + ops.convert_to_tensor(LOGITS), state


def filtered(seen, temperature=1.0, top_k=None, top_p=None, repetition_penalty=1.0):
    logits = LOGITS.astype("float64")
    for token in set(seen):
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
    weights = np.exp(logits / temperature)
    kept = list(np.argsort(-weights)[:top_k])
    while top_p and weights[kept[:-1]].sum() >= top_p * np.sort(weights)[::-1][:top_k].sum():
        kept.pop()
    weights[[token not in kept for token in range(len(weights))]] = 0
    return weights / weights.sum()


def assert_frequencies(values, probabilities):
    """Within 4.5 standard errors, which for an impossible value means never."""
    found = np.bincount(values, minlength=len(probabilities)) / len(values)
    errors = np.sqrt(probabilities * (1 - probabilities) / len(values))
    assert (np.abs(found - probabilities) <= 4.5 * errors + 1e-12).all(), (found, probabilities)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_k": 100},
        {"top_p": 0.8},
        {"top_p": 1e-9},
        {"temperature": 2.0, "top_k": 4, "top_p": 0.7},
        {"repetition_penalty": 2.5, "top_k": 5},
    ],
    ids=str,
)
def test_frequencies_of_two_steps_match_the_filtered_distribution(options):
    prompt = np.tile([3, 1, 4], (DRAW_COUNT, 1))
    result = generate(
        fixed_step,
        (),
        prompt[:, -1],
        max_new_tokens=2,
        strategy=Sample(**options, seed=0),
        prompt=prompt,
        prompt_mask=prompt != 3,
    )
    first = filtered([1, 4], **options)
    joint = np.stack([first[token] * filtered([1, 4, token], **options) for token in range(7)])
    tokens, _, scores = arrays(result)
    assert_frequencies(tokens[:, 0] * 7 + tokens[:, 1], joint.ravel())
    np.testing.assert_allclose(scores, np.log(filtered([])[tokens]).sum(axis=1), atol=1e-5)


def draw(seed, count, length=12):
    starts = np.zeros(count, "int32")
    result = generate(fixed_step, (), starts, max_new_tokens=length, strategy=Sample(seed=seed))
    return arrays(result).tokens


@pytest.mark.every_backend
def test_neighbouring_seeds_draw_independently():
    tokens = draw(np.arange(DRAW_COUNT), DRAW_COUNT, length=1).reshape(-1, 2)
    assert_frequencies(tokens[:, 0] * 7 + tokens[:, 1], np.outer(*[filtered([])] * 2).ravel())


def test_a_row_with_its_own_seed_ignores_its_place():
    batch = draw([5, -6, 5], 3)
    np.testing.assert_array_equal(batch, np.concatenate([draw(5, 1), draw(-6, 1), draw(5, 1)]))
    assert (batch[0] != batch[1]).any()


def test_without_a_seed_calls_differ_and_follow_the_global_seed():
    keras.utils.set_random_seed(3)
    first, second = draw(None, 2), draw(None, 2)
    keras.utils.set_random_seed(3)
    np.testing.assert_array_equal(draw(None, 2), first)
    assert (first != second).any()


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-20}, {"top_k": 1}, {"top_p": 1e-9}], ids=str
)
def test_the_limits_are_greedy(options):
    # These logits end in a product, which XLA rounds in one use and fuses unrounded into another.
    arguments = Chain(7).arguments(list(np.ndindex(7, 7)))
    sampled = generate(*arguments, max_new_tokens=6, strategy=Sample(**options))
    assert rows(sampled) == rows(generate(*arguments, max_new_tokens=6))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("inf")),
        ("top_k", 0),
        ("top_k", 0.9),
        ("top_p", 0),
        ("top_p", 40),
        ("repetition_penalty", 0),
        ("seed", 1.5),
        ("seed", 2**40),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        Sample(**{name: value})
