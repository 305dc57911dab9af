"""Windows over long texts, labels for split words, and masking."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.text.peers import (
    PIECES,
    rows_of,
    transformers,
    write_byte_level,
    write_sentencepiece,
    write_wordpiece,
)
from tests.text.strings import seeded_strings

pytestmark = pytest.mark.slow

load = ka.text.Tokenizer.from_huggingface
WORDS = [["Café", "abcabc", "good", "!"], [], ["films", "中文", "a"] * 9]


@pytest.fixture(scope="module", params=["wordpiece", "byte_level"])
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param)
    is_wordpiece = request.param == "wordpiece"
    return write_wordpiece(path) if is_wordpiece else write_byte_level(path, "modernbert")


@pytest.mark.parametrize("is_paired", [False, True])
@pytest.mark.parametrize("stride", [0, 5])
def test_windows_are_those_of_transformers(folder, stride, is_paired):
    texts = seeded_strings(60)
    columns = [["a b", ""] * 30, texts] if is_paired else [texts]
    found = load(folder, max_length=16)(*columns, offsets=True, stride=stride)
    expected = transformers.AutoTokenizer.from_pretrained(folder)(
        *columns,
        max_length=16,
        stride=stride,
        truncation="only_second" if is_paired else True,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    assert found["text_index"].numpy().tolist() == expected["overflow_to_sample_mapping"]
    assert rows_of(found) == expected["input_ids"]
    assert [[*map(tuple, x)] for x in rows_of(found, "offsets")] == expected["offset_mapping"]


def test_offsets_are_right_after_a_dropped_control_character(tmp_path):
    """Hugging Face's are shifted there."""
    tokenizer, text = load(write_sentencepiece(tmp_path, "T5Tokenizer")), "\x1f\x01 brown"
    start, end = tokenizer([text], offsets=True)["offsets"].numpy()[0, :-1].ravel()[[0, -1]]
    assert text[start:end] == "brown"


def test_a_words_label_stands_at_its_first_token(tmp_path):
    labels = [[*range(1, len(row) + 1)] for row in WORDS]
    inputs, found = load(write_wordpiece(tmp_path)).words(WORDS, labels)
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path)(WORDS, is_split_into_words=True)
    assert rows_of(inputs) == peer["input_ids"]
    for row, own in enumerate(rows_of(inputs | {"labels": found}, "labels")):
        words = [-1 if x is None else x for x in peer.word_ids(row)]
        assert rows_of(inputs, "word_index")[row] == words
        assert own == [
            x + 1 if x >= 0 and words.index(x) == i else -100 for i, x in enumerate(words)
        ]


def test_with_class_names_a_words_later_tokens_continue_it(tmp_path):
    tokenizer, names = load(write_wordpiece(tmp_path)), ["I-X", "O", "B-X"]
    words, labels = [["a.b", "films", "abc", "good"]], [[2, 1, -100, 2]]
    found = tokenizer.words(words, labels, class_names=names)[1]
    assert found.numpy().tolist() == [[-100, 2, 0, 0, 1, 1, -100, -100, -100, 2, -100]]
    with pytest.raises(ValueError, match="an I- for each B-.*I-X"):
        tokenizer.words(words, labels, class_names=["O", "B-X", "B-Y"])


def test_a_long_row_of_words_loses_no_label(folder):
    labels = [[*range(1, len(row) + 1)] for row in WORDS]
    inputs, found = load(folder, max_length=12).words(WORDS, labels)
    assert found.shape[0] > 3 and found.shape[1] == 12
    for index, expected in enumerate(labels):
        own = found.numpy()[inputs["text_index"].numpy() == index]
        assert own[own >= 0].tolist() == expected


def test_masking_has_berts_shares_and_spares_special_tokens(tmp_path):
    tokenizer = load(write_wordpiece(tmp_path))
    inputs = tokenizer(["good film [SEP] " * 200, "bad"] * 200)
    changed, labels = tokenizer.mask(inputs, seed=0)
    before, after, labels = (x.numpy() for x in (inputs["tokens"], changed["tokens"], labels))
    is_chosen, ordinary = labels >= 0, len(PIECES) - 5
    assert (labels == np.where(is_chosen, before, -100)).all()
    assert (after == before)[~is_chosen].all() and before[is_chosen].min() >= 5
    assert is_chosen[before >= 5].mean() == pytest.approx(0.15, abs=0.005)
    assert (after[is_chosen] == tokenizer.mask_token).mean() == pytest.approx(0.8, abs=0.015)
    assert (after == before)[is_chosen].mean() == pytest.approx(0.1 + 0.1 / ordinary, abs=0.01)
    assert set(after[is_chosen]) == {tokenizer.mask_token, *range(5, len(PIECES))}
    assert (tokenizer.mask(inputs, seed=0)[1].numpy() == labels).all()


def test_each_epoch_has_new_masks_that_a_global_seed_fixes(tmp_path):
    tokenizer, runs = load(write_wordpiece(tmp_path)), []
    rows = tf.data.Dataset.from_tensors(tokenizer(["good film " * 99]))
    for _ in range(2):
        keras.utils.set_random_seed(0)
        masked = rows.map(tokenizer.mask)
        runs.append([labels.numpy().tolist() for _ in range(2) for _, labels in masked])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_mistakes_are_named(tmp_path):
    tokenizer = load(write_wordpiece(tmp_path), max_length=8)
    calls = {
        "stride=6 must be below the 6 tokens": lambda: tokenizer(["a " * 9], stride=6),
        "stride needs the size of a window": lambda: load(tmp_path)(["a"], stride=1),
        "one label for each word. Row 0 has 1 for 2": lambda: tokenizer.words([["a", "b"]], [[1]]),
        "list of lists": lambda: tokenizer.words(["a", "b"]),
        "class_names must be a list": lambda: tokenizer.words([["a"]], [[0]], class_names={0: "O"}),
        "rate must be from 0 to 1": lambda: tokenizer.mask(tokenizer(["a"]), rate=15),
        "what the tokenizer gave": lambda: tokenizer.mask(["a"]),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
