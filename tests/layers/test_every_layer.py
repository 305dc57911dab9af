"""One set of checks, run on every public layer and model.

Each layer sits in a functional model from two batches of tokens, of unknown size and length, whose
embeddings carry Keras masks. The other tests hold float32 eager results to the references; these
hold the other ways of running a layer to those results.
"""

import functools
import json

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.helpers import gradients, sweep, to_numpy
from tests.layers.soft.test_soft_attention import DistanceAttention
from tests.layers.variants import MEMORY_REAL, MODERN, REAL, VARIANTS, D, H, N, attention
from tests.references.compare import assert_close, normal, randomize

VOCABULARY_SIZE = 19
TOKENS = [
    (np.random.default_rng(0).integers(1, VOCABULARY_SIZE, real.shape) * real).astype("int32")
    for real in (REAL, MEMORY_REAL)
]


def embed(tokens):
    return keras.layers.Embedding(VOCABULARY_SIZE, D, mask_zero=True)(tokens)


def alone(layer, first, second):
    return layer(embed(first))


def across(layer, first, second):
    return layer(embed(first), embed(second))


def conditioned(layer, first, second):
    return layer(embed(first), condition=keras.layers.GlobalAveragePooling1D()(embed(second)))


def with_values(layer, first, second):
    return layer(embed(first), embed(second), embed(second))


def pooling(layer, first, second):
    return layer(keras.layers.GlobalAveragePooling1D()(embed(first)), embed(second), embed(second))


def gathered(layer, first, second):
    return layer(embed(first))[:, 0]


def from_tokens(model, first, second):
    return model(first)


def pooled(model, first, second):
    return model(first)


def spanning(model, first, second):
    return ops.swapaxes(model(first), 1, 2)


def encoder():
    return ka.TokenEncoder(VOCABULARY_SIZE, D, N, 1, head_size=H, input_norm=True)


def translating(model, first, second):
    # The decoder's first token is always real, so say which are not.
    inputs = {"decoder_tokens": first, "decoder_padding_mask": ops.not_equal(first, 0)}
    return model({"encoder_tokens": second, **inputs})


@keras.saving.register_keras_serializable(package="tests")
class Ramp(ka.positions.PositionScheme):
    def add(self, x, positions):
        return x + ops.expand_dims(ops.cast(positions, x.dtype), -1) / 8


def hosting(position, **options):
    return lambda: ka.TransformerEncoder(D, N, 1, H, position=position(), **options)


# The public class: (a layer that is one or, for a scheme or a score, holds one; its wiring).
CASES = {
    "MultiHeadAttention": (
        lambda: attention(
            query_activation="tanh",
            key_weight_initializer="he_normal",
            output_size=17,
            key_value_head_count=2,
            score=ka.scores.Dot(0.5, 3.0),
            query_key_norm=keras.layers.RMSNormalization(),
        ),
        across,
    ),
    "GlobalSoftAttention": (lambda: DistanceAttention(D, D), pooling),
    "DotProductSoftAttention": (lambda: ka.DotProductSoftAttention(D, -2, 2.0), pooling),
    "GeneralizedDotProductSoftAttention": (
        lambda: ka.GeneralizedDotProductSoftAttention(D, D, use_bias=True),
        pooling,
    ),
    "ConcatSoftAttention": (lambda: ka.ConcatSoftAttention(D, D, 1, True, 17), pooling),
    "MultiHeadedAttention": (
        lambda: ka.MultiHeadedAttention(
            D, D, D, 3, ka.ConcatSoftAttention(2, 4, hidden_size=17), 23, 6, use_value_bias=True
        ),
        pooling,
    ),
    "AttentionDecoder": (
        lambda: ka.AttentionDecoder(
            keras.layers.GRUCell(17), ka.GeneralizedDotProductSoftAttention(17, D)
        ),
        across,
    ),
    "TransformerPositionalEncoding": (lambda: ka.TransformerPositionalEncoding(D, 3), alone),
    "TransformerDotProductAttention": (lambda: ka.TransformerDotProductAttention(D), with_values),
    "TransformerMultiheadAttention": (
        lambda: ka.TransformerMultiheadAttention(D, N, H),
        with_values,
    ),
    "FeedForward": (lambda: ka.FeedForward(D, 17, activation="gelu", gated=True), alone),
    "TransformerEncoderLayer": (
        lambda: ka.TransformerEncoderLayer(D, N, H, 17, norm_first=True),
        alone,
    ),
    "TransformerDecoderLayer": (lambda: ka.TransformerDecoderLayer(D, N, H), across),
    "TransformerEncoder": (
        lambda: ka.TransformerEncoder(D, N, 1, **VARIANTS[MODERN].options()),
        alone,
    ),
    "TransformerDecoder": (
        lambda: ka.TransformerDecoder(D, N, 2, H, **VARIANTS["relative buckets"].options()),
        across,
    ),
    "TokenEncoder": (encoder, from_tokens),
    "Classifier": (
        lambda: ka.Classifier(encoder(), 3, pooling="last", hidden=keras.layers.Dense(17, "tanh")),
        pooled,
    ),
    "TokenClassifier": (lambda: ka.TokenClassifier(encoder(), 3), from_tokens),
    "MaskedLanguageModel": (lambda: ka.MaskedLanguageModel(encoder()), from_tokens),
    "SpanExtractor": (lambda: ka.SpanExtractor(encoder()), spanning),
    "SentenceEncoder": (lambda: ka.SentenceEncoder(encoder()), pooled),
    "LanguageModel": (
        lambda: ka.LanguageModel(VOCABULARY_SIZE, D, N, 1, **VARIANTS[MODERN].options()),
        from_tokens,
    ),
    "Seq2SeqTransformer": (
        lambda: ka.Seq2SeqTransformer(VOCABULARY_SIZE, 23, D, N, 1, head_size=H),
        translating,
    ),
    "AttentionPooling": (lambda: ka.AttentionPooling(N, H, output_size=17), gathered),
    "Additive": (lambda: attention(score=ka.scores.Additive()), across),
    "PositionScheme": (lambda: attention(position=Ramp()), alone),
    "Sinusoidal": (hosting(lambda: ka.positions.Sinusoidal()), alone),
    "Learned": (hosting(lambda: ka.positions.Learned(17)), alone),
    "Rotary": (
        lambda: attention(
            position=ka.positions.Rotary(50.0, scaling=ka.positions.LinearScaling(2.0)),
            pattern=ka.masks.Causal() & ka.masks.Window(2, 2),
        ),
        alone,
    ),
    "Alibi": (lambda: attention(position=ka.positions.Alibi(), implementation="tiled"), alone),
    "RelativeBuckets": (lambda: attention(position=ka.positions.RelativeBuckets(8, 7)), alone),
    "RelativeVectors": (
        hosting(
            lambda: ka.positions.RelativeVectors(
                5, terms=("query", "key"), bucket_count=8, projections="own"
            ),
            feed_forward=ka.FeedForward(D, activation="gelu"),  # No kink for a rounding to cross.
        ),
        alone,
    ),
    "AdaptiveNorm": (lambda: ka.AdaptiveNorm(keras.layers.RMSNormalization()), conditioned),
    "LayerScale": (lambda: ka.LayerScale(0.5), alone),
    "RelativeGrid": (lambda: attention(position=ka.positions.RelativeGrid((2, 4))), alone),
}

every_layer = pytest.mark.parametrize("name", CASES)


# Each of these runs inside the case that it names.
INSIDE_ANOTHER = {
    "ConcatSoftAttention": "MultiHeadedAttention",
    "GeneralizedDotProductSoftAttention": "AttentionDecoder",
    "FeedForward": "LanguageModel",
    "TransformerEncoderLayer": "Seq2SeqTransformer",
    "TransformerDecoderLayer": "Seq2SeqTransformer",
    "Sinusoidal": "Seq2SeqTransformer",
    "TransformerEncoder": "Classifier",
    "TokenEncoder": "Classifier",
    "RelativeBuckets": "TransformerDecoder",
}


OUTERMOST = [name for name in CASES if name not in INSIDE_ANOTHER]
# The costlier checks take only these, which hold most of the others.
FEW = ["MultiHeadedAttention", "AttentionPooling", "LanguageModel", "Seq2SeqTransformer"]


def wired(layer, wire):
    """A model around `layer` that gives zeros at padding."""
    first, second = (keras.Input((None,), dtype="int32", name=name) for name in ("a", "b"))
    output = ops.cast(wire(layer, first, second), "float32")
    if len(output.shape) == 3:
        output = ops.where(ops.expand_dims(ops.not_equal(first, 0), -1), output, 0.0)
    inputs = (
        [first] if wire in (alone, gathered, from_tokens, pooled, spanning) else [first, second]
    )
    return keras.Model({x.name: x for x in inputs}, output)


def host(layer, wire):
    return randomize(wired(layer, wire))


def fresh(name):
    make, wire = CASES[name]
    return host(make(), wire)


def feed(model, tokens=TOKENS):
    return dict(zip(model.input, tokens, strict=False))


def loss(target, output):
    return ops.mean(target * output, axis=-1)


def loss_gradients(model, target):
    return gradients(
        lambda: ops.mean(loss(ops.convert_to_tensor(target), model(feed(model)))),
        [],
        model.trainable_weights,
    )


@functools.cache
def eager(name):
    """The float32 model, its output, a target for `loss`, and that loss's gradients."""
    model = fresh(name)
    output = to_numpy(model(feed(model)))
    target = normal(*output.shape)
    return model, output, target, loss_gradients(model, target)


def test_every_public_layer_has_a_case():
    public = {
        name
        for module in (ka, ka.positions, ka.scores)
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, keras.Layer) and name[0] != "_"
    }
    # `tests/models` has the first two, and the third is only a base.
    assert public == {*CASES, "ImageEncoder", "SpeechToText", "TokenModel"}


@every_layer
def test_config_round_trips_through_json(name):
    make, wire = CASES[name]
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(make())))
    layer = keras.saving.deserialize_keras_object(config)
    assert json.loads(json.dumps(keras.saving.serialize_keras_object(layer))) == config
    model = host(layer, wire)
    assert_close(model(feed(model)), eager(name)[1])


@every_layer
def test_symbolic_call_gives_the_shape_of_a_real_one(name):
    model, output, *_ = eager(name)
    assert model.output.shape == (None,) * (output.ndim - 1) + output.shape[-1:]


class UsersLayer(keras.Layer):
    """Having no `compute_output_shape`, it makes Keras trace the call with unknown sizes."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def call(self, inputs):
        return self.model(inputs)


@pytest.mark.slow
@sweep("name", FEW, every_backend=["LanguageModel"])
def test_keras_infers_the_shape_through_a_users_layer(name):
    make, wire = CASES[name]
    model = wired(make(), wire)
    assert UsersLayer(model)(model.input).shape == model.output.shape


@every_layer
def test_padded_equals_unpadded(name):
    model, output, *_ = eager(name)
    row = 3  # Padded at the start and in between, in both inputs.
    unpadded = model(feed(model, [tokens[row][tokens[row] != 0][None] for tokens in TOKENS]))
    assert_close(to_numpy(unpadded)[0], output[row, REAL[row]] if output.ndim == 3 else output[row])


class MaskReader(keras.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x, mask=None):
        return ops.zeros_like(x[..., 0], "bool") if mask is None else ops.logical_and(mask, True)


@pytest.mark.parametrize(
    "name", [x for x in CASES if CASES[x][1] not in (pooling, gathered, pooled, spanning)]
)
def test_the_keras_mask_flows_through(name):
    make, wire = CASES[name]
    output = wire(make(), *map(ops.convert_to_tensor, TOKENS))
    np.testing.assert_array_equal(to_numpy(MaskReader()(output)), REAL)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("name", ["MultiHeadedAttention", "Alibi", "LanguageModel"])
def test_a_step_under_xla_follows_the_eager_gradient(name):
    _, _, target, expected = eager(name)
    model = fresh(name)
    before = [to_numpy(variable) for variable in model.trainable_weights]
    model.compile(keras.optimizers.SGD(1.0), loss, jit_compile=True)
    assert model.jit_compile
    model.fit(feed(model), target, shuffle=False, verbose=0)
    for variable, old, gradient in zip(model.trainable_weights, before, expected, strict=True):
        assert_close(old - to_numpy(variable), gradient)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "policy", "error"),
    [
        *((name, "mixed_bfloat16", 0.08) for name in OUTERMOST),
        *((name, "mixed_float16", 0.01) for name in FEW),
    ],
)
def test_mixed_precision_is_close_to_float32(name, policy, error):
    _, output, target, expected = eager(name)
    keras.config.set_dtype_policy(policy)
    try:
        model = fresh(name)
    finally:
        keras.config.set_dtype_policy("float32")
    assert {variable.dtype for variable in model.trainable_weights} == {"float32"}
    found = to_numpy(model(feed(model)))
    assert 0 < np.linalg.norm(found - output) < error * np.linalg.norm(output)
    found, expected = (
        np.concatenate([x.ravel() for x in parts])
        for parts in (loss_gradients(model, target), expected)
    )
    # A rounding can carry a ReLU across its kink, so gradients stray further than values.
    assert np.linalg.norm(found - expected) < 3 * error * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTERMOST)
def test_reload_from_a_keras_file(name, tmp_path):
    model, output, *_ = eager(name)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(feed(model)), output, 0)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "name", ["MultiHeadedAttention", "TransformerMultiheadAttention", "RelativeBuckets"]
)
def test_reload_from_keras_export_takes_any_shape(name, tmp_path):
    import tensorflow as tf

    model, output, *_ = eager(name)
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(feed(model)), output)
    smaller = feed(model, [tokens[:2, :3] for tokens in TOKENS])
    assert_close(loaded.serve(smaller), model(smaller))
