"""Position schemes, patterns, scores, norms and grouped heads, under padding and packing."""

from functools import partial

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import sweep, to_numpy
from tests.layers.variants import (
    DOCUMENT_IDS,
    MEMORY_REAL,
    MODERN,
    REAL,
    VARIANTS,
    B,
    D,
    F,
    H,
    N,
    T,
    attention,
)
from tests.references import positions
from tests.references.basics import layer_norm
from tests.references.compare import assert_close, assert_matches, each_document, normal
from tests.references.multi_head import CAUSAL, MultiHead
from tests.references.transformer import Block, Stack

X, MEMORY = normal(B, F, D), normal(B, T, D)


def per_document(reference, document_ids=None, size=D):
    """The reference on each document alone, with no padding in it or in its encoder's output."""

    def run(w, x, *memory):
        def alone(row, columns):
            return reference(w, x[row, columns], *(m[row, MEMORY_REAL[row]] for m in memory))

        return each_document(alone, size, REAL, document_ids)

    return run


@sweep("name", VARIANTS, slow=["no position", "learned", "alibi", "window", "additive"])
def test_padded_packed_encoder_equals_each_document_alone(name):
    variant = VARIANTS[name]
    stack = ka.TransformerEncoder(D, N, 2, H, **variant.options())
    call = partial(stack, mask=REAL, document_ids=DOCUMENT_IDS)
    assert_matches(stack, per_document(variant.reference(), DOCUMENT_IDS), X, call=call, real=REAL)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["relative buckets", "window"])
def test_padded_packed_decoder_equals_each_document_alone(name):
    variant = VARIANTS[name]
    stack = ka.TransformerDecoder(D, N, 2, H, **variant.options())
    call = partial(stack, mask=REAL, document_ids=DOCUMENT_IDS, encoder_output_mask=MEMORY_REAL)
    expected = per_document(variant.reference(causal=True, cross=True), DOCUMENT_IDS)
    assert_matches(stack, expected, X, MEMORY, call=call, real=REAL)


@pytest.mark.parametrize("name", ["sinusoidal", "learned", "rotary", "alibi", "relative buckets"])
def test_explicit_positions_replace_the_count_of_real_tokens(name):
    variant, at = VARIANTS[name], np.array([3, 0, 6, 6, 1, 5, 2], "int32")
    stack = ka.TransformerEncoder(D, N, 1, H, **variant.options())
    expected = partial(variant.reference(), positions=at)
    call = partial(stack, positions=np.tile(at, (B, 1)))
    assert_matches(stack, expected, X, call=call, differentiate=False)


# name: (the options of MultiHeadAttention, those of its reference)
ATTENTIONS = {
    "one key/value head": (lambda: {"key_value_head_count": 1}, {"key_value_head_count": 1}),
    "three key/value heads, causal, rotary": (
        lambda: {
            "key_value_head_count": 3,
            "pattern": ka.masks.Causal(),
            "position": ka.positions.Rotary(),
        },
        {"key_value_head_count": 3, "window": CAUSAL, "position": positions.Rotary()},
    ),
    "window, buckets, layer norm": (
        lambda: {
            "pattern": ka.masks.Window(1, 2),
            "position": ka.positions.RelativeBuckets(8, 7),
            "query_key_norm": keras.layers.LayerNormalization(epsilon=1e-6),
        },
        {
            "window": (1, 2),
            "position": positions.RelativeBuckets(8, 7),
            "query_key_norm": layer_norm,
        },
    ),
}


@pytest.mark.parametrize("implementation", ["dense", "tiled"])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_padded_packed_attention_equals_each_document_alone(name, implementation):
    options, expected = ATTENTIONS[name]
    layer = attention(implementation=implementation, **options())
    call = partial(layer, source_mask=REAL, document_ids=DOCUMENT_IDS)
    expected = per_document(MultiHead(N, **expected), DOCUMENT_IDS, N * H)
    assert_matches(layer, expected, X, call=call, real=REAL)


@pytest.mark.parametrize("name", list(ATTENTIONS)[1:])
def test_under_a_pattern_a_short_source_is_the_last_real_positions(name):
    options, expected = ATTENTIONS[name]
    layer, reference = attention(**options()), MultiHead(N, **expected)
    assert_matches(
        layer,
        lambda w, source, target: np.stack(
            [reference(w, source[row], target[row, MEMORY_REAL[row]]) for row in range(B)]
        ),
        *(X[:, :2], MEMORY),
        call=partial(layer, target_mask=MEMORY_REAL),
        differentiate=False,
    )


def test_blocks_take_documents_and_templates():
    variant = VARIANTS[MODERN]
    options = {name: value for name, value in variant.options().items() if name != "position"}
    block = ka.TransformerDecoderLayer(D, N, cross_attention=False, **options)
    expected = per_document(variant.reference(causal=True).block, DOCUMENT_IDS)
    call = partial(block, mask=REAL, document_ids=DOCUMENT_IDS)
    assert_matches(block, expected, X, call=call, real=REAL)


def test_cross_attention_takes_a_template_and_an_encoder_of_another_size():
    block = ka.TransformerDecoderLayer(D, N, H, cross_attention=attention(key_value_head_count=2))
    expected = Block(MultiHead(N, window=CAUSAL), MultiHead(N, key_value_head_count=2))
    assert_matches(block, expected, X, normal(B, T, 19), differentiate=False)
    assert tuple(block.cross_attention.key_weight.shape) == (19, 2 * H)


@pytest.mark.parametrize("norm_first", [False, True])
def test_final_norm_can_be_set_against_its_default(norm_first):
    stack = ka.TransformerEncoder(D, N, 1, H, norm_first=norm_first, final_norm=not norm_first)
    expected = Stack(Block(MultiHead(N), norm_first=norm_first), final_norm=not norm_first)
    assert_matches(stack, expected, X, differentiate=False)
    assert (stack.final_norm is None) == norm_first


@pytest.mark.slow
def test_listed_templates_repeat_in_order_each_with_its_own_scheme():
    local = attention(pattern=ka.masks.Window(1, 1), position=ka.positions.Rotary(50.0))
    options = {"norm_first": True, "norm_outputs": True}
    stack = ka.TransformerDecoder(
        D, N, 3, attention=[local, attention()], first_attention_norm=False, **options
    )
    attentions = (
        MultiHead(N, window=(1, 0), position=positions.Rotary(50.0)),
        MultiHead(N, window=CAUSAL),
    )

    def reference(w, x, memory):
        for index, own in enumerate(w["blocks"]):
            block = Block(attentions[index % 2], MultiHead(N), attention_norm=index > 0, **options)
            x = block(own, x, memory)
        return layer_norm(w["final_norm"], x)

    call = partial(stack, mask=REAL, document_ids=DOCUMENT_IDS, encoder_output_mask=MEMORY_REAL)
    assert_matches(stack, per_document(reference, DOCUMENT_IDS), X, MEMORY, call=call, real=REAL)

    at = np.tile(np.arange(F, dtype="int32") * 2, (B, 1))  # Only every other layer uses them.
    first, cache = stack.extend(X[:, :4], stack.new_cache(B, F, MEMORY), positions=at[:, :4])
    second, _ = stack.extend(X[:, 4:], cache, positions=at[:, 4:])
    assert_close(keras.ops.concatenate([first, second], 1), stack(X, MEMORY, positions=at), 1e-4)


def test_an_absolute_scheme_goes_with_a_relative_one_that_the_layers_share():
    template = attention(position=ka.positions.RelativeBuckets(8, 7))
    stack = ka.TransformerEncoder(D, N, 2, attention=template, position=ka.positions.Learned(F))
    relative = Stack(Block(MultiHead(N)), positions.RelativeBuckets(8, 7))

    def reference(w, x):
        x = positions.Learned().add(w["position"], x, np.arange(len(x)))
        return relative(w | {"position": w["relative_position"]}, x)

    assert_matches(stack, per_document(reference), X, call=partial(stack, mask=REAL), real=REAL)


@pytest.mark.parametrize(("dropout", "input_dropout", "share"), [(0.5, 0.0, 0), (0.0, 0.25, 0.25)])
def test_the_input_has_a_dropout_rate_of_its_own(dropout, input_dropout, share):
    options = {"norm_first": True, "final_norm": False, "position": None, "seed": 0}
    stack = ka.TransformerEncoder(
        D, N, 1, H, dropout=dropout, input_dropout=input_dropout, **options
    )
    stack.build((None, None, D))
    stack.set_weights([np.zeros(x.shape) for x in stack.weights])  # The layer then adds nothing.
    output = to_numpy(stack(np.ones((40, F, D), "float32"), training=True))
    assert np.mean(output == 0) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("use_bias", [False, True])
def test_the_output_projection_may_differ_in_having_a_bias(use_bias):
    layer = attention(output_size=D, use_bias=use_bias, use_output_bias=not use_bias)
    assert_matches(layer, MultiHead(N), X, differentiate=False)
    assert (layer.key_bias is not None, layer.output_bias is None) == (use_bias, use_bias)
