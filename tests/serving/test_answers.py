"""A pipeline's answers from tiny models, against plain Python on transformers' tokens."""

import itertools
from unittest.mock import Mock

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.generation.call import Call
from keras_attention.serving.microbatches import MicrobatchSize
from keras_attention.support import progress
from tests.helpers import to_numpy
from tests.references.basics import softmax
from tests.references.compare import randomize

pytest.importorskip("tensorflow_text")
from tests.text.peers import PIECES, transformers, write_byte_level, write_wordpiece

pytestmark = pytest.mark.slow

LONG = "😀 Good  Café, abc! bad\tfilms. " * 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_wordpiece(tmp_path_factory.mktemp("wordpiece"))


def pipeline(kind, folder, *arguments, max_length=None, **options):
    tokenizer = ka.text.Tokenizer.from_huggingface(folder, max_length=max_length)
    backbone = ka.TokenEncoder(tokenizer.vocabulary_size, 8, 2, 1)
    model = kind(backbone, *arguments, **options)
    model.build()
    return ka.Pipeline(randomize(model), tokenizer)


def tagger(folder, tags, **options):
    """It tags each token as `tags` says of its piece, whatever stands around it."""
    names = ["O", *sorted(set(tags.values()))]
    found = pipeline(ka.TokenClassifier, folder, len(names), class_names=names, **options)
    pieces = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    table = np.zeros((found.tokenizer.vocabulary_size, len(names)), "float32")
    for piece, tag in tags.items():
        table[pieces[piece], names.index(tag)] = 3

    found.model._outputs = lambda inputs, *_, **__: keras.ops.take(table, inputs["tokens"], 0)
    return found


def labels_and_texts(entities, text):
    assert all(text[x["start"] : x["end"]] == x["text"] for x in entities)
    return [(x["label"], x["text"]) for x in entities]


def test_entities_are_whole_words_also_across_windows(folder):
    tags = {"good": "B-X", "cafe": "I-X", "a": "I-Y", "##b": "B-X", "bad": "S-Y", "film": "I-Y"}
    texts = [LONG, "", "good good", "cafe"]
    found = tagger(folder, tags, max_length=9)(texts)
    each = [("X", "Good  Café"), ("Y", "abc"), ("Y", "bad"), ("Y", "films")]
    assert [*map(labels_and_texts, found, texts)] == [
        each * 5,
        [],
        [("X", "good")] * 2,
        [("X", "cafe")],
    ]
    assert found[0][0]["score"] == pytest.approx(np.exp(3) / (np.exp(3) + 4))


def test_bytes_are_grouped_into_words_without_the_punctuation_beside_them(tmp_path):
    folder, text = write_byte_level(tmp_path, "qwen"), "(Zoë),\n\n Zürich's x"
    assert labels_and_texts(tagger(folder, {"Z": "B-P", "Ġ": "B-P"})([text[:-2]])[0], text) == [
        ("P", "Zoë"),
        ("P", "Zürich"),
    ]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_span_is_the_best_of_all_windows(folder, is_compiled):
    questions, contexts = ["good !", "a", "b"], [LONG, "Café, bad film", " "]
    answer = pipeline(ka.SpanExtractor, folder, max_length=19)
    answer.model.jit_compile = is_compiled
    peer, found = transformers.AutoTokenizer.from_pretrained(folder), answer(questions, contexts)
    assert found.pop() == {"text": "", "start": 0, "end": 0, "score": 0}
    for question, context, span in zip(questions, contexts, found, strict=False):
        options = {"max_length": 19, "stride": 4, "return_overflowing_tokens": True}
        rows, spans = peer(question, context, truncation="only_second", **options), []
        whole = peer(context, add_special_tokens=False)
        for row in rows.encodings:
            inputs = {"tokens": np.int32([row.ids])}
            logits, inside = to_numpy(answer.model(inputs))[0], np.equal(row.sequence_ids, 1)
            shares = softmax(logits.astype(float), inside | (np.arange(len(inside)) == 0))
            for i, j in itertools.combinations_with_replacement(np.flatnonzero(inside), 2):
                start, end = (whole.word_to_chars(row.word_ids[x]) for x in (i, j))
                spans.append(
                    (logits[0, i] + logits[1, j], start[0], end[1], shares[0, i] * shares[1, j])
                )
        _, start, end, score = max(spans)
        assert span == {
            "text": context[start:end],
            "start": start,
            "end": end,
            "score": pytest.approx(score, rel=1e-4),
        }


def test_each_mask_is_filled_once_wherever_it_stands(folder):
    fill = pipeline(ka.MaskedLanguageModel, folder, max_length=9)
    short, none, long = fill(["a [MASK] film [MASK]", "a", "a b [MASK] " * 100 * 3])
    assert (len(short), none, len(long)) == (2, [], 300)
    shares = softmax(to_numpy(fill.model(np.int32([[2, 5, 4, 16, 4, 3]])))[0, [2, 4]], True)
    for found, row in zip(short, shares, strict=True):
        best = np.argsort(-row)[:5]
        assert [x["text"] for x in found] == [PIECES[x] if x > 4 else "" for x in best]
        np.testing.assert_allclose([x["score"] for x in found], row[best], rtol=1e-4)


@pytest.mark.every_backend
def test_many_texts_keep_their_order_and_see_new_weights(folder, capsys, monkeypatch):
    classify = pipeline(ka.Classifier, folder, 3, pooling="mean", class_names=["x", "007", "é"])
    texts = np.array(["good " * (n * 7 % 11) + "bad" for n in range(300)])
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    for _ in range(2):
        shares = softmax(to_numpy(classify.model(classify.tokenizer(texts)["tokens"])), True)
        for found, row in zip(classify(texts), shares, strict=True):
            assert [x["label"] for x in found] == [["x", "007", "é"][x] for x in np.argsort(-row)]
            np.testing.assert_allclose([x["score"] for x in found], -np.sort(-row), atol=1e-5)
        classify.model.pooling = "max"
        classify.model.set_weights([x * 1.1 for x in classify.model.get_weights()])
    assert "Pipeline: done" in capsys.readouterr().err
    keras.config.disable_interactive_logging()
    try:
        classify(texts)
    finally:
        keras.config.enable_interactive_logging()
    assert "Pipeline" not in capsys.readouterr().err


def test_a_generated_text_does_not_depend_on_the_other_prompts(folder, monkeypatch):
    model = ka.LanguageModel(len(PIECES), 8, 2, 1, position=ka.positions.Learned(12))
    model.build()
    write = ka.Pipeline(randomize(model), ka.text.Tokenizer.from_huggingface(folder))
    options = {"rules": [ka.decoding.Suppress(range(5))], "jit_compile": False}
    expected = model.generate([[2, 5, 3]], max_new_tokens=9, **options).scores[0]
    assert write(["a", "b " * 8], **options)[0]["score"] == pytest.approx(float(expected), rel=1e-5)

    options["strategy"] = ka.decoding.Sample(9.0, seed=1)
    together = [x["text"] for x in write(["a"] * 3, **options)]
    monkeypatch.setattr("keras_attention.serving.pipeline_generation.BATCH", MicrobatchSize(99, 1))
    texts = [x["text"] for x in write(["a"] * 3, **options)]
    assert len(set(texts)) == 3 and texts == together
    assert write(["a"], **options)[0]["text"] == texts[0]


def test_prompts_share_a_batch_when_max_length_leaves_each_another_count(folder, monkeypatch):
    model, tokenizer = (
        ka.LanguageModel(len(PIECES), 8, 2, 1),
        ka.text.Tokenizer.from_huggingface(folder),
    )
    model.build()
    randomize(model)
    options = {"max_length": 8, "jit_compile": False}
    expected = [
        float(model.generate(x, **options).scores[0]) for x in ([[2, 5, 3]], [[2, 5, 5, 3]])
    ]
    monkeypatch.setattr("keras_attention.generation.generative.Call", spy := Mock(wraps=Call))
    found = ka.Pipeline(model, tokenizer)(["a", "a a"], **options)
    assert [x["score"] for x in found] == pytest.approx(expected, rel=1e-5)
    assert spy.call_count == 1
    found = ka.Pipeline(model, tokenizer)(["a a", "a"], max_new_tokens=range(4, 6))
    assert [x["score"] for x in found] == pytest.approx(expected[::-1], rel=1e-5)
    with pytest.raises(ValueError, match="one for each of the 2 rows"):
        ka.Pipeline(model, tokenizer)(["a", "a"], max_new_tokens=[1, 2, 3])


def test_each_row_keeps_its_decoder_prompt(folder):
    model = ka.Seq2SeqTransformer(len(PIECES), len(PIECES), 8, 2, 1, start_token=2)
    model.build()
    write = ka.Pipeline(randomize(model), ka.text.Tokenizer.from_huggingface(folder))
    options = {"decoder_prompt": [[], [2, 2, 6]], "max_new_tokens": 2, "jit_compile": False}
    expected = to_numpy(model.generate([[2, 5, 3], [2, 5, 5, 3]], **options).scores)
    assert [x["score"] for x in write(["a", "a a"], **options)] == pytest.approx(expected, rel=1e-5)


def test_an_export_names_what_a_task_needs(folder, tmp_path):
    answer = pipeline(ka.SpanExtractor, folder)
    with pytest.raises(ValueError, match="pass pairs=True"):
        ka.export_saved_model(answer.model, tmp_path, tokenizer=answer.tokenizer)


def test_a_column_is_read_by_place_and_mistakes_are_named(folder):
    pandas, embed = pytest.importorskip("pandas"), pipeline(ka.SentenceEncoder, folder)
    table = pandas.DataFrame({"text": ["good", "a film", None]}, index=[9, 0, 1])
    expected = embed.model(embed.tokenizer(["good", "a film"])["tokens"])
    np.testing.assert_allclose(embed(table["text"][:2]), expected, atol=1e-5)
    assert embed([]) == []
    calls = {
        "must hold strings": lambda: embed(table["text"]),
        "put a single one in a list": lambda: embed("good"),
        "one column": lambda: embed(table),
        "needs one pair": lambda: embed(["a"], []),
        "max_new_tokens has no effect": lambda: embed(["a"], max_new_tokens=3),
        "Give a backbone a head": lambda: ka.Pipeline(embed.model.backbone, embed.tokenizer),
        "the contexts as pairs": lambda: pipeline(ka.SpanExtractor, folder)(["a"]),
        r"writes as \[MASK\]": lambda: pipeline(ka.MaskedLanguageModel, folder)(["a <mask>"]),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
