"""Greedy decoding of distilgpt2, in float32, against KerasHub, transformers and CTranslate2.

    pip install torch transformers ctranslate2 '.[huggingface]'
    pip install --no-deps --target hub keras==3.15.1 keras-hub==0.32.0 kagglehub kagglesdk \\
        sentencepiece
    python -m benchmarks.decoding --keras-hub-path hub

Every library loads the same checkpoint and must produce the same tokens. They take turns, so that
a slow moment of the machine falls on all of them.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from typing import Any

import huggingface_hub
import numpy as np

from benchmarks.decoding_contenders import CONTENDERS, NEW_TOKEN_COUNT

PROMPT_LENGTH = 32
BATCH_SIZES = (1, 8)

# Our row, the rows whose fastest it is held against, and the least ratio at each batch size.
TARGETS = [
    ("keras_attention, XLA", ["KerasHub, XLA", "KerasHub, no XLA"], (1.3, 1.3)),
    ("keras_attention, export", ["KerasHub, no XLA"], (1.0, 1.0)),
    ("keras_attention, XLA", ["transformers"], (3.0, 2.0)),
    ("keras_attention, XLA", ["CTranslate2, float32"], (1.0, 1.0)),
]

Times = dict[tuple[str, int], list[float]]


def start(name: str, checkpoint: str, first_path: str | None) -> subprocess.Popen[str]:
    path = os.pathsep.join(filter(None, [first_path, os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.decoding_contenders", name, checkpoint],
        env=os.environ | {"PYTHONPATH": path, "KERAS_BACKEND": "tensorflow"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def read(worker: Any) -> Any:
    line = worker.stdout.readline()
    if not line:
        sys.exit(f"The process for {worker.args[-2]} failed; its error is above.")
    return json.loads(line)


def measure(workers: dict[str, Any], round_count: int) -> Times:
    """Time each row at each batch size, after one round that compiles and is not counted."""
    times: Times = {}
    for batch_size in BATCH_SIZES:
        prompts = np.random.default_rng(0).integers(50_000, size=(batch_size, PROMPT_LENGTH))
        expected = None
        for _ in range(round_count + 1):
            for mode, worker in workers.items():
                print(json.dumps([mode, prompts.tolist()]), file=worker.stdin, flush=True)
                seconds, tokens = read(worker)
                expected = expected or tokens
                if tokens != expected or np.shape(tokens) != (batch_size, NEW_TOKEN_COUNT):
                    sys.exit(f"{mode} gave {tokens}, but {next(iter(workers))} gave {expected}.")
                times.setdefault((mode, batch_size), []).append(seconds)
    return {key: seconds[1:] for key, seconds in times.items()}


def report(modes: list[str], times: Times) -> None:
    def header(title: str) -> None:
        print(f"\n| {title} |", *(f"Batch {size} |" for size in BATCH_SIZES))
        print("|---" * (1 + len(BATCH_SIZES)) + "|")

    medians = {key: statistics.median(seconds) for key, seconds in times.items()}
    header("Median ms (range)")
    for mode in modes:
        cells = (1000 * np.array(times[mode, size]) for size in BATCH_SIZES)
        print(f"| {mode} |", *(f"{np.median(x):.0f} ({min(x):.0f}–{max(x):.0f}) |" for x in cells))
    header("Times as fast (target)")
    for mode, peers, targets in TARGETS:
        if {mode, *peers} <= set(modes):
            cells = (
                f"{min(medians[peer, size] for peer in peers) / medians[mode, size]:.2f} ({goal}) |"
                for size, goal in zip(BATCH_SIZES, targets, strict=True)
            )
            print(f"| {mode} against {' or '.join(peers)} |", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--keras-hub-path", help="a folder with KerasHub and the Keras it needs")
    arguments = parser.parse_args()
    checkpoint = huggingface_hub.snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"]
    )
    with contextlib.ExitStack() as stack:
        paths = {"keras_hub": arguments.keras_hub_path}
        started = [
            stack.enter_context(start(name, checkpoint, paths.get(name))) for name in arguments.only
        ]
        workers = {mode: worker for worker in started for mode in read(worker)}
        report(list(workers), measure(workers, arguments.rounds))


if __name__ == "__main__":
    main()
