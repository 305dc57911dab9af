"""A pickle names a class by its public path, and those that name its file still load."""

import ast
import doctest
import importlib
import inspect
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.compatibility.public import public_objects

ROOT = Path(__file__).parents[2]
CLASSES = {name: x for name, x in public_objects().items() if inspect.isclass(x)}

# The modules that defined the public classes in version 0.1, whose pickles name them.
FIRST_MODULES = {
    "core.masks.base": "Documents Mask Padding Range",
    "core.masks.patterns": "Blocks Causal First Neighbourhood Window",
    "core.position_bias": "PositionBias",
    "core.scores": "Additive Dot Score",
    "decoding.beam": "Beam",
    "decoding.prefix_cache": "PrefixCache",
    "decoding.rules": "MinLength NoRepeatNgram Rule Suppress Text",
    "decoding.sample": "Sample",
    "decoding.search": "Generation",
    "decoding.strategy": "Choice Greedy Strategy",
    "drop_in.layers": "GroupedQueryAttention MultiHeadAttention",
    "layers.feed_forward": "FeedForward",
    "layers.multi_head.attention": "MultiHeadAttention",
    "layers.multi_head.attention_input": "AttentionInput",
    "layers.pooling": "AttentionPooling",
    "layers.soft.attention": "GlobalSoftAttention",
    "layers.soft.multi_headed": "MultiHeadedAttention",
    "layers.soft.recurrent_decoder": "AttentionDecoder",
    "layers.soft.scores": (
        "ConcatSoftAttention DotProductSoftAttention GeneralizedDotProductSoftAttention"
    ),
    "layers.transformer.attention": (
        "TransformerDotProductAttention TransformerMultiheadAttention TransformerPositionalEncoding"
    ),
    "layers.transformer.blocks": "TransformerDecoderLayer TransformerEncoderLayer",
    "layers.transformer.stacks": "TransformerDecoder TransformerEncoder",
    "models.image_encoder": "ImageEncoder",
    "models.language_model": "LanguageModel",
    "models.seq2seq": "Seq2SeqTransformer",
    "models.speech_to_text": "SpeechToText",
    "models.tasks.classifiers": "Classifier TokenClassifier",
    "models.tasks.sentence_encoder": "SentenceEncoder",
    "models.tasks.span_extractor": "SpanExtractor",
    "models.token_encoder": "TokenEncoder",
    "positions.absolute": "Learned Sinusoidal",
    "positions.grid": "RelativeGrid",
    "positions.relative": "Alibi RelativeBuckets",
    "positions.rotary": "Rotary",
    "positions.rotary_scaling": "LinearScaling Llama3Scaling YarnScaling",
    "positions.scheme": "PositionScheme",
    "text.tokenizer": "Tokenizer",
}


def names_in(pickled):
    return [arg for op, arg, _ in pickletools.genops(pickled) if op.name == "GLOBAL"]


def test_a_pickle_names_each_class_by_its_shortest_public_path():
    for cls in CLASSES.values():
        shortest = min((name for name, x in CLASSES.items() if x is cls), key=len)
        module, _, name = shortest.replace("ka", "keras_attention", 1).rpartition(".")
        pickled = pickle.dumps(cls, protocol=2)
        assert names_in(pickled) == [f"{module} {name}"]
        assert pickle.loads(pickled) is cls


def test_a_pickle_that_names_a_defining_module_loads():
    for module, names in FIRST_MODULES.items():
        for name in names.split():
            loaded = pickle.loads(f"ckeras_attention.{module}\n{name}\n.".encode())
            assert loaded in CLASSES.values() and loaded.__name__ == name


def test_a_pickled_layer_names_its_public_path_and_keeps_its_results():
    layer = ka.MultiHeadAttention(2, 4, pattern=ka.masks.Causal(), position=ka.positions.Rotary())
    x = np.random.default_rng(0).normal(size=(1, 3, 8)).astype("float32")
    expected, pickled = keras.ops.convert_to_numpy(layer(x)), pickle.dumps(layer, protocol=2)
    assert "keras_attention MultiHeadAttention" in names_in(pickled)
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(pickle.loads(pickled)(x)), expected)


@pytest.mark.slow
def test_a_pickle_loads_in_a_process_that_has_not_imported_the_package():
    pickled = pickle.dumps([ka.masks.Window(3, 0), ka.scores.Dot(0.5)])
    code = f"import pickle; mask, score = pickle.loads({pickled!r}); print(mask.left, score.scale)"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.strip() == "3 0.5", result.stderr


def test_each_example_is_collected_as_a_doctest_of_the_file_that_holds_it():
    kinds = ast.Module, ast.ClassDef, ast.FunctionDef
    for path in (ROOT / "keras_attention").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        written = sum(">>>" in (ast.get_docstring(x) or "") for x in nodes if isinstance(x, kinds))
        if written or path.name == "__init__.py":
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            found = doctest.DocTestFinder().find(importlib.import_module(name))
            assert sum(bool(test.examples) for test in found) == written, path
