"""What `recompute=True` saves and costs in a training step of a 12-layer encoder, on TensorFlow.

    python -m benchmarks.recompute

The memory is the most that TensorFlow's allocator holds during a step, less what it held before:
the activations, their gradients and the weights' gradients. On a CPU it needs oneDNN, which is on
by default on x86.
"""

import tensorflow as tf

import keras_attention as ka
from benchmarks.attention import OURS, header, row
from benchmarks.attention_cases import Case, Contender
from benchmarks.attention_steps import seconds, step_for

BATCH, LENGTH, SIZE = 1, 2048, 256
DEVICE = "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"


def measure(mode: str, recompute: bool) -> tuple[int, float]:
    """The bytes and the seconds of a step."""
    encoder = ka.TransformerEncoder(
        SIZE, 4, 12, feed_forward_size=4 * SIZE, dropout=0.1, recompute=recompute
    )
    encoder.build()
    case = Case([(BATCH, LENGTH, SIZE)], lambda: Contender(encoder, encoder.trainable_weights))
    step = step_for(case, mode)
    step.train()  # Traces and compiles.
    tf.config.experimental.reset_memory_stats(DEVICE)
    before = tf.config.experimental.get_memory_info(DEVICE)["current"]
    elapsed = seconds(step.train)
    return tf.config.experimental.get_memory_info(DEVICE)["peak"] - before, elapsed


def main() -> None:
    header("Mode", "MB", "MB, recomputed", "Share", "Time, recomputed / not")
    for mode in OURS:
        (kept, plain_time), (left, time) = measure(mode, False), measure(mode, True)
        memory = (f"{size / 1e6:,.0f}" for size in (kept, left))
        row([mode, *memory, f"{left / kept:.0%}", f"{time / plain_time:.2f}"])


if __name__ == "__main__":
    main()
