"""Beams, rules, stop sequences and decoder prompts against transformers, in Python and served."""

import sys

import pytest

import keras_attention as ka
from keras_attention.decoding import Beam, MinLength, NoRepeatNgram, Suppress
from tests.convert.peers import torch, transformers
from tests.decoding.toy import rows
from tests.serving.client import batched, serve

pytestmark = [pytest.mark.download, pytest.mark.skipif(sys.platform != "linux", reason="serves")]

SUBJECTS = ["The house", "My old teacher", "A storm", "Nobody in the village", "The bank"]
ENDINGS = ["is small.", "arrived late on Monday", "said no, and left.", "has"]
TEXTS = [f"{subject} {ending}" for subject in SUBJECTS for ending in ENDINGS]
NEW, PENALTIES = 12, (0.0, 1.0, 2.0)


class EndsIn(transformers.StoppingCriteria):
    def __init__(self, sequence, start):
        self.sequence, self.start = sequence, start

    def __call__(self, tokens, scores, **_):
        new = tokens[:, self.start :].tolist()
        return torch.tensor([row[-len(self.sequence) :] == self.sequence for row in new])


@pytest.mark.manual
@pytest.mark.parametrize("name", ["google-t5/t5-small", "distilbert/distilgpt2"])
def test_the_tokens_are_those_of_transformers(name, tmp_path):
    model, tokenizer = ka.from_huggingface(name), transformers.AutoTokenizer.from_pretrained(name)
    kind = "CausalLM" if model.continues_prompt else "Seq2SeqLM"
    peer = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
    task = "" if model.continues_prompt else "translate English to German: "
    prompts = tokenizer([task + text for text in TEXTS])["input_ids"]
    # GPT-2 seldom ends a text, so a full stop stands for its end.
    stop = tokenizer.encode(".")[0] if model.continues_prompt else model.end_token

    def theirs(prompts, begun=(), sequence=None, **options):
        width = max(map(len, prompts))
        tokens = torch.tensor([[0] * (width - len(row)) + row for row in prompts])
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts])
        start = width if model.continues_prompt else 1 + len(begun)
        if begun:
            options["decoder_input_ids"] = torch.tensor([[0, *begun]] * len(prompts))
        if sequence:
            options["stopping_criteria"] = [EndsIn(sequence, start)]
        options |= {
            "max_new_tokens": NEW,
            "num_beams": 4,
            "eos_token_id": stop,
            "pad_token_id": stop,
        }
        found = peer.generate(tokens, attention_mask=mask, early_stopping=False, **options)

        def until_its_end(row):
            for count in range(1, len(row) + 1):
                if row[count - 1] == stop or (
                    sequence and row[:count][-len(sequence) :] == sequence
                ):
                    return row[:count]
            return row

        return [until_its_end(row) for row in found[:, start:].tolist()]

    options = {"max_new_tokens": NEW, "stop_tokens": stop}
    plain = {x: theirs(prompts, length_penalty=x) for x in PENALTIES}
    assert plain[0.0] != plain[2.0]
    for penalty, expected in plain.items():
        strategy = Beam(4, penalty, finished="set_aside")
        assert rows(model.generate(prompts, strategy=strategy, **options)) == expected

    # Rows of one length, since transformers would count padding among the n-grams.
    few = [row for row in prompts if len(row) == len(prompts[1])][:3]
    begun = [] if model.continues_prompt else tokenizer.encode("Ja,")[:-1]
    banned = [theirs(few, begun)[0][0]]
    limits = {"min_new_tokens": 9, "no_repeat_ngram_size": 1, "suppress_tokens": banned}
    sequence = theirs(few, begun, **limits)[0][3:5]
    expected = theirs(few, begun, sequence, **limits)
    options |= {
        "strategy": Beam(4, finished="set_aside"),
        "rules": [MinLength(9), NoRepeatNgram(1), Suppress(banned)],
        "stop_sequences": [sequence],
        "decoder_prompt": [begun] if begun else None,
    }
    assert rows(model.generate(few, jit_compile=False, **options)) == expected
    path = ka.export_saved_model(model, tmp_path, warmup_requests={}, **options)
    [answer] = serve({"few": (path, "generate", batched(few))}, tmp_path, thread_count=1)["few"]
    assert [
        x[:n].tolist() for x, n in zip(answer["tokens"], answer["lengths"], strict=True)
    ] == expected
