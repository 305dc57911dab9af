"""The Shumai design, with its own defaults."""

from functools import partial

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy
from tests.references import transformer as reference
from tests.references.basics import gelu, silu
from tests.references.compare import (
    assert_close,
    assert_matches,
    coin_flips,
    normal,
    randomize,
    weights_of,
)
from tests.references.multi_head import CAUSAL, MultiHead
from tests.references.positions import sinusoids
from tests.references.transformer import Block, Stack

B, N, F, T, H, D, HIDDEN = 2, 3, 5, 7, 11, 13, 17
X, MEMORY = normal(B, F, D), normal(B, T, D)
ENCODER = Block(MultiHead(N))
DECODER = Block(MultiHead(N, window=CAUSAL), MultiHead(N))
batch_axes = pytest.mark.parametrize("batch", [(B,), (), (B, 19)])


@pytest.mark.parametrize("size", [1, 2, D])
def test_positional_encoding_calculates_any_range(size):
    layer = ka.TransformerPositionalEncoding(size, init_sequence_length=3)
    assert_close(layer.calculate(2, 9), sinusoids(np.arange(2, 9), size))


@batch_axes
def test_positional_encoding_adds_its_table_past_the_initial_length(batch):
    layer, x = ka.TransformerPositionalEncoding(D, init_sequence_length=3), normal(*batch, F, D)
    assert_matches(layer, lambda w, x: x + sinusoids(np.arange(F), D), x)


ATTENTIONS = {
    "dot product": (
        lambda: ka.TransformerDotProductAttention(D),
        lambda w, *x, allowed: reference.dot_product_attention(*x, allowed),
    ),
    "multi-head": (
        lambda: ka.TransformerMultiheadAttention(D, N, H),
        lambda w, *x, allowed: MultiHead(N)(w["attention"], *x, allowed=allowed[..., None, :, :]),
    ),
}


@batch_axes
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_with_blocked_matches_reference(name, batch):
    make, expected = ATTENTIONS[name]
    layer, allowed = make(), coin_flips(F, T)
    assert_matches(
        layer,
        partial(expected, allowed=allowed),
        *(normal(*batch, F, D), normal(*batch, T, D), normal(*batch, T, D, seed=1)),
        call=partial(layer, blocked=1 - allowed.astype("int32")),
        differentiate=batch == (B,),
    )


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_mask_and_blocked_both_apply(name):
    make, expected = ATTENTIONS[name]
    layer, mask, blocked = make(), coin_flips(B, F, T), ~coin_flips(F, T)
    assert_matches(
        layer,
        partial(expected, allowed=mask & ~blocked),
        *(X, MEMORY, normal(B, T, D, seed=1)),
        call=partial(layer, attention_mask=mask, blocked=blocked),
    )


def test_self_attention_mask_blocks_the_future():
    blocked = to_numpy(ka.TransformerDecoderLayer.get_self_attention_mask(3))
    assert blocked.tolist() == [[0, 1, 1], [0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {}),
        ({"activation": "gelu", "use_bias": False}, {"activation": gelu}),
        ({"activation": "silu", "gated": True}, {"activation": silu, "gated": True}),
    ],
    ids=["relu", "gelu", "gated silu"],
)
def test_feed_forward_matches_reference(options, expected):
    layer = ka.FeedForward(D, HIDDEN, **options)
    assert_matches(layer, partial(reference.feed_forward, **expected), X)
    assert tuple(layer.hidden_projection.kernel.shape) == (D, HIDDEN)
    assert {"bias" in w for w in weights_of(layer).values()} == {options.get("use_bias", True)}


# name: (the layer, its reference, whether it takes an encoder's output)
LAYERS = {
    "encoder layer": (partial(ka.TransformerEncoderLayer, D, N, H, HIDDEN), ENCODER, False),
    "decoder layer": (partial(ka.TransformerDecoderLayer, D, N, H, HIDDEN), DECODER, True),
    "encoder": (partial(ka.TransformerEncoder, D, N, 2, H, HIDDEN, 3), Stack(ENCODER), False),
    "decoder": (partial(ka.TransformerDecoder, D, N, 2, H, HIDDEN, 3), Stack(DECODER), True),
}


@batch_axes
@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_stacks_match_reference(name, batch):
    make, expected, crosses = LAYERS[name]
    arguments = [normal(*batch, F, D), normal(*batch, T, D)][: 1 + crosses]
    assert_matches(make(), expected, *arguments, differentiate=batch == (B,))


@pytest.mark.parametrize("name", LAYERS)
def test_masks_and_bias_reach_the_right_attention(name):
    make, expected, crosses = LAYERS[name]
    layer, mask, bias = make(), coin_flips(B, F, F), normal(B, N, F, F)
    options = {"attention_mask": mask, "attention_bias": bias}
    expected = partial(expected, allowed=mask[:, None], bias=bias)
    if crosses:
        cross, real = coin_flips(B, F, T), coin_flips(B, T)
        options |= {"cross_attention_mask": cross, "encoder_output_mask": real}
        expected = partial(expected, cross_allowed=cross[:, None] & real[:, None, None])
    arguments = [X, MEMORY][: 1 + crosses]
    assert_matches(layer, expected, *arguments, call=partial(layer, **options), differentiate=False)


def test_norm_epsilon_is_one_millionth():
    layer, tiny = ka.TransformerEncoderLayer(D, N, H), X * 1e-3  # Its variance is near epsilon.
    layer(tiny)
    assert_close(layer(tiny), ENCODER(weights_of(layer), tiny))


def test_default_sizes_split_the_model_among_heads():
    layer = ka.TransformerDecoderLayer(N * H, N)
    layer(normal(B, F, N * H), normal(B, T, N * H))
    assert {tuple(v.shape) for v in layer.weights} == {(N * H, N * H), (N * H,)}
    assert layer.attention.head_size == layer.cross_attention.head_size == H


def test_a_stack_has_its_layer_count_and_each_layer_starts_differently():
    keras.utils.set_random_seed(0)
    stack = ka.TransformerDecoder(D, N, 3, H, attention=ka.MultiHeadAttention(N, H), seed=1)
    stack(X, MEMORY)
    kernels = [to_numpy(v) for v in stack.weights if v.ndim == 2]
    assert len({kernel.flat[0] for kernel in kernels}) == len(kernels) == 3 * 10


def test_initial_values_follow_width_and_depth_unless_the_template_names_an_initializer():
    keras.utils.set_random_seed(0)
    named = ka.FeedForward(64, weight_initializer=keras.initializers.TruncatedNormal(stddev=0.5))
    stack = ka.TransformerEncoder(64, 2, 4, None, 256)
    block, lone = (
        ka.TransformerEncoderLayer(64, 2, feed_forward=named),
        ka.MultiHeadAttention(2, 32),
    )
    for layer in (stack, block, lone):
        layer.build((None, None, 64))
    for projection, stddev in [
        (stack.blocks[0].attention.query_projection, 1 / 8),
        (stack.blocks[0].attention.output_projection, 1 / 8 / 4),
        (stack.blocks[3].feed_forward.output_projection, 1 / 16 / 4),
        (block.attention.output_projection, 1 / 8 / 2),
        (block.feed_forward.hidden_projection, 0.5),
        (lone.query_projection, 0.02),
    ]:  # Cutting a normal distribution at two deviations leaves 0.8796 of one.
        assert to_numpy(projection.kernel).std() == pytest.approx(0.8796 * stddev, rel=0.05)


def test_input_scale_multiplies_the_input_before_the_positions_are_added():
    stack = ka.TransformerEncoder(D, N, 1, H, input_scale=3.0)
    assert_matches(stack, lambda w, x: Stack(ENCODER)(w, 3 * x), X / 3)


@pytest.mark.parametrize("name", ["encoder layer", "decoder"])
def test_dropout_acts_only_in_training_and_follows_the_seed(name):
    make, expected, crosses = LAYERS[name]
    arguments = [X, MEMORY][: 1 + crosses]
    layer, twin = make(dropout=0.3, seed=1), make(dropout=0.3, seed=1)
    assert_matches(layer, expected, *arguments, differentiate=False)
    twin(*arguments)
    first, second = (to_numpy(layer(*arguments, training=True)) for _ in range(2))
    assert not np.allclose(first, second)
    assert_close(randomize(twin)(*arguments, training=True), first)


def test_clones_of_a_seeded_template_drop_different_weights():
    template = ka.MultiHeadAttention(N, H, attention_dropout_probability=0.5, seed=1)
    stack = ka.TransformerEncoder(D, N, 2, attention=template)
    stack(X)
    first, second = (randomize(block.attention) for block in stack.blocks)
    assert not template.built
    assert_close(first(X), second(X))
    assert not np.allclose(to_numpy(first(X, training=True)), to_numpy(second(X, training=True)))


@pytest.mark.parametrize("side", ["query", "key"])
def test_a_padding_mask_stays_on_its_side_when_one_tensor_is_all_three_inputs(side):
    layer, x = ka.TransformerMultiheadAttention(D, N, H), keras.ops.convert_to_tensor(X)
    real = np.tile(np.arange(F) != 1, (B, 1))
    allowed = real[:, None, None] if side == "key" else True
    assert_matches(
        layer,
        lambda w: MultiHead(N)(w["attention"], X, allowed=allowed),
        call=lambda: layer(x, x, x, **{f"{side}_mask": real}),
        real=... if side == "key" else real,
        differentiate=False,
    )


def test_an_encoder_with_cross_attention_is_a_decoder_that_sees_ahead():
    stack = ka.TransformerEncoder(D, N, 1, H, cross_attention=True)
    assert_matches(stack, Stack(Block(MultiHead(N), MultiHead(N))), X, MEMORY, differentiate=False)
