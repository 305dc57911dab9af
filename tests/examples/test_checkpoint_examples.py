"""The examples that start from a published checkpoint, run as a user would."""

import importlib
import io
import re
import sys

import keras
import pytest

import keras_attention as ka

pytestmark = [pytest.mark.download, pytest.mark.tensorflow]


def run(name, capsys, *arguments):
    """The example's module, and the lines that it prints."""
    example = importlib.import_module(name)
    example.main([*map(str, arguments)])
    return example, capsys.readouterr().out.splitlines()


def test_sentence_embeddings_are_those_of_transformers(tmp_path, capsys):
    import torch
    from transformers import AutoModel, AutoTokenizer

    example, lines = run("sentence_embeddings", capsys, "--output", tmp_path)
    query, ranking = lines[-5], [line.split(maxsplit=1) for line in lines[-4:]]
    assert ranking[0][1].startswith("Knead the dough")

    tokenizer, peer = (x.from_pretrained(example.CHECKPOINT) for x in (AutoTokenizer, AutoModel))

    def mean_state(text):
        return peer(**tokenizer(text, return_tensors="pt"))[0].mean(dim=1).detach()

    for similarity, text in ranking:
        expected = torch.cosine_similarity(mean_state(query), mean_state(text)).item()
        assert float(similarity) == pytest.approx(expected, abs=6e-4)  # Three digits are printed.


@pytest.mark.parametrize("is_tiny", [True, pytest.param(False, marks=pytest.mark.manual)])
def test_translations_are_those_of_transformers(is_tiny, tmp_path, capsys, monkeypatch):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    if is_tiny:
        from tests.convert.peers import random_peer
        from tests.text.peers import write_sentencepiece

        sizes = {"vocab_size": 1000, "num_layers": 1, "decoder_start_token_id": 0}
        random_peer("T5ForConditionalGeneration", **sizes).save_pretrained(tmp_path / "tiny")
        tiny = write_sentencepiece(tmp_path / "tiny", "T5Tokenizer")
        monkeypatch.setattr("translate.CHECKPOINT", tiny)
    count = 6 if is_tiny else 64
    example, lines = run("translate", capsys, "--max-new-tokens", count, "--output", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(example.CHECKPOINT)
    prompts = [example.TASK + sentence for sentence in example.SENTENCES]
    tokens = AutoModelForSeq2SeqLM.from_pretrained(example.CHECKPOINT).generate(
        **tokenizer(prompts, padding=True, return_tensors="pt"), num_beams=4, max_new_tokens=count
    )
    expected = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert [line.split(" -> ")[1] for line in lines[-2:]] == expected
    assert all(expected)


@pytest.mark.manual
def test_lora_teaches_the_date_format(tmp_path, capsys):
    _, lines = run("fine_tune_lora", capsys, "--steps", 50, "--output", tmp_path / "dates.keras")
    before, after = map(int, re.findall(r"(\d+) of 32 right", "\n".join(lines)))
    assert before == 0 and after >= 26


def test_the_lora_example_saves_the_update_that_it_trains(tmp_path, capsys, monkeypatch):
    """On a tiny model, which is too small to learn the dates."""
    from tests.convert.peers import load, random_peer

    peer = random_peer("GPT2LMHeadModel", vocab_size=50257, n_layer=1, n_positions=32)
    model = load(peer, tmp_path)
    monkeypatch.setattr(ka, "from_huggingface", lambda name, **options: model)
    _, lines = run("fine_tune_lora", capsys, "--steps", 2, "--output", tmp_path / "dates.keras")
    assert len(re.findall(r"\d+ of 32 right", "\n".join(lines))) == 2
    saved = keras.saving.load_model(tmp_path / "dates.keras").trainable_weights
    assert [x.name for x in saved] == ["lora_kernel_a", "lora_kernel_b"] * 4
    assert all(x.numpy().any() for x in saved)


@pytest.mark.manual
def test_a_classifier_learns_from_a_csv(tmp_path, capsys):
    _, lines = run("classify_text", capsys, "--output", tmp_path)
    assert [line.split("\t")[0] for line in lines[-3:]] == ["delivery", "account", "billing"]


def test_a_classifier_is_served_and_reloads_without_the_hub(tmp_path, capsys, monkeypatch):
    from tests.convert.peers import random_peer
    from tests.text.peers import write_wordpiece

    random_peer("BertModel", num_hidden_layers=1).save_pretrained(tiny := tmp_path / "tiny")
    flags = "--checkpoint", write_wordpiece(tiny), "--max-length", 16, "--epochs", 1
    _, lines = run("classify_text", capsys, *flags, "--output", tmp_path)
    labels, scores, queries = zip(*(line.split("\t") for line in lines[-3:]), strict=True)
    inputs = ka.text.Tokenizer.from_huggingface(tiny)(queries)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # Importing it now fails.
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.class_names == ["account", "billing", "delivery"]
    reloaded = keras.ops.softmax(model(inputs)).numpy()
    assert labels == tuple(model.class_names[x] for x in reloaded.argmax(axis=1))
    assert reloaded.max(axis=1) == pytest.approx([*map(float, scores)], abs=6e-4)


@pytest.mark.parametrize("is_tiny", [True, pytest.param(False, marks=pytest.mark.manual)])
def test_two_turns_of_a_chat_are_those_of_transformers(is_tiny, tmp_path, capsys, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, history = "HuggingFaceTB/SmolLM2-135M-Instruct", []
    tokenizer = AutoTokenizer.from_pretrained(name)
    if is_tiny:
        from tests.convert.peers import random_peer

        sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1}
        random_peer("LlamaForCausalLM", **sizes).save_pretrained(name := tmp_path)
        tokenizer.save_pretrained(name)
    questions = ["My cat is called Zoë. Say hello to her.", "What is my cat called?"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(questions)))
    printed = "\n".join(run("chat", capsys, "--checkpoint", name, "--max-new-tokens", 12)[1])
    turns = re.findall(r"(\d+) tokens, (\d+) of them cached\)\nModel: (.*?)\nYou:", printed, re.S)
    assert int(turns[1][1]) > int(turns[0][0])

    peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for question, (_, _, answer) in zip(questions, turns, strict=True):
        history.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(
            history, add_generation_prompt=True, return_tensors="pt"
        )
        new = peer.generate(**inputs, max_new_tokens=12, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert answer == tokenizer.decode(new, skip_special_tokens=True)
        history.append({"role": "assistant", "content": answer})
