"""A new model makes its weights when asked, so Keras's own tools can read it."""

import re

import keras
import numpy as np
import pytest

import keras_attention as ka

SIZES = 8, 2, 2
BLOCKS = "block_0 block_1"
MODELS = {
    f"embedding token_type_embedding encoder position input_norm {BLOCKS}": lambda: ka.TokenEncoder(
        11, *SIZES, token_type_count=2, input_norm=True
    ),
    f"embedding decoder {BLOCKS} final_norm output_projection": lambda: ka.LanguageModel(
        11, *SIZES, position=None, norm=ka.AdaptiveNorm()
    ),
    f"encoder_embedding encoder {BLOCKS} decoder_embedding decoder {BLOCKS} output_projection": (
        lambda: ka.Seq2SeqTransformer(11, 11, *SIZES, position=None)
    ),
    f"body patch_projection class_embedding encoder {BLOCKS} final_norm head": lambda: (
        ka.Classifier(ka.ImageEncoder(2, 2, *SIZES, position=None, name="body"), 3)
    ),
}


@pytest.mark.parametrize("parts", MODELS)
def test_the_summary_lists_the_parts_in_order(parts, capsys):
    model = MODELS[parts]()
    model.summary(expand_nested=True, line_length=200)
    printed = capsys.readouterr().out
    assert re.findall(r"(\w+) \([A-Z]\w+\)", printed) == parts.split()
    assert (
        "unbuilt" not in printed
        and "?" not in printed
        and f"Total params: {model.count_params():,} " in printed
    )


def test_plot_model_needs_no_build():
    pytest.importorskip("pydot")
    assert "LanguageModel" in keras.utils.model_to_dot(ka.LanguageModel(11, *SIZES)).to_string()


def test_backup_and_restore_needs_no_build(tmp_path):
    model, text = ka.LanguageModel(11, 8, 2, 1), np.array([[3, 4, 5]])
    model.compile("sgd", run_eagerly=True)
    backup = keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
    model.fit(text, text, verbose=0, callbacks=[backup])
    again = ka.LanguageModel(11, 8, 2, 1)
    again.compile("sgd", run_eagerly=True)
    assert not again.fit(text, text, verbose=0, callbacks=[backup]).history
    np.testing.assert_array_equal(again.embedding.get_weights(), model.embedding.get_weights())


def test_a_subclass_adds_parts_in_its_constructor_or_keeps_its_own_build():
    class Headed(ka.TokenEncoder):
        def __init__(self):
            super().__init__(11, *SIZES)
            self.extra = keras.layers.Dense(3)

    class Late(ka.TokenEncoder):
        def build(self, input_shape=None):
            super().build()
            self.extra = self.add_weight((1,))

    model = Headed()
    assert (
        model.built
        and tuple(model.extra.kernel.shape) == (8, 3)
        and model.layers[-1] is model.extra
    )
    assert not Late(11, *SIZES).built


def test_a_new_model_can_still_be_changed():
    model = ka.LanguageModel(11, *SIZES)
    model.embedding.embeddings_initializer = keras.initializers.Ones()
    model.decoder.final_norm = keras.layers.RMSNormalization()
    assert model.count_params() and np.all(model.embedding.get_weights()[0] == 1)


@pytest.mark.tensorflow
def test_weights_follow_the_strategy_that_the_model_was_made_or_built_under():
    import tensorflow as tf

    strategy, outside = tf.distribute.MirroredStrategy(["/cpu:0"]), ka.TokenEncoder(11, *SIZES)
    with strategy.scope():
        inside = ka.TokenEncoder(11, *SIZES)
        outside.build()
    inside.summary(print_fn=lambda *_: None)
    for model in (inside, outside):
        assert strategy.extended.variable_created_in_scope(model.weights[0].value)
