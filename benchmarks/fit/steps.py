"""Single steps, for which a process must be fresh. As a script, it prints one figure as JSON."""

import json
import subprocess
import sys
import time
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_attention as ka
from benchmarks.attention_steps import peak_bytes
from benchmarks.fit import models
from benchmarks.fit.epochs import take_turns
from benchmarks.fit.workloads import WORKLOADS
from benchmarks.tables import header, row, two_digits

LOSSES = {
    "chunked": ka.losses.TokenCrossentropy,
    "whole": partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True),
}


def in_a_fresh_process(function: Any, *arguments: Any) -> Any:
    command = [sys.executable, "-m", __spec__.name, function.__name__, json.dumps(arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _first_step(library: str, name: str) -> list[float]:
    """From making the model to the end of its first step, and of its fifth.

    Keras traces the first batch's shape, and then again for any length.
    """
    batches, ends, start = WORKLOADS[name].batches().take(5), [], time.perf_counter()
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter() - start)
    )
    models.classifier(library, WORKLOADS[name]).fit(
        batches, callbacks=[note], shuffle=False, verbose=0
    )
    return [ends[0], ends[-1]]


def first_step(rounds: int) -> None:
    header("Seconds to", "Step 1, ours", "Keras", "Ratio", "Step 5, ours", "Keras", "Ratio")
    for name, workload in WORKLOADS.items():
        turns = [
            [in_a_fresh_process(_first_step, library, name) for library in models.ENCODERS]
            for _ in range(rounds)
        ]
        figures = (
            x for ours, peer in np.median(turns, axis=0).T for x in (ours, peer, ours / peer)
        )
        row([workload.title, *map(two_digits, figures)])


def _language_model_step(loss: str, jit_compile: bool) -> Any:
    model = ka.LanguageModel(50_000, 128, 2, 2)
    model.build()
    model.compile("adam", LOSSES[loss](), metrics=["token_accuracy"], jit_compile=jit_compile)
    model.optimizer.build(model.trainable_variables)
    text = np.random.default_rng(0).integers(1, 50_000, (4, 1025), "int32")
    return partial(model.train_on_batch, text[:, :-1], text[:, 1:])


def _added_bytes(loss: str, jit_compile: bool) -> int:
    step, before = _language_model_step(loss, jit_compile), peak_bytes()
    step(), step()
    return peak_bytes() - before


def logits(rounds: int) -> None:
    header("50,000 logits for 4×1,024 tokens", "MB added", "With all logits", "Times as fast")
    for title, jit_compile in ("Without XLA", False), ("With XLA", True):
        added = [in_a_fresh_process(_added_bytes, loss, jit_compile) / 1e6 for loss in LOSSES]
        times = take_turns({x: _language_model_step(x, jit_compile) for x in LOSSES}, rounds)
        row([title, *map(two_digits, (*added, times["whole"] / times["chunked"]))])


def _after_xla(rounds: int) -> float:
    """A step's time if it is traced after one under XLA, over that of one traced before."""
    x = tf.random.normal((1, 2048, 256))

    def new_step(jit_compile: bool, soft_cap: float) -> Any:
        score = ka.scores.Dot(soft_cap=soft_cap)  # Layers with different scores share no trace.
        layer = ka.MultiHeadAttention(4, 64, pattern=ka.masks.Causal(), score=score)
        model = keras.Sequential([layer])
        model.compile("sgd", "mse", jit_compile=jit_compile)
        model.train_on_batch(x, x)
        return partial(model.train_on_batch, x, x)

    before = new_step(False, 50.0)
    new_step(True, 51.0)
    times = take_turns({"before": before, "after": new_step(False, 51.0)}, 3 * rounds)
    return times["after"] / times["before"]


def after_xla(rounds: int) -> None:
    header("A step without XLA", "After one with XLA / before")
    row(["Causal layer, 2,048 tokens", two_digits(in_a_fresh_process(_after_xla, rounds))])


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
