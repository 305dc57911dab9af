"""Any Keras layer as a template: cloning it, giving it the padding mask, and decoding with it."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_attention as ka
from tests.helpers import sweep, to_numpy
from tests.references.compare import assert_close, normal, randomize

B, F, D, N = 2, 5, 6, 3
X = normal(B, F, D)
REAL = np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]], bool)
NORMS = "norm", "norm_outputs", "input_norm", "final_norm"


class Plain(keras.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(width)

    def call(self, x):
        return self.dense(x)


class WithoutKeywords(Plain):
    def __init__(self, width):
        super().__init__(width)


def cube(x):
    return x * x * x


TEMPLATES = {
    "no get_config": lambda: Plain(D),
    "no keywords": lambda: WithoutKeywords(D),
    "unregistered activation": lambda: layers.Dense(D, cube),
    "Sequential": lambda: keras.Sequential([Plain(D), layers.Lambda(lambda x: cube(x))]),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_plain_layer_is_cloned_again_and_again(name):
    template = TEMPLATES[name]()
    model = ka.Seq2SeqTransformer(9, 9, D, N, 2, feed_forward=template, trainable=False)
    model.build()
    clones = [block.feed_forward for block in (*model.encoder.blocks, *model.decoder.blocks)]
    assert len({id(weight) for clone in clones for weight in clone.weights}) == 8
    assert not model.trainable_weights and not template.weights
    template(X)
    template.set_weights(clones[-1].get_weights())
    assert_close(clones[-1](X), template(X))


def test_a_plain_layer_gets_the_dtype_policy_and_is_saved(tmp_path):
    stack = ka.TransformerEncoder(D, N, 2, feed_forward=Plain(D), dtype="mixed_float16")
    model = randomize(keras.Sequential([keras.Input((F, D)), stack]))
    assert stack.blocks[1].feed_forward.dtype_policy.name == "mixed_float16"
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Plain": Plain})
    assert_close(loaded(X), model(X), 0)


def test_a_layer_whose_arguments_keras_cannot_tell_is_refused_by_name():
    class Applying(keras.Layer):
        def __init__(self, function):
            super().__init__()
            self.call = function

    with pytest.raises(ValueError, match="Applying takes arguments .* get_config"):
        ka.TransformerEncoderLayer(D, N, feed_forward=Applying(cube))


class Centering(keras.Layer):
    """Subtracts the mean of the real tokens."""

    def call(self, x, mask=None):
        real = ops.ones_like(x) if mask is None else ops.cast(mask, x.dtype)[..., None]
        return x - ops.sum(x * real, 1, keepdims=True) / ops.sum(real, 1, keepdims=True)


class MaskedCentering(Centering):
    supports_masking = True  # Keras itself warns of a layer in a Sequential that lacks this.


@pytest.mark.filterwarnings("error:.*mask")
@pytest.mark.parametrize("argument", ["feed_forward", *NORMS, "Sequential"])
def test_padding_does_not_reach_a_template_that_takes_the_mask(argument):
    options = {"feed_forward": Plain(D), argument: Centering()}
    if options.pop("Sequential", None):
        options["feed_forward"] = keras.Sequential([layers.Dense(D), MaskedCentering()])
    stack = ka.TransformerEncoder(D, N, 1, recompute=argument == "norm", **options)
    stack.build()
    found = to_numpy(randomize(stack)(X, mask=REAL))
    for row, real in enumerate(REAL):
        assert_close(found[row, real], stack(X[None, row, real])[0])


class Router(keras.Layer):
    """Sends each token to one of two experts, and notes the masks that it gets."""

    masks = []

    def build(self, shape):
        self.kernels = self.add_weight((2, D, D))

    def call(self, x, mask=None):
        self.masks.append(mask)
        return ops.where(x[..., :1] > 0, x @ self.kernels[0], x @ self.kernels[1])


def test_a_router_gets_the_mask_in_extend_and_decodes_as_it_is_called():
    templates = {name: Router() for name in ("feed_forward", *NORMS)}
    stack = ka.TransformerDecoder(D, N, 1, cross_attention=False, **templates)
    cache = stack.new_cache(B, F)
    randomize(stack).extend(X, cache)
    Router.masks.clear()
    found, _ = stack.extend(X, cache, REAL)
    assert [to_numpy(mask).tolist() for mask in Router.masks] == [REAL.tolist()] * 7
    assert_close(to_numpy(found)[REAL], to_numpy(stack(X, mask=REAL))[REAL])


@pytest.mark.parametrize("argument", ["feed_forward", *NORMS])
def test_a_template_that_mixes_tokens_does_not_decode(argument):
    stack = ka.TransformerDecoder(D, N, 1, cross_attention=False, **{argument: Centering()})
    with pytest.raises(ValueError, match="Centering .* mixes tokens"):
        stack.extend(X, stack.new_cache(B, F))


@pytest.mark.slow
@pytest.mark.every_backend
def test_generate_refuses_a_convolution_even_while_its_weights_are_zero():
    convolution = layers.Conv1D(D, 3, padding="causal", kernel_initializer="zeros")
    model = ka.LanguageModel(9, D, N, 1, feed_forward=convolution)
    model.build()
    with pytest.raises(ValueError, match="Conv1D 'feed_forward' mixes tokens"):
        model.generate([[3, 4]], max_new_tokens=2)


W = 3
WINDOWS = normal(B, W, F, D)
CONSTANTS = {
    "attention_mask": normal(1, W, F, F) > -0.5,
    "attention_bias": normal(1, W, N, F, F),
    "document_ids": np.array([[[0, 0, 1, 1, 1], [0, 1, 1, 2, 2], [4, 4, 4, 4, 4]]]),
    "positions": 2 * np.arange(F)[None, None],
    "coordinates": normal(1, W, F),
    "mask": np.arange(F) < np.array([[[5], [3], [4]]]),
}


@sweep("name", CONSTANTS, every_backend=["document_ids"])
def test_a_constant_over_windows_in_a_functional_model(name, tmp_path):
    constant, x = CONSTANTS[name], keras.Input((W, F, D))
    stack = ka.TransformerEncoder(D, N, 1, position=ka.positions.Rotary())
    randomize(keras.Model(x, stack(x, **{name: constant}))).save(tmp_path / "model.keras")
    found = to_numpy(keras.saving.load_model(tmp_path / "model.keras")(WINDOWS))
    for window in range(W):
        own = constant[:, window % constant.shape[1]]
        assert_close(found[:, window], stack(WINDOWS[:, window], **{name: own}))


def test_a_constant_mask_over_windows_on_shumais_attention():
    mask, x = CONSTANTS["attention_mask"], keras.Input((W, F, D))
    layer = ka.TransformerMultiheadAttention(D, N)
    model = randomize(keras.Model(x, layer(x, x, x, attention_mask=mask)))
    assert_close(model(WINDOWS)[:, 1], layer(*[WINDOWS[:, 1]] * 3, attention_mask=mask[:, 1]))


@pytest.mark.slow
@pytest.mark.tensorflow
def test_ragged_rows_under_xla_are_refused_with_a_remedy():
    import tensorflow as tf

    model, rows = ka.LanguageModel(9, D, N, 1), tf.ragged.constant([[3, 4, 5], [6, 7]])
    model.compile("sgd", jit_compile=True)
    with pytest.raises(ValueError, match="RaggedTensor. Pad the rows"):
        model.fit(rows, rows, verbose=0)
    layer = tf.function(ka.FeedForward(D), jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="pad_ragged_rows_first"):
        layer(tf.ragged.boolean_mask(X, REAL))
