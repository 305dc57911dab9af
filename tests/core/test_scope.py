"""What the layers of a call share, and what positions and ids mean in it."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.core.scope import Scope
from tests.helpers import gradients, to_numpy
from tests.references.compare import assert_close, normal, randomize

X = normal(1, 6, 8)
PACKED = np.array([[0, 1, 2, 0, 1, 2]])


def built(layer):
    layer.build(X.shape)
    return randomize(layer)


def each_half_alone(layer, x=X):
    return np.concatenate([to_numpy(layer(half)) for half in np.split(x, 2, axis=1)], axis=1)


def llama(layer_count):
    return ka.TransformerDecoder(
        16,
        4,
        layer_count,
        cross_attention=False,
        norm_first=True,
        position=ka.positions.Rotary(),
        attention=ka.MultiHeadAttention(key_value_head_count=2, use_bias=False),
        feed_forward=ka.FeedForward(16, 24, activation="silu", gated=True, use_bias=False),
        norm=keras.layers.RMSNormalization(),
    )


@pytest.mark.tensorflow
def test_a_llama_block_adds_at_most_200_ops_to_a_graph():
    import tensorflow as tf

    def operations(layer_count):
        stack = llama(layer_count)
        stack.build()
        specs = tf.TensorSpec((None, None, 16)), tf.TensorSpec((None, None), tf.bool)
        function = tf.function(lambda x, mask: stack(x, mask=mask), autograph=False)
        graph = function.get_concrete_function(*specs).graph.as_graph_def()
        nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
        return [node.op for node in nodes if node.op != "Const"]

    one, two = operations(1), operations(2)
    assert len(two) - len(one) <= 200
    assert two.count("Cos") == 1
    # One counts the positions and two take the padding out, however many layers there are.
    assert one.count("Cumsum") == two.count("Cumsum") == 3


def test_a_stack_gathers_its_relative_bias_once(monkeypatch):
    stack, takes, take = (
        ka.TransformerEncoder(8, 2, 3, position=ka.positions.RelativeBuckets()),
        [],
        ops.take,
    )
    stack.build()
    monkeypatch.setattr(ops, "take", lambda *a, **k: takes.append(a) or take(*a, **k))
    stack(X)
    assert len(takes) == 2  # From buckets to distances, and from distances to pairs.


@pytest.mark.parametrize("implementation", ["dense", "tiled"])
def test_no_scope_outlives_its_call(implementation, monkeypatch):
    made, construct = [], Scope.__init__

    def noted(self, *args, **kwargs):
        made.append(weakref.ref(self))
        construct(self, *args, **kwargs)

    monkeypatch.setattr(Scope, "__init__", noted)
    stack = ka.TransformerDecoder(
        8, 2, 2, attention=ka.MultiHeadAttention(implementation=implementation)
    )
    stack(X, X[:, :4], mask=PACKED < 2)
    gc.collect(0)
    assert made and not any(scope() for scope in made)


@pytest.mark.slow
def test_blocks_with_different_rules_share_nothing_that_differs(small_tiles):
    """Neighbours differ in one option each, so that a value shared by mistake would show."""
    options = {"implementation": "tiled", "position": ka.positions.Rotary()}
    changes = [
        {"pattern": ka.masks.Window(1, 0)},
        {"pattern": ka.masks.Window(2, 0)},
        {"score": ka.scores.Dot(soft_cap=0.5)},
        {"position": ka.positions.Rotary(7.0)},
        {"position": ka.positions.Alibi()},
        {"implementation": "dense"},
        {"position": ka.positions.RelativeBuckets()},
    ]
    blocks = []
    for change in changes:
        options |= change
        blocks.append(
            built(ka.TransformerEncoderLayer(8, 2, attention=ka.MultiHeadAttention(**options)))
        )
    stack = ka.TransformerEncoder(8, 2, len(blocks), position=None)
    stack.blocks, stack.built = blocks, True
    expected = X
    for block in blocks:
        expected = block(expected)
    run = lambda x: stack(x)  # noqa: E731
    if keras.backend.backend() == "tensorflow":  # Only traced layers share their loops.
        import tensorflow as tf

        run = tf.function(run, autograph=False)
    assert_close(run(X), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ka.MultiHeadAttention(2, 4, pattern=ka.masks.Causal()),
        lambda: ka.MultiHeadAttention(2, 4, pattern=ka.masks.Window(1, 0), implementation="tiled"),
        lambda: ka.TransformerDecoder(8, 2, 1, cross_attention=False),
    ],
    ids=["causal", "window", "stack"],
)
def test_positions_that_start_again_keep_documents_apart(make):
    layer = built(make())
    assert_close(layer(X, positions=PACKED), each_half_alone(layer))


def test_a_language_model_keeps_apart_documents_marked_by_positions_alone():
    model, tokens = built(ka.LanguageModel(12, 8, 2, 1)), np.array([[3, 4, 5, 6, 7, 8]])
    padded = {
        "tokens": np.pad(tokens, [(0, 0), (1, 1)]),
        "positions": np.pad(PACKED, [(0, 0), (1, 1)]),
    }
    assert_close(to_numpy(model(padded))[:, 1:-1], each_half_alone(model, tokens))


@pytest.mark.parametrize(
    ("positions", "others"),
    [
        ([3, 0, 5, 1, 4, 2], {}),
        ([0, 0, 0, 1, 2, 2], {}),
        (PACKED[0], {"document_ids": np.zeros((1, 6), int)}),
        (PACKED[0], {"attention_mask": np.ones((1, 6, 6), bool)}),
    ],
    ids=["shuffled", "side by side", "with ids", "with a mask"],
)
def test_other_positions_only_order_the_tokens(positions, others):
    layer, at = built(ka.MultiHeadAttention(2, 4, pattern=ka.masks.Causal())), np.array([positions])
    weights = to_numpy(layer.attention_weights(X, positions=at, **others))
    np.testing.assert_array_equal(weights[0, 0] > 0, at <= at.T)


def test_a_cache_refuses_positions_that_start_again():
    layer = built(ka.MultiHeadAttention(2, 4, pattern=ka.masks.Causal()))
    _, cache = layer.extend(X[:, :3], layer.new_cache(1, 6))
    with pytest.raises(ValueError, match="document_ids"):
        layer.extend(X[:, 3:], cache, positions=PACKED[:, 3:])


def test_in_an_encoder_positions_that_start_again_are_one_text():
    model, inputs = ka.TokenEncoder(12, 8, 2, 1), {"tokens": PACKED + 1, "positions": PACKED}
    inputs["tokens"][:, -1] = 9  # So that the two halves differ.
    assert_close(model(inputs), model(inputs | {"document_ids": 0 * PACKED}))


@pytest.mark.every_backend
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("implementation", ["dense", "tiled"])
def test_ids_that_differ_only_in_their_high_bits_are_two_documents(
    dtype, implementation, small_tiles
):
    layer = ka.MultiHeadAttention(
        2, 4, position=ka.positions.Sinusoidal(), implementation=implementation
    )
    layer, ids = built(layer), np.repeat(np.array([[1, 2**32 + 1]], dtype), 3, axis=1)
    if keras.backend.backend() != "tensorflow":  # Keras has 64-bit integers only there.
        with pytest.raises(ValueError, match="document_ids must fit in 32 bits"):
            layer(X, document_ids=ids)
    else:
        assert_close(layer(X, document_ids=ids), each_half_alone(layer))


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokens", np.array([[3, 2**32 + 3]])),
        ("positions", np.array([[0, 2**32 + 1]])),
        ("document_ids", np.array([[2**24 + 1, 2**24 + 2]], "float32")),
    ],
)
def test_a_number_that_would_turn_into_another_is_refused(name, value):
    with pytest.raises(ValueError, match=name):
        ka.LanguageModel(12, 8, 2, 1)({"tokens": np.array([[3, 4]]), name: value})


@pytest.mark.torch
def test_a_torch_tensor_of_large_ids_is_refused_too():
    import torch

    with pytest.raises(ValueError, match="document_ids must fit in 32 bits"):
        ka.MultiHeadAttention(2, 4)(X, document_ids=torch.tensor(PACKED * 2**32))


def allowed_pairs(mask, source_length, target_length):
    """`[F,T]`, read off the context: with one-hot values, it is the weights."""
    query, value = (
        np.zeros((1, source_length, 1, target_length), "float32"),
        np.eye(target_length, dtype="float32")[None, :, None],
    )
    return (to_numpy(ka.attend(query, value, value, mask=mask))[0, :, 0] > 0).astype(int).tolist()


def test_a_query_with_no_real_key_to_stand_on_comes_before_them_all():
    mask = ka.masks.Causal() & ka.masks.Padding([[0, 0, 1, 1]])
    assert allowed_pairs(mask, 3, 4) == [[0, 0, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]
    mask = ka.masks.Causal() & ka.masks.Padding([[1, 1, 0, 0]])
    assert allowed_pairs(mask, 3, 4) == [[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0]]


@pytest.mark.tensorflow
def test_lengths_that_turn_out_equal_in_a_graph_pair_up_slot_for_slot():
    import tensorflow as tf

    def run(query, key):
        mask = ka.masks.Causal() & ka.masks.Padding([[1, 1, 0]])
        return ka.attend(query, key, key, mask=mask, implementation="dense")

    specs = [tf.TensorSpec((1, None, 1, 3))] * 2
    eye = np.eye(3, dtype="float32")[None, :, None]
    weights = tf.function(run, specs, autograph=False)(0 * eye, eye)[0, :, 0]
    assert_close(weights, np.array([[1, 0, 0], [0.5, 0.5, 0], [0.5, 0.5, 0]]))


def test_nan_in_a_query_that_a_mask_tensor_hides_reaches_no_gradient():
    query, key = normal(2, 1, 3, 1, 4)
    query[0, 1] = np.nan
    allowed = np.array([[[1], [0], [1]]], bool)
    (gradient,) = gradients(lambda key: ops.sum(ka.attend(query, key, key, mask=allowed)), [key])
    assert np.isfinite(gradient).all()


def test_a_decoder_cuts_an_or_that_looks_ahead():
    template = ka.MultiHeadAttention(pattern=ka.masks.Causal() | ka.masks.Window(0, 1))
    block = ka.TransformerDecoderLayer(8, 2, attention=template, cross_attention=False)
    np.testing.assert_array_equal(
        to_numpy(block.attention.attention_weights(X))[0, 0] > 0, np.tri(6)
    )


def test_positions_mark_no_documents_in_padding_or_without_a_causal_pattern():
    around = built(ka.MultiHeadAttention(2, 4, pattern=ka.masks.Window(5, 5)))
    assert to_numpy(around.attention_weights(X, positions=PACKED)).all()

    causal, at = (
        built(ka.MultiHeadAttention(2, 4, pattern=ka.masks.Causal())),
        np.array([[0, 0, 1, 2, 0, 0]]),
    )
    weights = causal.attention_weights(X, positions=at, mask=np.arange(6)[None] < 4)
    np.testing.assert_array_equal(to_numpy(weights)[0, 0, :4, :4] > 0, (at <= at.T)[:4, :4])


def test_two_masks_of_a_users_class_are_two_rules():
    class Nearest(ka.masks.Mask):
        def __init__(self, count):
            self.count = count

        def allows(self, query, key):
            return ops.abs(query - key) < self.count

    scope, masks = Scope(6, 6, same=True), [Nearest(1), Nearest(2)]
    assert [scope.under(mask).mask for mask in masks] == masks
    assert scope.under(masks[0]) is scope.under(masks[0])
