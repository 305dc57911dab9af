"""What oversized requests cost a default export, and how a tokenizer's time grows with its text.

    python -m benchmarks.limits [requests | texts]

It needs Linux, for the peak of the process's memory, and the tokenizers of MiniLM and T5 from the
hub. Llama's kind of tokenizer is trained on the spot. Times are the process's CPU time.
"""

import io
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import tensorflow as tf

import keras_attention as ka
from benchmarks.serving.timing import served
from benchmarks.tables import header, row, two_digits

MINILM, T5 = "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"
SENTENCE = "The ferry leaves the harbour at noon, and it isn't late. "
TEXTS = {
    "English": SENTENCE,
    "Chinese": "渡轮中午离开港口",
    "Combining marks": "\u0301\u0316",
    "One word": "a",
    "Punctuation": "<",
    "Whitespace": " \n",
    "Control characters": "\0\u200b",
    "Added tokens": "</s>[SEP]",
}
SHORT = 30_000  # bytes
MB = 2**20


def repeated(unit: str, size: int) -> list[bytes]:
    """One text of about `size` bytes."""
    return [unit.encode() * (size // len(unit.encode()))]


def seconds(function: Callable[[], Any]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def cost(request: Callable[[], Any]) -> list[str]:
    """The outcome, the seconds, and the most MB above what the process held before."""
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    before, start, outcome = memory("VmRSS"), time.process_time(), "Answered"
    try:
        request()
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        limit = re.search(r"max_(rows|tokens|length)=\d+|512 MB", str(error))
        if limit is None:
            raise
        outcome = f"Refused: {limit[0]}"
    elapsed = time.process_time() - start
    return [outcome, f"{elapsed:.2f}", f"{(memory('VmHWM') - before) / MB:,.0f}"]


def rows(count: int, length: int, width: int | None = None) -> dict[str, np.ndarray]:
    tokens = np.ones((count, width or length), "int32")
    return {"tokens": tokens, "lengths": np.full(count, length, "int32")}


def requests(tokenizer: ka.text.Tokenizer) -> Iterator[tuple[str, Callable[[], Any]]]:
    writer = ka.LanguageModel(32_128, 16, 2, 1)
    embedder = ka.SentenceEncoder(ka.TokenEncoder(tokenizer.vocabulary_size, 16, 2, 1))
    writer.build()
    embedder.build()
    logits = served(writer, "serving_default")
    logits(**rows(1, 1))  # A server's warm-up does this too.
    yield "200,000 rows", partial(logits, **rows(200_000, 2))
    yield "One row of 40,000 tokens", partial(logits, **rows(1, 40_000))
    yield "One token in a row of 16,000, 32,128 logits", partial(logits, **rows(1, 1, 16_000))
    yield "The largest answer: 4,177 tokens", partial(logits, **rows(1, 4_177))
    yield "`max_new_tokens=10**7`, at export", partial(served, writer, "", max_new_tokens=10**7)

    write = served(writer, "generate", tokenizer=tokenizer, max_new_tokens=4)
    write(text=["a"])
    yield "A prompt of 8 MB", partial(write, text=repeated(SENTENCE, 8 * 10**6))
    yield "1,000 prompts of 20 KB", partial(write, text=repeated(SENTENCE, 20_000) * 1000)

    embed = served(embedder, "serving_default", tokenizer=tokenizer)
    embed(text=["a"])
    yield "30 MB to embed", partial(embed, text=repeated(SENTENCE, 30 * 10**6))
    yield "8 MB to embed", partial(embed, text=repeated(SENTENCE, 8 * 10**6))
    yield "8 MB of whitespace to embed", partial(embed, text=repeated(" \n", 8 * 10**6))
    tokenizer = ka.text.Tokenizer.from_huggingface(T5, max_length=512)
    yield "30 MB in Python, 512 tokens kept", partial(tokenizer, repeated(SENTENCE, 30 * 10**6))


def llama_tokenizer() -> ka.text.Tokenizer:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([SENTENCE, "aa aaaa aaaaaaaa"] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        minloglevel=2,
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(model.getvalue())
        settings = json.dumps({"tokenizer_class": "LlamaTokenizer"})
        Path(folder, "tokenizer_config.json").write_text(settings)
        return ka.text.Tokenizer.from_huggingface(folder)


def in_graph(tokenizer: ka.text.Tokenizer, max_length: int | None) -> Callable[..., Any]:
    """As in a server. Called from Python, a fixed cost for each call would hide the growth."""
    tokenizer.max_length = max_length
    spec = tf.TensorSpec([None], tf.string)
    function = tf.function(tokenizer.__call__).get_concrete_function(spec)
    function(tf.constant([unit * 100 for unit in TEXTS.values()]))  # It makes the kernels.
    return function


def growth(tokenize: Callable[..., Any], unit: str) -> float:
    """The time for ten times the text, as a multiple: the median of three turns."""
    short, long = (partial(tokenize, tf.constant(repeated(unit, x))) for x in (SHORT, 10 * SHORT))
    return statistics.median(seconds(long) / seconds(short) for _ in range(3))


def main(parts: list[str]) -> None:
    load = ka.text.Tokenizer.from_huggingface
    t5 = load(T5)
    if "requests" in parts:
        header("Request", "Outcome", "Seconds", "Peak MB")
        for title, request in requests(t5):
            row([title, *cost(request)])
    if "texts" in parts:
        tokenizers = {"WordPiece": load(MINILM), "Unigram": t5, "BPE": llama_tokenizer()}
        functions = {
            name + (f", {most} kept" if most else ""): in_graph(tokenizer, most)
            for name, tokenizer in tokenizers.items()
            for most in (None, 512)
        }
        header("Text", *functions)
        for title, unit in TEXTS.items():
            row([title, *(two_digits(growth(x, unit)) for x in functions.values())])


if __name__ == "__main__":
    main(sys.argv[1:] or ["requests", "texts"])
