"""The Swift design: `AttentionInput` and `MultiHeadAttention`."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.helpers import sweep, to_numpy
from tests.references.basics import relu, sigmoid
from tests.references.compare import (
    assert_close,
    assert_matches,
    coin_flips,
    normal,
    randomize,
    weights_of,
)
from tests.references.multi_head import MultiHead
from tests.references.positions import sinusoids

B, N, F, T, H, SOURCE_SIZE, TARGET_SIZE = 2, 3, 5, 7, 11, 13, 17
SOURCE, TARGET = normal(B, F, SOURCE_SIZE), normal(B, T, TARGET_SIZE)
MASK = coin_flips(B, F, T)
REFERENCE = MultiHead(N)
WEIGHTS = ["query_weight", "key_weight", "value_weight"]
BIASES = ["query_bias", "key_bias", "value_bias"]


def built(head_size=H, **options):
    layer = ka.MultiHeadAttention(N, head_size, **options)
    layer(SOURCE, TARGET)
    return layer


def masked_reference(w, source=SOURCE, target=TARGET):
    return REFERENCE(w, source, target, allowed=MASK[:, None])


def matrix(x):
    return ops.reshape(x, (-1, x.shape[-1]))


INPUT_FORMS = {
    "rank 3": lambda s, t: ka.AttentionInput(s, t, MASK),
    "flat mask": lambda s, t: ka.AttentionInput(s, t, MASK.reshape(B, F * T)),
    "float mask": lambda s, t: ka.AttentionInput(s, t, MASK.astype("float32")),
    "integer mask": lambda s, t: ka.AttentionInput(s, t, MASK.astype("int32")),
    "matrices": lambda s, t: ka.AttentionInput(matrix(s), matrix(t), MASK, batch_size=B),
    "tensor batch size": lambda s, t: ka.AttentionInput(
        matrix(s), matrix(t), MASK.reshape(B, F * T), batch_size=ops.convert_to_tensor(B)
    ),
    "a row per sequence": lambda s, t: ka.AttentionInput(
        ops.reshape(s, (B, -1)), ops.reshape(t, (B, -1)), MASK
    ),
}


@sweep("form", INPUT_FORMS, every_backend=["tensor batch size"])
def test_every_input_form_matches_reference(form):
    layer = ka.MultiHeadAttention(N, H, source_size=SOURCE_SIZE, target_size=TARGET_SIZE)
    wrap = INPUT_FORMS[form]
    assert_matches(layer, masked_reference, SOURCE, TARGET, call=lambda *x: layer(wrap(*x)))
    expected = REFERENCE.weights(weights_of(layer), SOURCE, TARGET, allowed=MASK[:, None])
    assert_close(layer.attention_weights(wrap(SOURCE, TARGET)), expected)


@pytest.mark.parametrize("form", ["rank 3", "matrices"])
def test_matrix_result_joins_batch_and_length(form):
    layer = randomize(built(matrix_result=True))
    expected = masked_reference(weights_of(layer)).reshape(B * F, N * H)
    assert_close(layer(INPUT_FORMS[form](SOURCE, TARGET)), expected)


def test_one_input_is_self_attention_and_works_in_sequential():
    layer = ka.MultiHeadAttention(N, H)
    model = keras.Sequential([keras.Input((None, SOURCE_SIZE)), layer])
    assert_matches(layer, REFERENCE, SOURCE, call=model)


def test_each_activation_acts_on_its_own_projection():
    layer = built(query_activation="tanh", key_activation=ops.relu, value_activation="sigmoid")
    assert_matches(layer, MultiHead(N, activations=(np.tanh, relu, sigmoid)), SOURCE, TARGET)


def test_separate_value_output_projection_and_no_bias():
    layer = ka.MultiHeadAttention(N, H, use_bias=False, output_size=19)
    arguments = SOURCE, TARGET, normal(B, T, 23)
    assert_matches(layer, REFERENCE, *arguments, call=lambda s, t, v: layer(s, t, value=v))
    shapes = [(SOURCE_SIZE, N * H), (TARGET_SIZE, N * H), (23, N * H), (N * H, 19)]
    assert sorted(tuple(v.shape) for v in layer.weights) == sorted(shapes)


@pytest.mark.parametrize(
    "shape", [(1, F, T), (B, 1, T), (B, F, 1), (B, N, F, T), (1, N, 1, T), (B, 1, F, T)]
)
def test_mask_and_bias_broadcast_along_axes_of_one(shape):
    layer, mask = built(), coin_flips(*shape)
    with_heads = shape if len(shape) == 4 else (shape[0], 1, *shape[1:])
    assert_matches(
        layer,
        lambda w, bias: REFERENCE(
            w, SOURCE, TARGET, allowed=mask.reshape(with_heads), bias=bias.reshape(with_heads)
        ),
        normal(*shape, seed=3),
        call=lambda bias: layer(SOURCE, TARGET, attention_mask=mask, attention_bias=bias),
    )


def test_padding_mask_and_attention_mask_both_apply():
    layer, real = randomize(built()), coin_flips(B, T)
    options = {"attention_mask": MASK, "target_mask": real}
    allowed, w = MASK[:, None] & real[:, None, None], weights_of(layer)
    assert_close(layer(SOURCE, TARGET, **options), REFERENCE(w, SOURCE, TARGET, allowed=allowed))
    weights = to_numpy(layer.attention_weights(SOURCE, TARGET, **options))
    assert_close(weights, REFERENCE.weights(w, SOURCE, TARGET, allowed=allowed))
    assert not np.where(allowed, 0, weights).any()


def test_defaults_are_one_head_of_512_without_output_projection():
    layer = ka.MultiHeadAttention()
    assert tuple(layer(SOURCE, TARGET).shape) == (B, F, 512)
    assert len(layer.weights) == 6


def test_weights_start_truncated_normal_and_distinct_and_biases_zero():
    keras.utils.set_random_seed(0)
    layer = built(head_size=101, output_size=19)
    for name in [*WEIGHTS, "output_weight"]:
        weight = to_numpy(getattr(layer, name))
        # Uncut, 5% would lie outside. Keras on torch draws only four times, which leaves a few.
        assert (np.abs(weight) > 0.04).mean() < 1e-3
        assert weight.std() == pytest.approx(0.02 * 0.8796, rel=0.05)  # Cut at two deviations.
    assert not np.allclose(to_numpy(layer.key_weight), to_numpy(layer.value_weight))
    assert not any(to_numpy(getattr(layer, name)).any() for name in [*BIASES, "output_bias"])


def test_each_of_the_six_initializers_reaches_its_variable():
    values = {name: float(i + 1) for i, name in enumerate(WEIGHTS + BIASES)}
    layer = built(**{f"{n}_initializer": keras.initializers.Constant(v) for n, v in values.items()})
    assert {n: np.unique(to_numpy(getattr(layer, n))).item() for n in values} == values


def test_one_initializer_instance_gives_each_weight_its_own_values():
    shared = keras.initializers.GlorotUniform()
    layer = built(key_weight_initializer=shared, value_weight_initializer=shared)
    assert not np.allclose(to_numpy(layer.key_weight), to_numpy(layer.value_weight))


def test_named_variables_can_be_assigned():
    layer = built()
    layer.value_weight.assign(np.zeros((TARGET_SIZE, N * H)))
    layer.value_bias.assign(np.arange(N * H))
    assert_close(layer(SOURCE, TARGET), np.broadcast_to(np.arange(N * H), (B, F, N * H)))


def test_dropout_zeroes_weights_and_rescales_the_rest_only_in_training():
    layer = ka.MultiHeadAttention(1, 31, attention_dropout_probability=0.25, seed=1)
    x = np.tile(np.eye(31, dtype="float32"), (B, 1, 1))
    layer(x)
    randomize(layer)
    layer.value_weight.assign(np.eye(31))  # The output is now the attention weights.
    layer.value_bias.assign(np.zeros(31))
    weights = MultiHead(1).weights(weights_of(layer), x)[:, 0]
    assert_close(layer(x), weights)
    first, second = (to_numpy(layer(x, training=True)) for _ in range(2))
    assert_close(first, np.where(first == 0, 0, weights / 0.75))
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.04)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.025)


def test_the_seed_fixes_dropout():
    def output(seed):
        layer = randomize(built(attention_dropout_probability=0.5, seed=seed))
        return to_numpy(layer(SOURCE, TARGET, training=True))

    assert_close(output(1), output(1))
    assert not np.allclose(output(1), output(2))


def test_regularizer_counts_every_weight_and_no_bias():
    layer = randomize(built(output_size=19, weight_regularizer=keras.regularizers.L2(0.5)))
    expected = sum(0.5 * (part["kernel"] ** 2).sum() for part in weights_of(layer).values())
    assert sum(map(to_numpy, layer.losses)) == pytest.approx(expected, rel=1e-5)


def test_regularization_value_is_each_weight_and_zero_for_each_bias():
    layer = randomize(built())
    value = layer.regularization_value
    assert set(value) == {*WEIGHTS, *BIASES}
    for name in WEIGHTS:
        assert_close(value[name], getattr(layer, name))
    assert not any(to_numpy(value[name]).any() for name in BIASES)


def test_unregularized_weights_keep_weight_decay_off_biases_and_norms():
    block = ka.TransformerEncoderLayer(SOURCE_SIZE, N, H)
    model = randomize(keras.Sequential([keras.Input((F, SOURCE_SIZE)), block]))
    before = [to_numpy(v) for v in model.trainable_weights]
    optimizer = keras.optimizers.AdamW(learning_rate=1.0, weight_decay=0.25)
    optimizer.exclude_from_weight_decay(var_list=ka.unregularized_weights(model))
    optimizer.apply([ops.zeros(x.shape) for x in before], model.trainable_weights)
    for variable, old in zip(model.trainable_weights, before, strict=True):
        assert_close(variable, old * (0.75 if old.ndim == 2 else 1))


def test_named_weights_are_the_base_under_lora_and_raise_once_quantized():
    layer = built()
    base = layer.query_weight
    ka.enable_lora(layer, 2)
    assert layer.query_weight is base
    assert not base.trainable
    model = keras.Sequential([keras.Input((F, SOURCE_SIZE)), ka.MultiHeadAttention(N, H)])
    model.quantize("int8")
    with pytest.raises(ValueError, match="quantiz"):
        _ = model.layers[0].query_weight


@pytest.fixture(scope="module", params=["rank 3", "matrices"])
def functional(request):
    """A model wired from `AttentionInput`, with its inputs and the expected output."""
    inputs, batch_size = [SOURCE, TARGET, MASK.astype("float32")], None
    if request.param == "matrices":
        inputs, batch_size = [x.reshape(-1, x.shape[-1]) for x in inputs[:2]] + inputs[2:], B
    shapes = [(None,) * (x.ndim - 2) + x.shape[-1:] for x in inputs[:2]] + [(None, None)]
    symbols = [keras.Input(shape) for shape in shapes]
    layer = ka.MultiHeadAttention(N, H)
    model = randomize(keras.Model(symbols, layer(ka.AttentionInput(*symbols, batch_size))))
    return model, inputs, masked_reference(weights_of(layer))


def test_attention_input_survives_a_keras_file(functional, tmp_path):
    model, inputs, expected = functional
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(inputs), expected)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_attention_input_survives_export(functional, tmp_path):
    import tensorflow as tf

    model, inputs, expected = functional
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(inputs), expected)


@pytest.mark.parametrize("value", [None, TARGET], ids=["default", "given"])
def test_absolute_positions_are_added_to_all_three_inputs(value):
    layer = ka.MultiHeadAttention(N, H, position=ka.positions.Sinusoidal())
    placed = [x + sinusoids(np.arange(x.shape[1]), x.shape[2]) for x in (SOURCE, TARGET)]
    assert_matches(
        layer,
        lambda w: REFERENCE(w, *placed),
        call=lambda: layer(SOURCE, TARGET, value=value),
        differentiate=False,
    )


def test_in_self_attention_a_value_mask_hides_keys_on_top_of_the_padding():
    layer, value = ka.MultiHeadAttention(N, H), normal(B, F, TARGET_SIZE)
    real, has_value = (np.tile(np.arange(F) != gap, (B, 1)) for gap in (1, 3))
    assert_matches(
        layer,
        lambda w: REFERENCE(w, SOURCE, value=value, allowed=(real & has_value)[:, None, None]),
        call=lambda: layer(SOURCE, value=value, mask=real, value_mask=has_value),
        real=real,
        differentiate=False,
    )
