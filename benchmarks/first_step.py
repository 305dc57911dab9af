"""How long a model waits for its first training step under XLA, on the GPU's paths and the CPU's.

    python -m benchmarks.first_step

It needs no GPU: `tuned_for` chooses the paths, and the default device compiles and runs them. Each
figure comes from a fresh process, and covers tracing, compiling and one step. The command fails if
the GPU's paths take more than `MOST` times as long as the CPU's.
"""

import argparse
import subprocess
import sys
import time
from typing import Any

from benchmarks.tables import header, row, two_digits

CASES = ("window over padding", "documents", "mask tensor")
LENGTH, SIZE, HEAD_COUNT, LAYER_COUNT = 2048, 64, 2, 2
MOST = 3.0


def model_and_batch(case: str) -> tuple[Any, list[Any]]:
    """In each case a query's reach depends on the data, so that strips have several plans."""
    import keras
    import numpy as np

    import keras_attention as ka

    slots, pattern = np.arange(LENGTH, dtype="int32")[None], ka.masks.Causal()
    if case == "window over padding":
        name, value, pattern = "mask", slots < LENGTH - 100, ka.masks.Window(255, 0)
    elif case == "documents":
        name, value = "document_ids", slots // 200
    else:
        name, value = "attention_mask", slots[:, :, None] - slots[:, None] < 200
    encoder = ka.TransformerEncoder(
        SIZE, HEAD_COUNT, LAYER_COUNT, attention=ka.MultiHeadAttention(pattern=pattern)
    )
    x, given = keras.Input((LENGTH, SIZE)), keras.Input(value.shape[1:], dtype=value.dtype.name)
    model = keras.Model([x, given], encoder(x, **{name: given}))
    model.compile("sgd", "mse", jit_compile=True)
    return model, [np.random.default_rng(0).normal(size=(1, LENGTH, SIZE)).astype("float32"), value]


def first_step(case: str, device: str, clock: str) -> float:
    import keras_attention as ka

    model, inputs = model_and_batch(case)
    now = time.process_time if clock == "cpu" else time.perf_counter
    start = now()
    with ka.tuned_for(device):
        model.fit(inputs, inputs[0], verbose=0)
    return now() - start


def in_a_fresh_process(case: str, device: str, clock: str) -> float:
    command = [sys.executable, "-m", __spec__.name, "--clock", clock, "--one", case, device]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=600)
    return float(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--clock", choices=("wall", "cpu"), default="wall", help="cpu suits a busy machine"
    )
    parser.add_argument("--one", nargs=2, metavar=("CASE", "DEVICE"), help="print one figure")
    options = parser.parse_args()
    if options.one:
        print(first_step(*options.one, options.clock))
        return

    header("Seconds to the first step", "CPU's paths", "GPU's paths", "Ratio")
    ratios = []
    for case in CASES:
        cpu, gpu = (in_a_fresh_process(case, device, options.clock) for device in ("cpu", "gpu"))
        ratios.append(gpu / cpu)
        row([case.capitalize(), *map(two_digits, (cpu, gpu, gpu / cpu))])
    if max(ratios) > MOST:
        sys.exit(f"The GPU's paths take more than {MOST:g} times as long as the CPU's.")


if __name__ == "__main__":
    main()
