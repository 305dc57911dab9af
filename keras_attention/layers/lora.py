"""Fine-tuning through low-rank updates of the projections."""

from collections.abc import Sequence
from typing import TypeAlias

import keras

from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.low_rank import LowRank
from keras_attention.layers.projection import PARTS, NamedProjections, Projection
from keras_attention.support import checks, sublayers

Update: TypeAlias = tuple[Projection, LowRank]  # A projection, and what it gains.
_FEED_FORWARD = {"gate": "gate", "hidden": "hidden", "feed_forward_output": "output"}


def enable_lora(
    model_or_layer: keras.Layer,
    rank: int,
    *,
    alpha: float | None = None,
    projections: Sequence[str] = PARTS,
) -> None:
    """Turn on Keras's LoRA for some projections, and freeze all else but a task model's head.

    A projection becomes `weight + alpha / rank * A @ B` (https://arxiv.org/abs/2106.09685). B
    starts at zero, so the outputs do not change until training. Call `compile` afterwards.

    Args:
        model_or_layer: a built Keras model or layer that is, or holds, attention of this package.
            It is changed in place, and may be quantized.
        rank: the inner size of `A @ B`.
        alpha: by default `rank`.
        projections: which to update, of attention's `"query"`, `"key"`, `"value"` and `"output"`,
            and of a `FeedForward`'s `"gate"`, `"hidden"` and `"feed_forward_output"`.
            `"feed_forward"` stands for those three.

    Example:
        >>> model = ka.LanguageModel(20, model_size=8, head_count=2, layer_count=1)
        >>> ka.enable_lora(model, rank=2, projections=["query", "value"])
        >>> [tuple(weight.shape) for weight in model.trainable_weights]
        [(8, 2), (2, 8), (8, 2), (2, 8)]
    """
    check_built(model_or_layer, "model_or_layer")
    rank = checks.count("rank", rank)
    alpha = None if alpha is None else checks.positive("alpha", alpha)
    known = (*PARTS, *_FEED_FORWARD, "feed_forward")
    if not projections or any(part not in known for part in projections):
        raise ValueError(f"projections must list some of {known}. Received {projections!r}.")
    layers, name = sublayers.all_layers(model_or_layer), model_or_layer.name
    chosen = [projection for layer in layers for projection in _chosen(layer, projections)]
    if not all(projection.built for projection in chosen):
        raise ValueError(f"model_or_layer must be built, but {name!r} is not: call it first.")
    if not chosen:
        raise ValueError(
            f"model_or_layer must hold multi-head attention of keras_attention with one of the "
            f"projections {list(projections)}, but {name!r} has none."
        )
    if any(getattr(layer, "lora_enabled", False) for layer in layers):
        raise ValueError(f"LoRA can be enabled once, and {name!r} already has it.")
    check_adaptable(chosen)
    _enable(model_or_layer, [(projection, rank, alpha) for projection in chosen])


def merge_lora(model: keras.Layer) -> keras.Layer:
    """Add each LoRA update into its weight, and make all weights trainable again.

    The outputs stay, and cost no more than without LoRA. In an int8 model the sum is rounded
    stochastically, which keeps the update on average and changes the outputs by a quantization
    error. An int4 model is refused. Call `compile` before further training.

    Args:
        model: one with `enable_lora` or `load_lora`. It is changed in place, and returned.

    Example:
        >>> model = ka.LanguageModel(20, model_size=8, head_count=2, layer_count=1)
        >>> count = model.count_params()
        >>> ka.enable_lora(model, rank=2)
        >>> ka.merge_lora(model).count_params() == count
        True
    """
    check_built(model)
    if not _remove(model, merge=True):
        raise ValueError(f"model must have LoRA, but {model.name!r} has none.")
    return model


def replace_updates(model: keras.Layer, updates: Sequence[Update]) -> None:
    _remove(model, merge=False)
    _enable(model, [(projection, len(b), scale * len(b)) for projection, (_, b, scale) in updates])
    for projection, (a, b, _) in updates:
        projection.lora_kernel_a.assign(a)
        projection.lora_kernel_b.assign(b)


def check_built(model: keras.Layer, argument: str = "model") -> None:
    if not isinstance(model, keras.Layer):
        raise ValueError(f"{argument} must be a Keras layer. Received {model!r}.")
    if not model.built:
        raise ValueError(f"{argument} must be built, but {model.name!r} is not: call it first.")


def check_adaptable(projections: Sequence[Projection]) -> None:
    """Refuse an unsupported quantization now. Keras would do so after weights are frozen."""
    for projection in projections:
        checks.choice("LoRA's quantization", projection.quantization_mode, None, "int8", "int4")


def _chosen(layer: keras.Layer, asked: Sequence[str]) -> list[Projection]:
    parts: list[str] = []
    if isinstance(layer, NamedProjections):
        parts = [part for part in dict.fromkeys(asked) if part in PARTS]
    elif isinstance(layer, FeedForward):
        parts = [x for name, x in _FEED_FORWARD.items() if {name, "feed_forward"} & set(asked)]
    return [x for part in parts if (x := getattr(layer, f"{part}_projection")) is not None]


def _enable(model: keras.Layer, chosen: list[tuple[Projection, int, float | None]]) -> None:
    heads = [x for layer in sublayers.all_layers(model) for x in getattr(layer, "_head_layers", ())]
    _unfreeze(model)  # Nothing below a frozen layer trains.
    for weight in model.weights:
        weight.trainable = False
    _freeze_layers(model, {id(x) for x in (*heads, *(entry[0] for entry in chosen))})
    for layer in heads:
        _unfreeze(layer)
    for projection, rank, alpha in chosen:
        projection.enable_lora(rank, lora_alpha=alpha)
    _forget_traces(model)


def _remove(model: keras.Layer, merge: bool) -> bool:
    """Remove every LoRA update, and return whether there was one."""
    layers = sublayers.all_layers(model)
    adapted = [x for x in layers if isinstance(x, Projection) and x.lora_enabled]
    for projection in adapted if merge else ():
        projection.check_mergeable()
    for projection in adapted:
        projection.remove_lora(merge)
    if adapted:
        _unfreeze(model)
        _forget_traces(model)
    return bool(adapted)


def _unfreeze(layer: keras.Layer) -> None:
    layer.trainable = False  # TensorFlow skips an assignment that would not change the attribute.
    layer.trainable = True


def _forget_traces(model: keras.Layer) -> None:
    for layer in sublayers.all_layers(model):
        if isinstance(layer, keras.Model):  # Its traced functions hold the old weights.
            layer.train_function = layer.test_function = layer.predict_function = None


def _freeze_layers(layer: keras.Layer, chosen: set[int]) -> None:
    """Keras saves a layer's `trainable` but not a weight's, so freeze whole layers where we can."""
    if not chosen.isdisjoint(map(id, sublayers.all_layers(layer))):
        for _, child in sublayers.children(layer):
            _freeze_layers(child, chosen)
    elif layer.weights:
        layer.trainable = False
