"""Position schemes over long distances, where their formulas differ most."""

import json
import math
from functools import partial

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import sweep, to_numpy
from tests.references import positions as reference
from tests.references.compare import assert_close, assert_matches, normal, randomize, weights_of
from tests.references.multi_head import CAUSAL, MultiHead

B, N, F, D, H = 2, 3, 7, 13, 16
X = normal(B, F, D)
AT = np.array([0, 1, 2, 5, 11, 23, 47], "int32")

# name: (the arguments of Rotary, its reference)
ROTARY = {
    "default": (dict, reference.Rotary()),
    "interleaved": (lambda: {"pairing": "interleaved"}, reference.Rotary(interleaved=True)),
    "partial": (lambda: {"base": 500.0, "fraction": 0.25}, reference.Rotary(500.0, fraction=0.25)),
    "linear": (
        lambda: {"scaling": ka.positions.LinearScaling(4.0)},
        reference.Rotary(rescale=lambda frequencies: frequencies / 4),
    ),
    "llama 3": (
        lambda: {"base": 100.0, "scaling": ka.positions.Llama3Scaling(8.0, 1.0, 4.0, 64)},
        reference.Rotary(
            100.0,
            rescale=partial(
                reference.llama3_frequencies, factor=8, low=1, high=4, original_length=64
            ),
        ),
    ),
    "yarn": (
        lambda: {"scaling": ka.positions.YarnScaling(factor=4.0, original_length=1024)},
        reference.Rotary(
            rescale=partial(reference.yarn_frequencies, factor=4, original_length=1024),
            magnitude=1 + 0.1 * math.log(4),
        ),
    ),
}


def through_json(layer):
    config = json.dumps(keras.saving.serialize_keras_object(layer))
    return keras.saving.deserialize_keras_object(json.loads(config))


@sweep("name", ROTARY, every_backend=["yarn"])
def test_rotary_matches_complex_rotation_after_a_config_round_trip(name):
    options, expected = ROTARY[name]
    layer = through_json(ka.MultiHeadAttention(N, H, position=ka.positions.Rotary(**options())))
    assert_matches(
        layer,
        partial(MultiHead(N, position=expected), positions=AT),
        X,
        call=partial(layer, positions=np.tile(AT, (B, 1))),
        differentiate=name == "partial",
    )


@pytest.mark.parametrize("scheme", ["Rotary", "Alibi", "RelativeBuckets"])
@pytest.mark.parametrize(("policy", "error"), [("mixed_float16", 0.01), ("mixed_bfloat16", 0.06)])
def test_relative_schemes_tell_far_neighbours_apart_in_half_precision(scheme, policy, error):
    layer = ka.MultiHeadAttention(N, H, position=getattr(ka.positions, scheme)(), dtype=policy)
    layer(X)
    expected = MultiHead(N, position=getattr(reference, scheme)())(weights_of(randomize(layer)), X)
    assert_close(layer(X, positions=np.tile(np.arange(F) + 5000, (B, 1))), expected, error)


def test_reference_slopes_are_the_published_ones():
    assert reference.alibi_slopes(8).tolist() == [2.0**-i for i in range(1, 9)]
    assert reference.alibi_slopes(6).tolist() == [2.0**-i for i in (2, 4, 6, 8, 1, 3)]


@pytest.mark.parametrize("head_count", [1, 3, 8, 12])
def test_alibi_for_any_head_count(head_count):
    layer = ka.MultiHeadAttention(head_count, 2, position=ka.positions.Alibi())
    expected = MultiHead(head_count, position=reference.Alibi())
    assert_matches(layer, expected, X, differentiate=False)


@pytest.mark.parametrize(
    ("arguments", "causal"),
    [((), False), ((), True), ((32, 128, False), False), ((32, 128, True), True), ((20, 80), True)],
    ids=str,
)
def test_every_distance_falls_in_its_bucket(arguments, causal):
    layer = ka.MultiHeadAttention(
        N,
        2,
        position=ka.positions.RelativeBuckets(*arguments),
        pattern=ka.masks.Causal() if causal else None,
    )
    x = normal(1, 139, 2)
    layer(x)
    expected = MultiHead(
        N,
        position=reference.RelativeBuckets(*arguments),
        window=CAUSAL if causal else (math.inf, math.inf),
    ).weights(weights_of(randomize(layer)), x)
    assert_close(layer.attention_weights(x), expected)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: ka.positions.RelativeBuckets(8, 7), (8, N)),
        (lambda: ka.positions.Learned(F), (F, D)),
    ],
    ids=["buckets", "learned"],
)
def test_a_stack_has_one_table_for_all_its_layers(make, shape):
    stack = ka.TransformerDecoder(D, N, 2, H, position=make())
    stack(X, X)
    assert [tuple(v.shape) for v in stack.weights].count(shape) == 1


def test_learned_positions_count_real_tokens_against_their_limit():
    stack = ka.TransformerEncoder(D, N, 1, H, position=ka.positions.Learned(F - 2))
    padded = stack(X, mask=np.tile(np.arange(F) >= 2, (B, 1)))
    assert_close(to_numpy(padded)[:, 2:], stack(X[:, 2:]))
    with pytest.raises(ValueError, match="max_length"):
        stack(X, mask=np.tile(np.arange(F) >= 1, (B, 1)))
    with pytest.raises(ValueError, match="max_length"):
        stack(X[:, :2], positions=np.array([[0, -1], [0, 1]]))


@pytest.mark.parametrize(
    "make",
    [
        lambda position: position,
        lambda position: ka.MultiHeadAttention(N, H, position=position),
        lambda position: ka.TransformerEncoder(D, N, 1, H, position=position),
    ],
    ids=["by itself", "in attention", "in a stack"],
)
def test_padding_may_be_given_any_position(make):
    layer, real = make(ka.positions.Learned(F)), np.tile(np.arange(F) >= 2, (B, 1))
    layer(X)
    given = np.tile([-1, 99, *range(F - 2)], (B, 1))
    padded = randomize(layer)(X, positions=given, mask=real)
    assert_close(to_numpy(padded)[:, 2:], layer(X[:, 2:]))


def test_an_absolute_scheme_in_attention_reaches_its_inputs_even_with_no_key_to_stand_on():
    layer = ka.MultiHeadAttention(N, H, position=ka.positions.Learned(F), pattern=ka.masks.Causal())
    layer(X)
    w = weights_of(randomize(layer))
    placed = X + w["position"]["embeddings"]
    output = to_numpy(layer(X[:, -2:], X, target_mask=np.array([[True] * F, [False] * F])))
    assert_close(output[0], MultiHead(N, window=CAUSAL)(w, placed[0])[-2:])
    assert not output[1].any()


@pytest.mark.parametrize(
    ("cause", "mistake"),
    [
        ("max_length", lambda: ka.positions.Learned(0)),
        ("base", lambda: ka.positions.Rotary(base=0)),
        ("pairing", lambda: ka.positions.Rotary(pairing="adjacent")),
        ("fraction", lambda: ka.positions.Rotary(fraction=1.5)),
        ("scaling", lambda: ka.positions.Rotary(scaling=2.0)),
        ("factor", lambda: ka.positions.LinearScaling(0)),
        ("high_frequency_factor", lambda: ka.positions.Llama3Scaling(8.0, 4.0, 4.0, 64)),
        ("head_size", lambda: ka.MultiHeadAttention(N, 5, position=ka.positions.Rotary())(X)),
        ("bucket_count", lambda: ka.positions.RelativeBuckets(1)),
        ("max_distance", lambda: ka.positions.RelativeBuckets(32, 8)),
    ],
)
def test_mistake_is_named(cause, mistake):
    with pytest.raises(ValueError, match=cause):
        mistake()
