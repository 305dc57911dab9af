"""`extend` over a cache gives what the reference gives for the whole sequence at once."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy
from tests.layers.variants import MEMORY_REAL, MODERN, REAL, VARIANTS, B, D, F, H, N, T, attention
from tests.references import positions
from tests.references.compare import assert_close, each_document, normal, randomize, weights_of
from tests.references.multi_head import CAUSAL, MultiHead

X, MEMORY = normal(B, F, D), normal(B, T, D)
PROMPT_THEN_STEPS = (3, 4, 5, 6)


def extend_in_pieces(layer, cache, x, real=None, cuts=PROMPT_THEN_STEPS):
    """Feed `x` through the cache, cut before each of `cuts`; the cache must keep its shapes."""
    shapes = [tuple(part.shape) for part in keras.tree.flatten(cache)]
    outputs = []
    for columns in np.split(np.arange(x.shape[1]), cuts):
        mask = None if real is None else real[:, columns]
        output, cache = layer.extend(x[:, columns], cache, mask=mask)
        outputs.append(to_numpy(output))
        assert [tuple(part.shape) for part in keras.tree.flatten(cache)] == shapes
    assert {shape[0] for shape in shapes} == {len(x)}
    return np.concatenate(outputs, 1)


def assert_cached_equals_reference(layer, reference, crosses=False, size=D, cuts=PROMPT_THEN_STEPS):
    layer(*[X, MEMORY][: 1 + crosses])
    w = weights_of(randomize(layer))

    def alone(row, columns):
        return reference(w, *[X[row, columns], MEMORY[row, MEMORY_REAL[row]]][: 1 + crosses])

    memory = (np.where(MEMORY_REAL[..., None], MEMORY, np.nan), MEMORY_REAL) if crosses else ()
    x = np.where(REAL[..., None], X, np.nan)
    output = extend_in_pieces(layer, layer.new_cache(B, F, *memory), x, REAL, cuts)
    assert_close(output[REAL], each_document(alone, size, REAL)[REAL])


@pytest.mark.parametrize("name", ["sinusoidal", "learned", "alibi", "window", "additive", MODERN])
def test_decoder_only_stack(name):
    variant = VARIANTS[name]
    stack = ka.TransformerDecoder(D, N, 2, H, cross_attention=False, **variant.options())
    assert_cached_equals_reference(stack, variant.reference(causal=True))


@pytest.mark.parametrize("name", ["rotary", "relative buckets"])
def test_stack_with_cross_attention(name):
    variant = VARIANTS[name]
    stack = ka.TransformerDecoder(D, N, 2, H, **variant.options())
    assert_cached_equals_reference(stack, variant.reference(causal=True, cross=True), crosses=True)


@pytest.mark.parametrize("cuts", [(), (1, 4)], ids=str)
def test_any_cutting_of_the_sequence(cuts):
    variant = VARIANTS[MODERN]
    stack = ka.TransformerDecoder(D, N, 1, H, cross_attention=False, **variant.options())
    assert_cached_equals_reference(stack, variant.reference(causal=True), cuts=cuts)


def test_decoder_layer():
    expected = VARIANTS["no position"].reference(causal=True, cross=True).block
    assert_cached_equals_reference(ka.TransformerDecoderLayer(D, N, H), expected, crosses=True)


def test_encoder_with_a_causal_template():
    stack = ka.TransformerEncoder(D, N, 1, attention=attention(pattern=ka.masks.Causal()))
    assert_cached_equals_reference(stack, VARIANTS["sinusoidal"].reference(causal=True))


@pytest.mark.parametrize("implementation", ["dense", "tiled"])
def test_attention_layer(implementation):
    layer = attention(
        key_value_head_count=3,
        pattern=ka.masks.Window(2, 0),
        position=ka.positions.Rotary(),
        implementation=implementation,
    )
    expected = MultiHead(N, key_value_head_count=3, window=(2, 0), position=positions.Rotary())
    assert_cached_equals_reference(layer, expected, size=N * H)


@pytest.mark.every_backend
def test_a_cache_is_a_value_that_extend_leaves_unchanged():
    layer = attention(pattern=ka.masks.Causal())
    layer(X)
    w = weights_of(randomize(layer))
    _, cache = layer.extend(X[:, :3], layer.new_cache(B, F))
    before = [to_numpy(part) for part in keras.tree.flatten(cache)]
    layer.extend(MEMORY[:, :3], cache)
    for part, old in zip(keras.tree.flatten(cache), before, strict=True):
        np.testing.assert_array_equal(to_numpy(part), old)
    assert_close(layer.extend(X[:, 3:6], cache)[0], MultiHead(N, window=CAUSAL)(w, X)[:, 3:6])


def test_extend_reads_a_keras_mask():
    layer = attention(pattern=ka.masks.Causal())
    layer(X)
    w = weights_of(randomize(layer))
    output, _ = layer.extend(keras.layers.Masking()(X * REAL[..., None]), layer.new_cache(B, F))
    reference = MultiHead(N, window=CAUSAL)
    expected = each_document(lambda row, columns: reference(w, X[row, columns]), N * H, REAL)
    assert_close(to_numpy(output)[REAL], expected[REAL])


def test_going_past_the_end_of_the_cache_is_an_error():
    layer = attention(pattern=ka.masks.Causal())
    layer(X)
    _, cache = layer.extend(X[:, :3], layer.new_cache(B, 3))
    with pytest.raises(ValueError, match="max_length"):
        layer.extend(X[:, 3:4], cache)
