"""One process of a distributed test: `python -m tests.distribution.worker ENGINE FOLDER JOB...`.

Devices have to be set up before a backend's first operation, which is why this is a process. It
writes each job's result to FOLDER/JOB-INDEX.npz.
"""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np

from examples import distributed
from tests.distribution import runs


class Crash(keras.callbacks.Callback):
    """Kill this process in the middle of the second epoch."""

    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def set_up(engine):
    """A function that gives the engine's scope, and this worker's index."""
    if engine in ("data", "model"):
        distributed.on_jax(*((2, 1) if engine == "data" else (4, 2)))
        return runs.UNSCOPED, 0
    import tensorflow as tf

    with distributed.on_tensorflow(2 if engine == "mirrored" else None)[0]:
        strategy = tf.distribute.get_strategy()
    assert strategy.num_replicas_in_sync == 2
    return strategy.scope, 0 if engine == "mirrored" else strategy.cluster_resolver.task_id


def run(job, scope, index, folder):
    if job == "drop":
        return runs.drop(scope)
    if job == "fused":
        return runs.fused()
    if job in ("crash", "resume"):
        with distributed.backup(folder / "backup", is_chief=index == 0) as backup:
            crash = [Crash()] * (job == "crash" and index == 1)
            return runs.train("language", scope, [backup, *crash])[1]
    model, found = runs.train(job, scope, validate=job == "language")
    if keras.backend.backend() == "jax":
        for weight in model.weights:
            found[f"shard {weight.path}"] = np.divide(
                weight.shape, weight.value.addressable_shards[0].data.shape
            )
    if job == "language":
        found["generated"] = model.generate(runs.padded(0)[:2], max_new_tokens=3).tokens
        model.save(folder / f"model-{index}.keras")
    return found


if __name__ == "__main__":
    engine, folder, *jobs = sys.argv[1:]
    scope, index = set_up(engine)
    for job in jobs:
        np.savez(Path(folder) / f"{job}-{index}.npz", **run(job, scope, index, Path(folder)))
