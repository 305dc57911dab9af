"""Programs and pickles that name the modules of release 67ce55a still load."""

import importlib
import importlib.metadata
import pickle

import keras
import pytest

import keras_attention as ka
from keras_attention.support import old_paths

# Where that release defined what users import, subclass or pickle.
DEFINED_IN = {
    "core.attend": "attend",
    "layers.attention_input": "AttentionInput",
    "layers.blocks": "TransformerEncoderLayer TransformerDecoderLayer",
    "layers.multi_head": "MultiHeadAttention",
    "layers.recurrent_decoder": "AttentionDecoder",
    "layers.shumai_attention": "TransformerMultiheadAttention TransformerPositionalEncoding",
    "layers.soft_attention": "GlobalSoftAttention",
    "layers.soft_multi_headed": "MultiHeadedAttention",
    "layers.soft_scores": "ConcatSoftAttention DotProductSoftAttention",
    "layers.stacks": "TransformerEncoder TransformerDecoder",
}


def unpickled(module, name):
    return pickle.loads(f"ckeras_attention.{module}\n{name}\n.".encode())


@pytest.mark.parametrize("module", DEFINED_IN)
def test_a_pickle_finds_a_name_by_its_old_path(module):
    for name in DEFINED_IN[module].split():
        assert unpickled(module, name) is getattr(ka, name)


def test_every_old_module_imports():
    for path in old_paths.MOVED:
        if ".on_" not in path or path.endswith(keras.backend.backend()):
            module = importlib.import_module(f"keras_attention.{path}")
            assert [name for name in vars(module) if not name.startswith("_")]


def test_old_modules_are_attributes_and_hold_renamed_classes():
    from keras_attention.core.layout import Layout
    from keras_attention.core.problem import PositionBias

    assert ka.layers.blocks.TransformerEncoderLayer is ka.TransformerEncoderLayer
    assert PositionBias(min, 3).table == 3 and hasattr(Layout, "of_queries")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("keras_attention.layers.no_such_module")


def test_the_version_is_that_of_the_installed_package():
    assert ka.__version__ == importlib.metadata.version("keras-attention")
