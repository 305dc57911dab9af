"""Walking a layer's sublayers, and keeping what was changed on them after construction.

A layer's config rebuilds its sublayers as new. Quantization, LoRA and freezing change them later,
so the parent's config has to carry those changes, or a saved file would not fit.
"""

from collections.abc import Iterator
from typing import Any

import keras

_HOLDERS = keras.Layer, list, tuple, dict


def children(layer: keras.Layer) -> Iterator[tuple[str, keras.Layer]]:
    """The layers that `layer` holds, each with its attribute's name; public attributes first."""
    held = {name: x for name, x in vars(layer).items() if isinstance(x, _HOLDERS)}
    if hasattr(layer, "named_children"):  # torch keeps submodules out of `vars`.
        held.update(layer.named_children())
    for name in sorted(held, key=lambda name: (name.startswith("_"), name)):
        value = held[name]
        if isinstance(value, keras.Layer):
            yield name, value
        elif isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", x) for key, x in items if isinstance(x, keras.Layer))


def walk(layer: keras.Layer) -> Iterator[tuple[str, keras.Layer, keras.Layer]]:
    """Every layer below `layer` once, parents first, as (attribute path, layer, its parent)."""
    seen = {id(layer)}

    def below(prefix: str, parent: keras.Layer) -> Iterator[tuple[str, keras.Layer, keras.Layer]]:
        for name, child in children(parent):
            if id(child) not in seen:
                seen.add(id(child))
                yield prefix + name, child, parent
                yield from below(f"{prefix}{name}.", child)

    return below("", layer)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and every layer below it."""
    return [layer, *(child for _, child, _ in walk(layer))]


def pass_down_freezing(layer: keras.Layer) -> None:
    """Keras's `trainable=False` in a constructor, unlike its setter, does not reach sublayers."""
    if not layer.trainable:
        for _, child, _ in walk(layer):
            child.trainable = False


def changes(layer: keras.Layer) -> dict[str, dict[str, Any]]:
    """For each changed sublayer, the attributes to set on a new one before it is built."""
    found = {}
    for path, child, parent in walk(layer):
        changed = {}
        if child.trainable != parent.trainable:
            changed["trainable"] = child.trainable
        if getattr(child, "lora_enabled", False):
            changed.update(lora_rank=child.lora_rank, lora_alpha=child.lora_alpha)
        if child.dtype_policy.name != layer.dtype_policy.name:
            changed["dtype_policy"] = child.dtype_policy
        if getattr(child, "quantization_config", None) is not None:
            changed["quantization_config"] = child.quantization_config
        if changed:
            found[path] = changed
    return found


def apply_changes(layer: keras.Layer, found: dict[str, dict[str, Any]]) -> None:
    for path, child, _ in walk(layer):
        for name, value in found.get(path, {}).items():
            setattr(child, name, value)


def _variables(layer: keras.Layer) -> dict[str, keras.Variable]:
    """The weights of each trainable layer that has no sublayers, by path."""
    leaves = ((path, x) for path, x, _ in walk(layer) if x.trainable and not any(children(x)))
    return {f"{path}.{weight.name}": weight for path, child in leaves for weight in child.weights}


def frozen_weights(layer: keras.Layer) -> list[str]:
    """The weights that are frozen on their own, as a bias is under LoRA."""
    return [path for path, weight in _variables(layer).items() if not weight.trainable]


def freeze_weights(layer: keras.Layer, paths: list[str]) -> None:
    for path, weight in _variables(layer).items():
        if path in paths:
            weight.trainable = False
