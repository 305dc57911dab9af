"""Inputs at the edges, and invariants that hold for any input."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from keras import ops

import keras_attention as ka
from tests.helpers import (
    gradients,
    to_numpy,
)
from tests.layers.variants import MEMORY_REAL, MODERN, REAL, VARIANTS, B, D, F, H, N, T, attention
from tests.references import positions, soft_attention, transformer
from tests.references.compare import assert_close, normal, randomize, weights_of
from tests.references.multi_head import MultiHead
from tests.references.transformer import Block

X, Y = normal(B, F, D), normal(B, T, D)


def pair(layer, x, y):
    return layer(x, y)


def triple(layer, x, y):
    return layer(x, y, y)


def single(layer, x, y):
    return layer(x)


# name: (the layer, how to call it on two sequences, its reference on one row of each)
LAYERS = {
    "dense": (lambda **o: attention(implementation="dense", **o), pair, MultiHead(N)),
    "tiled": (lambda **o: attention(implementation="tiled", **o), pair, MultiHead(N)),
    "dot product": (
        lambda **o: ka.TransformerDotProductAttention(D, **o),
        triple,
        lambda w, x, y: transformer.dot_product_attention(x, y, y),
    ),
    "multi-head": (
        lambda **o: ka.TransformerMultiheadAttention(D, N, H, **o),
        triple,
        lambda w, x, y: MultiHead(N)(w["attention"], x, y),
    ),
    "positional encoding": (
        lambda **o: ka.TransformerPositionalEncoding(D, **o),
        single,
        lambda w, x, y: positions.Sinusoidal().add(w, x, np.arange(x.shape[-2])),
    ),
    "feed-forward": (
        lambda **o: ka.FeedForward(D, **o),
        single,
        lambda w, x, y: transformer.feed_forward(w, x),
    ),
    "encoder layer": (
        lambda **o: ka.TransformerEncoderLayer(D, N, H, **o),
        single,
        lambda w, x, y: Block(MultiHead(N))(w, x),
    ),
    "modern encoder": (
        lambda **o: ka.TransformerEncoder(D, N, 1, **VARIANTS[MODERN].options(), **o),
        single,
        lambda w, x, y: VARIANTS[MODERN].reference()(w, x),
    ),
    "decoder": (
        lambda **o: ka.TransformerDecoder(D, N, 1, H, **o),
        pair,
        VARIANTS["sinusoidal"].reference(causal=True, cross=True),
    ),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


@functools.cache
def built(name, dtype=None):
    """The layer with random weights, its call on (x, y), and its reference on (x, y)."""
    make, call, reference = LAYERS[name]
    layer = make(dtype=dtype)
    call(layer, X, Y)
    w = weights_of(randomize(layer))
    return layer, functools.partial(call, layer), functools.partial(reference, w)


class WithMask(keras.Layer):
    """Attaches a Keras mask and, unlike `Masking`, leaves what the padding holds."""

    def call(self, x, real):
        self.real = real
        return x + 0

    def compute_mask(self, x, previous_mask):
        return self.real


def masked(x, real):
    return WithMask()(ops.convert_to_tensor(x), ops.convert_to_tensor(real))


@pytest.mark.parametrize(
    ("rows", "source_length", "target_length"),
    [(0, F, T), (B, 0, T), (B, F, 0), (B, 0, 0), (1, 1, 1)],
    ids=["no rows", "no source", "no target", "no tokens", "one token"],
)
@every_layer
def test_empty_and_single_inputs_match_reference(name, rows, source_length, target_length):
    _, call, reference = built(name)
    x, y = X[:rows, :source_length], Y[:rows, :target_length]
    assert_close(call(x, y), reference(x, y))


@pytest.mark.parametrize(("rows", "length"), [(0, T), (B, 0), (1, 1)], ids=str)
def test_empty_and_single_inputs_to_soft_attention(rows, length):
    layer = ka.MultiHeadedAttention(D, D, D, N, ka.ConcatSoftAttention(2, 3, hidden_size=H))
    arguments = X[:rows, 0], Y[:rows, :length], Y[:rows, :length]
    layer(*arguments)
    w = weights_of(randomize(layer))
    expected = soft_attention.multi_headed(soft_attention.concat_score, N, w, *arguments)
    assert_close(layer(*arguments), expected)


@pytest.mark.parametrize("shape", [(0, F), (B, 0), (1, 1)], ids=str)
def test_empty_and_single_inputs_to_models(shape):
    tokens = np.ones(shape, "int32")
    assert tuple(ka.LanguageModel(11, D, N, 1, head_size=H)(tokens).shape) == (*shape, 11)
    model = ka.Seq2SeqTransformer(11, 17, D, N, 1, head_size=H)
    logits = to_numpy(model({"encoder_tokens": tokens, "decoder_tokens": tokens}))
    assert logits.shape == (*shape, 17) and np.isfinite(logits).all()


@every_layer
def test_nan_in_padding_and_rows_of_nothing_else_reach_no_output_or_gradient(name):
    layer, call, reference = built(name)
    real, memory_real = REAL.copy(), MEMORY_REAL.copy()
    real[0], memory_real[:2] = False, False

    def at_real(x, y):
        return ops.where(real[..., None], call(masked(x, real), masked(y, memory_real)), 0.0)

    def run(filler):
        x, y = (
            np.where(m[..., None], v, np.float32(filler)) for v, m in ((X, real), (Y, memory_real))
        )
        found = gradients(lambda *xy: ops.sum(at_real(*xy) ** 3), [x, y], layer.trainable_weights)
        return to_numpy(at_real(x, y)), found

    (output, found), (_, expected) = run(np.nan), run(0)
    for row in range(1, B):
        assert_close(output[row, real[row]], reference(X[row, real[row]], Y[row, memory_real[row]]))
    for gradient, clean in zip(found, expected, strict=True):
        assert_close(gradient, clean, 0)
    assert not found[0][~real].any() and not found[1][~memory_real].any()


@pytest.mark.tensorflow  # Elsewhere Keras rounds float64 to float32 by default.
@pytest.mark.parametrize("name", LAYERS)
def test_float64_keeps_its_precision(name):
    _, call, reference = built(name, "float64")
    x, y = X.astype("float64") / 3, Y.astype("float64") / 3
    assert_close(call(x, y), reference(x, y), 1e-11)


@every_layer
def test_float64_arrays_enter_a_float32_layer(name):
    _, call, reference = built(name)
    assert_close(call(X.astype("float64"), Y.astype("float64")), reference(X, Y))


@pytest.mark.parametrize("implementation", ["dense", "tiled"])
@pytest.mark.parametrize("size", [1e4, 1e15])
def test_huge_scores_pick_the_best_allowed_key(implementation, size):
    layer, _, reference = built(implementation)
    x, y = X * np.float32(size), Y * np.float32(size)

    def call(x, y):
        return layer(x, y, attention_mask=MEMORY_REAL[:, None]) / size

    assert_close(call(x, y), reference(x, y, allowed=MEMORY_REAL[:, None, None]) / size)
    found = gradients(lambda x, y: ops.sum(call(x, y)), [x, y], layer.trainable_weights)
    assert all(np.isfinite(gradient).all() for gradient in found)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("name", "traced"),
    [*((name, False) for name in LAYERS), ("multi-head", True), ("decoder", True)],
)
def test_ragged_batch_equals_each_row_alone(name, traced):
    import tensorflow as tf

    _, call, reference = built(name)
    lengths, memory_lengths = [F, 0, 1, 3, 4], [2, 3, 0, T, 1]
    ragged = tf.RaggedTensor.from_tensor(X, lengths), tf.RaggedTensor.from_tensor(Y, memory_lengths)
    output = to_numpy((tf.function(call, autograph=False) if traced else call)(*ragged))
    for row, (f, t) in enumerate(zip(lengths, memory_lengths, strict=True)):
        assert_close(output[row, :f], reference(X[row, :f], Y[row, :t]))


@pytest.mark.tensorflow
def test_ragged_keys_in_soft_attention_and_ragged_attention_input():
    import tensorflow as tf

    ragged = tf.RaggedTensor.from_tensor(Y, [2, 3, 0, T, 1])
    real = np.arange(T) < np.array([2, 3, 0, T, 1])[:, None]
    expected = soft_attention.attend(soft_attention.dot_score, {}, X[:, 0], Y, Y, real)
    assert_close(ka.DotProductSoftAttention(D)(X[:, 0], ragged, ragged), expected)
    layer, _, reference = built("dense")
    assert_close(layer(ka.AttentionInput(X, ragged)), reference(X, Y, allowed=real[:, None, None]))


@pytest.mark.tensorflow
def test_models_read_ragged_tokens_whatever_their_pad_token():
    import tensorflow as tf

    model = ka.LanguageModel(11, D, N, 1, head_size=H, pad_token=None)
    model.build()
    rows = [[3, 0, 5], [7], [1, 2]]
    output = to_numpy(randomize(model)(tf.ragged.constant(rows)))
    for found, row in zip(output, rows, strict=True):
        assert_close(found[: len(row)], to_numpy(model(np.array([row])))[0])


# Shapes stay fixed, since each new one costs a compilation; the masks and the options vary.
quick = settings(max_examples=12, derandomize=True, deadline=None, database=None)
variants = st.sampled_from(list(VARIANTS))
paddings = arrays(bool, (B, F), fill=st.nothing())
seeds = st.integers(0, 2**16)


@functools.cache
def decoder(name):
    stack = ka.TransformerDecoder(D, N, 1, H, **VARIANTS[name].options())
    stack(X, Y)
    randomize(stack)
    return lambda x, real, y=Y, memory_real=MEMORY_REAL: to_numpy(
        stack(x, y, mask=real, encoder_output_mask=memory_real)
    )


@pytest.mark.slow
@quick
@given(variants, paddings, seeds, st.sampled_from([0.0, 1e30, np.inf, np.nan]))
def test_where_padding_lies_and_what_it_holds_change_nothing(name, real, seed, filler):
    x = normal(B, F, D, seed=seed)
    moved_real = np.random.default_rng(seed).permuted(real, axis=1)
    moved = np.full_like(x, filler)
    moved[moved_real] = x[real]
    assert_close(decoder(name)(moved, moved_real)[moved_real], decoder(name)(x, real)[real])


@pytest.mark.slow
@quick
@given(variants, paddings, st.permutations(range(B)))
def test_batch_order_changes_nothing(name, real, order):
    shuffled = decoder(name)(X[order], real[order], Y[order], MEMORY_REAL[order])
    assert_close(shuffled, decoder(name)(X, real)[order])


@pytest.mark.slow
@quick
@given(variants, paddings, paddings, st.integers(1, F - 1), seeds)
def test_future_tokens_change_nothing(name, real, other_real, cut, seed):
    past = np.arange(F) < cut
    x = np.where(past[:, None], X, normal(B, F, D, seed=seed))
    changed = decoder(name)(x, np.where(past, real, other_real))
    assert_close(changed[:, :cut], decoder(name)(X, real)[:, :cut])
