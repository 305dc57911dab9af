"""What `recompute=True` saves and costs in a training step of a 12-layer encoder.

    python -m benchmarks.recompute

Each figure comes from a fresh process, and needs Linux. The memory is how far the first step raises
the resident size above what the process held once the step was traced and compiled.
"""

import json
import subprocess
import sys
from pathlib import Path

import keras_attention as ka
from benchmarks.attention import OURS, header, row
from benchmarks.attention_cases import Case, Contender
from benchmarks.attention_steps import peak_bytes, seconds, step_for

BATCH, LENGTH, SIZE = 2, 2048, 256


def _case(recompute: bool) -> Case:
    def ours() -> Contender:
        encoder = ka.TransformerEncoder(
            SIZE, 4, 12, feed_forward_size=4 * SIZE, dropout=0.1, recompute=recompute
        )
        encoder.build()
        return Contender(encoder, encoder.trainable_weights)

    return Case([(BATCH, LENGTH, SIZE)], ours)


def _measure(mode: str, recompute: bool) -> dict[str, float]:
    step = step_for(_case(recompute), mode)
    if step is None:
        return {}
    step.compile()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before = peak_bytes()
    step.train()
    return {"bytes": peak_bytes() - before, "seconds": seconds(step.train)}


def main() -> None:
    header("Mode", "MB", "MB, recomputed", "Share", "Step, s", "Step, recomputed, s")
    for mode in OURS:
        command = [sys.executable, "-m", "benchmarks.recompute", mode]
        plain, recomputed = (
            json.loads(subprocess.run([*command, flag], check=True, stdout=subprocess.PIPE).stdout)
            for flag in ("keep", "recompute")
        )
        if plain:
            memory = (f"{x['bytes'] / 1e6:,.0f}" for x in (plain, recomputed))
            times = (f"{x['seconds']:.1f}" for x in (plain, recomputed))
            row([mode, *memory, f"{recomputed['bytes'] / plain['bytes']:.0%}", *times])


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(_measure(sys.argv[1], sys.argv[2] == "recompute")))
