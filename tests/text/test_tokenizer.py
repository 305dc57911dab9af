"""Tiny tokenizers in each form of files, against transformers; and use with TensorFlow."""

import json

import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.text.peers import (
    PIECES,
    SENTENCEPIECE,
    assert_like_transformers,
    rows_of,
    transformers,
    write_sentencepiece,
    write_wordpiece,
)
from tests.text.strings import seeded_strings

pytestmark = pytest.mark.slow

STRINGS = [*seeded_strings(500), "abc Café, a GOOD film!", "<new> a<new>b new word NEW WORD"]
load = ka.text.Tokenizer.from_huggingface


def ids(text):
    return [PIECES.index(piece) for piece in text.split()]


def resaved(folder, change=lambda peer: None):
    """With a tokenizer.json, as transformers writes it today."""
    peer = transformers.AutoTokenizer.from_pretrained(folder)
    change(peer)
    peer.save_pretrained(folder / "resaved")
    return folder / "resaved"


@pytest.fixture
def tokenizer(tmp_path):
    return load(write_wordpiece(tmp_path))


@pytest.mark.parametrize("unit", [1, 3, 8])
def test_pad_to_multiple_of_is_like_transformers(unit, tokenizer, tmp_path):
    texts, peer = ["a good film", "a"], transformers.AutoTokenizer.from_pretrained(tmp_path)
    found = tokenizer(texts, texts, pad_to_multiple_of=unit)
    expected = peer(texts, texts, padding=True, pad_to_multiple_of=unit)
    assert found["tokens"].numpy().tolist() == expected["input_ids"]
    assert found["padding_mask"].numpy().tolist() == expected["attention_mask"]
    assert found["token_types"].numpy().tolist() == expected["token_type_ids"]


@pytest.mark.parametrize("class_name", SENTENCEPIECE)
def test_sentencepiece_from_its_own_file_and_from_tokenizer_json(class_name, tmp_path):
    for folder in (write_sentencepiece(tmp_path, class_name), resaved(tmp_path)):
        assert_like_transformers(folder, STRINGS)
    assert_like_transformers(folder, STRINGS[:50], STRINGS[50:100], max_length=21, decode=False)


def test_half_a_letter_in_bytes_spoils_no_whole_one(tmp_path):
    """transformers would replace each byte of the run."""
    tokenizer = load(write_sentencepiece(tmp_path, "LlamaTokenizer"))
    tokens = tokenizer(["𐌰𐌱"])["tokens"]
    assert tokens.shape == (1, 9)  # A space, and four bytes for each letter.
    assert tokenizer.decode(tokens, [7]).numpy()[0].decode() == "𐌰\ufffd"


@pytest.mark.parametrize(
    "settings",
    [
        {"add_bos_token": True, "add_eos_token": True},
        {"legacy": True, "add_bos_token": False},
        {"add_prefix_space": False},
    ],
    ids=str,
)
def test_llamas_settings(settings, tmp_path):
    for folder in (write_sentencepiece(tmp_path, "LlamaTokenizer", **settings), resaved(tmp_path)):
        assert_like_transformers(folder, STRINGS)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_lower_case": False, "strip_accents": True},
        {"strip_accents": False, "tokenize_chinese_chars": False},
        {"split_special_tokens": True},
        {"truncation_side": "left", "clean_up_tokenization_spaces": True},
    ],
    ids=str,
)
def test_berts_settings(settings, tmp_path):
    write_wordpiece(tmp_path, **settings)
    assert_like_transformers(tmp_path, STRINGS, max_length=12)
    assert_like_transformers(resaved(tmp_path), STRINGS, STRINGS[::-1], max_length=12)


@pytest.mark.parametrize("class_name", ["BertTokenizer", "T5Tokenizer", "LlamaTokenizer"])
def test_tokens_that_a_user_added_and_the_generic_class(class_name, tmp_path):
    def add_tokens(peer):
        peer.add_tokens(["new word"])
        peer.add_tokens([transformers.AddedToken("<new>", lstrip=True, rstrip=True)], True)

    if class_name in SENTENCEPIECE:
        write_sentencepiece(tmp_path, class_name)
    else:
        write_wordpiece(tmp_path)
    folder = resaved(tmp_path, add_tokens)
    assert_like_transformers(folder, STRINGS)
    path = folder / "tokenizer_config.json"
    generic = {"tokenizer_class": "PreTrainedTokenizerFast"}
    path.write_text(json.dumps(json.loads(path.read_text()) | generic))
    assert_like_transformers(folder, STRINGS)


def test_a_vocabulary_saved_on_windows_reads_like_a_clean_one(tmp_path):
    path = write_wordpiece(tmp_path) / "vocab.txt"
    path.write_text("\r\n".join(PIECES), encoding="utf-8-sig", newline="")
    tokenizer = load(tmp_path)
    assert tokenizer.pad_token == 0
    assert rows_of(tokenizer(["films"])) == [ids("[CLS] film ##s [SEP]")]


def test_invalid_utf8_does_not_fail_its_neighbours(tmp_path):
    texts = [b"good film", b"a\xff\xfe b \xe4\xb8", "bad \ud800 film", "caf\xe9".encode("latin-1")]
    readable = ["good film", "a\ufffd\ufffd b \ufffd", "bad \ufffd\ufffd\ufffd film", "caf\ufffd"]
    for class_name in ("T5Tokenizer", "LlamaTokenizer", "BertTokenizer"):
        (folder := tmp_path / class_name).mkdir()
        if class_name in SENTENCEPIECE:
            write_sentencepiece(folder, class_name)
        else:
            write_wordpiece(folder)
        expected = transformers.AutoTokenizer.from_pretrained(folder)(readable)["input_ids"]
        assert rows_of(load(folder)(texts)) == expected


def test_it_runs_in_tf_data_and_feeds_fit(tokenizer):
    rows = tf.data.Dataset.from_tensor_slices((["good films!", "bad", ""] * 2, [1, 0, 0] * 2))
    batches = rows.batch(3).map(lambda texts, labels: (tokenizer(texts), labels))
    encoded, _ = next(iter(batches))
    expected = ["[CLS] good film ##s ! [SEP]", "[CLS] bad [SEP]", "[CLS] [SEP]"]
    assert rows_of(encoded) == [*map(ids, expected)]
    encoder = ka.TokenEncoder(tokenizer.vocabulary_size, 8, 2, 1, token_type_count=2, seed=0)
    model = ka.Classifier(encoder, 2, seed=0)
    model.compile("adam")
    losses = model.fit(batches, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_an_empty_batch_gives_no_rows(tokenizer, tmp_path):
    (folder := tmp_path / "t5").mkdir()
    for each in (tokenizer, load(write_sentencepiece(folder, "T5Tokenizer"))):
        tokens = each([])["tokens"]
        assert tokens.shape[0] == each.decode(tokens).shape[0] == 0
        assert each.decode(each(["", " "])["tokens"]).numpy().tolist() == [b"", b""]


def test_the_default_limit_is_the_checkpoints(tmp_path):
    assert load(write_wordpiece(tmp_path, model_max_length=1e30)).max_length is None
    tokenizer = load(write_wordpiece(tmp_path, model_max_length=4))
    assert rows_of(tokenizer(["a b c"])) == [ids("[CLS] a b [SEP]")]


def test_decode_reads_lengths_and_skips_ids_that_are_no_tokens(tokenizer):
    tokens = np.array([[*ids("good film ##s !")], [-100, 99, *ids("bad film")]])
    assert tokenizer.decode(tokens, [3, 4]).numpy().tolist() == [b"good films", b"bad film"]


def test_mistaken_calls_are_named(tokenizer, tmp_path):
    calls = {
        "put one text in a list": lambda: tokenizer("a"),
        "texts must hold strings. Received nan": lambda: tokenizer(["a", float("nan")]),
        r"pairs must have shape": lambda: tokenizer(["a", "b"], ["c"]),
        "tokens must hold integers": lambda: tokenizer.decode(np.ones((1, 2))),
        "max_length=4 leaves no room": lambda: load(tmp_path, max_length=4)(["a"], ["b"]),
        "Tokenizer.from_huggingface": lambda: ka.text.Tokenizer("name", None),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "MarianTokenizer"}', "MarianTokenizer"),
        ("tokenizer_config.json", '{"auto_map": {"AutoTokenizer": "x"}}', "auto_map"),
        ("tokenizer.json", '{"model": {"voc', "tokenizer.json"),
        ("tokenizer.json", '{"model": {}}', "damaged"),
        ("vocab.txt", None, "has no tokenizer.json, vocab.txt"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    path = write_wordpiece(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
