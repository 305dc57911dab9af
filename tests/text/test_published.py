"""Published tokenizers give exactly the ids of transformers."""

import pytest

import keras_attention as ka
from tests.text.peers import assert_like_transformers
from tests.text.strings import seeded_strings

pytestmark = pytest.mark.download

STRINGS = seeded_strings(10_000)


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",  # vocab.txt alone
        "dslim/bert-base-NER",  # cased
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.manual),
        "google-t5/t5-small",
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.manual),
    ],
)
def test_ten_thousand_strings(name):
    assert_like_transformers(name, STRINGS)


@pytest.mark.parametrize("name", ["dslim/bert-base-NER", "google/flan-t5-small"])
def test_truncated_pairs(name):
    assert_like_transformers(name, STRINGS[:1000], STRINGS[1000:2000], max_length=24)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_byte_level_bpe_is_refused_with_what_to_do(name):
    with pytest.raises(ValueError, match=f"{name} is a byte-level BPE.*`transformers` package"):
        ka.text.Tokenizer.from_huggingface(name)
