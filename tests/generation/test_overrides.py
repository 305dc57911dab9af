"""`generate` decodes with the model as it is now: with its overrides and its present settings."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.decoding import PrefixCache
from keras_attention.generation import driver
from keras_attention.generation.programs import Programs
from keras_attention.layers.transformer import shared_traces
from keras_attention.support.sublayers import all_layers
from tests.decoding.toy import arrays
from tests.models.test_generation import PROMPTS, assert_greedy, log_probabilities
from tests.models.tiny import language_model, shaken

QUICK = {"jit_compile": keras.backend.backend() == "jax"}


class Contrary:
    def call(self, inputs, training=None):
        return -super().call(inputs, training)


class ContraryWriter(Contrary, ka.LanguageModel):
    pass


class ContraryExtend:
    def extend(self, *args, **kwargs):
        logits, cache = super().extend(*args, **kwargs)
        return -logits, cache


@pytest.mark.parametrize(
    ("base", "sizes"), [(ka.LanguageModel, (13,)), (ka.Seq2SeqTransformer, (17, 7))]
)
def test_a_models_own_extend_runs(base, sizes):
    class Both(ContraryExtend, Contrary, base):
        pass

    assert_greedy(shaken(Both(*sizes, 8, 2, 1)), **QUICK)


def test_a_models_own_call_is_refused_wherever_it_would_be_skipped():
    model = shaken(ContraryWriter(13, 8, 2, 1))
    for use in (
        lambda: model.generate(PROMPTS, max_new_tokens=1),
        lambda: model.extend(np.array([[3]]), model.new_cache(1, 2)),
        lambda: ka.Classifier(model, 2, pooling="last"),
    ):
        with pytest.raises(ValueError, match="ContraryWriter overrides call"):
            use()


def test_an_encoders_own_call_runs_in_a_task():
    class Doubled(ka.TokenEncoder):
        def call(self, inputs, training=None):
            return 2 * super().call(inputs, training)

    found, plain = (
        shaken(ka.SentenceEncoder(kind(13, 8, 2, 1), normalize=False))(np.array([[3, 4]]))
        for kind in (Doubled, ka.TokenEncoder)
    )
    np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (found, 2 * plain)), atol=1e-5)


def test_an_attentions_own_call_is_refused():
    class Gated(ka.MultiHeadAttention):
        def call(self, source, target=None, **kwargs):
            return super().call(source, target, **kwargs) * keras.ops.sigmoid(5 * source)

    with pytest.raises(ValueError, match="Gated"):
        language_model(attention=Gated()).generate(PROMPTS, max_new_tokens=2, **QUICK)


@pytest.mark.slow
def test_a_hook_that_is_set_on_one_block_runs_in_that_block():
    model = shaken(ka.LanguageModel(13, 8, 2, 2))
    attention = model.decoder.blocks[1].attention
    combine = attention.combine_heads
    attention.combine_heads = lambda context, source: -3 * combine(context, source)
    assert_greedy(model, PROMPTS[:1], **QUICK)


def test_blocks_state_every_argument_on_which_a_trace_depends():
    """An argument that is not an attribute must show in a sublayer or in the weights' shapes."""
    attention = ka.MultiHeadAttention(position=ka.positions.Rotary())
    block = ka.TransformerDecoderLayer(8, 2, attention=attention)
    unstated = {
        name
        for x in all_layers(block)
        for name in shared_traces._argument_names(type(x))
        if not hasattr(x, name)
    }
    in_sublayers = {f"{x}_activation" for x in ("query", "key", "value")} | {"query_key_norm"}
    in_sublayers |= {"feed_forward_size", "head_size", "norm"}
    assert unstated - {"args", "kwargs"} == in_sublayers


def test_a_changed_setting_is_seen_also_through_a_prefix_cache():
    model = shaken(ka.LanguageModel(13, 8, 2, 2, position=ka.positions.Rotary()))
    ka.enable_lora(model, 1, projections=["value"])
    block, cache = shaken(model).decoder.blocks[1], PrefixCache()
    changes = [
        (model, "logit_scale", 0.25),
        (model.decoder.position, "base", 2.0),
        (block.attention.value_projection, "lora_alpha", 9),
        (block.feed_forward_norm, "epsilon", 0.5),
    ]
    scores = [assert_greedy(model, PROMPTS[:1], prefix_cache=cache, **QUICK).scores[0]]
    for layer, name, value in changes:
        setattr(layer, name, value)
        scores.append(assert_greedy(model, PROMPTS[:1], prefix_cache=cache, **QUICK).scores[0])
        assert cache.reused_lengths == [0]
    assert np.abs(np.diff(scores)).min() > 1e-3


def test_a_changed_private_attribute_of_a_users_layer_is_seen():
    class Scaled(keras.Layer):
        _factor = 1.0

        def call(self, x):
            return x * self._factor

    model = language_model(final_norm=Scaled())
    before = assert_greedy(model, PROMPTS[:1], **QUICK).scores[0]
    model.decoder.final_norm._factor = 0.25
    assert abs(assert_greedy(model, PROMPTS[:1], **QUICK).scores[0] - before) > 1e-3


def test_training_compiles_nothing_again():
    model, text = language_model(), np.array([[3, 4, 5]])
    model.compile("sgd", run_eagerly=True)

    programs = Programs.of(model, model.make_decoder())
    model.fit(text, text, verbose=0)
    assert Programs.of(model, model.make_decoder()) is programs


def test_an_interrupted_call_leaves_nothing_to_reuse(monkeypatch):
    """The steps have overwritten a window's ring, but their lengths were never recorded."""
    window = ka.MultiHeadAttention(pattern=ka.masks.Window(7, 0))
    model = language_model(attention=window, position=ka.positions.Rotary())
    cache, decode_until = PrefixCache(), driver.Driver.decode_until
    options = {"max_new_tokens": 12, "stop_tokens": (), "prefix_cache": cache, **QUICK}

    def interrupted(self, count):
        lengths = self.loop.cache.small
        decode_until(self, count)
        self.loop.cache.small = lengths
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(driver.Driver, "decode_until", interrupted)
        model.generate(PROMPTS[:1], **options)
    found = arrays(model.generate(PROMPTS[:1], **options))
    table = log_probabilities(model, PROMPTS[:1], found.tokens)
    np.testing.assert_allclose(found.scores, table.max(axis=-1).sum(axis=-1), atol=1e-4)
