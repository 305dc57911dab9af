import keras
import numpy as np
import pytest
from keras import ops
from keras.layers import GRUCell, LSTMCell, SimpleRNNCell

import keras_attention as ka
from tests.helpers import gradients, to_numpy
from tests.references import soft_attention
from tests.references.compare import assert_close, normal, randomize, weights_of

B, F, T, D, M, U, N = 2, 5, 7, 3, 4, 6, 2  # U is the cell's size, M the memory's.
X, MEMORY = normal(B, F, D), normal(B, T, M)
REAL = np.array([[0, 1, 1, 0, 1], [1, 1, 1, 0, 0]], bool)
REAL_MEMORY = np.array([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0]], bool)


@keras.saving.register_keras_serializable(package="tests")
class NoisyCell(keras.Layer):
    """A user's cell: no `output_size`, no `get_initial_state`, and new dropout at every step."""

    state_size = U

    def build(self, input_shape):
        self.dropout = keras.layers.Dropout(0.5, seed=0)

    def call(self, x, states):
        output = self.dropout(ops.ones_like(states[0]))
        return output, [output]


class Nearest(ka.GlobalSoftAttention):
    def score(self, query, key):
        return -ops.sum(ops.square(query[:, None, :M] - key), axis=-1)


def general():
    return ka.GeneralizedDotProductSoftAttention(U, M, use_bias=True)


def multi_headed():
    return ka.MultiHeadedAttention(U, M, M, N, ka.DotProductSoftAttention(3), output_size=5)


def nearest_score(w, query, key):
    return -np.square(query[..., :M] - key).sum(-1)


# The layer's cell and attention, and the reference's score.
CASES = {
    "lstm, general": (lambda: LSTMCell(U), general, soft_attention.general_score),
    "gru, concat": (
        lambda: GRUCell(U),
        lambda: ka.ConcatSoftAttention(U, M, hidden_size=3),
        soft_attention.concat_score,
    ),
    "stacked, heads": (lambda: [GRUCell(3), LSTMCell(U)], multi_headed, soft_attention.dot_score),
    "simple, subclass": (lambda: SimpleRNNCell(U), lambda: Nearest(U, M), nearest_score),
}


def make(case="lstm, general"):
    cell, attention, _ = CASES[case]
    layer = ka.AttentionDecoder(cell(), attention())
    layer.build(X.shape, MEMORY.shape)
    return randomize(layer)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def reference_cell(cell, x, state):
    kernel, recurrent, bias = (weight.astype("float64") for weight in cell.get_weights())
    if isinstance(cell, LSTMCell):
        write, keep, new, show = np.split(x @ kernel + state[0] @ recurrent + bias, 4, -1)
        carry = sigmoid(keep) * state[1] + sigmoid(write) * np.tanh(new)
        return [sigmoid(show) * np.tanh(carry), carry]
    if isinstance(cell, GRUCell):
        a, b = (
            np.split(x @ kernel + bias[0], 3, -1),
            np.split(state[0] @ recurrent + bias[1], 3, -1),
        )
        keep, reset = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
        return [keep * state[0] + (1 - keep) * np.tanh(a[2] + reset * b[2])]
    return [np.tanh(x @ kernel + state[0] @ recurrent + bias)]


def reference(layer, score, x, memory, state=None):
    """The outputs for unpadded inputs, in float64."""
    cells, w = getattr(layer.cell, "cells", [layer.cell]), weights_of(layer.attention)
    states = [state or [np.zeros((len(x), cell.units))] * 2 for cell in cells]
    context, outputs = np.zeros((len(x), layer.context_size)), []
    for time in range(x.shape[1]):
        query = np.concatenate([x[:, time], context], -1)
        for index, cell in enumerate(cells):
            states[index] = reference_cell(cell, query, states[index])
            query = states[index][0]
        if isinstance(layer.attention, ka.MultiHeadedAttention):
            context = soft_attention.multi_headed(score, N, w, query, memory, memory)
        else:
            context = soft_attention.attend(score, w, query, memory, memory)
        outputs.append(np.concatenate([query, context], -1))
    return np.stack(outputs, 1)


@pytest.mark.parametrize("case", CASES)
def test_padded_rows_match_the_reference_on_each_row_alone(case):
    layer = make(case)
    x, memory = (
        np.where(REAL[..., None], X, np.nan),
        np.where(REAL_MEMORY[..., None], MEMORY, np.nan),
    )
    output = to_numpy(layer(x, memory, mask=REAL, memory_mask=REAL_MEMORY))
    for row in range(B):
        alone = X[None, row, REAL[row]], MEMORY[None, row, REAL_MEMORY[row]]
        assert_close(output[None, row, REAL[row]], reference(layer, CASES[case][2], *alone))
    assert not output[~REAL].any()


@pytest.mark.every_backend
def test_gradients_match_the_reference_and_ignore_nan_in_padding():
    layer, score = make(), soft_attention.general_score
    upstream = normal(B, F, U + M, seed=1)
    real, real_memory = (np.arange(length + 1)[None].repeat(B, 0) > 0 for length in (F, T))
    padded = [np.pad(y, [(0, 0), (1, 0), (0, 0)], constant_values=np.nan) for y in (X, MEMORY)]

    def total(x, memory):
        output = layer(x, memory, mask=real, memory_mask=real_memory)
        return ops.sum(ops.multiply(output[:, 1:], upstream))

    of_x, of_memory, *of_weights = gradients(total, padded, layer.trainable_weights)
    assert all(np.isfinite(gradient).all() and gradient.any() for gradient in of_weights)
    assert not of_x[:, 0].any() and not of_memory[:, 0].any()

    along_x, along_memory = (normal(*y.shape, seed=2).astype("float64") for y in (X, MEMORY))
    above, below = (
        reference(layer, score, X + step * along_x, MEMORY + step * along_memory)
        for step in (1e-6, -1e-6)
    )
    slope = (of_x[:, 1:] * along_x).sum() + (of_memory[:, 1:] * along_memory).sum()
    assert slope == pytest.approx(((above - below) * upstream).sum() / 2e-6, abs=1e-4)


def test_initial_state_starts_the_cell():
    layer, state = make(), [normal(B, U, seed=1), normal(B, U, seed=2)]
    expected = reference(layer, soft_attention.general_score, X, MEMORY, state)
    assert_close(layer(X, MEMORY, initial_state=state), expected)
    assert_close(layer.extend(X, layer.new_cache(MEMORY, initial_state=state))[0], expected)


def test_alignments_match_the_reference():
    layer, score = make(), soft_attention.general_score
    queries = reference(layer, score, X, MEMORY)[..., :U]
    w = weights_of(layer.attention)
    expected = soft_attention.weights(score, w, queries, MEMORY[:, None], axis=2)
    assert_close(layer.attention_weights(X, MEMORY), expected[:, None])


def test_alignments_have_a_head_axis_and_skip_padding():
    layer = make("stacked, heads")
    weights = to_numpy(layer.attention_weights(X, MEMORY, mask=REAL, memory_mask=REAL_MEMORY))
    allowed = np.broadcast_to(REAL[:, None, :, None] & REAL_MEMORY[:, None, None], (B, N, F, T))
    np.testing.assert_array_equal(weights > 0, allowed)
    assert_close(weights.sum(-1), allowed.any(-1).astype(float))


@pytest.mark.parametrize("case", ["gru, concat", "stacked, heads"])
def test_extending_in_pieces_equals_the_whole(case):
    layer = make(case)
    cache, pieces = layer.new_cache(MEMORY, REAL_MEMORY), []
    for piece in (slice(0, 1), slice(1, 1), slice(1, 4), slice(4, 5)):
        output, cache = layer.extend(X[:, piece], cache, REAL[:, piece])
        pieces.append(to_numpy(output))
    assert_close(np.concatenate(pieces, 1), layer(X, MEMORY, mask=REAL, memory_mask=REAL_MEMORY))


def test_keys_are_prepared_once(monkeypatch):
    calls, prepare = [], ka.GlobalSoftAttention.prepare
    monkeypatch.setattr(
        ka.GlobalSoftAttention, "prepare", lambda *a: calls.append(1) or prepare(*a)
    )
    make()(X, MEMORY)
    assert len(calls) == 1


def test_beam_search_scores_are_those_of_the_whole_pass():
    layer = ka.AttentionDecoder(SimpleRNNCell(U, dropout=0.5), multi_headed())
    table, head = ops.convert_to_tensor(normal(4, D)), ops.convert_to_tensor(normal(U + 5, 4))
    layer.build(X.shape)

    def step(tokens, cache):
        output, cache = layer.extend(ops.take(table, tokens, axis=0)[:, None], cache)
        return ops.matmul(output[:, 0], head), cache

    cache, beam = layer.new_cache(MEMORY, REAL_MEMORY), ka.decoding.Beam(3)
    result = ka.decoding.generate(step, cache, [0] * B, max_new_tokens=4, strategy=beam)
    tokens = to_numpy(result.tokens)
    x = to_numpy(table)[np.pad(tokens[:, :-1], [(0, 0), (1, 0)])]
    scores = to_numpy(ops.log_softmax(ops.matmul(layer(x, MEMORY, memory_mask=REAL_MEMORY), head)))
    assert_close(result.scores, np.take_along_axis(scores, tokens[..., None], -1).sum((1, 2)))


def test_cell_dropout_keeps_one_mask_for_all_steps_of_a_call():
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "zeros", "activation": None}
    layer = ka.AttentionDecoder(SimpleRNNCell(U, dropout=0.5, seed=0, **ones), general())
    x, memory = np.ones((B, F, 40), "float32"), np.zeros_like(MEMORY)
    first, second = (to_numpy(layer(x, memory, training=True))[..., 0] for _ in range(2))
    assert (first == first[:, :1]).all() and (first != second).any()
    assert (to_numpy(layer(x[:1], memory[:1]))[..., 0] == 40).all()


def test_dropout_inside_a_users_cell_is_drawn_at_every_step():
    layer = ka.AttentionDecoder(NoisyCell(), general())
    outputs = [to_numpy(layer(X, MEMORY, training=True))[..., :U] for _ in range(2)]
    steps = np.concatenate(outputs, axis=1).swapaxes(0, 1)
    assert len(np.unique(steps, axis=0)) == 2 * F
    assert (to_numpy(layer(X, MEMORY))[..., :U] == 1).all()


TOKENS = [np.where(real, 1 + np.arange(real.shape[1]) % 4, 0) for real in (REAL, REAL_MEMORY)]


def token_model(cell, attention, dtype=None):
    inputs = [keras.Input((None,), dtype="int32") for _ in range(2)]
    x, memory = (
        keras.layers.Embedding(5, size, mask_zero=True)(tokens)
        for tokens, size in zip(inputs, (D, M), strict=True)
    )
    decoder = ka.AttentionDecoder(cell, attention, dtype=dtype)
    return keras.Model(inputs, keras.layers.Dense(5)(decoder(x, memory)))


def cross_entropy():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def test_keras_masks_reach_the_attention_and_the_loss():
    model = randomize(token_model(GRUCell(U), general()))
    losses = []
    for row in range(B):
        tokens, memory_tokens = (y[None, row, y[row] > 0] for y in TOKENS)
        logits = model([tokens, memory_tokens])
        losses += list(to_numpy(ops.sparse_categorical_crossentropy(tokens, logits, True))[0])
    model.compile(loss=cross_entropy(), run_eagerly=True)
    assert model.evaluate(TOKENS, TOKENS[0], verbose=0) == pytest.approx(np.mean(losses), 1e-5)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.jax
def test_fit_with_dropout_on_batches_of_different_lengths():
    keras.utils.set_random_seed(0)
    cells = [SimpleRNNCell(3, dropout=0.1), SimpleRNNCell(U, dropout=0.1, recurrent_dropout=0.1)]
    model = token_model(cells, ka.ConcatSoftAttention(U, M, hidden_size=3))
    model.compile(keras.optimizers.SGD(0.5), cross_entropy(), jit_compile=True)
    before = model.get_weights()
    # A second shape makes TensorFlow trace with unknown lengths. JAX would only compile again.
    short = TOKENS if keras.backend.backend() == "jax" else (TOKENS[0][:, :3], TOKENS[1][:, :4])
    batches = (((x, memory), x) for x, memory in [TOKENS, short] * 2)
    history = model.fit(batches, steps_per_epoch=2, epochs=2, shuffle=False, verbose=0).history
    assert history["loss"][-1] < history["loss"][0]
    assert all((old != new).any() for old, new in zip(before, model.get_weights(), strict=True))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("inner_too", [False, True])
def test_mixed_precision_is_close_to_float32(policy, inner_too):
    exact, inner = make("gru, concat"), policy if inner_too else None
    attention = ka.ConcatSoftAttention(U, M, hidden_size=3, dtype=inner)
    layer = ka.AttentionDecoder(GRUCell(U, dtype=inner), attention, dtype=policy)
    layer.build(X.shape)
    layer.set_weights(exact.get_weights())
    output = layer(X, MEMORY)
    assert keras.backend.standardize_dtype(output.dtype) == layer.compute_dtype
    assert_close(output, exact(X, MEMORY), 0.05)


def test_a_saved_model_gives_the_same_outputs_and_alignments(tmp_path):
    x, memory = keras.Input((None, D)), keras.Input((None, M))
    layer = ka.AttentionDecoder([GRUCell(3), LSTMCell(U, dropout=0.1)], multi_headed())
    state = [keras.layers.Dense(size)(memory[:, 0]) for size in (3, U, U)]
    outputs = layer(x, memory, initial_state=state), layer.attention_weights(x, memory)
    assert [y.shape for y in outputs] == [(None, None, U + 5), (None, N, None, None)]
    model = randomize(keras.Model([x, memory], outputs))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for actual, expected in zip(loaded([X, MEMORY]), model([X, MEMORY]), strict=True):
        assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_an_export_needs_no_xla_and_takes_any_length(tmp_path):
    import tensorflow as tf

    model = randomize(token_model(SimpleRNNCell(U, dropout=0.1), general()))
    path = ka.export_saved_model(model, tmp_path)  # It refuses a graph with an XLA op.
    served = tf.saved_model.load(path)
    for length in (F, 1, 0):
        x, memory = TOKENS[0][:, :length].astype("int32"), TOKENS[1].astype("int32")
        (output,) = served.signatures["serving_default"](input_0=x, input_1=memory).values()
        assert_close(output, to_numpy(model(TOKENS))[:, :length])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ka.AttentionDecoder(keras.layers.LSTM(U), general()), "cell must be an RNN cell"),
        (lambda: ka.AttentionDecoder([], general()), "cell must be an RNN cell"),
        (lambda: ka.AttentionDecoder(GRUCell(U), ka.MultiHeadAttention()), "GlobalSoftAttention"),
        (lambda: ka.AttentionDecoder(GRUCell(U + 1), general()), "query_size must be .* 7"),
        (lambda: ka.AttentionDecoder(GRUCell(M), ka.DotProductSoftAttention(M, 0)), "axis=0"),
        (lambda: make()(X[:, 0], MEMORY), "x must have shape"),
        (lambda: make()(X[[0, 1, 1]], MEMORY), "x must have shape"),
        (lambda: make()(X, MEMORY[..., 1:]), "memory must have shape"),
        (lambda: make()(X, MEMORY, memory_mask=REAL), "memory_mask must have shape"),
        (lambda: make()(X, MEMORY, initial_state=normal(B, U)), "initial_state must have a tensor"),
        (lambda: make()(X, MEMORY, initial_state=[normal(B, M)] * 2), "initial_state must have sh"),
        (lambda: make().extend(X, None), "cache must come from"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
