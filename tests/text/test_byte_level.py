"""Byte-level BPE with each family's pattern, against transformers."""

import pytest

import keras_attention as ka
from tests.text.peers import assert_like_transformers, write_byte_level
from tests.text.strings import seeded_strings

pytestmark = pytest.mark.slow

SPACED = [
    "a" + " " * n + end for n in range(1, 7) for end in ("", "b", "\n", "\n b", "1", "[MASK]")
]
EDGES = [*SPACED, "I'M he'LL 'tis'd", "12345678 1,299.50", "!?\r\n\r\n x", "ab" * 5000, " " * 3000]


@pytest.mark.parametrize("count", [700, pytest.param(10_000, marks=pytest.mark.manual)])
@pytest.mark.parametrize("family", ["llama3", "qwen", "modernbert"])
def test_ids_offsets_and_texts(family, count, tmp_path):
    folder, texts = write_byte_level(tmp_path, family), [*seeded_strings(count), *EDGES]
    assert_like_transformers(folder, texts)
    assert_like_transformers(folder, texts[-99:], texts[:99], max_length=21, decode=False)


def test_an_unknown_pattern_is_refused_by_name(tmp_path):
    path = write_byte_level(tmp_path, "llama3") / "tokenizer.json"
    path.write_text(path.read_text("utf-8").replace("{1,3}", "(?<=a)"), "utf-8")
    with pytest.raises(ValueError, match=r"\(\?<=a\)"):
        ka.text.Tokenizer.from_huggingface(tmp_path)
