"""Fine-tuning through low-rank updates of the attention projections."""

from collections.abc import Sequence

import keras

from keras_attention.layers.projection import NamedProjections
from keras_attention.support import checks, sublayers

_PARTS = ("query", "key", "value", "output")


def enable_lora(
    model_or_layer: keras.Layer,
    rank: int,
    *,
    alpha: float | None = None,
    projections: Sequence[str] = _PARTS,
) -> None:
    """Turn on Keras's LoRA for the attention projections, and freeze every other weight.

    A projection becomes `weight + alpha / rank * A @ B` (https://arxiv.org/abs/2106.09685). B
    starts at zero, so the outputs do not change until training. Call `compile` afterwards.

    Args:
        model_or_layer: a built Keras model or layer that is, or holds, attention of this package.
            It is changed in place, and may be quantized.
        rank: the inner size of `A @ B`.
        alpha: by default `rank`.
        projections: which of `"query"`, `"key"`, `"value"` and `"output"` to update.

    Example:
        >>> model = ka.LanguageModel(20, model_size=8, head_count=2, layer_count=1)
        >>> model.build()
        >>> ka.enable_lora(model, rank=2, projections=["query", "value"])
        >>> [tuple(weight.shape) for weight in model.trainable_weights]
        [(8, 2), (2, 8), (8, 2), (2, 8)]
    """
    if not isinstance(model_or_layer, keras.Layer):
        raise ValueError(f"model_or_layer must be a Keras layer. Received {model_or_layer!r}.")
    rank = checks.count("rank", rank)
    alpha = None if alpha is None else checks.positive("alpha", alpha)
    if not projections or any(part not in _PARTS for part in projections):
        raise ValueError(f"projections must list some of {_PARTS}. Received {projections!r}.")
    layers, name = sublayers.all_layers(model_or_layer), model_or_layer.name
    attentions = [layer for layer in layers if isinstance(layer, NamedProjections)]
    held = (
        getattr(x, f"{part}_projection") for x in attentions for part in dict.fromkeys(projections)
    )
    chosen = [projection for projection in held if projection is not None]
    if not (model_or_layer.built and all(projection.built for projection in chosen)):
        raise ValueError(f"model_or_layer must be built, but {name!r} is not: call it first.")
    if not chosen:
        raise ValueError(
            f"model_or_layer must hold multi-head attention of keras_attention with one of the "
            f"projections {list(projections)}, but {name!r} has none."
        )
    if any(getattr(layer, "lora_enabled", False) for layer in layers):
        raise ValueError(f"LoRA can be enabled once, and {name!r} already has it.")
    for projection in chosen:  # Check first: Keras would refuse only after we froze weights.
        checks.choice("LoRA's quantization", projection.quantization_mode, None, "int8", "int4")

    model_or_layer.trainable = True  # Nothing below a frozen layer trains.
    for weight in model_or_layer.weights:
        weight.trainable = False
    _freeze_layers(model_or_layer, set(map(id, chosen)))
    for projection in chosen:
        projection.enable_lora(rank, lora_alpha=alpha)
    for layer in layers:
        if isinstance(layer, keras.Model):  # Its traced functions do not know the LoRA weights.
            layer.train_function = layer.test_function = layer.predict_function = None


def _freeze_layers(layer: keras.Layer, chosen: set[int]) -> None:
    """Keras saves a layer's `trainable` but not a weight's, so freeze whole layers where we can."""
    if not chosen.isdisjoint(map(id, sublayers.all_layers(layer))):
        for _, child in sublayers.children(layer):
            _freeze_layers(child, chosen)
    elif layer.weights:
        layer.trainable = False
