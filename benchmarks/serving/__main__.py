"""Ratios for decoding and serving on TensorFlow, each of two things that take turns in one run.

pip install '.[huggingface]' onnxruntime torch transformers
python -m benchmarks.serving [--only compile sizes chat capacity int8 encoder rows refusals]
"""

import argparse

from benchmarks.serving import compiling, encoders, steps
from benchmarks.tables import header, row

PARTS = {
    "compile": compiling.first_call,
    "sizes": compiling.random_sizes,
    "chat": steps.chat,
    "capacity": steps.spare_capacity,
    "int8": steps.int8,
    "encoder": encoders.beside_onnx_runtime,
    "rows": encoders.many_rows,
    "refusals": encoders.refusals,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    names = parser.parse_args().only
    header("First, over second", "First", "Second", "Ratio")
    for name in names:
        for title, first, second in PARTS[name]():
            row([title, f"{first:,.4g}", f"{second:,.4g}", f"{first / second:.2f}"])


if __name__ == "__main__":
    main()
