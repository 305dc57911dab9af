"""Keras's own attention layers as `MultiHeadAttention`."""

from typing import Any

import keras
from keras import ops

from keras_attention.convert.keras_models import SWAPS, swapped_copy
from keras_attention.convert.weights import check_convertible
from keras_attention.core.masks import Causal, Mask, Window
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.support import sublayers
from keras_attention.support.tensors import both

_PARTS = {"query": "query", "key": "key", "value": "value", "output": "attention_output"}
_UNSUPPORTED = (
    "use_gate",
    "bias_regularizer",
    "activity_regularizer",
    "kernel_constraint",
    "bias_constraint",
)


def from_keras(layer: keras.Layer, *, causal: bool = False, example: Any = None) -> keras.Layer:
    """Keras's attention on our core, with a copy of its weights. A LoRA update is added into them.

    A functional or sequential model gives an uncompiled copy in which each attention layer is the
    one of `ka.drop_in`. Those that cannot be swapped stay Keras's, and a warning names them. A
    subclass of such a model that overrides a method, such as `train_step`, is refused.

    A layer gives a `ka.MultiHeadAttention`. Keras's `layer(query, value)` stays as it is, and its
    `layer(query, value, key)` becomes `layer(query, key, value=value)`. `layer(query, value=value)`
    is refused, since the two libraries take its keys from different places.

    Args:
        layer: a built model, `keras.layers.MultiHeadAttention` or `GroupQueryAttention`.
        causal: for a layer, whether it was called with `use_causal_mask=True`.
        example: for a model, a batch of its inputs. If the copy's outputs for it differ, padding
            aside, a `ValueError` says so.

    Example:
        >>> x = keras.Input((5, 8))
        >>> model = keras.Model(x, keras.layers.MultiHeadAttention(num_heads=2, key_dim=4)(x, x))
        >>> swapped = ka.from_keras(model, example=np.ones((2, 5, 8), "float32"))
        >>> isinstance(swapped.layers[-1], ka.drop_in.MultiHeadAttention)
        True
    """
    if isinstance(layer, keras.Model):
        if causal:
            raise ValueError("causal is for a layer: a model's calls keep their use_causal_mask.")
        return swapped_copy(layer, example)
    if example is not None:
        raise ValueError(f"example is for a model. Received a {type(layer).__name__}.")
    if type(layer) not in (*SWAPS, *SWAPS.values()):  # A subclass may compute something else.
        raise ValueError(
            "layer must be a keras.layers.MultiHeadAttention or GroupQueryAttention. "
            f"Received {type(layer).__module__}.{type(layer).__name__}."
        )
    check_convertible("layer", layer)
    config = layer.get_config()
    for option in _UNSUPPORTED:
        if value := config.get(option):
            raise ValueError(
                f"{option} is not supported; ka.drop_in has it. Received {option}={value}."
            )
    held = {child.name: child for _, child in sublayers.children(layer)}
    originals = {part: held[name] for part, name in _PARTS.items()}
    query, key, value, output = (tuple(original.kernel.shape) for original in originals.values())
    if len(output) != 3:
        raise ValueError(f"output_shape must have one axis. Received {config['output_shape']}.")
    if len(originals["query"].get_config()["output_shape"]) != 3:  # L, N, H
        raise ValueError(
            "layer must attend over the one axis L of inputs [B, L, D]. Received one that was "
            f"built for a higher rank, with attention_axes={config['attention_axes']}."
        )

    pattern: Mask | None = Causal() if causal else None
    if window := config.get("sliding_window"):
        pattern = both(pattern, Window(window - 1, window - 1))
    converted = MultiHeadAttention(
        head_count=query[1],
        head_size=query[2],
        key_value_head_count=key[1],
        value_head_size=value[2],
        output_size=output[2],
        use_bias=config["use_bias"],
        attention_dropout_probability=config["dropout"],
        weight_regularizer=keras.regularizers.get(config["kernel_regularizer"]),
        pattern=pattern,
        seed=config.get("seed"),
        name=layer.name,
        dtype=layer.dtype_policy,
        trainable=layer.trainable,
    )
    converted.build(*((None, None, shape[0]) for shape in (query, key, value)))
    converted._is_from_keras = True
    for part, original in originals.items():
        for kind, stored in ("weight", original.kernel), ("bias", original.bias):
            if stored is not None:
                variable = getattr(converted, f"{part}_{kind}")
                variable.assign(ops.reshape(stored, variable.shape))
    return converted
