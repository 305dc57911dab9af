"""`condition`, `AdaptiveNorm`, `LayerScale` and `drop_path` in blocks and stacks."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.core import unpadding
from tests.helpers import gradients, sweep, to_numpy
from tests.layers.variants import MEMORY_REAL, REAL, B, D, H, N
from tests.references.basics import dense, layer_norm, silu
from tests.references.compare import (
    assert_close,
    assert_matches,
    each_document,
    normal,
    randomize,
    weights_of,
)
from tests.references.multi_head import CAUSAL, MultiHead
from tests.references.transformer import feed_forward

X, MEMORY, C = normal(*REAL.shape, D), normal(*MEMORY_REAL.shape, D), normal(B, 3)


@pytest.fixture(autouse=True)
def _tiny_inputs_lose_their_padding(monkeypatch):
    monkeypatch.setattr(unpadding, "BUCKET", 4)


def adaptive_norm(w, x, c):
    scale, shift = (dense(w[f"{part}_projection"], silu(c)) for part in ("scale", "shift"))
    return layer_norm({"gamma": 1 + scale, "beta": shift}, x)


def dit_decoder(w, x, memory, c):
    """Pre-norm blocks with a gate and a layer scale on each branch, then a final norm."""
    branches = {
        "attention": MultiHead(N, window=CAUSAL),
        "cross_attention": lambda w, x: MultiHead(N)(w, x, memory),
        "feed_forward": feed_forward,
    }
    for block in w["blocks"]:
        for name, branch in branches.items():
            norm, factors = block[f"{name}_norm"], block[f"{name}_output_norm"]["gamma"]
            gate = dense(norm["gate_projection"], silu(c))
            x = x + gate * factors * branch(block[name], adaptive_norm(norm, x, c))
    return adaptive_norm(w["final_norm"], x, c)


def decoder(**options):
    options |= {"norm": ka.AdaptiveNorm(), "norm_outputs": ka.LayerScale(), "position": None}
    stack = ka.TransformerDecoder(D, N, 2, H, **options)
    stack(X, MEMORY, condition=C)
    return randomize(stack)


def expected(w, x, memory, c):
    def of_row(row, at):
        return dit_decoder(w, x[row, at], memory[row, MEMORY_REAL[row]], c[row])

    return each_document(of_row, D, REAL)


@sweep("form", ["unpadded", "padded", "recomputed"], every_backend=["recomputed"])
def test_values_and_gradients_match_the_reference(form, monkeypatch):
    if form == "padded":
        monkeypatch.setattr(unpadding.Unpadding, "of", lambda *_: None)
    stack = decoder(recompute=form == "recomputed")

    def call(x, memory, c):
        x = ops.where(REAL[..., None], x, np.nan)
        masks = {"mask": REAL, "encoder_output_mask": MEMORY_REAL}
        return stack(x, memory, condition=c, training=True, **masks)

    assert_matches(stack, expected, X, MEMORY, C, call=call, real=REAL)


def test_extend_gives_the_reference():
    stack = decoder()
    cache, found = stack.new_cache(B, 7, MEMORY, MEMORY_REAL), []
    for at in np.split(np.arange(7), [4, 5]):
        output, cache = stack.extend(X[:, at], cache, REAL[:, at], condition=C)
        found.append(to_numpy(output))
    wanted = expected(weights_of(stack), X.astype("float64"), MEMORY, C)
    assert_close(np.concatenate(found, 1)[REAL], wanted[REAL])


def test_a_norm_and_a_scale_on_their_own_match_the_reference():
    def with_nan(x):
        return ops.where(REAL[..., None], x, np.nan)

    norm, scale = ka.AdaptiveNorm(), ka.LayerScale()
    call = lambda x, c: norm(with_nan(x), c, mask=REAL)  # noqa: E731
    assert_matches(
        norm, lambda w, x, c: adaptive_norm(w, x, c[:, None]), X, C, call=call, real=REAL
    )
    call = lambda x: scale(with_nan(x), mask=REAL)  # noqa: E731
    assert_matches(scale, lambda w, x: x * w["gamma"], X, call=call, real=REAL)


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_a_new_stack_is_the_identity_and_its_gates_get_gradients(dtype):
    options = {"norm": ka.AdaptiveNorm(), "final_norm": False, "position": None, "dtype": dtype}
    stack, x = ka.TransformerEncoder(D, N, 3, H, **options), np.round(8 * X) / 8
    assert_close(to_numpy(stack(x, condition=C, mask=REAL))[REAL], x[REAL], 0)
    gate = stack.blocks[0].attention_norm.gate_projection.kernel
    assert gradients(lambda: ops.sum(stack(x, condition=C) ** 2), [], [gate])[0].any()


def test_one_condition_serves_all_rows_and_all_windows_of_a_row():
    block = ka.TransformerEncoderLayer(D, N, H, norm=ka.AdaptiveNorm())
    block(X, condition=C)
    randomize(block)
    shared = block(X, condition=C[:1], mask=REAL)
    assert_close(shared, block(X, condition=C[:1].repeat(B, 0), mask=REAL))
    windows = block(np.stack([X, -X], axis=1), condition=C)
    assert_close(windows[:, 1], block(-X, condition=C))


def test_the_condition_of_a_row_of_padding_may_hold_nan():
    stack, real, c = decoder(), REAL & (np.arange(B) > 0)[:, None], np.vstack([[np.nan] * 3, C[1:]])
    loss = lambda: ops.sum(stack(X, MEMORY, condition=c.astype("float32"), mask=real))  # noqa: E731
    assert all(np.isfinite(x).all() for x in gradients(loss, [], stack.trainable_weights))


class Film(keras.Layer):
    def call(self, x, condition):
        return x * ops.sum(condition, axis=-1)[:, None, None]


class Steered(ka.MultiHeadAttention):
    def call(self, source, condition=None, **kwargs):
        return super().call(source, **kwargs) * condition[:, :1, None]


def test_any_template_that_asks_gets_the_condition():
    options = {"feed_forward": Film(), "attention": Steered(), "norm_first": True}
    block = ka.TransformerEncoderLayer(D, N, H, **options)
    found, w = block(X, condition=C), weights_of(block)
    x = X + C[:, :1, None] * MultiHead(N)(w["attention"], layer_norm(w["attention_norm"], X))
    assert_close(found, x + layer_norm(w["feed_forward_norm"], x) * C.sum(-1)[:, None, None])

    stack = ka.TransformerDecoder(D, N, 1, H, cross_attention=False, feed_forward=Film())
    whole = stack(X, condition=C)
    assert_close(stack.extend(X, stack.new_cache(B, 7), condition=C)[0], whole)


@pytest.mark.parametrize(
    ("norm", "condition", "message"),
    [
        (None, C, "condition has no effect"),
        (keras.Sequential([Film()]), None, "cannot hand a condition"),
        (ka.AdaptiveNorm(), None, "needs a condition"),
        (ka.AdaptiveNorm(), C[:2], r"condition must have shape \[B, C\]"),
        (ka.AdaptiveNorm(), X, r"condition must have shape \[B, C\]"),
        (ka.AdaptiveNorm(), np.ones((B, 1), "int32"), "must be floats"),
    ],
)
def test_a_wrong_condition_is_named(norm, condition, message):
    with pytest.raises(ValueError, match=message):
        ka.TransformerEncoder(D, N, 1, H, norm=norm)(X, condition=condition)


# Stochastic depth.


def counting(layer_count, rate, **options):
    """A stack over zeros whose feature 2i is attention i's factor, and 2i+1 its feed-forward's."""
    options |= {"norm_first": True, "final_norm": False, "position": None, "seed": 0}
    stack = ka.TransformerEncoder(8, 1, layer_count, drop_path=rate, **options)
    stack.build()
    branches = [x for block in stack.blocks for x in (block.attention, block.feed_forward)]
    for index, branch in enumerate(branches):
        branch.output_projection.set_weights([np.zeros((8, 8)), np.eye(8)[index]])
    return stack


@sweep("padded", [False, True], every_backend=[True])
def test_drop_path_has_its_rate_and_mean_and_drops_whole_rows_independently(padded):
    stack, x = counting(4, 0.6), np.zeros((20000, 3, 8), "float32")
    mask = np.arange(3) < 2 + np.arange(20000)[:, None] % 2 if padded else None
    factors = to_numpy(stack(x, mask=mask, training=True))
    assert_close(factors[:, 0], factors[:, 1], 0)
    rates, factors = np.repeat([0, 0.2, 0.4, 0.6], 2), factors[:, 0]
    assert_close((factors == 0).mean(0), rates, 0.012)
    assert_close(factors.max(0), 1 / (1 - rates))
    assert_close(factors.mean(0), np.ones(8), 0.015)
    assert_close(np.corrcoef(factors[:, 2:].T), np.eye(6), 0.03)
    assert_close(stack(x[:9], training=False), np.ones((9, 3, 8)), 0)


def test_one_layer_has_the_whole_rate_and_the_windows_of_a_row_drop_together():
    factors = to_numpy(counting(1, 0.5)(np.zeros((400, 3, 2, 8), "float32"), training=True))
    assert_close(factors[:, 0], factors[:, 2], 0)
    assert 0.4 < (factors[..., :2] == 0).mean() < 0.6


def test_recomputation_drops_the_same_paths():
    found = []
    for recompute in (False, True):
        stack = ka.TransformerEncoder(D, N, 3, H, drop_path=0.5, recompute=recompute, seed=0)
        stack.build()

        def loss(x, stack=stack):
            return ops.sum(stack(x, mask=REAL, training=True) * X)

        found.append(gradients(loss, [X], stack.trainable_weights))
    for plain, recomputed in zip(*found, strict=True):
        assert_close(recomputed, plain)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_under_xla_paths_drop_anew_and_gradients_are_the_eager_ones():
    import tensorflow as tf

    stack, x = counting(1, 0.5), np.zeros((200, 1, 8), "float32")
    run = tf.function(lambda: stack(x, training=True)[..., :2], jit_compile=True)
    first, second = run().numpy(), run().numpy()
    assert {*first.ravel()} == {0, 2} and 0.4 < (first != second).mean() < 0.6

    stack = decoder()
    loss = lambda c: ops.sum(stack(X, MEMORY, condition=c, mask=REAL) * (X * REAL[..., None]))  # noqa: E731
    assert_close(gradients(loss, [C], xla=True)[0], gradients(loss, [C])[0], 1e-4)
