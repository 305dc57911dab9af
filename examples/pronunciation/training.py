"""The training recipe."""

import sys
from pathlib import Path

import keras
import tensorflow as tf

import keras_attention as ka

from .batches import Batches

LABEL_SMOOTHING = 0.1
WARM_UP_SHARE = 0.05


def train(
    model: keras.Model,
    batches: Batches,
    *,
    epochs: int,
    learning_rate: float,
    weight_decay: float,
    jit_compile: bool,
    checkpoint: Path | None = None,
) -> None:
    """Fit a built model, with a warm-up and then a cosine decay to zero.

    It saves its state in the folder `checkpoint` after each epoch, and goes on from what is there.
    """
    step_count = epochs * len(batches)
    warm_up_count = int(WARM_UP_SHARE * step_count)
    schedule = keras.optimizers.schedules.CosineDecay(
        learning_rate / 100,
        step_count - warm_up_count,
        warmup_target=learning_rate,
        warmup_steps=warm_up_count,
    )
    # Muon is stable at learning rates where Adam is not, and so needs far fewer steps.
    optimizer = keras.optimizers.Muon(schedule, weight_decay=weight_decay, momentum=0.9)
    optimizer.exclude_from_weight_decay(var_list=ka.unregularized_weights(model))
    model.compile(  # The model keeps padding out of any loss and metric.
        optimizer,
        ka.losses.TokenCrossentropy(LABEL_SMOOTHING),
        metrics=[keras.metrics.SparseCategoricalAccuracy(name="phoneme_accuracy")],
        jit_compile=jit_compile,
    )
    verbose = 1 if sys.stdout.isatty() else 2  # A bar on a terminal, a line per epoch in a log.
    backup = checkpoint and keras.callbacks.BackupAndRestore(
        str(checkpoint), double_checkpoint=True, delete_checkpoint=False
    )
    model.fit(
        _as_dataset(batches),
        epochs=epochs,
        callbacks=[backup] if backup else None,
        shuffle=False,
        verbose=verbose,
    )


def _as_dataset(batches: Batches) -> tf.data.Dataset:
    spec = tf.TensorSpec([None, None], tf.int32)
    signature = {"encoder_tokens": spec, "decoder_tokens": spec}, spec
    dataset = tf.data.Dataset.from_generator(batches.__iter__, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(batches))).prefetch(2)
