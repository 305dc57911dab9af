"""Finding out which path each attention layer of a model takes, and why."""

from typing import Any

import keras

from keras_attention import backend
from keras_attention.core.recording import listing_paths
from keras_attention.inspection.calls import by_name, prepare
from keras_attention.support.target_device import device_for


def attention_paths(
    model: keras.Layer, inputs: Any, training: bool = False, **kwargs: Any
) -> dict[str, tuple[str, str]]:
    """For each attention layer of `model`: the path that computes it, and why no faster one does.

    It follows `tuned_for`. TensorFlow and JAX only trace the model, so the device may be absent.
    For a GPU or a TPU, TensorFlow traces it under XLA, as `fit` does by default.

    Args:
        model: any Keras model or layer that holds layers of this package. It is not changed.
        inputs: what the model is called with. The choice goes by their shapes and dtypes.
        training: whether to look at a training step, in which dropout acts.
        **kwargs: handed on to the model.

    Returns:
        `{name: (path, reason)}`, named as in `attention_maps`. A path is `"cudnn"`, `"sdpa"`,
        `"flex"`, `"strips"`, `"tiled"`, `"dense"` or, for lengths that are unknown when tracing,
        `"dense_or_tiled"`. The reason is for people, and may change.

    Example:
        >>> model = ka.LanguageModel(20, model_size=8, head_count=2, layer_count=1)
        >>> with ka.tuned_for("cpu"):
        ...     ka.attention_paths(model, np.array([[3, 4, 5]]))
        {'decoder/block_0/attention': ('dense', '...tiled: short enough for all scores at once')}
    """
    prepare(model, inputs, (), kwargs)

    def call() -> None:
        with keras.StatelessScope():  # Seeds and statistics stay as they are.
            model(inputs, training=training, **kwargs)

    with listing_paths() as paths:
        backend.trace(call, training, device_for(None) in ("gpu", "tpu"))
    return by_name(model, [(layer, path) for layer, path in paths if layer is not None])
