"""The examples that start from a published checkpoint, run as a user would."""

import importlib
import re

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
