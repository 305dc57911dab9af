"""Published tokenizers give exactly the ids, offsets and texts of transformers."""

import pytest

from tests.text.peers import assert_like_transformers
from tests.text.strings import seeded_strings

pytestmark = pytest.mark.download

STRINGS = seeded_strings(10_000)


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",  # vocab.txt alone
        pytest.param("dslim/bert-base-NER", marks=pytest.mark.manual),  # cased
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.manual),
        "google-t5/t5-small",
        "FacebookAI/roberta-base",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("openai-community/gpt2", marks=pytest.mark.manual),
        pytest.param("openai/whisper-tiny", marks=pytest.mark.manual),
        pytest.param("cross-encoder/nli-deberta-v3-xsmall", marks=pytest.mark.manual),
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.manual),
    ],
)
def test_ten_thousand_strings(name):
    assert_like_transformers(name, STRINGS)


@pytest.mark.parametrize("name", ["dslim/bert-base-NER", "google/flan-t5-small"])
def test_truncated_pairs(name):
    assert_like_transformers(name, STRINGS[:1000], STRINGS[1000:2000], max_length=24)


def test_whispers_own_tokens():
    texts = [*STRINGS[:200], "<|de|><|0.00|> Guten Tag.<|1.20|>"]
    assert_like_transformers("openai/whisper-tiny", texts)
