"""Training steps for the contenders of a case, and their time and memory.

As a script, this measures one contender's memory in a process of its own, and prints it as JSON.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks.attention_cases import Case, Contender, case_named

MODES = ("ours", "ours, XLA", "keras", "keras, XLA", "torch")


@dataclass
class Step:
    train: Callable[[], Any]  # Forward and backward, to the inputs and the weights.
    infer: Callable[[], np.ndarray]
    compile: Callable[[], Any] = lambda: None


def _on_tensorflow(contender: Contender, arrays: list[np.ndarray], jit_compile: bool) -> Step:
    import tensorflow as tf

    inputs = [tf.constant(x) for x in arrays]

    @tf.function(jit_compile=jit_compile, autograph=False)
    def train(*inputs: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.reduce_sum(tf.square(contender.function(*inputs, training=True)))
        return tape.gradient(loss, [*inputs, *contender.weights])

    infer = tf.function(contender.function, jit_compile=jit_compile, autograph=False)

    def compile_only() -> None:
        train.get_concrete_function(*inputs)
        if jit_compile:
            train.experimental_get_compiler_ir(*inputs)(stage="optimized_hlo")

    return Step(
        lambda: train(*inputs)[0].numpy(),
        lambda: infer(*inputs, training=False).numpy(),
        compile_only,
    )


def _on_jax(contender: Contender, arrays: list[np.ndarray]) -> Step:
    import jax

    inputs, values = jax.device_put(arrays), [weight.value for weight in contender.weights]

    def loss(inputs: Any, values: Any) -> Any:
        with keras.StatelessScope(list(zip(contender.weights, values, strict=True))):
            return (contender.function(*inputs, training=True) ** 2).sum()

    train = jax.jit(jax.grad(loss, argnums=(0, 1)))
    return Step(
        lambda: jax.block_until_ready(train(inputs, values)),
        lambda: np.asarray(contender.function(*inputs, training=False)),
        lambda: train.lower(inputs, values).compile(),
    )


def _on_torch(contender: Contender, arrays: list[np.ndarray], device: str) -> Step:
    import torch

    inputs = [torch.tensor(x, device=device, requires_grad=True) for x in arrays]
    sources = inputs + [getattr(weight, "value", weight) for weight in contender.weights]

    def train() -> float:
        loss = contender.function(*inputs, training=True).square().sum()
        return torch.autograd.grad(loss, sources)[0].flatten()[0].item()

    return Step(train, lambda: contender.function(*inputs, training=False).detach().cpu().numpy())


def step_for(case: Case, mode: str) -> Step | None:
    """None where the running backend has no such mode."""
    library, _, compiled = mode.partition(", ")
    make, backend = getattr(case, library), keras.backend.backend()
    if make is None:
        return None
    if library == "torch":
        return _on_torch(make(), case.inputs(), "cpu")
    if backend == "tensorflow":
        return _on_tensorflow(make(), case.inputs(), bool(compiled))
    if backend == "jax":
        return _on_jax(make(), case.inputs()) if compiled else None
    return None if compiled else _on_torch(make(), case.inputs(), keras.ops.ones(()).device)


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def take_turns(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    """Each step's median seconds. Taking turns puts a slow moment of the machine on all of them."""
    # A short step runs several times a turn, or it would be timed on another's cold caches.
    repeats = {}
    for mode, step in steps.items():
        step.train()
        repeats[mode] = max(1, round(0.15 / seconds(step.train)))
    times: dict[str, list[float]] = {mode: [] for mode in steps}
    for _ in range(rounds):
        for mode, step in steps.items():
            times[mode] += [seconds(step.train) for _ in range(repeats[mode])]
    return {mode: statistics.median(found) for mode, found in times.items()}


def check_agreement(name: str, steps: dict[str, Step]) -> None:
    outputs = {mode: step.infer() for mode, step in steps.items()}
    first = next(iter(outputs.values()))
    for mode, output in outputs.items():
        np.testing.assert_allclose(output, first, atol=1e-4, err_msg=f"{name}: {mode} disagrees")


def in_fresh_process(name: str, mode: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.attention_steps", name, mode]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def peak_bytes() -> int:
    """Linux only. `ru_maxrss` would start at the peak of the process that started this one."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _measure(name: str, mode: str) -> dict[str, float]:
    step = step_for(case_named(name), mode)
    if step is None:
        return {}
    before = peak_bytes()
    compiling = seconds(step.compile)
    first = seconds(step.train)
    warm = first if first > 20 else seconds(step.train)  # Warming up is lost in a long step.
    return {
        "compile": compiling,
        "seconds": warm,
        "added": peak_bytes() - before,
        "peak": peak_bytes(),
    }


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
