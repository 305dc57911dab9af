"""Our tokenizers beside Hugging Face's, each on one thread: `python -m benchmarks.tokenizing`."""

import argparse
import os
import random
import string
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import tensorflow as tf
import transformers

import keras_attention as ka
from benchmarks import tables

CHECKPOINTS = [
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai/whisper-tiny",
]
WORD_BYTES = 100_000


def seconds(*calls: Callable[[], object], round_count: int = 5) -> list[float]:
    """The least of each. They take turns, so that all meet the same noise."""
    best = [float("inf")] * len(calls)
    for _ in range(round_count):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="*", default=CHECKPOINTS)
    names = parser.parse_args().checkpoints
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)

    prose = "\n\n".join(topics.values())  # Python's language reference.
    word = "".join(random.Random(0).choices(string.ascii_lowercase, k=10 * WORD_BYTES))
    works = {
        "Paragraphs": prose.split("\n\n"),
        "One long text": [prose],
        "One word of 100 KB": [word[:WORD_BYTES]],
        "One word of 1 MB": [word],
        "1 MB of one letter": ["a" * len(word)],
    }
    tables.header("Our time over Hugging Face's", *works, "Our time for 1 MB over 100 KB")
    for name in names:
        tokenizer = ka.text.Tokenizer.from_huggingface(name, max_length=2**21)
        ours = tf.function(tokenizer, input_signature=[tf.TensorSpec([None], tf.string)])
        theirs = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
        times = [
            seconds(partial(ours, tf.constant(x)), partial(theirs.encode_batch, x))
            for x in works.values()
        ]
        ratios = [*(own / peer for own, peer in times), times[3][0] / times[2][0]]
        tables.row([name.partition("/")[2], *map(tables.two_digits, ratios)])


if __name__ == "__main__":
    main()
