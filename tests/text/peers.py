"""Tiny tokenizers, written as checkpoints have them, and comparisons with transformers."""

import io
import json
import re
import unicodedata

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
# Marks that NFD swaps, of which BERT then drops one. Hugging Face gives the other its place.
REORDERED = "\u302e\u302d"
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "llama3": _PATTERN.replace("DIGITS", r"\p{N}{1,3}"),
    "qwen": _PATTERN.replace("DIGITS", r"\p{N}"),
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


def write_byte_level(folder, family, **settings):
    """A BPE that is trained on the seeded strings, with the steps of that family."""
    from tokenizers import (
        AddedToken,
        Regex,
        Tokenizer,
        decoders,
        models,
        normalizers,
        pre_tokenizers,
        processors,
        trainers,
    )

    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family not in PATTERNS)
    tokenizer = Tokenizer(models.BPE(ignore_merges=family == "llama3"))
    tokenizer.pre_tokenizer, tokenizer.decoder = plain, decoders.ByteLevel()
    if family in PATTERNS:
        words = pre_tokenizers.Split(Regex(PATTERNS[family]), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, plain])
    if family != "llama3":
        tokenizer.normalizer = normalizers.NFC()
    specials = ["<s>", "</s>", "<pad>", "[CLS]", "[SEP]", AddedToken("[MASK]", lstrip=True)]
    options = {"special_tokens": specials, "initial_alphabet": plain.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=900, show_progress=False, **options)
    tokenizer.train_from_iterator(seeded_strings(300, seed=1), trainer)
    rows = {"llama3": ("<s> $A", "<s> $A <s>:1 $B:1")}
    rows["modernbert"] = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]"
    if family in rows:
        ids = [(x, tokenizer.token_to_id(x)) for x in ("<s>", "[CLS]", "[SEP]")]
        tokenizer.post_processor = processors.TemplateProcessing(*rows[family], ids)
    if family == "modernbert":  # It has runs of spaces as tokens.
        tokenizer.add_tokens([AddedToken(" " * n, normalized=True) for n in (4, 3, 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "[MASK]"}
    class_name = "Qwen2Tokenizer" if family == "qwen" else "PreTrainedTokenizerFast"
    write_settings(folder, tokenizer_class=class_name, **named | settings)
    return folder


def rows_of(encoded, name="tokens"):
    pairs = zip(np.asarray(encoded[name]), np.asarray(encoded["padding_mask"]), strict=True)
    return [row[real].tolist() for row, real in pairs]


def is_shifted(text):
    """Whether Hugging Face loses count of a control character that SentencePiece's rules drop."""
    befores = (text[: x.start()] for x in re.finditer("[\x01-\x08\x0b\x0e-\x1f\x7f\x8f\x9f]", text))
    return any(x[-1:] in ">]" or len(unicodedata.normalize("NFKC", x[-1])) > 1 for x in befores)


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
        has_rules = "Precompiled" in str(peer.backend_tokenizer.normalizer)
        found = tokenizer(texts, pairs, offsets=True)
        assert rows_of(found) == expected["input_ids"]
        for text, pair, spans, wanted in zip(
            texts,
            pairs or texts,
            rows_of(found, "offsets"),
            expected["offset_mapping"],
            strict=True,
        ):
            if not any((has_rules and is_shifted(x)) or REORDERED in x for x in (text, pair)):
                assert [*map(tuple, spans)] == wanted, ascii(text)
    if decode:
        decoded = np.asarray(tokenizer.decode(expected["input_ids"]))
        wanted = peer.batch_decode(expected["input_ids"], skip_special_tokens=True)
        assert [text.decode() for text in decoded] == wanted
