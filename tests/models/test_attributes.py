"""An attribute that is set after construction is checked, takes effect, and is saved."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy
from tests.models.tiny import shaken, translator

pytestmark = [pytest.mark.tensorflow, pytest.mark.torch]  # torch has a `__setattr__` of its own.
TOKENS = np.array([[3, 4, 5, 0], [6, 5, 5, 5]])


@keras.saving.register_keras_serializable(package="tests")
class Small(ka.LanguageModel):
    def __init__(self, **kwargs):
        super().__init__(13, 8, 2, 1, end_token=2, **kwargs)


def copy_of(model):
    return keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(model))


@pytest.mark.parametrize("make", [translator, Small])
def test_a_models_tokens_are_saved(make):
    model = make()
    model.end_token, model.pad_token, model.logit_scale = np.array([3, 4]), np.int64(5), 0.5
    copy = copy_of(model)
    assert (copy.end_token, copy.pad_token, copy.logit_scale) == ((3, 4), 5, 0.5)
    copy.end_token = copy.pad_token = None
    assert copy_of(copy).end_token is copy_of(copy).pad_token is None


@pytest.mark.slow
def test_a_tasks_settings_and_those_of_its_sublayers_take_effect_and_are_saved(tmp_path):
    def classifier(pad_token=0, attention=None, **options):
        encoder = ka.TokenEncoder(13, 8, 2, 1, pad_token=pad_token, attention=attention)
        return shaken(ka.Classifier(encoder, 2, **options))

    model, window = classifier(class_names=["a", "b"]), ka.masks.Window(1, 1)
    model.predict(TOKENS, verbose=0)
    model.backbone.encoder.blocks[0].attention.pattern = window
    model.pad_token, model.pooling, model.problem = 5, "mean", "multi_label"
    model.class_names[1] = "c"
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.class_names == ["a", "c"] and loaded.problem == "multi_label"
    expected = classifier(5, ka.MultiHeadAttention(pattern=window), pooling="mean")(TOKENS)
    for found in (model.predict(TOKENS, verbose=0), to_numpy(loaded(TOKENS))):
        np.testing.assert_allclose(found, to_numpy(expected), atol=1e-5)


@keras.saving.register_keras_serializable(package="tests")
def cube(x):
    return x**3


def test_a_users_function_and_the_attributes_of_plain_keras_childs_are_saved(tmp_path):
    model = shaken(ka.TokenEncoder(13, 8, 2, 1))
    block = model.encoder.blocks[0]
    block.feed_forward.activation = cube
    block.attention_norm.epsilon = block.feed_forward_norm.epsilon = 0.5
    model.save(tmp_path / "model.keras")
    norm = keras.layers.LayerNormalization(epsilon=0.5)
    templates = {"norm": norm, "feed_forward": ka.FeedForward(8, activation=cube)}
    expected = to_numpy(shaken(ka.TokenEncoder(13, 8, 2, 1, **templates))(TOKENS))
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(to_numpy(loaded(TOKENS)), expected, atol=1e-5)
    assert copy_of(loaded).encoder.blocks[0].attention_norm.epsilon == 0.5


def test_a_replaced_sublayer_is_refused_on_saving_unless_a_constructor_replaced_it(tmp_path):
    class Rms(ka.TokenEncoder):
        def __init__(self, **kwargs):
            super().__init__(13, 8, 2, 1, **kwargs)
            self.encoder.blocks[0].attention_norm = keras.layers.RMSNormalization()
            self.encoder.blocks[0].feed_forward.activation = lambda x: x

    assert set(shaken(Rms()).get_config()) == {"name", "trainable", "dtype"}
    model = ka.TokenEncoder(13, 8, 2, 1)
    model.encoder.blocks[0].attention_norm = keras.layers.RMSNormalization()
    with pytest.raises(ValueError, match="attention_norm of the layer .* RMSNormalization"):
        shaken(model).save(tmp_path / "model.keras")


def test_a_subclass_may_edit_its_blocks_in_its_constructor_but_not_later():
    class Reversed(ka.TokenEncoder):
        def __init__(self, **kwargs):
            super().__init__(13, 8, 2, 2, **kwargs)
            self.encoder.blocks.reverse()

    model = Reversed()
    assert Reversed.from_config(model.get_config()).encoder.blocks[0].name == "block_1"
    model.encoder.blocks.reverse()
    with pytest.raises(ValueError, match="blocks of the layer 'encoder' was edited"):
        model.get_config()


def test_what_a_sublayers_build_infers_is_no_change():
    class Wide(keras.Layer):
        def __init__(self, size=2, scale=1.0, **kwargs):
            super().__init__(**kwargs)
            self.size, self.scale = size, scale

        def get_config(self):
            return {"size": self.size, "scale": self.scale}

        def build(self, input_shape):
            self.size *= input_shape[-1]
            self.scale = self.add_weight((), "ones")

        def call(self, x):
            return x * self.scale

    norm = keras.layers.GroupNormalization(groups=-1)
    model = shaken(ka.TokenEncoder(13, 8, 2, 1, norm=norm, feed_forward=Wide()))
    assert model.encoder.blocks[0].feed_forward.size == 16
    assert "changed_attributes" not in model.get_config()


def test_a_config_holds_no_attribute_that_is_as_it_was_made():
    sizes = {"encoder_vocabulary_size", "decoder_vocabulary_size", "model_size", "head_count"}
    others = {"layer_count", "tie_embeddings", "name", "trainable", "dtype"}
    assert set(translator().get_config()) == sizes | others


def test_a_bad_value_is_refused():
    model, task = Small(), shaken(ka.Classifier(ka.TokenEncoder(13, 8, 2, 1), 2))
    for owner, name, value in [
        (model, "end_token", 13),
        (model, "pad_token", "<pad>"),
        (task, "class_names", ["one"]),
        (task, "pooling", "cls"),
        (task, "pooling", "first_and_mean"),
    ]:
        with pytest.raises(ValueError, match=name):
            setattr(owner, name, value)


def test_a_subclass_that_sets_nothing_later_has_only_its_arguments_in_its_config():
    class Sorter(ka.Classifier):
        def __init__(self, **kwargs):
            super().__init__(Small(), 2, pooling="last", class_names=["a", "b"], **kwargs)
            self.class_count = 2

    for model in (Small(), Sorter()):
        assert type(model)(**model.get_config()).get_config() == model.get_config()


def test_generate_follows_a_changed_logit_scale():
    model = shaken(Small())
    for model.logit_scale in (1.0, 9.0):
        found = model.generate(TOKENS[1:], max_new_tokens=1, jit_compile=False).scores
        expected = keras.ops.max(keras.ops.log_softmax(model(TOKENS[1:])[0, -1]))
        np.testing.assert_allclose(to_numpy(found), to_numpy(expected), atol=1e-4)


@pytest.mark.slow
def test_a_callback_may_change_an_attribute_during_fit():
    model, text = shaken(ka.LanguageModel(13, 8, 2, 1)), np.array([[3, 4, 5]])
    model.compile(keras.optimizers.SGD(0.0))
    flatten = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model, "logit_scale", 1e-9)
    )
    losses = model.fit(text, text, epochs=2, callbacks=[flatten], verbose=0).history["loss"]
    assert losses[1] == pytest.approx(np.log(13)) != losses[0]


def test_blocks_that_were_edited_in_place_are_refused_on_saving(tmp_path):
    model = ka.LanguageModel(11, 8, 2, 2)
    model.build()
    model.save(tmp_path / "whole.keras")

    class Mine(ka.TransformerDecoderLayer):
        pass

    model.decoder.blocks[0] = Mine(8, 2, cross_attention=False)
    model.decoder.blocks[0].build((None, None, 8))
    with pytest.raises(ValueError, match="blocks of the layer 'decoder' was edited"):
        model.save(tmp_path / "edited.keras")
