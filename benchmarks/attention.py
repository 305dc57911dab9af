"""Attention's time and memory, forward and backward in float32, beside Keras's and torch's.

    pip install torch matplotlib
    python -m benchmarks.attention [--only memory lengths time crossover relative]

It prints Markdown tables, and draws docs/performance.png. Times are medians of turns taken in one
process, whose outputs must agree. Memory is measured in a fresh process for each figure, and
needs Linux.
"""

import argparse
from pathlib import Path

from benchmarks.attention_cases import case_named
from benchmarks.attention_steps import (
    MODES,
    check_agreement,
    in_fresh_process,
    step_for,
    take_turns,
)
from benchmarks.tables import header, row, two_digits

TIMED = {
    "causal:4096": "`attend`, causal, 4,096 tokens",
    "window:4096": "The same, window of 256",
    "documents:4096": "The same, 16 packed documents",
    "neighbourhood:64x3": "`attend`, 7×7 neighbourhood on a 64×64 grid",
    "encoder:4x512x512": "Encoder layer, 4×512×512",
    "encoder:16x128x256": "Encoder layer, 16×128×256",
    "encoder:64x32x128": "Encoder layer, 64×32×128",
    "additive:8x512x256": "Concat score, 8×512×512×256",
}
WEIGHED = {
    "layer:8192": "Causal `MultiHeadAttention` with dropout, 8,192 tokens",
    "drop_in:8192": "The same from `ka.drop_in`",
    "additive:8x512x256": "Concat score, 8×512×512×256",
}
OURS, KERAS = MODES[:2], MODES[2:4]
LENGTHS = (2048, 4096, 8192, 32768)
KERAS_LIMIT = 8192  # Keras's layer would need over 100 GB at the next length.
PLOT = Path(__file__).parents[1] / "docs" / "performance.png"

Measured = dict[tuple[str, str], dict[str, float]]


def compared(title: str, figures: dict[str, float], modes: tuple[str, ...], unit: float) -> None:
    """A row of figures, then how many times smaller ours are than Keras's better one."""
    peer = min(figures[mode] for mode in KERAS if mode in figures)
    ratios = " / ".join(two_digits(peer / figures[mode]) for mode in OURS if mode in figures)
    row([title, *(two_digits(figures[m] / unit) if m in figures else "" for m in modes), ratios])


def time_table(rounds: int) -> None:
    header("Milliseconds", *MODES, "Keras's better / ours")
    for name, title in TIMED.items():
        case = case_named(name)
        steps = {mode: step for mode in MODES if (step := step_for(case, mode))}
        check_agreement(name, steps)
        compared(title, take_turns(steps, rounds), MODES, 1e-3)


def measure(known: Measured, name: str, mode: str) -> dict[str, float]:
    if (name, mode) not in known:
        known[name, mode] = in_fresh_process(name, mode)
    return known[name, mode]


def memory_table(known: Measured) -> None:
    header("MB added to the process", *OURS, *KERAS, "Keras's better / ours")
    for name, title in WEIGHED.items():
        found = {mode: measure(known, name, mode) for mode in OURS + KERAS}
        compared(title, {mode: x["added"] for mode, x in found.items() if x}, OURS + KERAS, 1e6)


def length_table(known: Measured) -> None:
    import matplotlib.pyplot as plt

    header("Tokens", "Mode", "Step, s", "Tracing and compiling, s", "MB added", "MB in all")
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for mode in OURS + KERAS:
        lengths = [length for length in LENGTHS if mode in OURS or length <= KERAS_LIMIT]
        found = {n: x for n in lengths if (x := measure(known, f"layer:{n}", mode))}
        for length, x in found.items():
            times = map(two_digits, (x["seconds"], x["compile"]))
            row([f"{length:,}", mode, *times, *(two_digits(x[k] / 1e6) for k in ("added", "peak"))])
        style = {"marker": "o", "label": mode, "linestyle": "--" if "XLA" in mode else "-"}
        style["color"] = "C0" if mode in OURS else "C3"
        axes[0].loglog(list(found), [x["seconds"] for x in found.values()], **style)
        axes[1].loglog(list(found), [x["added"] / 1e9 for x in found.values()], **style)
    for plot, label in zip(axes, ("seconds a step", "GB added to the process"), strict=True):
        plot.set_xticks(LENGTHS, [f"{length:,}" for length in LENGTHS])
        plot.set_xticks([], minor=True)
        plot.set(xlabel="tokens", ylabel=label)
    axes[0].legend()
    figure.suptitle("Causal multi-head attention with dropout, forward and backward")
    figure.savefig(PLOT, dpi=100)


def crossover_table(rounds: int) -> None:
    header("Dense time / tiled time", "Mask", *OURS)
    for length in (128, 256, 384, 512, 1024):
        for causal in (0, 1):
            ratios = []
            for mode in OURS:
                cases = {
                    path: case_named(f"{path}:{length}x{causal}") for path in ("dense", "tiled")
                }
                steps = {
                    path: step for path, case in cases.items() if (step := step_for(case, mode))
                }
                times = take_turns(steps, rounds)
                ratios.append(two_digits(times["dense"] / times["tiled"]) if steps else "")
            row([f"{length:,} tokens", "causal" if causal else "none", *ratios])


def relative_table(known: Measured) -> None:
    titles = "No position scheme", "`RelativeVectors(64)`", "DeBERTa's: two terms, 512 buckets"
    header("8,192 tokens", *(f"{x}: {y}" for x in OURS for y in ("MB added", "step, s")))
    for count, title in enumerate(titles):
        found = [measure(known, f"relative:8192x{count}", mode) for mode in OURS]
        row([title, *(two_digits(y) for x in found for y in (x["added"] / 1e6, x["seconds"]))])


def main() -> None:
    known: Measured = {}
    tables = {
        "memory": lambda: memory_table(known),
        "lengths": lambda: length_table(known),
        "relative": lambda: relative_table(known),
        "time": lambda: time_table(arguments.rounds),
        "crossover": lambda: crossover_table(arguments.rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name, table in tables.items():  # Fresh processes go first, while this one is still small.
        if name in arguments.only:
            table()


if __name__ == "__main__":
    main()
