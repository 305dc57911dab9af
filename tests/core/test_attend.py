import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.core.random_calls import compiled, draw, normal, reference
from tests.helpers import gradients, sweep, to_numpy

both_paths = pytest.mark.parametrize("implementation", ["dense", "tiled"])
SHAPES = (2, 5, 4, 3), (2, 7, 2, 3), (2, 7, 2, 11)


@sweep("seed", range(100, 116), every_backend=[100, 101])
def test_dense_matches_the_reference(seed):
    drawn = draw(seed)
    np.testing.assert_allclose(to_numpy(drawn.attend(*drawn.inputs)), drawn.expected, atol=1e-5)


@pytest.mark.every_backend
@both_paths
def test_gradients_match_finite_differences_of_the_reference(implementation, small_tiles):
    *inputs, upstream = normal(0, *SHAPES, (1, 4, 5, 7), (2, 5, 4, 11))
    allowed = np.tri(5, 7, 2, dtype=bool)

    def loss(query, key, value, bias):
        options = {"mask": ka.masks.Causal(), "bias": bias, "implementation": implementation}
        return ops.sum(ka.attend(query, key, value, **options) * ops.convert_to_tensor(upstream))

    for index, gradient in enumerate(gradients(compiled(loss), inputs)):
        (direction,) = normal(index + 1, gradient.shape)

        def moved(step, index=index, direction=direction):
            at = [x.astype("float64") for x in inputs]
            at[index] = at[index] + step * direction.astype("float64")
            return np.sum(reference(*at[:3], allowed, at[3]) * upstream)

        slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
        np.testing.assert_allclose(np.sum(gradient * direction), slope, rtol=1e-4, atol=1e-4)


@both_paths
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.slow  # `make test` does not install torch.
def test_agrees_with_torch(implementation, causal, small_tiles):
    torch = pytest.importorskip("torch")
    inputs = normal(1, (2, 7, 4, 3), *SHAPES[1:])
    allowed = (np.random.default_rng(2).random((2, 1, 7, 7)) < 0.6) | np.eye(7, dtype=bool)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(torch.tensor(x).transpose(1, 2) for x in inputs),
        None if causal else torch.tensor(allowed),
        is_causal=causal,
        enable_gqa=True,
    )
    mask = ka.masks.Causal() if causal else allowed
    actual = ka.attend(*inputs, mask=mask, implementation=implementation)
    np.testing.assert_allclose(to_numpy(actual), expected.transpose(1, 2).numpy(), atol=1e-5)


@pytest.mark.every_backend
@both_paths
@pytest.mark.parametrize("as_tensor", [False, True])
def test_nan_in_padding_reaches_no_output_or_gradient(implementation, as_tensor, small_tiles):
    query, key, value = normal(3, *SHAPES)
    real = np.array([[0, 0, 1, 1, 1, 1, 1], [0] * 7], bool)
    mask = real[:, None] if as_tensor else ka.masks.Padding(real)
    spoilt = [np.where(real[..., None, None], x, np.float32("nan")) for x in (key, value)]

    @compiled
    def attend(*inputs):
        return ka.attend(*inputs, mask=mask, implementation=implementation)

    expected = reference(query, key, value, real[:, None, None])
    np.testing.assert_allclose(to_numpy(attend(query, *spoilt)), expected, atol=1e-5)
    clean, dirty = (
        gradients(lambda *x: ops.sum(attend(*x)), [query, *x]) for x in ([key, value], spoilt)
    )
    for wanted, actual in zip(clean, dirty, strict=True):
        assert np.isfinite(actual).all()
        np.testing.assert_array_equal(actual, wanted)


@both_paths
def test_a_huge_common_bias_keeps_the_gradient_of_a_mean(implementation, small_tiles):
    query, key, value = normal(4, *SHAPES)
    options = {"bias": np.full((1, 1, 7), -1e30, "float32"), "implementation": implementation}
    (gradient,) = gradients(lambda value: ops.sum(ka.attend(query, key, value, **options)), [value])
    np.testing.assert_allclose(gradient, 5 * 2 / 7, rtol=1e-5)  # 5 queries, 2 heads a key, 7 keys


@pytest.mark.every_backend
@both_paths
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_scores_do_not_overflow(implementation, dtype):
    big = ops.full((1, 3, 1, 64), 200.0, dtype)
    value = ops.cast(np.arange(3, dtype="float32").reshape(1, 3, 1, 1), dtype)
    context = ka.attend(big, big, value, implementation=implementation)
    assert keras.backend.standardize_dtype(context.dtype) == dtype
    np.testing.assert_allclose(to_numpy(context), 1, atol=1e-2)


@both_paths
@sweep("sizes", [(0, 3, 3), (2, 0, 3), (2, 3, 0)], every_backend=[(2, 3, 0)])
def test_empty_inputs_give_zeros_of_the_right_shape(implementation, sizes):
    batch, source_length, length = sizes
    query, key = normal(5, (batch, source_length, 2, 4), (batch, length, 2, 4))
    mask = ka.masks.Padding(np.ones((batch, length), bool))
    context = to_numpy(ka.attend(query, key, key, mask=mask, implementation=implementation))
    np.testing.assert_array_equal(context, np.zeros_like(query), strict=True)


def test_a_users_mask_and_score_run_tiled(small_tiles):
    class EvenGap(ka.masks.Mask):
        def allows(self, query, key):
            return ops.equal((query - key) % 2, 0)

    class Distance(ka.scores.Score):
        def pairs(self, query, key):
            return -ops.sum(ops.square(query[:, :, :, None] - key[:, :, None]), axis=-1)

    inputs = normal(6, (2, 7, 4, 3), *SHAPES[1:])
    allowed = (np.arange(7)[:, None] - np.arange(7)) % 2 == 0
    expected = reference(*inputs, allowed, score=lambda q, keys: -np.sum((keys - q) ** 2, -1))
    actual = ka.attend(*inputs, mask=EvenGap(), score=Distance(), implementation="tiled")
    np.testing.assert_allclose(to_numpy(actual), expected, atol=1e-5)


def test_a_combined_pattern_survives_its_config():
    pattern = (ka.masks.Causal() & ka.masks.Window(2, 5)) | ka.masks.Window(0, 1)
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(pattern))
    query, key = np.arange(6)[:, None], np.arange(6)
    inputs = normal(7, *[(1, 6, 1, 2)] * 3)
    expected = reference(*inputs, (key >= query - 2) & (key <= query + 1))
    np.testing.assert_allclose(to_numpy(ka.attend(*inputs, mask=copy)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": np.ones((2, 5, 3), "float32")}, "query must have shape"),
        ({"key": np.ones((2, 7, 2, 4), "float32")}, "key must have shape"),
        ({"value": np.ones((2, 6, 2, 3), "float32")}, "value must have shape"),
        ({"query": np.ones((2, 5, 3, 3), "float32")}, "must divide"),
        ({"query": np.ones((2, 5, 4, 3), "int32")}, "must be floats"),
        ({"query": keras.KerasTensor((2, 5, 4, 3))}, "inside a layer"),
        ({"query": np.ones((2, 8, 4, 3), "float32"), "mask": ka.masks.Causal()}, "F=8, T=7"),
        ({"mask": np.ones((5, 7), bool)}, r"mask\[None\]"),
        ({"mask": np.ones((2, 7, 5), bool)}, r"\[B, F, T\]"),
        ({"mask": np.full((2, 5, 7), -np.inf)}, "only 0 and 1"),
        ({"mask": ka.masks.Padding(np.ones((2, 5), bool))}, r"\[B, T\]"),
        ({"bias": np.ones((2, 5, 7), bool)}, "cannot be bool"),
        ({"dropout": 1.0}, "probability"),
        ({"score": "dot"}, "ka.scores"),
        ({"implementation": "flash"}, "implementation"),
    ],
)
def test_a_mistake_is_named(changes, message):
    arguments = dict(zip(("query", "key", "value"), normal(8, *SHAPES), strict=True))
    with pytest.raises(ValueError, match=message):
        ka.attend(**{**arguments, **changes})
