"""An override gets the documented arguments, and runs or is refused, but is never bypassed."""

import functools
import itertools

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.cache.full import SAFE_MODE
from keras_attention.core.position_bias import PositionBias
from tests.core.random_calls import reference
from tests.helpers import to_numpy
from tests.layers.variants import DOCUMENT_IDS, MEMORY_REAL, REAL, B, D, F, H, N, T
from tests.references.compare import assert_close, coin_flips, normal, randomize

X, Y = normal(B, F, D), normal(B, T, D)
ARGUMENTS = {
    "mask": REAL,
    "encoder_output_mask": MEMORY_REAL,
    "attention_mask": coin_flips(B, F, F),
    "cross_attention_mask": coin_flips(B, F, T),
    "attention_bias": normal(B, N, F, F),
    "document_ids": DOCUMENT_IDS,
    "positions": 2 * np.arange(F)[None],
}


def decoder(**options):
    stack = ka.TransformerDecoder(D, N, 2, H, **{"position": ka.positions.Rotary()} | options)
    stack.build()
    return randomize(stack)


class Spelled(ka.MultiHeadAttention):
    """Names each argument, and so would fail on one that it does not know."""

    calls = []

    def call(
        self,
        source,
        target=None,
        *,
        attention_mask=None,
        attention_bias=None,
        document_ids=None,
        positions=None,
        mask=None,
        target_mask=None,
        training=None,
    ):
        self.calls.append("call")
        return super().call(
            source,
            target,
            attention_mask=attention_mask,
            attention_bias=attention_bias,
            document_ids=document_ids,
            positions=positions,
            mask=mask,
            target_mask=target_mask,
            training=training,
        )

    def extend(self, x, cache, mask=None, positions=None):
        self.calls.append("extend")
        return super().extend(x, cache, mask, positions)

    def read(self, x, prepared, mask, positions):
        self.calls.append("read")
        return super().read(x, prepared, mask, positions)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_subclass_of_attention_gets_every_argument_in_a_stack(recompute):
    Spelled.calls.clear()
    found = decoder(attention=Spelled(), recompute=recompute)(X, Y, **ARGUMENTS)
    assert_close(found, decoder()(X, Y, **ARGUMENTS))
    assert Spelled.calls == ["call"] * 4


def test_a_subclass_of_attention_decodes_through_its_own_methods():
    Spelled.calls.clear()
    stack = decoder(attention=Spelled())
    found, _ = stack.extend(X, stack.new_cache(B, F, Y), REAL)
    assert Spelled.calls == ["extend", "read", "read"] * 2
    assert_close(to_numpy(found)[REAL], to_numpy(decoder()(X, Y, mask=REAL))[REAL])


def test_a_subclass_of_attention_may_change_its_arguments():
    class Diagonal(ka.MultiHeadAttention):
        def call(self, source, mask=None, training=None):
            return super().call(source, mask=mask, attention_mask=np.eye(F, dtype=bool)[None])

    found, expected = (
        decoder(attention=template, cross_attention=False)(X, mask=REAL)
        for template in (Diagonal(), ka.MultiHeadAttention(pattern=ka.masks.Window(0, 0)))
    )
    assert_close(found, expected)


def test_a_subclass_of_a_block_gets_every_argument_in_a_stack():
    class Doubling(ka.TransformerDecoderLayer):
        def call(self, x, encoder_output=None, **arguments):
            assert set(arguments) - {"training"} == set(ARGUMENTS)
            return super().call(2 * x, encoder_output, **arguments)

    class Stack(ka.TransformerDecoder):
        block_class = Doubling

    stack = Stack(D, N, 2, H, position=ka.positions.Rotary())
    stack.build()
    expected = X
    for block in decoder().blocks:
        expected = block(2 * to_numpy(expected), Y, **ARGUMENTS)
    assert_close(randomize(stack)(X, Y, **ARGUMENTS), expected)


def test_a_users_block_may_shorten_the_sequence_for_those_after_it():
    class Halving(ka.TransformerEncoderLayer):
        def call(self, x, training=None):
            return super().call(x)[:, ::2]

    stack = ka.TransformerEncoder(D, N, 2, H, position=ka.positions.Rotary())
    stack.blocks[0] = Halving(D, N, H)
    assert_close(stack(X), stack.blocks[1](stack.blocks[0](X)))


def overriding(kind, method):
    """A subclass named Mine, whose `method` only passes its arguments on."""

    def override(self, *args, **kwargs):
        return getattr(kind, method)(self, *args, **kwargs)

    return type("Mine", (kind,), {method: functools.wraps(getattr(kind, method))(override)})


def decoder_with(part, method):
    if part == "stack":
        return overriding(ka.TransformerDecoder, method)(D, N, 1, H)
    if part == "block":
        members = {"block_class": overriding(ka.TransformerDecoderLayer, method)}
        return type("Stack", (ka.TransformerDecoder,), members)(D, N, 1, H)
    template = overriding(ka.MultiHeadAttention, method)()
    options = {"cross_attention": ka.MultiHeadAttention(), part: template}
    return ka.TransformerDecoder(D, N, 1, H, **options)


@pytest.mark.parametrize("method", ["call", "__call__"])
@pytest.mark.parametrize("part", ["stack", "block", "attention", "cross_attention"])
def test_decoding_refuses_to_bypass_an_override_of_call(part, method):
    stack = decoder_with(part, method)
    cache, remedy = stack.new_cache(B, F, Y), "read" if part == "cross_attention" else "extend"
    assert not stack._uses_builtin_caches
    with pytest.raises(ValueError, match=f"Mine overrides call.*Override {remedy} too"):
        stack.extend(X, cache)
    with pytest.raises(ValueError, match="Mine overrides call"):
        stack._extend(ops.convert_to_tensor(X), cache, None, None, {}, SAFE_MODE)


@pytest.mark.parametrize(
    ("part", "method"),
    [
        *itertools.product(["stack", "block", "attention"], ["new_cache", "extend"]),
        ("cross_attention", "prepare"),
        ("cross_attention", "read"),
    ],
)
def test_an_override_of_a_decoding_method_turns_off_the_fast_path(part, method):
    assert not decoder_with(part, method)._uses_builtin_caches


def test_an_override_of_call_is_not_bypassed_around_soft_attention():
    attention, cell = overriding(ka.DotProductSoftAttention, "call")(D), keras.layers.GRUCell(D)
    with pytest.raises(ValueError, match="Mine overrides call"):
        ka.MultiHeadedAttention(D, D, D, N, attention)
    with pytest.raises(ValueError, match="Mine overrides call"):
        ka.AttentionDecoder(cell, attention)
    layer = overriding(ka.AttentionDecoder, "call")(cell, ka.DotProductSoftAttention(D))
    with pytest.raises(ValueError, match="Mine overrides call"):
        layer.extend(X, layer.new_cache(Y))


class Prefix(ka.masks.Causal):
    def allows(self, query, key):
        return (key <= query) | (key < 7)


class Everything:
    def allows(self, query, key):
        return ops.equal(0 * query, 0 * key)


class WideWindow(Everything, ka.masks.Window):
    pass


class Neighbours(ka.masks.Documents):
    def allows(self, query, key):
        return ops.abs(query - key) <= 1


AT = np.arange(12)


@pytest.mark.parametrize(
    ("mask", "allowed"),
    [
        (Prefix(), (AT[:, None] >= AT) | (AT < 7)),
        (WideWindow(1, 1), True),
        (Neighbours(AT[None] // 4), abs(AT // 4 - AT[:, None] // 4) <= 1),
    ],
    ids=["Causal", "Window by a mixin", "Documents"],
)
def test_a_subclass_that_changes_a_rule_has_its_own_on_every_path(mask, allowed, monkeypatch):
    monkeypatch.setattr("keras_attention.core.paths.tiled.TILE_SIZE", 4)
    inputs = normal(3, 1, 12, 2, 4)
    for implementation in ("dense", "tiled"):
        found = ka.attend(*inputs, mask=mask, implementation=implementation)
        assert_close(found, reference(*inputs, allowed))


def test_a_masks_operands_get_the_documented_layout():
    seen = {}

    class Noting(ka.masks.Causal):
        def operands(self, layout):
            names = "source_length target_length same counts_slots key_positions query_positions"
            seen.update({name: np.array(getattr(layout, name)).tolist() for name in names.split()})
            seen["of_queries"] = to_numpy(layout.of_queries(10 * layout.key_positions)).tolist()
            return super().operands(layout)

    ka.MultiHeadAttention(pattern=Noting())(X[:1, :2], Y[:1, :4], target_mask=[[0, 1, 1, 1]])
    assert seen == {
        "source_length": 2,
        "target_length": 4,
        "same": False,
        "counts_slots": False,
        "key_positions": [[-1, 0, 1, 2]],
        "query_positions": [[1, 2]],
        "of_queries": [[10, 20]],
    }


def test_a_subclass_of_rotary_turns_by_its_own_rule():
    class Doubled(ka.positions.Rotary):
        def rotate(self, heads, positions):
            return super().rotate(heads, 2 * positions)

    assert_close(
        decoder(position=Doubled())(X, Y), decoder()(X, Y, positions=ARGUMENTS["positions"])
    )


@pytest.mark.parametrize("implementation", ["dense", "tiled"])
def test_a_users_position_bias_may_differ_from_layer_to_layer(implementation):
    def by_distance(query, key, slope):
        return ops.cast(key - query, "float32") * slope

    class Steeper(ka.positions.PositionScheme):
        slopes = iter([0.5, 2.0])

        def bias(self, head_count, causal):
            return PositionBias(by_distance, ops.convert_to_tensor(next(self.slopes)))

    template = ka.MultiHeadAttention(implementation=implementation)
    expected, distances = X, (np.arange(F) - np.arange(F)[:, None])[None].astype("float32")
    for block, slope in zip(decoder(position=None).blocks, (0.5, 2.0), strict=True):
        expected = block(expected, Y, attention_bias=slope * distances)
    assert_close(decoder(position=Steeper(), attention=template)(X, Y), expected)


def test_a_layer_whose_cache_is_longer_than_the_others_keeps_its_own_length():
    stack = decoder(cross_attention=False)
    cache = stack.new_cache(B, F)
    _, cache[1] = stack.blocks[1].extend(X[:, :3], cache[1])
    expected = X[:, 3:]
    for block, own in zip(stack.blocks, cache, strict=True):
        expected, _ = block.extend(expected, own)
    assert_close(stack.extend(X[:, 3:], cache)[0], expected)
