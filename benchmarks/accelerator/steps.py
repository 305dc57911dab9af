"""A forward and backward pass on any backend, and timing that waits for the device."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_attention.core.recording import listing_paths

BACKEND = keras.backend.backend()
_COMPILER = ThreadPoolExecutor(8)  # Compiling would otherwise take most of the time.
_compilations: list[Future] = []


class Sizes(NamedTuple):
    batch_size: int
    length: int
    head_count: int
    head_size: int
    layer_count: int
    dtype: str
    seconds: float  # for timing each contender


class Step(NamedTuple):
    run: Callable[[], list[Any]]  # The output, then the gradients of the inputs and the weights.
    path: str  # that our attention took; empty for a peer


def device_name() -> str:
    if BACKEND == "jax":
        import jax

        return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
    if BACKEND == "torch":
        import torch

        name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        return f"{name}, torch {torch.__version__}"
    import tensorflow as tf

    device = tf.config.get_visible_devices()[-1]
    name = tf.config.experimental.get_device_details(device).get("device_name", device.device_type)
    return f"{name}, TensorFlow {tf.__version__}"


def step_of(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    upstream: Any,
    data: Sequence[Any] = (),
    weights: Sequence[keras.Variable] = (),
) -> Step:
    """For `function(*inputs, *data)`. As arguments, masks cannot be folded into the program."""
    make = {"tensorflow": _on_tensorflow, "jax": _on_jax, "torch": _on_torch}[BACKEND]
    with listing_paths() as paths:
        run = make(function, list(inputs), upstream, [*map(ops.convert_to_tensor, data)], weights)
    return Step(run, paths[0][1][0] if paths else "")


def _on_tensorflow(function: Any, inputs: Any, upstream: Any, data: Any, weights: Any) -> Any:
    import tensorflow as tf

    @tf.function(jit_compile=True, autograph=False)
    def step(inputs: Any, upstream: Any, data: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(*inputs, *data)
        found = tape.gradient(output, [*inputs, *(x.value for x in weights)], upstream)
        return [output, *map(tf.convert_to_tensor, found)]

    traced = step.get_concrete_function(inputs, upstream, data)

    def run() -> list[Any]:
        results = traced(inputs, upstream, data)
        tf.test.experimental.sync_devices()
        return results

    return run


def _on_jax(function: Any, inputs: Any, upstream: Any, data: Any, weights: Any) -> Any:
    import jax

    def step(inputs: Any, values: Any, upstream: Any, data: Any) -> list[Any]:
        def stateless(inputs: Any, values: Any) -> Any:
            with keras.StatelessScope(list(zip(weights, values, strict=True))):
                return function(*inputs, *data)

        output, pull_back = jax.vjp(stateless, inputs, values)
        return [output, *keras.tree.flatten(pull_back(upstream))]

    arguments = inputs, [x.value for x in weights], upstream, data
    compiling = _COMPILER.submit(jax.jit(step).lower(*arguments).compile)
    _compilations.append(compiling)
    return lambda: jax.block_until_ready(compiling.result()(*arguments))


def _on_torch(function: Any, inputs: Any, upstream: Any, data: Any, weights: Any) -> Any:
    import torch

    inputs = [x.detach().requires_grad_() for x in inputs]

    def run() -> list[Any]:
        output = function(*inputs, *data)
        found = torch.autograd.grad(output, [*inputs, *(x.value for x in weights)], upstream)
        if output.is_cuda:
            torch.cuda.synchronize()
        return [output.detach(), *found]

    first = [run()]  # It shows the path. As the first result, it has the first dropout mask.
    return lambda: first.pop() if first else run()


def normal(seed: int, shape: tuple[int, ...], dtype: str) -> Any:
    values = np.random.default_rng(seed).standard_normal(shape, "float32")
    return ops.cast(ops.convert_to_tensor(values), dtype)


def milliseconds(runs: dict[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """The median of each run, over turns that they all take. "ours" must not fail."""
    wait(_compilations)  # They try kernels out on the device.
    times: dict[str, list[float]] = {}
    for name, run in runs.items():
        try:
            run()
            times[name] = []
        except Exception as error:  # Each backend has its own for running out of memory.
            if name == "ours":
                raise
            print(f"{name} failed: {str(error).strip()[:200]!r}")
    until = time.perf_counter() + seconds * len(times)
    while len(times["ours"]) < 3 or time.perf_counter() < until:
        for name, found in times.items():
            start = time.perf_counter()
            runs[name]()
            found.append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(found) for name, found in times.items()}


def compared(times: dict[str, float], *peers: str) -> list[str]:
    """Table cells: our time, then each peer's, with how many times ours it is."""
    ours = times["ours"]
    others = (f"{times[x]:.2f} ({times[x] / ours:.2f}×)" if x in times else "" for x in peers)
    return [f"{ours:.2f}", *others]
