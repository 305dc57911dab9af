"""Coordinates, grid masks, prefixes, sinks and pooling, against float64 references."""

from dataclasses import dataclass, field

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention import masks, positions
from keras_attention.core.paths import sizes, tiled
from keras_attention.core.paths.strips import partitions
from keras_attention.core.paths.tiled import filled
from tests.helpers import gradients, to_numpy
from tests.references import beyond_tokens as reference
from tests.references.compare import (
    assert_close,
    assert_matches,
    each_document,
    normal,
    randomize,
    weights_of,
)

B, N, L, D, H = 2, 2, 11, 6, 4
GRID = 3, 4
REAL = np.array([[1] * L, [0, 0, 1, 1, 0, 1, 1, 1, 1, 1, 0]], bool)
X = normal(B, L, D)
TIMES = np.where(REAL, 3 * normal(B, L).cumsum(axis=1), np.nan)
PLACES = np.where(REAL[..., None], 2 * normal(B, L, 2), np.nan)
CELLS = np.stack([reference.cells(GRID, 12)[::step][:L] for step in (1, -1)]).astype("int32")
PREFIX = np.array([5, 3], "int32")


@keras.saving.register_keras_serializable(package="tests")
class Fading(positions.PositionScheme):
    takes_coordinates = True

    def build_for(self, size, head_count, head_size):
        self.weight = self.add_weight((1, head_count, 1, 1), "ones", name="weight")
        self.built = True

    def bias(self, head_count, causal):
        def fade(query, key, rates):
            return rates * ops.sum(ops.tanh(key - query), axis=1, keepdims=True)

        return positions.PositionBias(fade, self.weight)


@dataclass
class Case:
    options: object  # () -> the layer's arguments
    expected: object  # (w, the length, a row's call arguments) -> the reference's arguments
    given: dict = field(default_factory=dict)

    def layer(self, **others):
        return ka.MultiHeadAttention(N, H, **self.options() | others)

    def reference(self, w, x, causal=False):
        def one_row(row, columns):
            given = [
                y[row] if y.ndim == 1 else y[row, columns].reshape(len(columns), -1)
                for y in self.given.values()
            ]
            own = self.expected(w, len(columns), *given)
            if causal:
                own["allowed"] = own.get("allowed", True) & tri(len(columns))
            return reference.attention(w, x[row, columns] + own.pop("added", 0), N, **own)

        return each_document(one_row, N * H, REAL)


def tri(length, reach=L):
    return np.tri(length, dtype=bool) & ~np.tri(length, k=-reach - 1, dtype=bool)


def rotary(places):
    return Case(
        lambda: {"position": positions.Rotary(50.0, axis_count=places.ndim - 1)},
        lambda w, n, c: {"rotate": lambda heads: reference.rotated(heads, c.astype(float), 50.0)},
        {"coordinates": places},
    )


def sinusoidal(places):
    return Case(
        lambda: {"position": positions.Sinusoidal(50.0, axis_count=places.ndim - 1)},
        lambda w, n, c: {"added": reference.sinusoids(c.astype(float), D, 50.0)},
        {"coordinates": places},
    )


def alibi(places):
    return Case(
        lambda: {"position": positions.Alibi()},
        lambda w, n, c: {"bias": reference.alibi(c, N)},
        {"coordinates": places},
    )


CASES = {
    "first": Case(
        lambda: {"pattern": masks.Causal() & (masks.Window(1, 0) | masks.First(2))},
        lambda w, n: {"allowed": tri(n) & (tri(n, 1) | reference.first(n, 2))},
    ),
    "first alone": Case(
        lambda: {"pattern": masks.First(5)}, lambda w, n: {"allowed": reference.first(n, 5)}
    ),
    "blocks": Case(
        lambda: {"pattern": masks.Blocks(5)}, lambda w, n: {"allowed": reference.blocks(n, 5)}
    ),
    "neighbourhood": Case(
        lambda: {"pattern": masks.Neighbourhood(GRID, (1, 2))},
        lambda w, n: {"allowed": reference.neighbourhood(n, GRID, (1, 2))},
    ),
    "prefix": Case(
        lambda: {"pattern": masks.Window(2, 0)},
        lambda w, n, length: {"allowed": reference.with_prefix(tri(n, 2), length)},
        {"prefix_lengths": PREFIX},
    ),
    "sink": Case(lambda: {"sink": True}, lambda w, n: {}),
    "rotary times": rotary(TIMES),
    "rotary places": rotary(PLACES),
    "sinusoidal times": sinusoidal(TIMES),
    "sinusoidal places": sinusoidal(PLACES),
    "alibi times": alibi(TIMES),
    "alibi places": alibi(PLACES),
    "grid": Case(
        lambda: {"position": positions.RelativeGrid(GRID)},
        lambda w, n: {
            "bias": reference.grid_bias(w["position"]["embeddings"], reference.cells(GRID, n))
        },
    ),
    "grid cells": Case(
        lambda: {"position": positions.RelativeGrid(GRID)},
        lambda w, n, c: {"bias": reference.grid_bias(w["position"]["embeddings"], c)},
        {"coordinates": CELLS},
    ),
    "a user's bias": Case(
        lambda: {"position": Fading()},
        lambda w, n, c: {"bias": w["position"]["weight"][0] * np.tanh(c - c[:, None]).sum(-1)},
        {"coordinates": PLACES},
    ),
}


@pytest.fixture(autouse=True)
def tiny_tiles(monkeypatch):
    monkeypatch.setattr(tiled, "TILE_SIZE", 4)
    monkeypatch.setattr(sizes, "BLOCK", 4)
    monkeypatch.setattr(partitions, "STRIP_COUNT", 1)
    monkeypatch.setattr(filled, "SMALL_CACHE", 4)
    monkeypatch.setattr(filled, "STEP_TILE", 4)


# Only what a path treats in its own way goes beyond the dense one.
BEYOND_DENSE = [
    *((name, "tiled") for name in ("first", "neighbourhood", "sink", "alibi places", "grid cells")),
    *((name, "strips") for name in ("blocks", "prefix", "sink", "grid", "a user's bias")),
]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *((name, "dense") for name in CASES),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in BEYOND_DENSE),
    ],
)
def test_outputs_and_gradients(name, path):
    case = CASES[name]
    layer = case.layer(implementation=path)
    assert_matches(
        layer, case.reference, X, call=lambda x: layer(x, mask=REAL, **case.given), real=REAL
    )


CACHED = [name for name in CASES if name not in ("first alone", "sinusoidal places", "grid")]


@pytest.mark.parametrize("name", CACHED)
def test_a_cache_gives_the_whole_pass(name):
    case, pattern = CASES[name], CASES[name].options().get("pattern")
    layer = case.layer(pattern=masks.Causal() & pattern if pattern else masks.Causal())
    layer.build(X.shape)
    expected = case.reference(weights_of(randomize(layer)), X, causal=name != "prefix")
    cache, outputs = layer.new_cache(B, 12), []
    for part in (slice(0, 7), slice(7, 8), slice(8, L)):
        given = {k: x if x.ndim == 1 else x[:, part] for k, x in case.given.items()}
        output, cache = layer.extend(X[:, part], cache, REAL[:, part], **given)
        outputs.append(to_numpy(output))
    assert_close(np.hstack(outputs)[REAL], expected[REAL])


def in_one_model(cases):
    """The cases side by side, their inputs, and the reference's output."""
    x, real = keras.Input((None, D), name="x"), keras.Input((None,), dtype="bool", name="real")
    inputs, feed, outputs, layers = {"x": x, "real": real}, {"x": X, "real": REAL}, [], []
    for index, case in enumerate(cases):
        given = {}
        for argument, y in case.given.items():
            name, shape = f"given_{index}", (None, *y.shape[2:])[: y.ndim - 1]
            inputs[name] = given[argument] = keras.Input(shape, dtype=y.dtype.name, name=name)
            feed[name] = y
        layers.append(case.layer())
        outputs.append(layers[-1](x, mask=real, **given))
    model = randomize(keras.Model(inputs, ops.concatenate(outputs, axis=-1)))
    pairs = zip(cases, layers, strict=True)
    return model, feed, np.dstack([case.reference(weights_of(x), X) for case, x in pairs])


@pytest.mark.slow
def test_all_survive_a_keras_file(tmp_path):
    model, feed, expected = in_one_model(CASES.values())
    model.save(tmp_path / "model.keras")
    assert_close(
        to_numpy(keras.saving.load_model(tmp_path / "model.keras")(feed))[REAL], expected[REAL]
    )


@pytest.mark.slow
@pytest.mark.tensorflow
def test_each_kind_of_argument_survives_an_export(tmp_path):
    import tensorflow as tf

    names = "neighbourhood", "prefix", "rotary times", "grid cells"
    model, feed, expected = in_one_model([CASES[name] for name in names])
    warmup = {"serving_default": [feed]}
    served = tf.saved_model.load(ka.export_saved_model(model, tmp_path, warmup_requests=warmup))
    found = served.signatures["serving_default"](**{k: tf.constant(x) for k, x in feed.items()})
    assert_close(found["output"].numpy()[REAL], expected[REAL])


@pytest.mark.parametrize("scheme", [positions.Rotary, positions.Alibi, Fading])
@pytest.mark.parametrize("shift", [1e6, -1.8e9, 1_800_000_000, 1_800_000_000 * 10**9])
def test_a_shift_of_all_times_changes_nothing(scheme, shift):
    layer = ka.MultiHeadAttention(N, H, position=scheme())
    layer.build(X.shape)
    times = np.nan_to_num(TIMES).astype(type(shift))
    expected = randomize(layer).attention_weights(X, mask=REAL, coordinates=times)
    assert_close(layer.attention_weights(X, mask=REAL, coordinates=times + shift), expected)


@pytest.mark.every_backend
def test_sinusoids_of_unix_times_are_exact():
    times = 1.8e9 + np.nan_to_num(TIMES).astype("float64")
    found = positions.Sinusoidal(50.0)(np.zeros_like(X), coordinates=times)
    assert_close(found, np.stack([reference.sinusoids(row[:, None], D, 50.0) for row in times]))


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_unix_times_stay_exact_under_xla(dtype):
    import tensorflow as tf

    layer = ka.MultiHeadAttention(N, H, position=positions.Rotary(), implementation="dense")
    times = np.nan_to_num(TIMES).astype(dtype)
    layer.build(X.shape)
    expected = randomize(layer)(X, coordinates=times)
    compiled = tf.function(lambda c: layer(X, coordinates=c), jit_compile=True)
    assert_close(compiled(tf.constant(times + 1_800_000_000)), expected)


def test_queries_stand_at_their_own_coordinates_or_at_the_last_keys():
    layer, times = ka.MultiHeadAttention(N, H, position=positions.Alibi()), np.nan_to_num(TIMES)
    layer.build(X.shape)
    whole = to_numpy(randomize(layer)(X, coordinates=times))
    assert_close(layer(X[:, -3:], X, coordinates=times), whole[:, -3:])
    assert_close(
        layer(X[:, :3], X, coordinates=times, source_coordinates=times[:, :3]), whole[:, :3]
    )


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [positions.Sinusoidal, positions.Rotary, positions.Alibi])
def test_a_stack_hands_coordinates_and_prefixes_down(scheme):
    stack = ka.TransformerDecoder(8, N, 2, position=scheme(), cross_attention=False, recompute=True)
    x, times = normal(B, L, 8), np.nan_to_num(TIMES).astype("int32") + 20
    stack.build(x.shape)
    randomize(stack)
    given = {"coordinates": times, "prefix_lengths": PREFIX}
    whole = to_numpy(stack(x, **given))
    # With a mask of its own, and whole numbers as positions, an encoder computes the same.
    twin = ka.TransformerEncoder(8, N, 2, position=scheme())
    twin.build(x.shape)
    twin.set_weights(stack.get_weights())
    allowed = np.stack([reference.with_prefix(tri(L), length) for length in PREFIX])
    assert_close(whole, twin(x, positions=times, attention_mask=allowed), 1e-4)
    assert_close(stack(x[None], **{k: y[None] for k, y in given.items()}), whole[None])

    _, cache = stack.extend(
        x[:, :7], stack.new_cache(B, L), coordinates=times[:, :7], prefix_lengths=PREFIX
    )
    assert_close(stack.extend(x[:, 7:], cache, coordinates=times[:, 7:])[0], whole[:, 7:])


@pytest.mark.parametrize(
    ("mask", "visited"),
    [(masks.First(4), 4), (masks.Blocks(8), 8), (masks.Neighbourhood((4, 4), 1), 10)],
)
def test_bounds_skip_the_tiles_that_allow_nothing(mask, visited):
    from keras_attention.core.paths.tiling import Axis, Tiling
    from keras_attention.core.scope import Scope

    tiling = Tiling.of(Scope(16, 16, mask), Axis.cut(16, 4), Axis.cut(16, 4))
    assert (to_numpy(tiling.classify(tiling.split(tiling.operands))) < 2).sum() == visited


@pytest.mark.jax
@pytest.mark.torch
def test_a_sink_keeps_a_call_from_the_vendors_kernels():
    layer = ka.MultiHeadAttention(N, 8, sink=True, dtype="mixed_bfloat16")
    with ka.tuned_for("gpu"):
        ((path, reason),) = ka.attention_paths(layer, X).values()
    assert path == "dense" and "a sink" in reason


def test_attend_takes_a_sink():
    value = np.ones((1, 3, 2, 1), "float32")
    context = ka.attend(0 * value, value, value, sink=np.array([0, -np.inf], "float32"))
    assert_close(context, value * [[0.75], [1]])


def cached_then(first, second):
    layer = ka.MultiHeadAttention(N, H, pattern=masks.Causal(), position=positions.Rotary())
    return layer.extend(
        X[:, :1], layer.extend(X[:, :1], layer.new_cache(B, 3), **first)[1], **second
    )


def called(given, **options):
    return ka.MultiHeadAttention(N, H, **options)(X, **given)


AT_ONE = {"coordinates": np.ones((B, 1))}
MISTAKES = {
    "coordinates has no effect": lambda: called(
        {"coordinates": TIMES}, position=positions.Learned(L)
    ),
    "prefix_lengths has no effect": lambda: ka.TransformerEncoder(D, N, 1)(
        X, prefix_lengths=PREFIX
    ),
    "must be 0 or more": lambda: called({"prefix_lengths": -PREFIX}, pattern=masks.Causal()),
    "has 2 axes.*Received none": lambda: called({}, position=positions.Rotary(axis_count=2)),
    "has 1 axis": lambda: called({"coordinates": PLACES}, position=positions.Rotary()),
    "coordinates must have shape": lambda: called(
        {"coordinates": TIMES[:, 1:]}, position=positions.Alibi()
    ),
    "give dates as seconds": lambda: called({"coordinates": np.zeros((B, L), "datetime64[s]")}),
    "must divide the 2 pairs": lambda: called({}, position=positions.Rotary(axis_count=3)),
    "Received 11 tokens": lambda: called({}, pattern=masks.Neighbourhood((2, 5), 1)),
    "at a cell of the grid": lambda: called(
        {"coordinates": CELLS + 0.5}, position=positions.RelativeGrid(GRID)
    ),
    "too coarse": lambda: called(
        {"coordinates": ops.cast(CELLS, "bfloat16")}, position=positions.Alibi()
    ),
    "one for each axis": lambda: masks.Neighbourhood(GRID, (1, 1, 1)),
    "every extend needs": lambda: cached_then(AT_ONE, {}),
    "came without coordinates": lambda: cached_then({}, AT_ONE),
    "first extend must hold all": lambda: cached_then({}, {"prefix_lengths": [2, 2]}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_pooling_matches_the_reference_in_any_order_and_under_any_padding():
    layer = ka.AttentionPooling(N, H, query_count=3)

    def pooled(w, x):
        rows = (row[real] for row, real in zip(x, REAL, strict=True))
        return np.stack(
            [reference.attention(w["attention"], y, N, source=w["queries"]) for y in rows]
        )

    assert_matches(layer, pooled, X, call=lambda x: layer(x, mask=REAL))
    order = np.random.default_rng(0).permutation(L)
    shuffled = np.where(REAL[..., None], X, np.nan)[:, order]
    assert_close(layer(shuffled, mask=REAL[:, order]), layer(X, mask=REAL))


def test_nan_at_tokens_that_a_mask_tensor_hides_reaches_no_gradient():
    layer = ka.MultiHeadAttention(N, H, position=positions.Rotary())
    layer.build(X.shape)

    def gradient(**masks):
        return gradients(lambda x: ops.sum(layer(x, coordinates=TIMES, **masks) ** 2), [X])[0]

    randomize(layer)
    assert_close(gradient(attention_mask=REAL[:, None] & REAL[:, :, None]), gradient(mask=REAL))


def test_constant_coordinates_are_saved_with_a_functional_model(tmp_path):
    x, layer = keras.Input((L, D)), ka.MultiHeadAttention(N, H, position=positions.Alibi())
    model = randomize(keras.Model(x, layer(x, coordinates=CELLS[:1] + 1.8e9)))
    model.save(tmp_path / "model.keras")
    assert_close(
        keras.saving.load_model(tmp_path / "model.keras")(X), layer(X, coordinates=CELLS[:1])
    )


class InMinutes(ka.MultiHeadAttention):
    def call(self, source, coordinates=None, atom_coordinates=None, training=None):
        source = source if atom_coordinates is None else source + atom_coordinates[..., :1]
        return super().call(source, coordinates=coordinates / 60)


def test_a_subclass_gets_tensors():
    own, plain = (
        ka.TransformerEncoder(D, N, 1, attention=kind(position=positions.Alibi()))
        for kind in (InMinutes, ka.MultiHeadAttention)
    )
    for stack in (own, plain):
        stack.build(X.shape)
        randomize(stack)
    assert_close(own(X, coordinates=CELLS * 60.0), plain(X, coordinates=CELLS))
    found = own.blocks[0].attention(X, coordinates=CELLS * 60.0, atom_coordinates=X)
    assert_close(found, plain.blocks[0].attention(X + X[..., :1], coordinates=CELLS))


@pytest.mark.tensorflow
def test_ragged_series():
    import tensorflow as tf

    layer = ka.MultiHeadAttention(N, H, position=positions.Rotary())
    x, times = (tf.ragged.boolean_mask(y, REAL) for y in (X, TIMES))
    expected = to_numpy(layer(X, mask=REAL, coordinates=TIMES))[1, REAL[1]]
    assert_close(layer(x, coordinates=times)[1, : REAL[1].sum()], expected)
