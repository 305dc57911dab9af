"""Compile steps for an H100 on a machine without one, and count their memory and traffic.

    pip install jax
    pip install --no-deps --target cuda jax-cuda13-pjrt jax-cuda13-plugin \\
        nvidia-cuda-nvcc nvidia-nvvm
    python -m benchmarks.h100 --cuda-path cuda [--only attention limits models]

The first two packages must have JAX's version. XLA's real GPU compiler runs, but nothing is
executed, and cuDNN does not build its kernels. So the figures are no speeds: the bytes that a step
moves only bound its time from below.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.h100.cases import TABLES
from benchmarks.tables import header, row, two_digits


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=TABLES, default=[*TABLES])
    parser.add_argument("--backends", nargs="+", default=["tensorflow", "jax"])
    parser.add_argument("--rows", default="", help="only the rows whose title holds this text")
    parser.add_argument("--cuda-path", help="a folder with JAX's CUDA plugin and the compiler")
    parser.add_argument("--keep", help="a folder for the programs, before and after compiling")
    options = parser.parse_args()
    sys.path += [options.cuda_path] if options.cuda_path else []
    from benchmarks.h100 import compiler

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or scratch)
        folder.mkdir(exist_ok=True)
        for table in options.only:
            header(
                table.capitalize(), "Backend", "cuDNN calls", "Peak MB", "GB moved", "Compile, s"
            )
            for backend in options.backends:
                cases = [
                    x for x in TABLES[table] if options.rows in x.title and backend in x.backends
                ]
                files = [folder / f"{table}_{backend}_{TABLES[table].index(x)}.mlir" for x in cases]
                work = json.dumps([[x, str(file)] for x, file in zip(cases, files, strict=True)])
                command = [sys.executable, "-m", "benchmarks.h100.programs", work]
                subprocess.run(command, check=True, env=os.environ | {"KERAS_BACKEND": backend})
                for case, file in zip(cases, files, strict=True):
                    cost = compiler.cost(file)
                    figures = map(two_digits, (cost.peak / 1e6, cost.moved / 1e9, cost.seconds))
                    row([case.title, backend, cost.cudnn_calls, *figures])


if __name__ == "__main__":
    main()
