"""Inputs that break other attention libraries; each test names the public report that it restates.

Beam search with an early end, and dropout on two replicas, are tested with decoding and with
distributed training.
"""

import warnings

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.distribution.processes import launch
from tests.helpers import (
    gradients,
    to_numpy,
)
from tests.layers.variants import VARIANTS, D, H, N, attention
from tests.references import soft_attention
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
from tests.references.transformer import Block

B, F, T = 2, 5, 7
X, Y = normal(B, F, D), normal(B, T, D)
both_paths = pytest.mark.parametrize("implementation", ["dense", "tiled"])

# Each attends from x [B, F, D] to y [B, T, D] under a mask [B, F, T] or None.
ATTENTIONS = {
    "dense": (lambda **o: attention(implementation="dense", **o), "pair"),
    "tiled": (lambda **o: attention(implementation="tiled", **o), "pair"),
    "additive": (lambda **o: attention(score=ka.scores.Additive(), **o), "pair"),
    "dot product": (lambda **o: ka.TransformerDotProductAttention(D, **o), "triple"),
    "soft dot": (lambda **o: ka.DotProductSoftAttention(D, 2, **o), "soft"),
    "soft general": (lambda **o: ka.GeneralizedDotProductSoftAttention(D, D, 2, **o), "soft"),
    "soft concat": (lambda **o: ka.ConcatSoftAttention(D, D, 2, hidden_size=H, **o), "soft"),
    "soft multi-head": (
        lambda **o: ka.MultiHeadedAttention(D, D, D, N, ka.DotProductSoftAttention(H, 2), **o),
        "soft",
    ),
}


def inputs_for(form, x, y):
    keys = y[:, None] if form == "soft" else y
    return (x, keys) if form == "pair" else (x, keys, keys)


def output_and_gradients(layer, call, *arguments):
    total = lambda *inputs: ops.sum(ops.square(call(*inputs)))  # noqa: E731
    return [to_numpy(call(*arguments)), *gradients(total, arguments, layer.trainable_weights)]


@pytest.mark.parametrize("name", ATTENTIONS)
def test_query_with_every_key_masked_gets_zeros_and_finite_gradients(name):  # pytorch 41508
    make, form = ATTENTIONS[name]
    layer, mask = make(), np.ones((B, F, T), bool)
    mask[1, 2] = False

    def call(x, y):
        return layer(*inputs_for(form, x, y), attention_mask=mask)

    call(X, Y)
    output, of_x, *others = output_and_gradients(randomize(layer), call, X, Y)
    assert not output[1, 2].any() and not of_x[1, 2].any()
    assert output[1, 1].all()
    assert all(np.isfinite(x).all() for x in (output, of_x, *others))
    weights = to_numpy(layer.attention_weights(*inputs_for(form, X, Y), attention_mask=mask))
    totals = weights.sum(weights.shape.index(T))
    totals = np.moveaxis(totals, totals.shape.index(F), 1).reshape(B, F, -1)  # heads last
    assert_close(totals, np.broadcast_to(mask.any(-1, keepdims=True), totals.shape))
    assert not totals[1, 2].any()


@both_paths
def test_left_padded_rows_do_not_see_the_future_under_dropout(implementation):  # keras 23038
    def output(x):
        layer = attention(
            pattern=ka.masks.Causal(),
            attention_dropout_probability=0.3,
            implementation=implementation,
            seed=1,
        )
        layer(x)
        real = np.arange(F) >= np.array([[2], [4]])
        return to_numpy(randomize(layer)(x, source_mask=real, training=True))

    first, second = output(X), output(np.concatenate([X[:, :-1], Y[:, -1:]], 1))
    assert_close(first[:, :-1], second[:, :-1], 0)
    assert not np.allclose(first[:, -1], second[:, -1])


def forties(**options):
    """A layer whose queries and keys are all 40, in heads of 64: their product is past float16."""
    start = {
        f"{part}_bias_initializer": keras.initializers.Constant(40) for part in ("query", "key")
    }
    start |= {f"{part}_weight_initializer": "zeros" for part in ("query", "key")}
    return ka.MultiHeadAttention(3, 64, dtype="mixed_float16", **start, **options)


@both_paths
@pytest.mark.parametrize("scale", [None, 1.0])
def test_float16_scores_do_not_overflow(implementation, scale):  # pytorch 60939
    layer = forties(implementation=implementation, score=ka.scores.Dot(scale))
    output = layer(X, Y)
    assert keras.backend.standardize_dtype(output.dtype) == "float16"
    assert_close(output, MultiHead(3)(weights_of(layer), X, Y), 1e-3)


def test_float16_scores_do_not_overflow_without_projections():
    query, key, value = np.full((B, F, 64), 40.0), np.full((B, T, 64), 40.0), normal(B, T, 64)
    mean = np.repeat(value.mean(1, keepdims=True), F, 1)
    transformer = ka.TransformerDotProductAttention(64, dtype="mixed_float16")
    assert_close(transformer(query, key, value), mean, 2e-3)
    soft = ka.DotProductSoftAttention(64, dtype="mixed_float16")
    assert_close(soft(query[:, 0], key, value), mean[:, 0], 2e-3)
    general = ka.GeneralizedDotProductSoftAttention(64, 64, dtype="mixed_float16")
    general(query[:, 0], key, value)
    general.weight.assign(np.eye(64))
    assert_close(general(query[:, 0], key, value), mean[:, 0], 2e-3)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_nan_in_padded_keys_and_values_acts_as_zero(name):  # keras 15390
    make, form = ATTENTIONS[name]
    layer, real = make(), np.arange(T) < np.array([[4], [6]])
    padding = {
        "pair": {"target_mask": real},
        "triple": {"key_mask": real},
        "soft": {"attention_mask": real[:, None]},
    }[form]

    def call(x, y):
        return layer(*inputs_for(form, x, y), **padding)

    call(X, Y)
    randomize(layer)
    with_nan, with_zero = (
        output_and_gradients(layer, call, X, np.where(real[..., None], Y, np.float32(filler)))
        for filler in (np.nan, 0)
    )
    for found, expected in zip(with_nan, with_zero, strict=True):
        assert_close(found, expected, 0)


@pytest.mark.parametrize("stacked", [True, False], ids=["stacked", "side by side"])
def test_embedding_mask_reaches_a_second_block(stacked):  # keras 20455
    embedding = keras.layers.Embedding(3, D, mask_zero=True)
    first, second = (ka.TransformerEncoderLayer(D, N, H) for _ in range(2))

    def call(tokens):
        x = embedding(np.array(tokens))
        between = first(x)
        return to_numpy(second(between if stacked else x))

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        call([[1, 2]])
        w, w_first, w_second = (weights_of(randomize(x)) for x in (embedding, first, second))
        padded = call([[1, 2, 0, 0]])
    block, x = Block(MultiHead(N)), w["embeddings"][[1, 2]]
    assert_close(padded[0, :2], block(w_second, block(w_first, x) if stacked else x))


@pytest.mark.parametrize("name", ["sinusoidal", "learned", "rotary", "relative buckets"])
def test_left_and_right_padding_agree(name):  # keras-hub 571
    model = ka.LanguageModel(3, D, N, 1, head_size=H, **VARIANTS[name].options())
    model.build()
    left, right = to_numpy(randomize(model)(np.array([[0, 0, 1, 2], [1, 2, 0, 0]])))
    assert_close(left[2:], right[:2])


def test_one_token_at_a_time_equals_the_whole_sequence():  # x-transformers 311
    variant = VARIANTS["rotary"]
    stack = ka.TransformerDecoder(D, N, 2, H, cross_attention=False, **variant.options())
    stack(X)
    expected = variant.reference(causal=True)(weights_of(randomize(stack)), X)
    cache = stack.new_cache(B, F)
    for step in range(F):
        output, cache = stack.extend(X[:, step : step + 1], cache)
        assert_close(output, expected[:, step : step + 1])


@pytest.mark.parametrize(
    ("policy", "rounding"),
    [("mixed_float16", 2**-12), ("mixed_bfloat16", 2**-9), ("float16", 2**-12)],
)
def test_far_sinusoids_are_the_float32_table_rounded(policy, rounding):  # depthcharge 82
    layer = ka.TransformerPositionalEncoding(D, dtype=policy)
    expected = sinusoids(np.arange(2101), D)
    angle_error = 2100 * 2**-23  # What float32 itself loses in an angle this large.
    added = to_numpy(layer(np.zeros((1, 2101, D), "float32")))[0]
    assert np.abs(added - expected).max() <= rounding + angle_error
    calculated = to_numpy(layer.calculate(2100, 2101))
    assert np.abs(calculated - expected[2100:]).max() <= rounding + angle_error


# Each takes x [B, F, D] alone, or tokens.
QUANTIZED = {
    "encoder": lambda: ka.TransformerEncoder(
        D, N, 1, **VARIANTS["grouped, normed and gated"].options()
    ),
    "untied model": lambda: ka.LanguageModel(11, D, N, 1, head_size=H, tie_embeddings=False),
}


@pytest.mark.parametrize(("name", "lora"), [("encoder", False), ("untied model", True)])
def test_int8_model_reloads(name, lora, tmp_path):  # keras-hub 1705
    model, x = QUANTIZED[name](), np.arange(1, 11).reshape(B, F)
    if not isinstance(model, keras.Model):
        model, x = keras.Sequential([keras.Input((None, D)), model]), X
    model(x)
    exact = to_numpy(randomize(model)(x))
    model.quantize("int8")
    assert any(variable.dtype == "int8" for variable in model.weights)
    assert 0 < np.linalg.norm(to_numpy(model(x)) - exact) < 0.05 * np.linalg.norm(exact)
    if lora:
        ka.enable_lora(model, 2)
        for variable in model.trainable_weights:
            if "lora" in variable.name:
                variable.assign(0.2 * normal(*variable.shape))
    expected = to_numpy(model(x))
    assert (np.linalg.norm(expected - exact) > 0.1 * np.linalg.norm(exact)) == lora
    model.save(tmp_path / "model.keras")
    found = to_numpy(keras.saving.load_model(tmp_path / "model.keras")(x))
    assert np.linalg.norm(found - expected) <= (0.05 if lora else 0) * np.linalg.norm(expected)


@pytest.mark.tensorflow
def test_ragged_causal_batch_equals_each_row_alone():  # keras 17231
    import tensorflow as tf

    layer, lengths = attention(pattern=ka.masks.Causal()), [3, F]
    ragged = tf.RaggedTensor.from_tensor(X, lengths)
    layer(ragged)
    output = to_numpy(randomize(layer)(ragged))
    for row, length in enumerate(lengths):
        expected = MultiHead(N, window=CAUSAL)(weights_of(layer), X[row, :length])
        assert_close(output[row, :length], expected)


USER_LAYER = """
import sys

import keras
import numpy as np

import keras_attention as ka


class Mine(keras.Layer):
    def __init__(self, attention, **kwargs):
        super().__init__(**kwargs)
        self.attention = attention
        self.block = ka.TransformerEncoderLayer(6, 2)

    def call(self, x):
        return self.block(self.attention(ka.AttentionInput(x, x)))

    def get_config(self):
        return super().get_config() | {"attention": self.attention}

    @classmethod
    def from_config(cls, config):
        return cls(**config | {"attention": keras.layers.deserialize(config["attention"])})
"""
LOAD = """
model = keras.saving.load_model("model.keras", custom_objects={"Mine": Mine})
np.save("output.npy", keras.ops.convert_to_numpy(model(np.load("input.npy"))))
"""


@pytest.mark.slow
def test_attention_in_a_users_layer_loads_in_a_new_process(tmp_path):  # keras 16796
    names = {"__name__": "__main__"}
    exec(USER_LAYER, names)
    layer = names["Mine"](ka.MultiHeadAttention(3, 2, position=ka.positions.Rotary()))
    model = randomize(keras.Sequential([keras.Input((None, D)), layer]))
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "input.npy", X)
    (tmp_path / "load.py").write_text(USER_LAYER + LOAD)
    launch(["load.py"], tmp_path, cwd=tmp_path)
    assert_close(np.load(tmp_path / "output.npy"), model(X))


def test_square_score_mask_does_not_become_the_mask_of_the_loss():
    x, mask, target = normal(F, F, D), coin_flips(F, F, F), normal(F, F, N * H)
    inputs, layer = [keras.Input((F, D)), keras.Input((F, F), dtype="bool")], attention()
    model = randomize(keras.Model(inputs, layer(ka.AttentionInput(inputs[0], *inputs))))
    model.compile(loss="mse")
    expected = ((MultiHead(N)(weights_of(layer), x, allowed=mask[:, None]) - target) ** 2).mean()
    assert model.evaluate([x, mask], target, verbose=0) == pytest.approx(expected, rel=1e-5)


def test_multi_head_soft_attention_with_as_many_rows_as_heads():
    layer = ka.MultiHeadedAttention(D, D, D, B, ka.DotProductSoftAttention(H))
    real = np.arange(T) < np.array([[3], [6]])

    def each_row_alone(w, query, key):
        rows = [(query[row], key[row, real[row]], key[row, real[row]]) for row in range(B)]
        score = soft_attention.dot_score
        return np.stack([soft_attention.multi_headed(score, B, w, *row, axis=0) for row in rows])

    assert_matches(
        layer, each_row_alone, X[:, 0], Y, call=lambda q, k: layer(q, k, k, attention_mask=real)
    )
