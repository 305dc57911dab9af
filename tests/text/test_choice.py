"""The tokenizer's class, and what it takes from each file, are those of `AutoTokenizer`."""

import json
import shutil

import pytest

import keras_attention as ka
from keras_attention.text import choice
from tests.convert.peers import edit_json
from tests.text.peers import rows_of, transformers, write_sentencepiece, write_wordpiece

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]

TEXTS = ["A Good film!", " bad<s> a<image>films", "<new> b c a b c a b c a b c a b c"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Each tokenizer.json has other steps than its class, so that the choice shows."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("wordpiece", "bpe")}
    write_wordpiece(folders["wordpiece"])
    write_sentencepiece(folders["bpe"], "LlamaTokenizer")
    for folder in folders.values():
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        edit_json(folder / "tokenizer_config.json", tokenizer_class=...)
        edit_json(folder / "tokenizer.json", normalizer={"type": "Prepend", "prepend": "c"})
    return folders


def assert_same_inputs(folder):
    ours = ka.text.Tokenizer.from_huggingface(folder, max_length=14)
    peer = transformers.AutoTokenizer.from_pretrained(folder)
    found, expected = (
        ours(TEXTS, TEXTS[::-1]),
        peer(TEXTS, TEXTS[::-1], truncation=True, max_length=14),
    )
    assert rows_of(found) == expected["input_ids"] and ours.pad_token == peer.pad_token_id
    types = rows_of(found, "token_types") if "token_types" in found else None
    assert types == expected.get("token_type_ids")


@pytest.mark.parametrize(
    ("kind", "model_type", "in_config", "in_settings"),
    [
        ("wordpiece", "bert", None, None),
        ("wordpiece", "bert", "MPNetTokenizer", None),
        ("wordpiece", "bert", "MPNetTokenizer", "DistilBertTokenizerFast"),
        ("wordpiece", "bert", "PreTrainedTokenizerFast", None),
        ("wordpiece", "electra", None, None),
        ("wordpiece", "modernbert", None, "BertTokenizer"),
        ("bpe", "llama", None, None),
        ("bpe", "llama", "LlamaTokenizer", None),
        ("bpe", "mistral", None, "LlamaTokenizer"),
        ("bpe", "gemma2", None, None),
    ],
)
def test_the_class_is_that_of_transformers(
    kind, model_type, in_config, in_settings, originals, tmp_path
):
    folder = shutil.copytree(originals[kind], tmp_path / kind)
    config = {"model_type": model_type, "tokenizer_class": in_config}
    (folder / "config.json").write_text(json.dumps(config))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=in_settings)
    assert_same_inputs(folder)


def test_each_model_type_has_the_class_that_transformers_lists():
    listed = transformers.models.auto.tokenization_auto.TOKENIZER_MAPPING_NAMES
    for model_type, name in choice.BY_MODEL_TYPE.items():
        theirs = listed.get(model_type)
        assert name == (theirs and theirs.removesuffix("Tokenizer").lower()), model_type


def test_the_generic_class_takes_what_transformers_takes_from_each_file(originals, tmp_path):
    folder = shutil.copytree(originals["bpe"], tmp_path / "bpe")
    pipeline = json.loads((folder / "tokenizer.json").read_text())
    added = pipeline["added_tokens"]
    edit_json(
        folder / "tokenizer_config.json",
        add_bos_token=True,
        image_token="<image>",
        added_tokens_decoder={
            x["id"]: {"content": x["content"], "special": True, "normalized": False} for x in added
        },
    )
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None}
    edit_json(
        folder / "tokenizer.json",
        post_processor=None,
        added_tokens=[
            *added,
            added[0] | {"id": len(pipeline["model"]["vocab"]), "content": "<new>"},
        ],
        truncation={"direction": "Left", "max_length": 99, "strategy": "LongestFirst", "stride": 0},
        padding=padding | {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"},
    )
    assert_same_inputs(folder)


@pytest.mark.parametrize(
    ("config", "stated", "message"),
    [
        ({"model_type": "bert", "tokenizer_class": "BertJapaneseTokenizer"}, None, "BertJapanese"),
        ({"model_type": "marian"}, None, "model_type='marian'"),
        ({"model_type": "qwen2"}, "BertTokenizer", "Received 'WordPiece'"),
        ({"model_type": "nystromformer"}, "BertTokenizer", "model_type='nystromformer'"),
    ],
)
def test_any_other_choice_is_refused(config, stated, message, tmp_path):
    (write_wordpiece(tmp_path, tokenizer_class=stated) / "config.json").write_text(
        json.dumps(config)
    )
    with pytest.raises(ValueError, match=message):
        ka.text.Tokenizer.from_huggingface(tmp_path)
