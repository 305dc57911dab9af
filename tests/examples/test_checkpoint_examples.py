"""The examples that start from a published checkpoint, run as a user would."""

import importlib
import io
import re
import sys

import pytest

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


def test_translations_are_those_of_transformers(tmp_path, capsys):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    example, lines = run("translate", capsys, "--output", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(example.CHECKPOINT)
    prompts = [example.TASK + sentence for sentence in example.SENTENCES]
    tokens = AutoModelForSeq2SeqLM.from_pretrained(example.CHECKPOINT).generate(
        **tokenizer(prompts, padding=True, return_tensors="pt"), num_beams=4, max_new_tokens=64
    )
    expected = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert [line.split(" -> ")[1] for line in lines[-2:]] == expected


def test_lora_teaches_the_date_format(tmp_path, capsys):
    _, lines = run("fine_tune_lora", capsys, "--steps", 50, "--output", tmp_path / "dates.keras")
    before, after = map(int, re.findall(r"(\d+) of 32 right", "\n".join(lines)))
    assert before == 0 and after >= 26


def test_a_classifier_learns_from_a_csv_and_reloads_without_the_hub(tmp_path, capsys, monkeypatch):
    import keras

    import keras_attention as ka

    _, lines = run("classify_text", capsys, "--output", tmp_path)
    labels, scores, queries = zip(*(line.split("\t") for line in lines[-3:]), strict=True)
    assert labels == ("delivery", "account", "billing")

    inputs = ka.text.Tokenizer.from_huggingface("sentence-transformers/all-MiniLM-L6-v2")(queries)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # Importing it now fails.
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.class_names == ["account", "billing", "delivery"]
    reloaded = keras.ops.max(keras.ops.softmax(model(inputs)), axis=1).numpy()
    assert reloaded == pytest.approx([*map(float, scores)], abs=6e-4)


def test_two_turns_of_a_chat_are_those_of_transformers(capsys, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    questions = ["My cat is called Zoë. Say hello to her.", "What is my cat called?"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(questions)))
    printed = "\n".join(run("chat", capsys, "--max-new-tokens", 12)[1])
    turns = re.findall(r"(\d+) tokens, (\d+) of them cached\)\nModel: (.*?)\nYou:", printed, re.S)
    assert int(turns[1][1]) > int(turns[0][0])

    name, history = "HuggingFaceTB/SmolLM2-135M-Instruct", []
    tokenizer = AutoTokenizer.from_pretrained(name)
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
