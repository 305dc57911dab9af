"""The hooks of `MultiHeadAttention`, and the recipes that docs/extending.md builds on them."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.cache.cross import SharedByBeams
from tests.helpers import sweep, to_numpy
from tests.references.basics import dense, rms_norm, sigmoid, softmax
from tests.references.compare import assert_close, normal, randomize
from tests.references.positions import Rotary

B, F, T, D, N, H, C, R = 2, 5, 7, 13, 4, 6, 10, 2
X, Y = normal(B, F, D), normal(B, T, D)
REAL = np.array([[1, 1, 1, 1, 1], [0, 1, 1, 0, 1]], bool)

PAGE = (Path(__file__).parents[3] / "docs" / "extending.md").read_text(encoding="utf-8")
IMPORTS, *BLOCKS = re.findall(r"^```python\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
SOURCES = {
    found[1]: block
    for block in BLOCKS
    if (found := re.search(r"class (\w+)Attention\(ka.MultiHeadAttention\)", block))
}
RECIPES = {"__name__": __name__}
exec(IMPORTS + "".join(SOURCES.values()), RECIPES)


def values(layer):
    return {weight.name: to_numpy(weight).astype("float64") for weight in layer.weights}


def heads(projection, x):
    """`[L,D]` to `[N,L,·]`."""
    return np.stack(np.split(dense(values(projection), x), N, -1))


def causal_weights(query, key):
    scores = query @ key.swapaxes(-1, -2) / np.sqrt(query.shape[-1])
    return softmax(scores, np.tri(query.shape[-2], dtype=bool))


def turned(x):
    return Rotary().rotate(x, np.arange(x.shape[-2]))


def builtin_weights(layer, x):
    query, key = heads(layer.query_projection, x), heads(layer.key_projection, x)
    return causal_weights(turned(query), turned(key))


def gated(layer, x):
    weights = builtin_weights(layer, x)
    gate = sigmoid(np.einsum("fd,dnv->nfv", x, values(layer.gate)["kernel"]))
    return weights, gate * (weights @ heads(layer.value_projection, x))


def differential(layer, x):
    weights, (q, k) = builtin_weights(layer, x), to_numpy(layer.lambdas)
    factor = np.exp(q[0] @ k[0]) - np.exp(q[1] @ k[1]) + 0.6
    value = np.einsum("td,dnv->ntv", x, values(layer.pair_value)["kernel"])
    context = (weights[0::2] - factor * weights[1::2]) @ value
    return weights, 0.4 * rms_norm(values(layer.pair_norm), context)


def latent(layer, x):
    """With each head's own keys and values, which the recipe never computes."""
    shared, compressed = np.split(dense(values(layer.key_projection), x), [R], -1)
    query = np.einsum("fd,dnh->nfh", x, values(layer.query)["kernel"])
    key = np.einsum("tc,nhc->nth", compressed, values(layer.key_up)["kernel"])
    value = np.einsum("tc,nch->nth", compressed, values(layer.value_up)["kernel"])
    query = np.concatenate([turned(query[..., :R]), query[..., R:]], -1)
    weights = causal_weights(query, np.concatenate([np.stack([turned(shared)] * N), key], -1))
    return weights, weights @ value


CASES = {
    "Gated": (gated, {}, 1.0),
    "Differential": (differential, {"initial": 0.6}, 1.0),
    "Latent": (latent, {"latent_size": C, "rotary_size": R}, R / (R + C)),
}
each_recipe = pytest.mark.parametrize("name", CASES)


def recipe(name, *sizes, **options):
    _, own, fraction = CASES[name]
    position = ka.positions.Rotary(fraction=fraction)
    return RECIPES[f"{name}Attention"](*sizes, position=position, **own, **options)


def language_model(name):
    model = ka.LanguageModel(23, D, N, 2, H, attention=recipe(name), tie_embeddings=False)
    model.build()
    return randomize(model)


def assert_matches_whole_passes(model, prompt, tokens, score):
    """Each token is the likeliest one, and `score` is the sum of their log-probabilities."""
    text = np.array([[*prompt, *tokens[:-1]]])
    logits = to_numpy(model({"tokens": text, "padding_mask": np.ones(text.shape, bool)}))
    probabilities = softmax(logits[0, len(prompt) - 1 :])
    assert probabilities.argmax(-1).tolist() == tokens.tolist() and len(tokens) == 6
    assert score == pytest.approx(np.log(probabilities.max(-1)).sum(), abs=1e-4)


@each_recipe
def test_a_recipe_is_short_and_uses_public_names(name):
    assert len(SOURCES[name].splitlines()) <= 25
    assert not re.search(r"\._(?!_init__)", SOURCES[name])


@each_recipe
def test_a_recipe_matches_numpy_in_a_call_and_from_a_cache(name):
    layer = recipe(name, N, H, output_size=D, pattern=ka.masks.Causal())
    layer.build(X.shape)
    randomize(layer)
    x = np.where(REAL[..., None], X, np.nan)
    first, cache = layer.extend(x[:, :3], layer.new_cache(B, F), REAL[:, :3])
    stepped = np.concatenate(
        [*map(to_numpy, (first, layer.extend(x[:, 3:], cache, REAL[:, 3:])[0]))], 1
    )
    called, found = to_numpy(layer(x, mask=REAL)), to_numpy(layer.attention_weights(x, mask=REAL))
    for row, real in enumerate(REAL):
        weights, context = CASES[name][0](layer, X[row, real])
        expected = dense(values(layer.output_projection), np.concatenate(list(context), -1))
        assert_close(called[row, real], expected)
        assert_close(stepped[row, real], expected)
        assert_close(found[row][:, real][..., real], weights)


@pytest.mark.slow
@sweep("name", CASES, every_backend=["Differential"])
def test_a_recipe_generates_what_whole_passes_give_after_saving(name, tmp_path):
    model = language_model(name)
    assert model.decoder._uses_builtin_caches
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    found = loaded.generate([[3, 4, 5]], max_new_tokens=6)
    tokens, scores = to_numpy(found.tokens), to_numpy(found.scores)
    assert_matches_whole_passes(model, [3, 4, 5], tokens[0], scores[0])


@pytest.mark.slow
@pytest.mark.tensorflow
@sweep("name", CASES, manual=["Gated", "Differential"])
def test_a_recipe_exports(name, tmp_path):
    import tensorflow as tf

    model = language_model(name)
    path = ka.export_saved_model(model, tmp_path, max_new_tokens=6, warmup_requests={})
    served = tf.saved_model.load(path)
    request = {"tokens": tf.constant([[3, 4, 5], [6, 1, 1]]), "lengths": tf.constant([3, 1])}
    found = {name: x.numpy() for name, x in served.signatures["generate"](**request).items()}
    for row, prompt in enumerate([[3, 4, 5], [6]]):
        assert_matches_whole_passes(model, prompt, found["tokens"][row], found["scores"][row])


@each_recipe
def test_a_recipe_has_no_unused_weight_and_follows_mixed_precision(name):
    block = ka.TransformerEncoderLayer(
        D, N, H, attention=recipe(name), name="block", dtype="mixed_bfloat16"
    )
    block.build()
    own = block.attention.weights
    assert all(weight.path.startswith("block/attention/") for weight in own)
    assert len(own) == {"Gated": 9, "Differential": 9, "Latent": 7}[name]
    whole = to_numpy(block(X))
    assert_close(block.extend(X, block.new_cache(B, F))[0], whole, 0.05)
    assert len(block.attention.weights) == len(own)


def test_the_latent_cache_does_not_grow_with_the_heads():
    cache = recipe("Latent", N, H).new_cache(B, F)
    shapes = {name: tuple(x.shape) for name, x in cache.items()}
    assert shapes == {"key": (B, 1, F, R + C), "value": (B, 1, F, C), "length": (B,)}


class Shifted(ka.MultiHeadAttention):
    def project_query(self, source):
        return super().project_query(source + 1)

    def project_key_value(self, target, value):
        return super().project_key_value(target + 2, value + 3)

    def combine_heads(self, context, source):
        return super().combine_heads(context, source) + source


def shifted_and_plain(**options):
    layers = [kind(N, H, output_size=D, **options) for kind in (Shifted, ka.MultiHeadAttention)]
    for layer in layers:
        layer.build(X.shape)
    return [*map(randomize, layers)]


def test_head_norms_and_positions_follow_the_hooks():
    norm = keras.layers.RMSNormalization()
    own, plain = shifted_and_plain(query_key_norm=norm, position=ka.positions.Rotary())
    assert_close(own(X, Y, value=-Y), to_numpy(plain(X + 1, Y + 2, value=3 - Y)) + X)


def test_cross_attention_reads_through_the_hooks_also_where_beams_share_keys():
    own, plain = shifted_and_plain()
    expected, prepared = to_numpy(plain(X + 1, Y + 2, value=Y + 3)) + X, own.prepare(Y)
    x, positions = ops.convert_to_tensor(X), ops.zeros((B, F), "int32")
    assert_close(own.read(x, prepared, None, positions), expected)
    beams, positions = ops.reshape(x, (B * F, 1, D)), ops.reshape(positions, (B * F, 1))
    found = own.read(beams, SharedByBeams(prepared, F), None, positions)
    assert_close(found, expected.reshape(B * F, 1, D))


def test_a_subclass_with_only_hooks_keeps_the_short_cache_of_a_window():
    assert Shifted(N, H, pattern=ka.masks.Window(2, 0)).new_cache(B, 50)["key"].shape[2] == 3


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ({"project_query": lambda _, x: x}, {}, r"Wrong.project_query's result must have shape"),
        ({"project_key_value": lambda _, x, y: x}, {}, r"Wrong.project_key_value's key must be"),
        ({"project_key_value": lambda _, x, y: (x, y)}, {}, r"Wrong.project_key_value's key"),
        ({"combine_heads": lambda _, x, source: source}, {}, r"Wrong.combine_heads's result"),
        (
            {"combine_heads": lambda it, x, y: ka.MultiHeadAttention.combine_heads(it, y, x)},
            {},
            r"Wrong passed combine_heads the shape",
        ),
        ({"projections": ("query", "key")}, {}, r"Wrong.projections leaves out 'value'"),
        ({"projections": ()}, {"key_activation": "relu"}, r"key_activation needs.*Wrong"),
    ],
)
def test_a_wrong_hook_is_refused_by_the_name_of_its_class(members, options, message):
    with pytest.raises(ValueError, match=message):
        type("Wrong", (ka.MultiHeadAttention,), members)(N, H, **options)(X)


def test_a_hook_that_mixes_tokens_does_not_decode():
    class Summing(ka.MultiHeadAttention):
        def project_key_value(self, target, value):
            return super().project_key_value(ops.cumsum(target, axis=1), value)

    layer = Summing(N, H)
    with pytest.raises(ValueError, match="Summing .* mixes tokens"):
        layer.extend(X, layer.new_cache(B, F))


def test_each_clone_gets_its_own_copy_of_a_layer_among_the_arguments():
    class Mapped(ka.MultiHeadAttention):
        def __init__(self, after, **kwargs):
            super().__init__(**kwargs)
            self.after = after

        def combine_heads(self, context, source):
            return self.after(super().combine_heads(context, source))

    stack = ka.TransformerEncoder(D, N, 2, H, attention=Mapped(keras.layers.Dense(D)))
    stack.build()
    first, second = (block.attention.after.kernel for block in stack.blocks)
    assert first is not second


def test_a_template_that_takes_no_sizes_is_refused_by_name():
    class Fixed(ka.MultiHeadAttention):
        def __init__(self):
            super().__init__(N, H)

    with pytest.raises(ValueError, match="Fixed is constructed again with .*head_count"):
        ka.TransformerEncoderLayer(D, N, H, attention=Fixed())
