"""`ka.drop_in` against Keras's own layers, and where it is right and they are not."""

from typing import NamedTuple

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.core.random_calls import normal
from tests.helpers import gradients, sweep, to_numpy

KINDS = ("MultiHeadAttention", "GroupQueryAttention")
SIZES = {"MultiHeadAttention": (2, 3), "GroupQueryAttention": (3, 4, 2)}


class Drawn(NamedTuple):
    kind: str
    options: dict
    inputs: list
    arguments: dict


def draw(seed):
    random = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    kind = KINDS[seed % 4 == 3]
    options = {"use_bias": one_of(True, False), "use_gate": one_of(False, False, True)}
    options["dropout"] = one_of(0.0, 0.3)  # Keras then takes another route, even outside training.
    axes, rank = (1,), 3
    if kind == "GroupQueryAttention":
        options.update(head_dim=3, num_query_heads=4, num_key_value_heads=one_of(1, 2, 4))
    else:
        options.update(num_heads=2, key_dim=3, output_shape=one_of(None, 7, (2, 5)))
        options["value_dim"] = one_of(None, 4)
        if seed % 4 == 2:
            rank, given, axes = [
                (4, None, (1, 2)),
                (4, 1, (1,)),
                (4, (-2,), (2,)),
                (5, (1, 3), (1, 3)),
                (5, (2, 3), (2, 3)),
                (4, (2, 1), (2, 1)),
                (3, 0, (0,)),
            ][seed // 4 % 7]
            options["attention_axes"] = given
    queries = [3, 5, 2, 4][: rank - 1]
    extra = one_of(0, 2, -1)
    keys = [size + extra * (axis in axes) for axis, size in enumerate(queries)]
    inputs = normal(seed, (*queries, 6), (*keys, 6), (*keys, 9))[: one_of(2, 3)]

    # Every query keeps its first key: for a row without any, Keras's routes disagree.
    arguments = {"return_attention_scores": one_of(False, True) or options.get("value_dim") == 4}
    pairs = [shape[axis] for shape in (queries, keys) for axis in axes]
    batch = [size for axis, size in enumerate(queries) if axis not in axes]
    heads = options.get("num_heads", 4)
    shape = one_of(None, [*batch, *pairs], [*batch, heads, *pairs], [1] * (len(batch) + 1) + pairs)
    if rank == 3 and axes == (1,):
        shape = one_of(shape, pairs, [3, 1, keys[1]])
        arguments["use_causal_mask"] = one_of(False, True)
        options["sliding_window"] = one_of(None, 5)
        if one_of(False, True) and (shape is None or len(shape) < 4):
            name = "key_mask" if len(inputs) == 3 and one_of(False, True) else "value_mask"
            arguments[name] = (random.random(keys) < 0.6) | (np.arange(keys[1]) == 0)
    if shape is not None:
        arguments["attention_mask"] = random.random(shape) < 0.6
        arguments["attention_mask"][(..., *[0] * len(axes))] = True
    return Drawn(kind, options, inputs, arguments)


def twins(kind, inputs, *sizes, **options):
    """Ours and Keras's, with equal weights that all matter."""
    layers = [getattr(home, kind)(*sizes, **options) for home in (ka.drop_in, keras.layers)]
    for layer in layers:
        layer.build(*(x.shape for x in inputs))
        layer.set_weights([0.4 * x for x in normal(1, *(x.shape for x in layer.weights))])
    return layers


# Seeds 2, 6, ..., 26 have each kind of `attention_axes`.
@sweep("seed", [*range(8), 9, 11, *range(10, 28, 4)], every_backend=[0])
def test_outputs_scores_and_gradients_equal_keras(seed):
    kind, options, inputs, arguments = draw(seed)

    def results(layer):
        def outputs(*inputs):
            return keras.tree.flatten(layer(*inputs, **arguments))

        upstream = normal(2, *(x.shape for x in outputs(*inputs)))

        def loss(*tensors):  # Its gradients in `upstream` are the outputs themselves.
            pairs = zip(outputs(*tensors[: len(inputs)]), tensors[len(inputs) :], strict=True)
            return sum(ops.sum(x * y) for x, y in pairs)

        return gradients(loss, [*inputs, *upstream], layer.weights, jit=True)

    ours, theirs = twins(kind, inputs, **options)
    for actual, expected in zip(results(ours), results(theirs), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=5e-5, rtol=1e-4)
    symbolic = ours(*(keras.KerasTensor(x.shape) for x in inputs), **arguments)
    shapes = [
        [tuple(x.shape) for x in keras.tree.flatten(y)]
        for y in (symbolic, ours(*inputs, **arguments))
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("query_count", [7, 4])
def test_causality_and_a_window_count_slots_from_the_start_even_over_a_hole(query_count):
    (x,), real = normal(3, (1, 7, 6)), np.array([[1, 1, 0, 0, 1, 1, 1]], bool)
    ours, theirs = twins("MultiHeadAttention", [x, x], 2, 3, sliding_window=3)
    arguments = {"value_mask": real, "use_causal_mask": True}
    expected = to_numpy(theirs(x[:, :query_count], x, **arguments))
    np.testing.assert_allclose(
        to_numpy(ours(x[:, :query_count], x, **arguments)), expected, atol=1e-5
    )
    own = ka.from_keras(theirs, causal=True)(x[:, :query_count], x, target_mask=real)
    assert np.abs(to_numpy(own) - expected).max() > 0.01  # As the docs say.


def two_layers(home, kind, **options):
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(9, 6, mask_zero=True)(tokens)
    for _ in range(2):
        x = getattr(home, kind)(*SIZES[kind], **options)(x, x, use_causal_mask=True)
    return keras.Model(tokens, keras.layers.GlobalAveragePooling1D()(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_weight_files_pass_both_ways_and_a_keras_file_keeps_our_class(kind, tmp_path):
    tokens, path = np.array([[0, 3, 4, 5], [6, 7, 0, 0]]), tmp_path / "model.weights.h5"
    for homes in [(keras.layers, ka.drop_in), (ka.drop_in, keras.layers)]:
        writer, reader = (two_layers(home, kind, dropout=0.1, use_gate=True) for home in homes)
        writer.set_weights(normal(4, *(x.shape for x in writer.weights)))
        writer.save_weights(path)
        reader.load_weights(path)
        np.testing.assert_allclose(to_numpy(reader(tokens)), to_numpy(writer(tokens)), atol=1e-4)
    writer.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(ka.attention_maps(loaded, tokens)) == 2
    np.testing.assert_array_equal(to_numpy(loaded(tokens)), to_numpy(writer(tokens)))


def test_regularizers_and_constraints_are_those_of_keras():
    options = {f"{x}_regularizer": "l2" for x in ("kernel", "bias", "activity")}
    inputs = normal(5, (2, 3, 6), (2, 4, 6))
    layers = twins("MultiHeadAttention", inputs, 2, 3, kernel_constraint="non_neg", **options)
    totals = [(layer(*inputs), float(sum(map(to_numpy, layer.losses))))[1] for layer in layers]
    assert totals[0] == pytest.approx(totals[1], rel=1e-5)
    assert isinstance(layers[0].query_dense.kernel.constraint, keras.constraints.NonNeg)


def test_dropout_acts_in_training_only_and_not_on_the_scores():
    query, value = (
        np.zeros((64, 16, 16), "float32"),
        np.tile(np.eye(16, dtype="float32"), (64, 1, 1)),
    )
    layer = ka.drop_in.MultiHeadAttention(1, 16, dropout=0.25, use_bias=False, seed=0)
    layer.build(query.shape, value.shape)
    layer.set_weights([np.eye(16).reshape(x.shape) for x in layer.weights])  # Outputs are weights.
    dropped, scores = map(
        to_numpy, layer(query, value, training=True, return_attention_scores=True)
    )
    assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(dropped[dropped != 0], 1 / 16 / 0.75, rtol=1e-5)
    np.testing.assert_allclose([scores[:, 0], to_numpy(layer(query, value))], 1 / 16, rtol=1e-5)
    assert (to_numpy(layer(query, value, training=True)) != dropped).any()


@pytest.mark.slow
@pytest.mark.tensorflow
def test_fit_at_unknown_lengths_takes_the_steps_of_keras():
    import tensorflow as tf

    rows = tf.data.Dataset.range(2, 6).map(lambda n: (tf.range(1, n), tf.ones(6)))
    ours, theirs = (two_layers(home, KINDS[0]) for home in (ka.drop_in, keras.layers))
    ours.set_weights(theirs.get_weights())
    for model in (ours, theirs):
        model.compile("sgd", "mse", jit_compile=True)
        model.fit(rows.padded_batch(2), shuffle=False, verbose=0)
    for actual, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_long_causal_call_takes_a_path_in_linear_memory():
    x = keras.Input((700, 4))
    layer = ka.drop_in.MultiHeadAttention(1, 4, dropout=0.1, name="layer")
    model = keras.Model(x, layer(x, x, use_causal_mask=True))
    assert ka.attention_paths(model, np.ones((1, 700, 4)), training=True)["layer"][0] == "tiled"


@pytest.mark.jax
@pytest.mark.tensorflow
def test_a_padded_causal_model_reaches_cudnn(monkeypatch):
    if keras.backend.backend() == "jax":
        from tests.core.paths import cudnn_on_cpu

        cudnn_on_cpu.install(monkeypatch.setattr)
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(9, 6, mask_zero=True)(tokens)
    layer = ka.drop_in.MultiHeadAttention(2, 8, dtype="mixed_bfloat16", name="layer")
    with ka.tuned_for("gpu"):
        paths = ka.attention_paths(
            keras.Model(tokens, layer(x, x, use_causal_mask=True)), np.ones((1, 4))
        )
    assert paths["layer"][0] == "cudnn"


def test_a_subclass_that_overrides_a_step_of_keras_keeps_it():
    class Blind(ka.drop_in.MultiHeadAttention):
        def _masked_softmax(self, scores, mask=None):
            return ops.zeros_like(scores)

    (x,) = normal(6, (1, 3, 6))
    assert not to_numpy(Blind(2, 3, dropout=0.1)(x, x)).any()


# Where Keras is wrong.


def test_the_input_keeps_its_mask_for_the_next_layer():
    embedding, layer = (
        keras.layers.Embedding(9, 6, mask_zero=True),
        ka.drop_in.MultiHeadAttention(2, 3),
    )
    x, alone = embedding(np.array([[3, 4, 0]])), embedding(np.array([[3, 4]]))
    for _ in range(2):
        np.testing.assert_allclose(
            to_numpy(layer(x, x))[:, :2], to_numpy(layer(alone, alone)), atol=1e-6
        )


@pytest.mark.parametrize("by", ["query_mask", "attention_mask", "higher rank"])
def test_nan_in_padding_is_harmless_and_a_padded_row_gets_the_bias(by):
    (x,), real = normal(7, (2, 2, 4, 6) if by == "higher rank" else (2, 4, 6)), np.arange(4) < 3
    ours, theirs = twins("MultiHeadAttention", [x, x], 2, 3, attention_axes=-2, use_gate=True)
    masks = dict.fromkeys(("query_mask", "value_mask"), np.broadcast_to(real, x.shape[:-1]).copy())
    masks = {by: real[:, None] & real} if by == "attention_mask" else masks
    padded, kept = np.where(real[:, None], x, np.nan).astype("float32"), x[..., :3, :]
    found = to_numpy(ours(padded, padded, **masks))
    np.testing.assert_allclose(found[..., :3, :], to_numpy(theirs(kept, kept)), atol=1e-5)
    np.testing.assert_allclose(found[..., 3, :] - to_numpy(ours.output_dense.bias), 0, atol=1e-6)
    found = gradients(lambda x: ops.sum(ours(x, x, **masks)), [padded], ours.weights, jit=True)
    assert all(np.isfinite(x).all() for x in found)


def test_scores_do_not_overflow_in_float16():
    x = 400 * normal(8, (1, 4, 6))[0]
    ours, _ = twins("MultiHeadAttention", [x, x], 2, 3, dtype="mixed_float16")
    expected = to_numpy(twins("MultiHeadAttention", [x, x], 2, 3)[1](x, x))
    np.testing.assert_allclose(to_numpy(ours(x, x)), expected, atol=0.01 * np.abs(expected).max())


def test_a_mask_for_each_head_goes_with_padding():
    (x,), real = normal(9, (2, 4, 6)), np.arange(4) < np.array([[4], [2]])
    pairs = np.stack([np.tri(4, dtype=bool), np.ones((4, 4), bool)])[None]
    ours, theirs = twins("MultiHeadAttention", [x, x], 2, 3)
    expected = theirs(x, x, attention_mask=pairs & real[:, None, None])
    found = ours(x, x, attention_mask=pairs, value_mask=real)
    np.testing.assert_allclose(to_numpy(found), to_numpy(expected), atol=1e-5)


def test_one_query_serves_a_batch():
    query, value = normal(10, (1, 2, 6), (3, 4, 6))
    ours, theirs = twins("MultiHeadAttention", [query, value], 2, 3)
    expected = theirs(np.tile(query, (3, 1, 1)), value)
    np.testing.assert_allclose(to_numpy(ours(query, value)), to_numpy(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((1, 3, 6), {"attention_mask": np.full((3, 3), -1e9)}, "additive mask"),
        ((1, 3, 6), {"attention_mask": np.ones((1, 3, 4))}, "attention_mask must have shape"),
        ((1, 3, 6), {"value_mask": np.ones((1, 4))}, "value_mask must have shape"),
        ((1, 3, 3, 6), {"use_causal_mask": True}, "one axis"),
    ],
)
def test_mistakes_are_named(shape, arguments, message):
    x = np.ones(shape, "float32")
    with pytest.raises(ValueError, match=message):
        ka.drop_in.MultiHeadAttention(2, 3)(x, x, **arguments)
