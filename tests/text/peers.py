"""Tiny tokenizers, written as checkpoints have them, and comparisons with transformers."""

import io
import json

import numpy as np
import pytest

import keras_attention as ka
from tests.text.strings import seeded_strings

transformers = pytest.importorskip("transformers")
sentencepiece = pytest.importorskip("sentencepiece")

PIECES = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "a",
    "b",
    "c",
    "##a",
    "##b",
    "##c",
    "cafe",
    ".",
    "!",
    "good",
    "bad",
    "film",
    "##s",
]
_BPE = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
_BPE |= {"remove_extra_whitespaces": False, "vocab_size": 1300}
_T5 = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
_GEMMA = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "add_dummy_prefix": False}
# Each class's file, and what SentencePiece's trainer is told.
SENTENCEPIECE = {
    "T5Tokenizer": ("spiece.model", _T5),
    "XLMRobertaTokenizer": ("sentencepiece.bpe.model", {}),
    "LlamaTokenizer": ("tokenizer.model", _BPE),
    "GemmaTokenizer": (
        "tokenizer.model",
        _BPE | _GEMMA | {"bos_piece": "<bos>", "eos_piece": "<eos>", "control_symbols": "<mask>"},
    ),
}


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_wordpiece(folder, **settings):
    (folder / "vocab.txt").write_text("".join(f"{piece}\n" for piece in PIECES))
    write_settings(folder, **{"tokenizer_class": "BertTokenizer"} | settings)
    return folder


def write_sentencepiece(folder, class_name, **settings):
    name, options = SENTENCEPIECE[class_name]
    model, texts = io.BytesIO(), [x.replace("<", "") for x in seeded_strings(100, seed=1)]
    options = {"vocab_size": 900, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, hard_vocab_limit=False, **options
    )
    (folder / name).write_bytes(model.getvalue())
    write_settings(folder, tokenizer_class=class_name, **settings)
    return folder


def rows_of(encoded, name="tokens"):
    pairs = zip(np.asarray(encoded[name]), np.asarray(encoded["padding_mask"]), strict=True)
    return [row[real].tolist() for row, real in pairs]


def assert_like_transformers(name, texts, pairs=None, max_length=10**6, decode=True, offsets=True):
    tokenizer = ka.text.Tokenizer.from_huggingface(name, max_length=max_length)
    peer = transformers.AutoTokenizer.from_pretrained(name)
    assert (tokenizer.vocabulary_size, tokenizer.pad_token) == (len(peer), peer.pad_token_id)
    encoded = tokenizer(texts, pairs)
    expected = peer(
        texts,
        pairs,
        truncation=True,
        max_length=max_length,
        return_token_type_ids=True,
        return_offsets_mapping=True,
    )
    for text, found, wanted in zip(texts, rows_of(encoded), expected["input_ids"], strict=True):
        assert found == wanted, ascii(text)
    if "token_types" in encoded:
        assert rows_of(encoded, "token_types") == expected["token_type_ids"]
    if offsets:
        found = tokenizer(texts, pairs, offsets=True)
        assert rows_of(found) == expected["input_ids"]
        for text, spans, wanted in zip(
            texts, rows_of(found, "offsets"), expected["offset_mapping"], strict=True
        ):
            assert [*map(tuple, spans)] == wanted, ascii(text)
    if decode:
        decoded = np.asarray(tokenizer.decode(expected["input_ids"]))
        wanted = peer.batch_decode(expected["input_ids"], skip_special_tokens=True)
        assert [text.decode() for text in decoded] == wanted
