"""Task models and tokenizers, run as the server runs them."""

import sys

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.references.basics import softmax
from tests.references.compare import randomize
from tests.serving.client import as_a_pipelines, assert_same_answers, batched, serve

pytest.importorskip("tensorflow_text")
from tests.text.peers import PIECES, transformers, write_wordpiece

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="names a Linux library"),
]

TEXTS, PAIRS = ["Good films, a bad Café!", "", "bad"], ["a", "b c good", ""]
MASKED = ["a [MASK] b c good [MASK]", "", "[MASK]"]
ROWS, NAMES = [[2, 14, 15, 17, 3], [2, 3], [0, 5, 6]], ["007", "sí", "NA"]


def built(model):
    model.build()
    return randomize(model)


def encoder(**options):
    return ka.TokenEncoder(len(PIECES), 8, 2, 1, token_type_count=2, **options)


def alone(model, tokens, types=None):
    inputs = {"tokens": np.int32([tokens]), "padding_mask": np.ones((1, len(tokens)), bool)}
    return model(inputs | ({} if types is None else {"token_types": np.int32([types])})).numpy()[0]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Each export's model and first answer; also transformers' tokenizer."""
    base = tmp_path_factory.mktemp("served")
    folder = write_wordpiece(tmp_path_factory.mktemp("wordpiece"))
    words = ka.text.Tokenizer.from_huggingface(folder, max_length=40)
    write_wordpiece(prompts := tmp_path_factory.mktemp("prompts"), model_max_length=4)
    writer = built(ka.LanguageModel(len(PIECES), 8, 2, 1))
    writing = {"max_new_tokens": 3, "max_length": 20, "max_tokens": 40}
    writing |= {"rules": [ka.decoding.Suppress(range(5))]}  # No text comes of special tokens.
    classifier = built(ka.Classifier(encoder(), 3, class_names=NAMES))
    short = encoder(position=ka.positions.Learned(6))  # Its windows are no longer.
    types = {"token_types": np.int32([[0, 0, 1, 1, 1], [0, 1, 7, 7, 7], [1, 0, 0, 9, 9]])}
    exports = {
        "pairs": (classifier, {"tokenizer": words, "pairs": True}),
        "types": (classifier, {"pairs": True}),
        "tags": (
            built(ka.TokenClassifier(short, 3, class_names=NAMES)),
            {"tokenizer": words, "max_answers": 8},
        ),
        "masks": (built(ka.MaskedLanguageModel(short)), {"tokenizer": words, "max_length": 6}),
        "span": (built(ka.SpanExtractor(encoder())), {}),
        "embeddings": (built(ka.SentenceEncoder(encoder())), {"preprocess": words}),
        "prompts": (writer, {"tokenizer": ka.text.Tokenizer.from_huggingface(prompts), **writing}),
    }
    # A warm-up costs as much as a first request, so only one export with a tokenizer has it.
    paths = {
        name: ka.export_saved_model(x, base, warmup_requests=None if name == "pairs" else {}, **y)
        for name, (x, y) in exports.items()
    }
    requests = {
        "pairs": {"text": TEXTS, "text_pair": PAIRS},
        "types": batched(ROWS) | types,
        "tags": {"text": TEXTS},
        "masks": {"text": MASKED},
        "span": batched(ROWS),
        "embeddings": {"text": [TEXTS[0].encode(), b"\xff bad\xe4"]},
    }
    jobs = {name: (paths[name], "serving_default", x) for name, x in requests.items()}
    prompts = {"prompts": TEXTS, "long": ["a " * 500], "many": ["a b c"] * 9, "scalar": "a"}
    jobs |= {name: (paths["prompts"], "generate", {"text": x}) for name, x in prompts.items()}
    jobs["unpaired"] = paths["pairs"], "serving_default", {"text": TEXTS, "text_pair": PAIRS[:1]}
    jobs["entities"] = paths["tags"], "serving_default", {"text": ["a good film! " * 99]}
    found = {
        name: (exports.get(name, [None])[0], answers[0])
        for name, answers in serve(jobs, base, thread_count=1).items()
    }
    return found | {"words": words, "peer": transformers.AutoTokenizer.from_pretrained(folder)}


def assert_classes(answer, logits):
    np.testing.assert_allclose(answer["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(answer["scores"], softmax(np.array(logits), True), atol=1e-5)
    assert [x.decode() for x in answer["labels"]] == [NAMES[x] for x in np.argmax(logits, -1)]


def test_a_classifier_reads_pairs_of_texts(served):
    (model, answer), encoded = served["pairs"], served["peer"](TEXTS, PAIRS)
    rows = zip(encoded["input_ids"], encoded["token_type_ids"], strict=True)
    assert_classes(answer, [alone(model, *row) for row in rows])
    assert "Each text needs one pair" in served["unpaired"][1]


def test_without_a_tokenizer_it_reads_token_types(served):
    model, answer = served["types"]
    rows = zip(ROWS, [[0, 0, 1, 1, 1], [0, 1], [1, 0, 0]], strict=True)
    assert_classes(answer, [alone(model, *row) for row in rows])


def test_an_answer_for_each_token_comes_with_the_tokens(served):
    model, answer = served["tags"]
    for index, tokens in enumerate(
        served["peer"](TEXTS, max_length=6, truncation=True)["input_ids"]
    ):
        length = answer["lengths"][index]
        assert answer["tokens"][index, :length].tolist() == tokens
        row = {name: answer[name][index] for name in ("logits", "scores", "labels")}
        assert_classes({name: x[:length] for name, x in row.items()}, alone(model, tokens))
        assert not any(np.any(x[length:]) for x in row.values())


@pytest.mark.parametrize(
    ("name", "prefix", "columns"),
    [("pairs", "class", (TEXTS, PAIRS)), ("tags", "entity", [TEXTS]), ("masks", "mask", [MASKED])],
)
def test_the_answers_are_a_pipelines(served, name, prefix, columns):
    model, answer = served[name]
    assert_same_answers(
        as_a_pipelines(answer, prefix), ka.Pipeline(model, served["words"])(*columns)
    )


def test_a_text_with_more_answers_than_fit_is_refused(served):
    assert "at most max_answers=8" in served["entities"][1]


def test_no_span_lies_on_padding(served):
    model, answer = served["span"]
    for found, tokens in zip(answer["logits"], ROWS, strict=True):
        np.testing.assert_allclose(found[:, : len(tokens)], alone(model, tokens), atol=1e-5)
        assert (found[:, len(tokens) :] == -1e9).all()


def test_invalid_utf8_fails_no_row(served):
    model, answer = served["embeddings"]
    expected = [alone(model, x) for x in served["peer"]([TEXTS[0], "bad"])["input_ids"]]
    np.testing.assert_allclose(answer["embeddings"], expected, atol=1e-5)


def test_a_prompt_is_read_whole_or_refused_and_its_answer_continues_it(served):
    (model, answer), peer = served["prompts"], served["peer"]
    prompts = peer(TEXTS)["input_ids"]  # The first is longer than the checkpoint's 4 tokens.
    rules = [ka.decoding.Suppress(range(5))]
    expected = model.generate(prompts, max_new_tokens=3, rules=rules, jit_compile=False)
    np.testing.assert_allclose(answer["scores"], expected.scores, atol=1e-5)
    for prompt, new, text in zip(prompts, expected.tokens.numpy(), answer["text"], strict=True):
        head, whole = (peer.decode(x, skip_special_tokens=True) for x in (prompt, [*prompt, *new]))
        assert head + text.decode() == whole
    assert "at most 20 tokens, given max_length=20" in served["long"][1]
    assert "at most max_tokens=40" in served["many"][1]
    assert "text must have the shape [any]. Received] [the shape []]" in served["scalar"][1]


def test_mistakes_are_named_and_nothing_is_written(tmp_path):
    tokenizer = ka.text.Tokenizer.from_huggingface(write_wordpiece(tmp_path))
    small, dense = (
        built(ka.TokenEncoder(5, 8, 2, 1)),
        keras.Sequential([keras.Input([2]), keras.layers.Dense(1)]),
    )
    translator = built(ka.Seq2SeqTransformer(20, 20, 8, 2, 1))
    mistakes = {
        "must be a ka.text.Tokenizer": (small, {"tokenizer": "bert"}),
        "has 18 tokens, but the model only 5": (small, {"tokenizer": tokenizer}),
        "tokenizer or preprocess": (small, {"tokenizer": tokenizer, "preprocess": tokenizer}),
        "call the tokenizer in preprocess": (dense, {"tokenizer": tokenizer}),
        "needs max_new_tokens": (translator, {"tokenizer": tokenizer}),
        "pairs needs a tokenizer": (small, {"pairs": True}),
    }
    for message, (model, options) in mistakes.items():
        with pytest.raises(ValueError, match=message):
            ka.export_saved_model(model, tmp_path / "served", **options)
    assert not (tmp_path / "served").exists()


@pytest.mark.manual
@pytest.mark.download
def test_three_lines_serve_the_probabilities_of_transformers(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = ka.from_huggingface(name, task="classification")
    path = ka.export_saved_model(
        model, tmp_path, tokenizer=ka.text.Tokenizer.from_huggingface(name)
    )

    texts = ["A ﬁne ﬁlm…", "Not\u200b good.\x00 Naïve, even 😀", "", "dull " * 600, "It was OK."]
    answers = serve({"texts": (path, "serving_default", {"text": texts})}, tmp_path, 1)["texts"]
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    expected = peer(**inputs).logits.softmax(-1).detach().numpy()
    print(f"\nlargest difference {np.abs(answers[0]['scores'] - expected).max():.1e}")
    for answer in answers:
        np.testing.assert_allclose(answer["scores"], expected, atol=1e-5)
        labels = [peer.config.id2label[x] for x in expected.argmax(1)]
        assert [x.decode() for x in answer["labels"]] == labels
