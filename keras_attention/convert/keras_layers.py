"""Keras's own attention layers as `MultiHeadAttention`."""

import keras
from keras import ops

from keras_attention.core.masks import Causal, Mask, Window
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.support import sublayers
from keras_attention.support.tensors import both

_KINDS = keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention
_PARTS = {"query": "query", "key": "key", "value": "value", "output": "attention_output"}
_UNSUPPORTED = (
    "use_gate",
    "bias_regularizer",
    "activity_regularizer",
    "kernel_constraint",
    "bias_constraint",
)


def from_keras(layer: keras.Layer, *, causal: bool = False) -> MultiHeadAttention:
    """A built `MultiHeadAttention` with the options and a copy of the weights of Keras's layer.

    Keras's `layer(query, value)` becomes `layer(query, value)`, and its `layer(query, value, key)`
    becomes `layer(query, key, value=value)`. A LoRA update is added into the weights.

    Args:
        layer: a built `keras.layers.MultiHeadAttention` or `keras.layers.GroupQueryAttention`.
        causal: whether it was called with `use_causal_mask=True`.

    Example:
        >>> x = np.ones((2, 5, 8), "float32")
        >>> original = keras.layers.MultiHeadAttention(num_heads=2, key_dim=4)
        >>> expected = original(x, x)
        >>> bool(keras.ops.max(abs(ka.from_keras(original)(x) - expected)) < 1e-5)
        True
    """
    _check(layer)
    config = layer.get_config()
    held = {child.name: child for _, child in sublayers.children(layer)}
    originals = {part: held[name] for part, name in _PARTS.items()}
    if any(original.quantization_mode for original in originals.values()):
        raise ValueError("layer must not be quantized: convert it first, and then quantize.")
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
    for part, original in originals.items():
        for kind, stored in ("weight", original.kernel), ("bias", original.bias):
            if stored is not None:
                variable = getattr(converted, f"{part}_{kind}")
                variable.assign(ops.reshape(stored, variable.shape))
    return converted


def _check(layer: keras.Layer) -> None:
    if type(layer) not in _KINDS:  # A subclass may compute something else.
        raise ValueError(
            "layer must be a keras.layers.MultiHeadAttention or GroupQueryAttention. "
            f"Received {type(layer).__module__}.{type(layer).__name__}."
        )
    if not layer.built:
        raise ValueError(f"layer must be built, but {layer.name!r} is not: call it first.")
    for option in _UNSUPPORTED:
        if value := layer.get_config().get(option):
            raise ValueError(f"{option} is not supported. Received {option}={value}.")
