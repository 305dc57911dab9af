"""The time of an epoch, after one in which each model is traced."""

import statistics
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_attention as ka
from benchmarks.attention_steps import seconds
from benchmarks.fit import models
from benchmarks.fit.workloads import WORKLOADS, Workload, cached
from benchmarks.tables import header, row, two_digits

CLASS_COUNT = 17


def take_turns(epochs: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    for epoch in epochs.values():
        epoch()
    times = [{name: seconds(epoch) for name, epoch in epochs.items()} for _ in range(rounds)]
    return {name: statistics.median(x[name] for x in times) for name in epochs}


def epoch_of(model: keras.Model, epochs: Iterable[tf.data.Dataset]) -> Callable[[], Any]:
    """Each call takes new batches, since a kernel is faster on a shape that it has met before."""
    remaining = iter(epochs)
    return lambda: model.fit(next(remaining), shuffle=False, verbose=0)


def real_share(batches: Any) -> str:
    tokens = [keras.tree.flatten(x)[-1] for x, _ in batches.as_numpy_iterator()]
    return f"{sum(map(np.count_nonzero, tokens)) / sum(x.size for x in tokens):.0%}"


def torch_epoch(workload: Workload, epochs: Iterable[tf.data.Dataset]) -> Callable[[], Any]:
    step, remaining = models.torch_step(workload), iter(epochs)
    return lambda: [step(*batch) for batch in next(remaining).as_numpy_iterator()]


def padded(rounds: int) -> None:
    header("Milliseconds a step", "Real", "Ours", "Keras", "torch", "Keras / ours", "torch / ours")
    for workload in WORKLOADS.values():
        models.check_agreement(workload)
        batches = [*map(workload.batches, range(rounds + 1))]
        epochs = {x: epoch_of(models.classifier(x, workload), batches) for x in models.ENCODERS}
        ours, *peers = take_turns(
            epochs | {"torch": torch_epoch(workload, batches)}, rounds
        ).values()
        times = (1000 * x / workload.step_count for x in (ours, *peers))
        figures = map(two_digits, (*times, *(x / ours for x in peers)))
        row([workload.title, real_share(batches[0]), *figures])


def in_bfloat16(rounds: int) -> None:
    header(
        "Milliseconds a step", "Ours, float32", "Ours", "Keras", "float32 / ours", "Keras / ours"
    )
    for workload in WORKLOADS.values():
        batches = [*map(workload.batches, range(rounds + 1))]
        epochs = {"float32": epoch_of(models.classifier("ours", workload), batches)}
        keras.config.set_dtype_policy("mixed_bfloat16")
        epochs |= {x: epoch_of(models.classifier(x, workload), batches) for x in models.ENCODERS}
        keras.config.set_dtype_policy("float32")
        wide, ours, peer = (
            1000 * x / workload.step_count for x in take_turns(epochs, rounds).values()
        )
        row(
            [
                f"{workload.title}, bfloat16",
                *map(two_digits, (wide, ours, peer, wide / ours, peer / ours)),
            ]
        )


def packed(rounds: int) -> None:
    """Under XLA, with a label for each token. Both take about as many real tokens in a step."""
    workload = WORKLOADS["sentences"]
    examples = workload.dataset().map(lambda x: ({"tokens": x}, x % CLASS_COUNT))
    shape, token_count = [workload.longest], sum(map(len, workload.rows()))
    rows_in_a_step = round(token_count / workload.step_count / workload.longest)
    batches = {
        "ours": ka.pack(examples, workload.longest).batch(rows_in_a_step),
        "keras": examples.padded_batch(workload.batch_size, ({"tokens": shape}, shape)),
    }
    epochs = {
        k: epoch_of(models.tagger(k, workload, CLASS_COUNT), repeat(cached(x)))
        for k, x in batches.items()
    }
    times = take_turns(epochs, rounds)
    header("Sentences under XLA", "Real", "Real tokens a second", "Times Keras's")
    for name, title in ("ours", "Ours, packed"), ("keras", "Keras, padded to one shape"):
        figures = token_count / times[name], times["keras"] / times[name]
        row([title, real_share(batches[name]), *map(two_digits, figures)])
