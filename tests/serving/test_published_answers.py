"""Published checkpoints from text to answers: in a pipeline, in transformers, and when served."""

import inspect
import shutil
import types

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.serving.client import as_a_pipelines, assert_same_answers, serve

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.download, pytest.mark.tensorflow]

# Real prose, of over 2,000 tokens.
PROSE = " ".join(" ".join(inspect.getdoc(x) for x in (np.einsum, np.linalg.svd)).split())[:6500]


def served(pipeline, folder, request, **options):
    path = ka.export_saved_model(pipeline.model, folder, tokenizer=pipeline.tokenizer, **options)
    signature = "generate" if "max_new_tokens" in options else "serving_default"
    return serve({0: (path, signature, request)}, folder, thread_count=1)[0][0]


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.manual)])
def test_entities(is_whole, tmp_path):
    name = "dslim/bert-base-NER"
    texts = ["Ada flew to Oslo.", "", " Zoë Müller-Lüdenscheidt 🙂 left the U.S. for Deutsche Bahn"]
    ner, peer = (
        ka.Pipeline.from_huggingface(name),
        transformers.pipeline("ner", name, aggregation_strategy="first"),
    )
    expected = [
        [
            {"label": x["entity_group"], "text": text[x["start"] : x["end"]]}
            | {key: x[key] for key in ("start", "end", "score")}
            for x in (peer(text) if text else ())
        ]
        for text in texts
    ]
    assert_same_answers(ner(texts), expected, 1e-4)
    if is_whole:
        texts.append(f"{PROSE}. Grace Hopper flew to Oslo.")
        found = ner(texts)
        assert ner.tokenizer.max_length == 512 and len(peer.tokenizer(PROSE)["input_ids"]) > 2000
        assert (found[-1][-1]["text"], found[-1][-1]["end"]) == ("Oslo", len(texts[-1]) - 1)
        assert_same_answers(as_a_pipelines(served(ner, tmp_path, {"text": texts}), "entity"), found)


@pytest.mark.manual
def test_an_answer_at_the_end_of_2000_tokens_has_its_exact_characters(tmp_path):
    answer = ka.Pipeline.from_huggingface("distilbert/distilbert-base-cased-distilled-squad")
    fact, questions = (
        "The café's laptop costs $1,299.50 today.",
        ["How much does the laptop cost?"] * 2,
    )
    contexts = [fact, f"{PROSE}. {fact}"]
    found = answer(questions, contexts)
    assert [(x["text"], x["start"]) for x in found] == [
        ("$1,299.50", x.index("$1,")) for x in contexts
    ]
    response = served(answer, tmp_path, {"text": questions, "text_pair": contexts}, pairs=True)
    assert_same_answers(as_a_pipelines(response, "span"), found)


@pytest.mark.manual
@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
def test_masks(name, tmp_path):
    fill, peer = ka.Pipeline.from_huggingface(name), transformers.pipeline("fill-mask", name)
    text = f"Paris is the {peer.tokenizer.mask_token} of {peer.tokenizer.mask_token}."
    expected = [
        [{"text": x["token_str"].strip(), "score": x["score"]} for x in row] for row in peer(text)
    ]
    assert_same_answers(fill([text]), [expected], 1e-4)
    response = served(fill, tmp_path, {"text": [text]})
    assert_same_answers(as_a_pipelines(response, "mask"), [expected], 1e-4)


@pytest.mark.manual
def test_a_served_chat_gives_the_greedy_text_of_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    roles = [["user", "assistant", "user"], ["user", "", ""]]
    contents = [["My cat is Zoë.", "What a nice name!", "What is my cat called?"], ["Hi!", "", ""]]
    conversations = [
        [{"role": x, "content": y} for x, y in zip(*row, strict=True) if x]
        for row in zip(roles, contents, strict=True)
    ]
    peer = transformers.pipeline("text-generation", name, dtype=torch.float32)
    expected = peer(conversations, max_new_tokens=16, do_sample=False)
    expected = [x[0]["generated_text"][-1]["content"] for x in expected]
    chat = ka.Pipeline.from_huggingface(name)
    assert [x["text"] for x in chat(conversations, max_new_tokens=16)] == expected
    request = {"roles": roles, "contents": contents}
    response = served(chat, tmp_path, request, chat=True, max_new_tokens=16)
    assert [x.decode() for x in response["text"]] == expected


@pytest.mark.manual
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_served_whisper_turns_samples_into_text(tmp_path):
    from tests.convert.test_images_and_speech import spoken

    name = "openai/whisper-tiny"
    sounds = [
        spoken(x, "en-us", tmp_path)
        for x in ("Good morning. The weather is very nice today.", "Thank you.")
    ]
    peer = transformers.pipeline("automatic-speech-recognition", name)
    expected = [peer(x, generate_kwargs={"num_beams": 1})["text"] for x in sounds]
    transcribe = ka.Pipeline.from_huggingface(name)
    assert [x["text"] for x in transcribe(sounds)] == expected and "today" in expected[0]
    lengths = np.int32([*map(len, sounds)])
    samples = np.stack([np.pad(x, (0, lengths.max() - len(x))) for x in sounds])
    response = served(
        transcribe, tmp_path, {"samples": samples, "lengths": lengths}, max_new_tokens=40
    )
    assert [x.decode() for x in response["text"]] == expected


def test_a_step_on_pairs_has_the_loss_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    name = "sentence-transformers/all-MiniLM-L6-v2"
    sides = {
        "anchor": ["How do I cook rice?", "When is the train?", "Is it far?"],
        "positive": ["Twelve minutes are enough.", "At noon.", "No."],
        "negative": ["Rice grows in water.", "The train is red.", "It is far too late."],
    }
    peer = SentenceTransformer(name, device="cpu").eval()
    features = [peer.preprocess(x) for x in sides.values()]
    expected = MultipleNegativesRankingLoss(peer)(features, None).item()
    embed = ka.Pipeline.from_huggingface(name)
    embed.model.compile(run_eagerly=True)
    inputs = {side: embed.tokenizer(x) for side, x in sides.items()}
    assert embed.model.evaluate(inputs, verbose=0)[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.manual
def test_a_short_fine_tune_lifts_recall_on_held_out_pairs():
    """Each function of NumPy, Keras and torch is to find its summary from its bare name."""
    modules = np, np.linalg, np.char, keras.ops, keras.ops.image, torch, torch.nn.functional
    summaries = {
        name: " ".join(x.__doc__.strip().split("\n\n")[name + "(" in x.__doc__[:60]].split())
        for module in modules
        for name, x in vars(module).items()
        if callable(x) and not isinstance(x, type | types.ModuleType) and name[0] != "_"
        if (x.__doc__ or "").count("\n\n") > 2
    }
    pairs = np.random.default_rng(0).permutation(sorted(summaries.items()))
    embed = ka.Pipeline.from_huggingface("sentence-transformers/all-MiniLM-L6-v2", max_length=32)

    def recall():
        names, texts = (np.array(embed(x)) for x in pairs[:250].T)
        return np.mean((names @ texts.T).argmax(axis=1) == np.arange(250))

    before = recall()
    keras.utils.set_random_seed(0)
    embed.model.compile(keras.optimizers.Adam(5e-5))
    sides = dict(zip(("anchor", "positive"), map(embed.tokenizer, pairs[250:].T), strict=True))
    embed.model.fit(sides, epochs=2, verbose=0)
    print(f"Recall at 1, after {len(pairs) - 250} pairs: {before:.3f} to {(after := recall()):.3f}")
    assert after > before + 0.05
