"""Check every path on this machine's accelerator, then time attention, training and decoding.

    KERAS_BACKEND=jax python -m benchmarks.accelerator     # or tensorflow, or torch

It prints Markdown tables, and fails if a path is wrong. A peer that runs out of memory is reported
and left out; on a small card, lower `--batch-size`. `--toy` runs a sample of it on a CPU.
"""

import argparse
import contextlib
import sys
import time

import keras

import keras_attention as ka
from benchmarks.accelerator import attention, checks, models, steps

PARTS = ("checks", "attention", "training", "decoding")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, with a GPU's paths")
    flags = parser.parse_args()
    sizes = steps.Sizes(flags.batch_size, 4096, 16, 64, 12, flags.dtype, seconds=0.5)
    if flags.toy:
        sizes = steps.Sizes(2, 256, 1, 16, 1, flags.dtype, seconds=0)

    start, wrong = time.perf_counter(), []
    print(f"{steps.device_name()}; {keras.backend.backend()}; Keras {keras.__version__}; {sizes}")
    with ka.tuned_for("gpu") if flags.toy else contextlib.nullcontext():
        if "checks" in flags.only:
            wrong = checks.run(flags.dtype, checks.SAMPLE if flags.toy else checks.CHECKS)
        if "attention" in flags.only:
            attention.run(sizes)
        if "training" in flags.only:
            models.time_training(sizes)
        if "decoding" in flags.only:
            models.time_decoding(sizes)
    print(f"\nDone in {time.perf_counter() - start:.0f} s.")
    if wrong:
        sys.exit(f"Unlike the dense path: {'; '.join(wrong)}.")


if __name__ == "__main__":
    main()
