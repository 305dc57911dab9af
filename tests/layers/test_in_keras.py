"""The layers among Keras's own machinery: functional models, cloning, freezing, subclassing."""

import copy
import pickle
import warnings

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.helpers import to_numpy
from tests.layers.test_every_layer import MaskReader
from tests.layers.variants import MEMORY_REAL, MODERN, REAL, VARIANTS, B, D, F, H, N, T, attention
from tests.references import soft_attention
from tests.references.compare import (
    assert_close,
    assert_matches,
    coin_flips,
    normal,
    randomize,
    weights_of,
)
from tests.references.multi_head import MultiHead

X, Y = normal(B, F, D) * REAL[..., None], normal(B, T, D) * MEMORY_REAL[..., None]


def reloaded(model, tmp_path):
    model.save(tmp_path / "model.keras")
    return keras.saving.load_model(tmp_path / "model.keras")


def symbols():
    """Two inputs, and the same with Keras masks at their rows of zeros."""
    inputs = [keras.Input((None, D)) for _ in range(2)]
    return inputs, [keras.layers.Masking()(x) for x in inputs]


WEIGHTS_OF = {
    "multi-head": (attention, lambda x, y: (x, y)),
    "attention input": (attention, lambda x, y: (ka.AttentionInput(x, y),)),
    "dot product": (lambda: ka.TransformerDotProductAttention(D), lambda x, y: (x, y, y)),
    "transformer": (lambda: ka.TransformerMultiheadAttention(D, N, H), lambda x, y: (x, y, y)),
    "soft": (
        lambda: ka.MultiHeadedAttention(D, D, D, N, ka.ConcatSoftAttention(2, 3, hidden_size=H)),
        lambda x, y: (keras.layers.GlobalAveragePooling1D()(x), y, y),
    ),
}


@pytest.mark.parametrize("name", WEIGHTS_OF)
def test_attention_weights_can_be_the_only_output_of_a_saved_model(name, tmp_path):
    (make, arguments), (inputs, masked) = WEIGHTS_OF[name], symbols()
    layer = make()
    model = randomize(keras.Model(inputs, layer.attention_weights(*arguments(*masked))))
    expected = to_numpy(layer.attention_weights(*arguments(*map(keras.layers.Masking(), (X, Y)))))
    keys_last = np.moveaxis(expected, expected.shape.index(T), -1).reshape(B, -1, T)
    np.testing.assert_array_equal(keys_last.any(1), MEMORY_REAL)
    assert len(model.output.shape) == expected.ndim
    assert_close(reloaded(model, tmp_path)([X, Y]), expected)


@pytest.mark.parametrize("order", [1, -1])
def test_output_and_attention_weights_stay_one_layer_after_a_reload(order, tmp_path):
    x, layer = keras.Input((None, D)), attention()
    model = randomize(keras.Model(x, [layer(x), layer.attention_weights(x)][::order]))
    loaded = reloaded(model, tmp_path)
    assert len(loaded.weights) == 6
    for found, expected in zip(loaded(X), model(X), strict=True):
        assert_close(found, expected, 0)


def test_every_tensor_argument_can_be_an_input_of_a_saved_model(tmp_path):
    given = {
        "x": X,
        "encoder_output": Y,
        "mask": REAL,
        "encoder_output_mask": MEMORY_REAL,
        "attention_mask": coin_flips(B, F, F),
        "cross_attention_mask": coin_flips(B, F, T),
        "attention_bias": normal(B, N, F, F),
        "document_ids": np.tile(np.arange(F) // 4, (B, 1)),
        "positions": np.tile(2 * np.arange(F), (B, 1)),
    }
    # All floats, as is the default of `keras.Input`.
    given = {name: x.astype("float32") for name, x in given.items()}
    inputs = {
        name: keras.Input([size if size == D else None for size in x.shape[1:]], name=name)
        for name, x in given.items()
    }
    stack = ka.TransformerDecoder(D, N, 1, H)
    model = randomize(keras.Model(inputs, stack(**inputs)))
    assert_close(reloaded(model, tmp_path).predict(given, verbose=0), stack(**given))


def test_constant_masks_in_a_saved_model(tmp_path):
    x, blocked = keras.Input((F, D)), ka.TransformerDecoderLayer.get_self_attention_mask(F)
    first = ka.TransformerMultiheadAttention(D, N, H)(x, x, x, blocked=blocked)
    model = keras.Model(x, attention()(first, attention_mask=coin_flips(1, F, F)))
    expected = randomize(model)(X)
    assert_close(reloaded(model, tmp_path)(X), expected)


@pytest.mark.parametrize("symbolic", [False, True], ids=["eager", "functional"])
@pytest.mark.parametrize("matrix_result", [False, True])
@pytest.mark.parametrize("matrices", [False, True])
def test_keras_masks_flow_through_matrix_forms(matrices, matrix_result, symbolic):
    layer = attention(matrix_result=matrix_result)

    def call(x, y):
        x, y = (keras.layers.Masking()(ops.reshape(z, (-1, D)) if matrices else z) for z in (x, y))
        output = layer(ka.AttentionInput(x, y, batch_size=B if matrices else None))
        return output, MaskReader()(output)

    inputs, _ = symbols()
    call = keras.Model(inputs, call(*inputs)) if symbolic else (lambda xy, f=call: f(*xy))
    call([X, Y])
    w = weights_of(randomize(layer))
    output, mask = map(to_numpy, call([X, Y]))
    np.testing.assert_array_equal(mask, REAL.ravel() if matrix_result else REAL)
    expected = MultiHead(N)(w, X, Y, allowed=MEMORY_REAL[:, None, None])
    assert_close(output[mask], expected[REAL])


def test_an_explicit_padding_mask_becomes_the_keras_mask_of_the_output():
    output = attention()(X, Y, source_mask=REAL.astype("int32"))
    np.testing.assert_array_equal(to_numpy(MaskReader()(output)), REAL)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["learned", MODERN])
def test_ordinary_use_gives_no_warning(name, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = ka.Seq2SeqTransformer(5, 5, D, N, 1, H, **VARIANTS[name].options())
        tokens = {"encoder_tokens": MEMORY_REAL.astype(int), "decoder_tokens": REAL.astype(int)}
        model(tokens)
        model.summary(print_fn=lambda *_, **__: None)
        assert_close(reloaded(model, tmp_path)(tokens), model(tokens))


@pytest.mark.tensorflow
@pytest.mark.torch
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), keras.models.clone_model]
)
def test_a_model_can_be_duplicated(duplicate):
    stack = ka.TransformerEncoder(D, N, 2, H, **VARIANTS["relative buckets"].options())
    model = randomize(keras.Sequential([keras.Input((None, D)), stack]))
    twin = randomize(duplicate(model))
    assert not {id(v) for v in twin.weights} & {id(v) for v in model.weights}
    assert_close(twin(X), model(X), 0)


def test_a_global_seed_makes_weights_and_dropout_repeat():
    def output():
        keras.utils.set_random_seed(1)
        return ka.TransformerEncoder(D, N, 1, H, dropout=0.5)(X, training=True)

    assert_close(output(), output(), 0)


def test_training_reaches_dropout_through_a_functional_model():
    layers = [attention(attention_dropout_probability=0.5), ka.FeedForward(D, dropout=0.5)]
    for layer in layers:
        model = randomize(keras.Sequential([keras.Input((None, D)), layer]))
        assert_close(model(X), model(X), 0)
        assert not np.allclose(to_numpy(model(X, training=True)), to_numpy(model(X)))


@pytest.mark.tensorflow
@pytest.mark.torch
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda **o: ka.TransformerDecoder(D, N, 1, **VARIANTS[MODERN].options(), **o), (X, Y)),
        (lambda **o: ka.TransformerMultiheadAttention(D, N, H, **o), (X, Y, Y)),
        (lambda **o: ka.ConcatSoftAttention(D, D, hidden_size=H, **o), (X[:, 0], Y, Y)),
        (
            lambda **o: ka.MultiHeadedAttention(
                D, D, D, N, ka.GeneralizedDotProductSoftAttention(2, 3), **o
            ),
            (X[:, 0], Y, Y),
        ),
        (lambda **o: ka.LanguageModel(5, D, N, 1, H, **o), (REAL.astype(int),)),
        (
            lambda **o: ka.AttentionDecoder(
                keras.layers.GRUCell(3), ka.GeneralizedDotProductSoftAttention(3, D), **o
            ),
            (X[:, :1], Y),
        ),
        (
            lambda **o: ka.TransformerEncoderLayer(
                D, N, H, feed_forward=keras.Sequential([keras.layers.Dense(D)]), **o
            ),
            (X,),
        ),
    ],
    ids=["decoder", "multi-head", "concat", "multi-headed", "model", "recurrent", "template"],
)
def test_a_layer_made_frozen_can_be_thawed(make, arguments):
    layer = make(trainable=False)
    layer(*arguments)
    # A frozen layer lists no trainable weights, but a model around it asks each weight.
    assert layer.weights and not any(weight.trainable for weight in layer.weights)
    layer.trainable = True
    assert not layer.non_trainable_weights


@pytest.mark.tensorflow
@pytest.mark.torch
def test_a_frozen_part_is_still_frozen_after_a_reload(tmp_path):
    model = ka.LanguageModel(5, D, N, 2, H)
    model.build()
    model.decoder.blocks[0].trainable = False
    model.decoder.blocks[0].attention_norm.trainable = True
    flags = [variable.trainable for variable in model.weights]
    assert [variable.trainable for variable in reloaded(model, tmp_path).weights] == flags
    assert flags.count(False) == 14


@keras.saving.register_keras_serializable(package="tests")
class WeightedAttention(ka.GlobalSoftAttention):
    """A user's score with a constructor and a weight of its own."""

    def __init__(self, size, sharpness=1.0, **kwargs):
        super().__init__(size, size, **kwargs)
        self.sharpness = sharpness

    def build(self, query_shape):
        self.v = self.add_weight(query_shape[-1:])

    def score(self, query, key):
        return self.sharpness * ops.sum(ops.expand_dims(query * self.v, self.axis) * key, axis=-1)


def test_a_subclass_with_weights_trains_and_reloads_inside_the_wrapper(tmp_path):
    def score(w, query, key):
        return 3 * (query * w["v"] * key).sum(-1)

    layer = ka.MultiHeadedAttention(D, D, D, N, WeightedAttention(H, 3.0))
    query, key = keras.Input((D,)), keras.Input((None, D))
    model = keras.Model([query, key], layer(query, key, key))
    assert_matches(
        layer,
        lambda w, query, key: soft_attention.multi_headed(score, N, w, query, key, key),
        *(X[:, 3], Y),
        call=lambda *inputs: model(list(inputs)),
    )
    assert_close(reloaded(model, tmp_path)([X[:, 3], Y]), model([X[:, 3], Y]), 0)


def test_a_shared_single_head_is_still_shared_after_a_reload(tmp_path):
    single = ka.GeneralizedDotProductSoftAttention(2, 3)
    query, key = keras.Input((D,)), keras.Input((None, D))
    outputs = [ka.MultiHeadedAttention(D, D, D, count, single)(query, key, key) for count in (1, N)]
    outputs.append(single(outputs[0][:, :2], key[..., :3]))
    model = randomize(keras.Model([query, key], outputs))
    loaded = reloaded(model, tmp_path)
    assert len(loaded.weights) == len(model.weights) == 2 * 4 + 1
    for found, expected in zip(loaded([X[:, 3], Y]), model([X[:, 3], Y]), strict=True):
        assert_close(found, expected, 0)


def test_a_subclass_of_a_block_keeps_its_own_arguments():
    class Narrow(ka.TransformerEncoderLayer):
        def __init__(self, width, **kwargs):
            super().__init__(width, 1, feed_forward_size=2, **kwargs)

    twin = Narrow.from_config(Narrow(D, dropout=0.25).get_config())
    assert (twin.model_size, twin.feed_forward.hidden_size, twin.dropout) == (D, 2, 0.25)


def test_any_keras_layer_can_be_the_feed_forward_or_the_norm(tmp_path):
    feed_forward = keras.Sequential([keras.layers.Dense(3, "tanh"), keras.layers.Dense(D)])
    norm = keras.layers.LayerNormalization(center=False)
    stack = ka.TransformerEncoder(D, N, 2, H, feed_forward=feed_forward, norm=norm)
    model = randomize(keras.Sequential([keras.Input((None, D)), stack]))
    assert [tuple(v.shape) for v in model.weights].count((D, 3)) == 2
    assert_close(reloaded(model, tmp_path)(X), model(X), 0)


def test_time_distributed_adds_a_leading_axis():
    block, x = ka.TransformerEncoderLayer(D, N, H), normal(B, 2, F, D)
    assert_close(keras.layers.TimeDistributed(block)(x), block(x))


@pytest.mark.parametrize("template_first", [True, False])
def test_a_template_that_is_also_used_as_a_layer_reloads(template_first, tmp_path):
    norm = keras.layers.LayerNormalization()
    layers = [ka.TransformerEncoderLayer(D, N, H, norm=norm), norm]
    model = keras.Sequential([keras.Input((None, D)), *layers[:: -1 if template_first else 1]])
    assert_close(reloaded(randomize(model), tmp_path)(X), model(X))


@pytest.mark.parametrize(
    ("argument", "base"), [("pattern", ka.masks.Mask), ("score", ka.scores.Score)]
)
def test_a_users_option_is_not_saved_without_its_arguments(argument, base):
    class Strided(base):
        def __init__(self, step=2):
            self.step = step

    with pytest.raises(ValueError, match=r"Strided.*step.*get_config"):
        attention(**{argument: Strided(3)}).get_config()


def test_a_sequential_template_leaves_the_blocks_dtype_alone():
    template = keras.Sequential([keras.layers.Dense(D)])
    options = {"feed_forward": template, "norm_first": True, "dtype": "mixed_float16"}
    assert to_numpy(ka.TransformerEncoderLayer(D, N, H, **options)(X)).dtype == "float16"


@pytest.mark.parametrize("copied", [False, True])
def test_a_source_mask_hides_keys_only_if_the_target_is_the_source_itself(copied):
    layer, target = attention(), X.copy() if copied else X
    found = layer(X, target, source_mask=REAL)
    assert_close(found, layer(X, target, source_mask=REAL, target_mask=REAL | copied), 0)


def test_the_rank_of_a_bias_tells_a_leading_axis_from_the_heads():
    block, x, bias = ka.TransformerEncoderLayer(D, N, H), normal(2, N, F, D), normal(1, N, F, F)
    assert_close(block(x, attention_bias=bias), block(x, attention_bias=bias[..., None, :, :]))
