"""Texts far longer than what is kept of them, against transformers, which reads them whole."""

import json
import random
import unicodedata

import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention.text import long_words, truncation
from keras_attention.text.normal_forms import FORMS, NormalForm
from tests.text.peers import (
    assert_like_transformers,
    rows_of,
    transformers,
    write_sentencepiece,
    write_settings,
    write_wordpiece,
)
from tests.text.strings import seeded_strings

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]

load = ka.text.Tokenizer.from_huggingface
STRINGS = seeded_strings(600, seed=2)
RUNS = [" ", "\n", "\0", "a", "\u0301\u0316", "\u9fa0", "<", "[SEP]</s>", "abc"]
TEXTS = [
    *("".join(STRINGS[i : i + 8]) for i in range(0, 600, 3)),
    *(f"a {run * 700} b {run * 300}<new>{run * 500}c" for run in RUNS),
    # Somewhere a window's edge goes through each added token.
    *(f"{' ' * i}a b c a b c a b <new> new word [SEP] a b c{' ' * i}" for i in range(150, 330)),
]


@pytest.fixture(scope="module", params=["BertTokenizer", "T5Tokenizer", "LlamaTokenizer"])
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    if request.param == "BertTokenizer":
        write_wordpiece(path)
    else:
        write_sentencepiece(path, request.param)
    peer = transformers.AutoTokenizer.from_pretrained(path)
    peer.add_tokens(["new word"])
    peer.add_tokens([transformers.AddedToken("<new>", lstrip=True, rstrip=True)], True)
    peer.save_pretrained(path / "resaved")
    return path / "resaved"


@pytest.fixture(params=["right", "left"])
def side(request, folder):
    settings = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    write_settings(folder, **settings | {"truncation_side": request.param})
    return request.param


def test_the_kept_tokens_are_those_of_the_whole_text(folder, side, monkeypatch):
    monkeypatch.setattr(truncation, "_GROUP_BYTES", 40_000)  # So that there are several groups.
    assert_like_transformers(folder, TEXTS, max_length=12, decode=False)


def test_the_longer_text_of_a_pair_keeps_the_odd_token(folder):
    texts, pairs = (["a " * n for n in x] for x in ([400, 399, 400, 2], [399, 400, 400, 400]))
    for max_length in (41, 42):
        assert_like_transformers(folder, texts, pairs, max_length, decode=False)


def test_no_more_is_read_than_is_kept(folder, side, monkeypatch):
    tokenizer, sizes = load(folder, max_length=16), []
    tokenize = tokenizer._encoder._tokens

    def counting(with_offsets, texts, is_window):
        sizes.append(int(tf.reduce_sum(tf.strings.length(texts))))
        return tokenize(with_offsets, texts, is_window)

    monkeypatch.setattr(tokenizer._encoder, "_tokens", counting)
    texts = [unit * 100_000 for unit in ("a good film. ", "中文。", "</s>[SEP]")]
    assert [*map(len, rows_of(tokenizer(texts)))] == [16] * 3
    assert sum(sizes) < 5000


@pytest.mark.parametrize("form", FORMS)
def test_long_runs_of_marks_are_normalized_as_python_does(form):
    draw = random.Random(0)
    marks = "\u0301\u0316\u0300\u0323\u0334\u0345\u0344\u0f73\u05b0\uff9e\U0001d165\U0001d16d"
    texts = ["", *("".join(draw.choices(marks * 40 + "aé\u034fｶ", k=700)) for _ in range(9))]
    found = NormalForm(form)(tf.constant(texts)).numpy()
    assert [x.decode() for x in found] == [unicodedata.normalize(form, x) for x in texts]


def test_a_language_models_prompt_is_not_cut_by_default(tmp_path):
    write_sentencepiece(tmp_path, "LlamaTokenizer", model_max_length=4)
    prompt = ["the quick brown fox"]
    whole = transformers.AutoTokenizer.from_pretrained(tmp_path)(prompt)["input_ids"]
    assert len(whole[0]) > 4
    for name, expected in {"CausalLM": whole, "SequenceClassification": [whole[0][:4]]}.items():
        config = {"model_type": "llama", "architectures": [f"LlamaFor{name}"]}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert rows_of(load(tmp_path)(prompt)) == expected


def test_an_encoder_decoders_prompt_is_not_cut_by_default(tmp_path):
    write_sentencepiece(tmp_path, "T5Tokenizer", model_max_length=4)
    peer, prompt = transformers.AutoTokenizer.from_pretrained(tmp_path), ["the quick brown fox"]
    whole, cut = (peer(prompt, truncation=x)["input_ids"] for x in (False, True))
    assert whole != cut and rows_of(load(tmp_path)(prompt)) == whole
    expected = dict.fromkeys(["ForConditionalGeneration", "Model"], whole)
    expected |= dict.fromkeys(["ForSequenceClassification", "EncoderModel"], cut)
    for name, rows in expected.items():
        config = {"model_type": "t5", "architectures": [f"T5{name}"]}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert rows_of(load(tmp_path)(prompt)) == rows, name


def test_a_text_that_would_take_unbounded_memory_is_refused(tmp_path):
    dense, tokenizer = "a " * 2**22 + "b", load(write_wordpiece(tmp_path), max_length=8)
    assert rows_of(tokenizer([dense])) == [[2, *[5] * 6, 3]]
    with pytest.raises(ValueError, match="over 8 MB"):
        tokenizer(["\0" * 2**21 + dense])
    with pytest.raises(ValueError, match="over 8 MB"):
        load(tmp_path)([dense])
    with pytest.raises(ValueError, match="shorter text of a pair"):
        tokenizer([dense], [dense])
    even = load(tmp_path, max_length=7)
    assert rows_of(even([dense], [dense])) == [[2, 5, 5, 3, 5, 5, 3]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="shorter text of a pair"):
        next(iter(tf.data.Dataset.from_tensors([dense]).map(lambda x: tokenizer(x, x))))


def test_a_run_that_cannot_be_cut_without_changing_tokens_is_refused(monkeypatch):
    monkeypatch.setattr(long_words, "LONGEST", 100)
    cut = long_words.WordCutter(["aa", "b"])
    assert cut(tf.constant(["a" * 100 + "b"])).to_list() == [[b"a" * 100, b"b"]]
    with pytest.raises(ValueError, match="a token could span any two neighbours"):
        cut(tf.constant(["a" * 101]))


def test_new_tokens_continue_the_text_at_any_place(folder):
    settings = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    write_settings(folder, **settings | {"clean_up_tokenization_spaces": True})
    peer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = peer("good films , a bad cafe ! abc <new> b")["input_ids"]
    rows, places = tf.constant([tokens] * len(tokens)), tf.range(len(tokens))
    rest = tf.ragged.constant([tokens[i:] for i in range(len(tokens))]).to_tensor(-1)
    found = load(folder)._decoder.continuation((rows, places), (rest, None)).numpy()
    for place, text in enumerate(found):
        whole, head = (peer.decode(x, skip_special_tokens=True) for x in (tokens, tokens[:place]))
        assert whole in (head + text.decode(), head.removesuffix(" ") + text.decode())
