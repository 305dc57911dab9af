"""Whole epochs of `fit` with default arguments, beside the same model in Keras and in torch.

    pip install torch
    python -m benchmarks.fit [--only epochs first_step packing bfloat16 logits after_xla learning]

It needs the TensorFlow backend, and prints Markdown tables. Epochs take turns in one process. First
steps and memory are measured in a fresh process each, and memory needs Linux.
"""

import argparse

from benchmarks.fit import epochs, learning, steps

TABLES = {
    "epochs": epochs.padded,
    "first_step": steps.first_step,
    "packing": epochs.packed,
    "bfloat16": epochs.in_bfloat16,
    "logits": steps.logits,
    "after_xla": steps.after_xla,
    "learning": learning.table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=TABLES, default=[*TABLES])
    parser.add_argument("--rounds", type=int, default=3, help="how often each figure is taken")
    options = parser.parse_args()
    for name in options.only:
        TABLES[name](options.rounds)


if __name__ == "__main__":
    main()
