"""A mistake raises a `ValueError` that names its cause."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.references.compare import normal

B, N, F, T, H, D = 2, 3, 5, 7, 11, 13
X, Y = normal(B, F, D), normal(B, T, D)
ROWS_X, ROWS_Y, QUERY = X.reshape(-1, D), Y.reshape(-1, D), X[:, 0]


def ones(*shape):
    return np.ones(shape, bool)


def attention(**options):
    return ka.MultiHeadAttention(N, H, **options)


def called(layer, *inputs):
    layer(*inputs)
    return layer


def encoder_layer(**options):
    return ka.TransformerEncoderLayer(D, N, H, **options)


def soft(axis=1):
    return ka.DotProductSoftAttention(D, axis)


class AddsAndRotates(ka.positions.Rotary):
    def add(self, x, positions):
        return x


# name: (what the message must hold, the mistake)
MISTAKES = {
    # Multi-head attention: construction.
    "no heads": ("head_count", lambda: ka.MultiHeadAttention(0, H)),
    "fractional head size": ("head_size", lambda: ka.MultiHeadAttention(N, 2.5)),
    "negative output size": ("output_size", lambda: attention(output_size=-1)),
    "heads that do not group": ("key_value_head_count", lambda: attention(key_value_head_count=2)),
    "probability of one": ("probability", lambda: attention(attention_dropout_probability=1.0)),
    "negative probability": ("probability", lambda: attention(attention_dropout_probability=-0.1)),
    "NaN probability": ("probability", lambda: attention(attention_dropout_probability=np.nan)),
    "unknown implementation": ("implementation", lambda: attention(implementation="flash")),
    "tensor as pattern": ("pattern", lambda: attention(pattern=ones(F, F))),
    "pattern that holds a tensor": (
        "pattern",
        lambda: attention(pattern=ka.masks.Padding(ones(B, T))),
    ),
    "name as position": ("position", lambda: attention(position="rotary")),
    "name as score": ("score", lambda: attention(score="dot")),
    "flag as norm": ("query_key_norm", lambda: attention(query_key_norm=True)),
    "bias initializer without biases": (
        "bias",
        lambda: attention(use_bias=False, query_bias_initializer="ones"),
    ),
    "output initializer without an output": (
        "output_size",
        lambda: attention(output_weight_initializer="ones")(X),
    ),
    # Multi-head attention: ranks and sizes.
    "ranks that differ": ("rank", lambda: attention()(ka.AttentionInput(X, ROWS_Y, batch_size=B))),
    "rank 1": ("source", lambda: attention()(X[0, 0])),
    "wrong source size": ("source_size", lambda: attention(source_size=D + 1)(X, Y)),
    "wrong target size": ("target_size", lambda: attention(target_size=D + 1)(X, Y)),
    "another size once built": ("source", lambda: called(attention(), X, Y)(X[..., 1:], Y)),
    "batches that differ": ("batch", lambda: attention()(X, normal(B + 1, T, D))),
    "value of another length": ("value", lambda: attention()(X, Y, value=X)),
    "matrices without batch size": (
        "batch_size",
        lambda: attention()(ka.AttentionInput(ROWS_X, ROWS_Y)),
    ),
    "matrices of the stated size without batch size": (
        "batch_size",
        lambda: attention(source_size=D, target_size=D)(ka.AttentionInput(ROWS_X, ROWS_Y)),
    ),
    "batch size that divides the source only": (
        "batch_size",
        lambda: attention()(ka.AttentionInput(ROWS_X, ROWS_Y, batch_size=F)),
    ),
    "tensor batch size that does not divide": (
        "batch_size",
        lambda: attention()(ka.AttentionInput(ROWS_X, ROWS_Y, None, keras.ops.array(3))),
    ),
    "batch size of zero": (
        "batch_size",
        lambda: attention()(ka.AttentionInput(ROWS_X, ROWS_Y, batch_size=0)),
    ),
    "batch size that contradicts rank 3": (
        "batch_size",
        lambda: attention()(ka.AttentionInput(X, Y, batch_size=B + 1)),
    ),
    "a second target": ("target", lambda: attention()(ka.AttentionInput(X, Y), Y)),
    "longer source under a pattern": (
        "pattern",
        lambda: attention(pattern=ka.masks.Causal())(Y, X),
    ),
    # Multi-head attention: masks.
    "mask of rank 2": (
        r"(?s)mask\[None\].*target_mask",
        lambda: attention()(X, Y, attention_mask=ones(F, T)),
    ),
    "transposed mask": ("attention_mask", lambda: attention()(X, Y, attention_mask=ones(B, T, F))),
    "mask of other heads": (
        "attention_mask",
        lambda: attention()(X, Y, attention_mask=ones(B, N + 1, F, T)),
    ),
    "additive mask": (
        "attention_mask",
        lambda: attention()(X, Y, attention_mask=np.where(ones(B, F, T), -np.inf, 0)),
    ),
    "flat mask of the wrong width": (
        "mask",
        lambda: attention()(ka.AttentionInput(X, Y, ones(B, T))),
    ),
    "flat mask and attention mask": (
        "flat_mask and attention_mask",
        lambda: attention()(X, flat_mask=ones(B, F * F), attention_mask=ones(B, F, F)),
    ),
    "score mask as mask": ("attention_mask", lambda: attention()(X, mask=ones(B, F, F))),
    "score mask as a block's mask": (
        "attention_mask",
        lambda: encoder_layer()(X, mask=ones(B, F, F)),
    ),
    "padding mask of the source": (
        "target_mask",
        lambda: attention()(X, Y, target_mask=ones(B, F)),
    ),
    "tokens as padding mask": (
        "target_mask",
        lambda: attention()(X, Y, target_mask=np.full((B, T), 2)),
    ),
    "transposed bias": ("bias", lambda: attention()(X, Y, attention_bias=normal(B, N, T, F))),
    "mask as bias": ("bias", lambda: attention()(X, Y, attention_bias=ones(B, N, F, T))),
    "documents of another length": (
        "document_ids",
        lambda: attention()(X, document_ids=np.zeros((B, T), "int32")),
    ),
    "positions of another length": (
        "positions",
        lambda: attention(pattern=ka.masks.Causal())(X, positions=np.zeros((B, T), "int32")),
    ),
    "target prepared before building": ("built", lambda: attention().prepare(Y)),
    "scaling without a factor": ("factor", lambda: ka.positions.LinearScaling(None)),
    "unbuilt model's unregularized weights": (
        "buil",
        lambda: ka.unregularized_weights(keras.Sequential([attention()])),
    ),
    # Soft attention.
    "query size of zero": ("query_size", lambda: ka.ConcatSoftAttention(0, D)),
    "hidden size of zero": ("hidden_size", lambda: ka.ConcatSoftAttention(D, D, hidden_size=0)),
    "feature axis": ("axis", lambda: soft(-1)(QUERY, Y, Y)),
    "feature axis by number": ("axis", lambda: soft(2)(QUERY, Y, Y)),
    "axis before the first": ("axis", lambda: soft(-4)(QUERY, Y, Y)),
    "query of the key's rank": ("query", lambda: soft()(X, Y, Y)),
    "value of another rank": ("value", lambda: soft()(QUERY, Y, Y[..., None])),
    "wrong query size": ("query", lambda: soft()(QUERY[:, 1:], Y, Y)),
    "wrong key size": ("key", lambda: soft()(QUERY, Y[..., 1:], Y)),
    "query that does not broadcast": ("query", lambda: soft()(X[0], Y, Y)),
    "value that does not broadcast": ("value", lambda: soft()(QUERY, Y, X)),
    "soft mask of a lower rank": ("mask", lambda: soft()(QUERY, Y, Y, attention_mask=ones(T))),
    "transposed soft mask": ("mask", lambda: soft()(QUERY, Y, Y, attention_mask=ones(T, B))),
    "additive soft mask": ("mask", lambda: soft()(QUERY, Y, Y, attention_mask=-1e9 * ones(B, T))),
    "check_input by itself": ("query", lambda: soft().check_input(X, Y, Y)),
    "wrapped negative axis": ("axis", lambda: ka.MultiHeadedAttention(D, D, D, N, soft(-2))),
    "wrapped layer of another kind": (
        "single_head_attention",
        lambda: ka.MultiHeadedAttention(D, D, D, N, attention()),
    ),
    "wrong value size": ("value", lambda: ka.MultiHeadedAttention(D, D, H, N, soft())(QUERY, Y, Y)),
    # Transformer layers.
    "encoding of size zero": ("size", lambda: ka.TransformerPositionalEncoding(0)),
    "initial length of zero": (
        "init_sequence_length",
        lambda: ka.TransformerPositionalEncoding(D, 0),
    ),
    "encoding of another size": ("size", lambda: ka.TransformerPositionalEncoding(1)(X)),
    "range that runs backwards": (
        "end",
        lambda: ka.TransformerPositionalEncoding(D).calculate(3, 1),
    ),
    "dot product of another size": ("size", lambda: ka.TransformerDotProductAttention(H)(X, Y, Y)),
    "keys and values that differ": ("value", lambda: ka.TransformerDotProductAttention(D)(X, Y, X)),
    "transposed blocked": (
        "blocked",
        lambda: ka.TransformerDotProductAttention(D)(X, Y, Y, blocked=ones(T, F)),
    ),
    "blocked with a batch axis": (
        "blocked",
        lambda: ka.TransformerMultiheadAttention(D, N, H)(X, Y, Y, blocked=ones(B, F, T)),
    ),
    "heads that do not divide": ("head_count", lambda: ka.TransformerMultiheadAttention(D, N)),
    "block heads that do not divide": ("head_count", lambda: ka.TransformerEncoderLayer(D, N)),
    "feed-forward of another size": ("model_size", lambda: ka.FeedForward(H)(X)),
    "feed-forward dropout": ("dropout", lambda: ka.FeedForward(D, dropout=1.5)),
    "feed-forward bias initializer without biases": (
        "bias",
        lambda: ka.FeedForward(D, use_bias=False, bias_initializer="ones"),
    ),
    "block dropout": ("dropout", lambda: encoder_layer(dropout=-0.5)),
    "block of another size": ("model_size", lambda: encoder_layer()(X[..., 1:])),
    "no layers": ("layer_count", lambda: ka.TransformerEncoder(D, N, 0, H)),
    "built template": ("attention", lambda: encoder_layer(attention=called(attention(), X))),
    "template of another kind": ("attention", lambda: encoder_layer(attention=soft())),
    "template of other heads": (
        "head_count",
        lambda: encoder_layer(attention=ka.MultiHeadAttention(N + 1, H)),
    ),
    "template of another head size": (
        "head_size",
        lambda: encoder_layer(attention=ka.MultiHeadAttention(N, H + 1)),
    ),
    "template of another output size": (
        "output_size",
        lambda: encoder_layer(attention=attention(output_size=H)),
    ),
    "template with a matrix result": (
        "matrix_result",
        lambda: encoder_layer(attention=attention(matrix_result=True)),
    ),
    "feed-forward template of another size": (
        "size",
        lambda: encoder_layer(feed_forward_size=H, feed_forward=ka.FeedForward(D, H + 1)),
    ),
    "two position schemes": (
        "position",
        lambda: ka.TransformerEncoder(
            D,
            N,
            1,
            position=ka.positions.Rotary(),
            attention=attention(position=ka.positions.Alibi()),
        ),
    ),
    "more templates than layers": (
        "attention must list from 1 to layer_count=1",
        lambda: ka.TransformerEncoder(D, N, 1, attention=[attention(), attention()]),
    ),
    "absolute scheme in a list of templates": (
        "pass it as position=",
        lambda: ka.TransformerEncoder(
            D, N, 1, attention=[attention(position=ka.positions.Learned(F))]
        ),
    ),
    "output bias without an output projection": (
        "use_output_bias needs the output projection",
        lambda: attention(use_output_bias=False).build((B, F, D)),
    ),
    "scheme of which a stack would use half": (
        "add and also rotate",
        lambda: ka.TransformerEncoder(D, N, 1, H, position=AddsAndRotates()),
    ),
    "missing encoder output": ("encoder_output", lambda: ka.TransformerDecoderLayer(D, N, H)(X)),
    "encoder output without cross-attention": (
        "encoder_output",
        lambda: ka.TransformerDecoder(D, N, 1, H, cross_attention=False)(X, Y),
    ),
    "cross mask without cross-attention": (
        "cross_attention",
        lambda: ka.TransformerDecoderLayer(D, N, H, cross_attention=False)(
            X, cross_attention_mask=ones(B, F, T)
        ),
    ),
    "cache without encoder output": (
        "encoder_output",
        lambda: called(ka.TransformerDecoderLayer(D, N, H), X, Y).new_cache(B, F),
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_is_named(name):
    cause, mistake = MISTAKES[name]
    # Keras appends every argument's name to an error raised in `call`, which would match anything.
    keras.config.disable_traceback_filtering()
    try:
        with pytest.raises(ValueError, match=cause):
            mistake()
    finally:
        keras.config.enable_traceback_filtering()
