"""Train one language model on several devices or several machines, and survive a crash.

The model learns to continue a count. The backend and the environment choose the engine:
TensorFlow mirrors the model on this machine's devices, or on the workers that TF_CONFIG lists;
JAX splits the batch, and with --model-ways the heads and feed-forward units too.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_attention as ka

TOKEN_COUNT, LONGEST = 32, 12
BATCH_SIZE = 32  # Of the global batch, which the replicas divide among themselves.


def make_data(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Counts in steps of one to three, of different lengths. Every worker makes the same ones."""
    random = np.random.default_rng(0)
    start, step, length = (random.integers(1, n, (row_count, 1)) for n in (TOKEN_COUNT, 4, LONGEST))
    places = np.arange(LONGEST)
    text = ((start + step * places) % (TOKEN_COUNT - 1) + 1) * (places <= length)
    return text[:, :-1], text[:, 1:]


def on_tensorflow(cpu_count: int | None) -> tuple[AbstractContextManager[Any], int, bool]:
    """The scope to build in, the number of replicas, and whether this process is the chief."""
    import tensorflow as tf

    devices = None
    if cpu_count:
        parts = [tf.config.LogicalDeviceConfiguration()] * cpu_count
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
        devices = [f"CPU:{index}" for index in range(cpu_count)]
    if "TF_CONFIG" in os.environ:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        strategy = tf.distribute.MirroredStrategy(devices)
    return strategy.scope(), strategy.num_replicas_in_sync, strategy.extended.should_checkpoint


def on_jax(cpu_count: int | None, model_ways: int) -> tuple[AbstractContextManager[Any], int, bool]:
    import jax

    if cpu_count:
        jax.config.update("jax_num_cpu_devices", cpu_count)
    devices = keras.distribution.list_devices("cpu" if cpu_count else None)
    replica_count = len(devices) // model_ways
    if model_ways == 1:
        distribution = keras.distribution.DataParallel(devices=devices)
    else:
        shape = replica_count, model_ways
        mesh = keras.distribution.DeviceMesh(shape, ["batch", "model"], devices)
        distribution = keras.distribution.ModelParallel(layout_map=ka.layout_map(mesh))
    keras.distribution.set_distribution(distribution)  # `fit` reads it too, to split the batches.
    return distribution.scope(), replica_count, True


@contextmanager
def backup(directory: Path, is_chief: bool) -> Iterator[keras.callbacks.Callback]:
    """`BackupAndRestore` for workers that can all read `directory`.

    Keras's callback knows nothing of workers. In one folder they would write over each other, and
    in a folder each they could resume at different epochs. So all start from the chief's backup,
    and the others write theirs where it is thrown away.
    """
    with tempfile.TemporaryDirectory() as scratch:
        own = directory if is_chief else Path(scratch) / "backup"
        if not is_chief and directory.exists():
            shutil.copytree(directory, own)
        yield keras.callbacks.BackupAndRestore(str(own), double_checkpoint=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpus", type=int, help="split the CPU into this many devices")
    parser.add_argument("--model-ways", type=int, default=1, help="devices per copy of the model")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--output", type=Path, default=Path("output/distributed"))
    options = parser.parse_args(argv)
    if options.cpus and "TF_CONFIG" in os.environ:
        parser.error("--cpus is for one process, but TF_CONFIG lists workers.")

    if keras.backend.backend() == "jax":
        scope, replica_count, is_chief = on_jax(options.cpus, options.model_ways)
    elif keras.backend.backend() == "tensorflow" and options.model_ways == 1:
        scope, replica_count, is_chief = on_tensorflow(options.cpus)
    else:
        parser.error("Set KERAS_BACKEND=jax, or tensorflow if you do not need --model-ways.")
    print(f"Replicas {replica_count}")

    with scope:
        model = ka.LanguageModel(TOKEN_COUNT, 32, 4, 1, feed_forward_size=64, dropout=0.05, seed=0)
        model.compile(keras.optimizers.Adam(1e-2))
    tokens, labels = make_data(32 * BATCH_SIZE)
    with backup(options.output / "backup", is_chief) as callback:
        # No shuffling here: each worker takes its rows from what must be the same global batch.
        settings = {"epochs": options.epochs, "shuffle": False, "verbose": 2}
        model.fit(tokens, labels, BATCH_SIZE, callbacks=[callback], **settings)
    scores = model.evaluate(tokens, labels, BATCH_SIZE, verbose=0, return_dict=True)
    print(f"Token accuracy {scores['token_accuracy']:.1%}")

    # Saving sums the metrics over the workers, so every one of them has to do it.
    with tempfile.TemporaryDirectory() as scratch:
        model.save((options.output if is_chief else Path(scratch)) / "model.keras")


if __name__ == "__main__":
    main()
