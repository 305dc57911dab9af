"""`ka.pack` loses nothing, fills its rows, and gives the loss of padded batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.models.tiny import language_model, shaken, translator


def texts(count, longest, size=7, seed=0):
    random = np.random.default_rng(seed)
    lengths = np.clip(np.round(longest / 4 * np.exp(0.6 * random.normal(size=count))), 2, longest)
    return [random.integers(3, size, int(length), "int32") for length in lengths]


def dataset_of(rows):
    ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(rows), [*map(len, rows)])
    return tf.data.Dataset.range(len(rows)).map(lambda index: ragged[index])


def test_each_example_is_one_whole_document_and_rows_are_95_percent_real():
    rows = texts(1500, 64, size=1000)
    examples = dataset_of(rows).map(lambda x: (x, x + 1, tf.cast(x[0], tf.float32)))
    inputs, labels, weights = next(ka.pack(examples, 64).batch(1500).as_numpy_iterator())
    tokens, ids = inputs["tokens"], inputs["document_ids"]
    assert tokens.shape[1] == 64 and (tokens != 0).mean() >= 0.95
    np.testing.assert_array_equal(labels, np.where(tokens == 0, -100, tokens + 1))
    found = []
    for row, document in {(row, x) for row, own in enumerate(ids) for x in own if x}:
        columns = np.flatnonzero(ids[row] == document)
        assert np.ptp(columns) == len(columns) - 1
        assert (weights[row, columns] == tokens[row, columns[0]]).all()
        found.append(tokens[row, columns].tolist())
    assert sorted(found) == sorted(x.tolist() for x in rows)


def shifted(text):
    return text[:-1], text[1:]


def as_pair(source, text):
    return {"encoder_tokens": source, "decoder_tokens": text[:-1]}, text[1:]


def ended(text):
    return text, tf.concat([text[1:], [2]], 0)


MODELS = {
    "language": (language_model, shifted, 0),
    "seq2seq": (translator, as_pair, 0),
    "tagger": (
        lambda: shaken(ka.TokenClassifier(ka.TokenEncoder(13, 8, 2, 1), 3)),
        lambda text: (text, text % 3),
        0,
    ),
    "the pad token ends a text": (lambda: language_model(pad_token=2, end_token=2), ended, 2),
    "no pad token": (lambda: language_model(pad_token=None), shifted, None),
}


@pytest.mark.parametrize("name", MODELS)
def test_packed_rows_give_the_loss_and_accuracy_of_single_examples(name):
    make, example, pad_token = MODELS[name]
    columns = [dataset_of(texts(9, 16, seed=x)) for x in range(1 + (name == "seq2seq"))]
    examples, model = tf.data.Dataset.zip(*columns).map(example), make()
    model.compile(run_eagerly=keras.backend.backend() != "jax")
    batches = examples.batch(1) if pad_token is None else examples.padded_batch(9, None, pad_token)
    expected = model.evaluate(batches, verbose=0)
    assert model.evaluate(ka.pack(examples, 16).batch(9), verbose=0) == pytest.approx(expected)


def test_each_side_of_a_pair_has_its_length_and_padding_is_left_out():
    inputs = {
        "encoder_tokens": [[3, 4, 0], [5, 6, 7]],
        "encoder_padding_mask": [[True, True, False], [True] * 3],
        "decoder_tokens": [[1], [2]],
    }
    examples = tf.data.Dataset.from_tensor_slices((inputs, [[8], [9]]))
    ((inputs, labels),) = ka.pack(examples, 3, encoder_length=6).as_numpy_iterator()
    assert inputs["encoder_tokens"].tolist() == [3, 4, 5, 6, 7, 0]
    assert inputs["encoder_document_ids"].tolist() == [1, 1, 2, 2, 2, 0]
    assert inputs["decoder_document_ids"].tolist() == [1, 2, 0]
    assert labels.tolist() == [8, 9, -100]


def test_an_example_that_is_too_long_or_has_too_few_labels_is_an_error():
    examples = dataset_of([np.arange(3), np.arange(9)])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"does not fit in length=7.*\[8\]"):
        list(ka.pack(examples.map(shifted), 7))
    with pytest.raises(tf.errors.InvalidArgumentError, match="labels and tokens must have one"):
        list(ka.pack(examples.map(lambda x: (x, x[1:])), 16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (list, "must be a tf.data.Dataset"),
        (lambda x: x.padded_batch(2), "Pack before you batch"),
        (lambda x: x.map(lambda x, y: x), r"must give \(inputs, labels\)"),
        (lambda x: x.map(lambda x, y: (x, y[0])), "the labels must have an entry .*bucket_by"),
        (lambda x: x.map(lambda x, y: (x, y / 2)), "labels must be integers"),
        (lambda x: x.map(lambda x, y: ({"words": x}, y)), "must have tokens"),
        (lambda x: x.map(lambda x, y: ({"tokens": x, "attention_mask": x}, y)), "padding_mask"),
        (lambda x: ka.pack(x, 8), "have some already"),
    ],
)
def test_a_dataset_that_cannot_be_packed_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        ka.pack(change(dataset_of(texts(2, 8)).map(shifted)), 8)


@pytest.mark.parametrize("make", [language_model, translator])
def test_a_hugging_face_dict_with_types_that_the_model_lacks_is_packed(make):
    def example(text):
        inputs = {"input_ids": text, "attention_mask": text * 0 + 1, "token_type_ids": text * 0}
        return inputs | ({"decoder_input_ids": text} if make is translator else {}), text

    examples, model = dataset_of(texts(3, 8)).map(example), make()
    model.compile(run_eagerly=keras.backend.backend() != "jax")
    expected = model.evaluate(examples.padded_batch(3), verbose=0)
    assert model.evaluate(ka.pack(examples, 8).batch(3), verbose=0) == pytest.approx(expected)
