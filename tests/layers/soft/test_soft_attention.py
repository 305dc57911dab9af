"""The pydrobert design: global soft attention over any axis."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.helpers import to_numpy
from tests.references import soft_attention as reference
from tests.references.compare import (
    assert_close,
    assert_matches,
    coin_flips,
    normal,
    randomize,
    weights_of,
)

B, N, F, T, Q, K, V = 2, 3, 5, 7, 11, 13, 17


@keras.saving.register_keras_serializable(package="tests")
class DistanceAttention(ka.GlobalSoftAttention):
    """What a user writes: nothing but a score."""

    def score(self, query, key):
        return -0.1 * ops.sum(ops.square(ops.expand_dims(query, self.axis) - key), axis=-1)


# name: (the layer for an axis, its reference score)
SCORES = {
    "dot": (
        lambda axis: ka.DotProductSoftAttention(K, axis, scale_factor=0.3),
        partial(reference.dot_score, scale_factor=0.3),
    ),
    "general": (
        lambda axis: ka.GeneralizedDotProductSoftAttention(Q, K, axis, use_bias=True),
        reference.general_score,
    ),
    "concat": (
        lambda axis: ka.ConcatSoftAttention(Q, K, axis, use_bias=True, hidden_size=19),
        reference.concat_score,
    ),
    "subclass": (
        lambda axis: DistanceAttention(K, K, axis),
        lambda w, query, key: -0.1 * ((query - key) ** 2).sum(-1),
    ),
}

# name: (axis, then the shapes of query, key, value and mask without their features)
LAYOUTS = {
    "batch first": (1, (B,), (B, T), (B, T), (B, T)),
    "time first": (0, (B,), (T, B), (T, B), (T, B)),
    "no batch": (0, (), (T,), (T,), (T,)),
    "negative axis": (-3, (B, N), (B, T, N), (B, T, N), (B, T, 1)),
    "many queries": (2, (B, F), (B, 1, T), (B, 1, T), (B, F, T)),
    "many queries, time first": (0, (F, B), (T, 1, B), (T, 1, B), (T, F, 1)),
    "one query for all rows": (1, (1,), (B, T), (B, T), (1, T)),
    "only the value has a batch": (1, (1,), (1, T), (B, T), (1, T)),
    "only the mask has a batch": (1, (1,), (1, T), (1, T), (B, T)),
    "all broadcast": (1, (B, 1, F), (1, T, N, 1), (B, T, 1, 1), (B, T, 1, F)),
}
DIFFERENTIATED = ("batch first", "many queries")


def inputs(layout, query_size, key_size):
    _, query, key, value, mask = LAYOUTS[layout]
    return (normal(*query, query_size), normal(*key, key_size), normal(*value, V)), coin_flips(
        *mask
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SCORES)
def test_single_head_matches_reference(name, layout):
    (make, score), axis = SCORES[name], LAYOUTS[layout][0]
    layer = make(axis)
    arguments, mask = inputs(layout, layer.query_size, K)
    assert_matches(
        layer,
        partial(reference.attend, score, allowed=mask, axis=axis),
        *arguments,
        call=partial(layer, attention_mask=mask),
        differentiate=layout in DIFFERENTIATED,
    )


@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, "batch first") for name in SCORES]
    + [("concat", layout) for layout in ("time first", "no batch", "many queries")]
    + [("general", "all broadcast"), ("subclass", "many queries, time first")],
)
def test_multi_headed_matches_reference(name, layout):
    (make, score), axis = SCORES[name], LAYOUTS[layout][0]
    biases = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
    layer = ka.MultiHeadedAttention(23, 29, V, N, make(axis), 31, 37, **biases)
    arguments, mask = inputs(layout, 23, 29)
    assert_matches(
        layer,
        partial(reference.multi_headed, score, N, allowed=mask, axis=axis),
        *arguments,
        call=partial(layer, attention_mask=mask),
        differentiate=layout in DIFFERENTIATED,
    )


@pytest.mark.parametrize("layout", ["batch first", "many queries, time first"])
@pytest.mark.parametrize("name", SCORES)
def test_attention_weights_have_the_shape_of_the_scores(name, layout):
    (make, score), axis = SCORES[name], LAYOUTS[layout][0]
    layer = make(axis)
    (query, key, value), mask = inputs(layout, layer.query_size, K)
    layer(query, key, value)
    expected = reference.weights(score, weights_of(randomize(layer)), query, key, mask, axis)
    assert_close(layer.attention_weights(query, key, value, attention_mask=mask), expected)


@pytest.mark.parametrize("name", ["dot", "general", "concat"])
def test_score_gives_the_raw_scores(name):
    make, score = SCORES[name]
    layer = make(2)
    (query, key, value), _ = inputs("many queries", layer.query_size, K)
    layer(query, key, value)
    expected = score(weights_of(randomize(layer)), query[:, :, None], key)
    assert_close(layer.score(*map(ops.convert_to_tensor, (query, key))), expected)


def test_defaults_are_batch_first_unscaled_and_unmasked():
    arguments, _ = inputs("batch first", K, K)
    expected = reference.attend(reference.dot_score, {}, *arguments)
    assert_close(ka.DotProductSoftAttention(K)(*arguments), expected)


def test_weights_have_the_shapes_and_distributions_of_the_origin():
    def assert_uniform(variable, shape, fan_in):
        values = to_numpy(variable) * fan_in**0.5
        assert values.shape == shape
        assert 0.9 < np.abs(values).max() <= 1 + 1e-6
        assert values.std() == pytest.approx(3**-0.5, rel=0.1)

    keras.utils.set_random_seed(0)
    general = ka.GeneralizedDotProductSoftAttention(499, K, use_bias=True)
    concat = ka.ConcatSoftAttention(Q, K, use_bias=True)
    wrapper = ka.MultiHeadedAttention(499, K, V, 29, concat, use_key_bias=True)
    arguments, _ = inputs("batch first", 499, K)
    general(*arguments), wrapper(*arguments)
    assert_uniform(general.weight, (499, K), K)
    assert_uniform(general.bias, (499,), K)
    assert_uniform(concat.weight, (1000, Q + K), Q + K)
    assert_uniform(concat.bias, (1000,), Q + K)
    assert to_numpy(concat.v).shape == (1000,)
    assert to_numpy(concat.v).std() == pytest.approx(1, rel=0.1)
    assert_uniform(wrapper.query_projection.kernel, (499, 29 * Q), 499)
    assert_uniform(wrapper.key_projection.bias, (29 * K,), K)
    assert_uniform(
        wrapper.output_projection.kernel, (29, V), 29
    )  # Value heads are at least 1 wide.


@pytest.mark.parametrize("part", ["query", "key", "value", "output"])
def test_the_four_bias_switches_are_independent(part):
    single = ka.DotProductSoftAttention(K)
    layer = ka.MultiHeadedAttention(Q, K, V, N, single, **{f"use_{part}_bias": True})
    assert tuple(layer(*inputs("batch first", Q, K)[0]).shape) == (B, V)
    assert [name for name, w in weights_of(layer).items() if "bias" in w] == [f"{part}_projection"]
    assert tuple(layer.value_projection.kernel.shape) == (V, N * (V // N))


def test_the_wrapper_shares_its_layer_and_leaves_its_weights_alone():
    single = ka.GeneralizedDotProductSoftAttention(Q, K)
    arguments, _ = inputs("batch first", Q, K)
    single(*arguments)
    before = to_numpy(single.weight)
    wrapper = ka.MultiHeadedAttention(Q, K, V, N, single)
    wrapper(*arguments)
    assert wrapper.single_head_attention is single
    assert single.bias is None
    assert_close(single.weight, before, 0)
