"""Cloning the unbuilt layers that a parent takes as templates, each with seeds of its own."""

import zlib
from typing import Any

import keras

from keras_attention.support import checks, sublayers
from keras_attention.support.configured import Configured, Shared


def stated(template: keras.Layer, name: str) -> Any:
    """The value that a template was given for `name`, or None if it left that to the default."""
    return template._arguments.given.get(name)


def checked_seed(seed: Any) -> int | None:
    return checks.optional_count("seed", seed, minimum=0)


def derive_seed(name: str, *seeds: int | None) -> int | None:
    """A seed of its own for the part `name`, or None if nothing above it was seeded."""
    if all(seed is None for seed in seeds):
        return None
    return zlib.crc32(repr((name, seeds)).encode()) >> 1


def fresh_initializer(identifier: Any, name: str, seed: int | None = None) -> Any:
    """An initializer for the weight `name` alone: one instance gives the same values every time."""
    initializer = keras.initializers.get(identifier)
    config = initializer.get_config() if hasattr(initializer, "get_config") else {}
    if "seed" not in config or isinstance(initializer.seed, keras.random.SeedGenerator):
        return initializer
    return type(initializer).from_config(
        {**config, "seed": derive_seed(name, seed, config["seed"])}
    )


def check_template(argument: str, template: Any, kind: Any = keras.Layer) -> None:
    if not isinstance(template, kind):
        raise ValueError(f"{argument} must be an unbuilt {kind.__name__}. Received {template!r}.")
    if template.built and (template.weights or isinstance(template, Configured)):
        raise ValueError(
            f"{argument} is a template, cloned without its weights, so it must be unbuilt. "
            f"Received the built layer {template.name!r}."
        )


def clone(template: Any, parent: keras.Layer, name: str, **overrides: Any) -> Any:
    """A new layer like `template`, with `parent`'s dtype policy and seeds of its own."""
    if isinstance(template, Shared):
        return template.layer
    check_template(name, template)
    ours = isinstance(template, Configured)
    arguments = dict(template._arguments.given) if ours else template.get_config()
    seed = getattr(parent, "seed", None)
    for key, value in arguments.items():
        is_config = key.endswith("initializer") and isinstance(value, dict)
        if is_config or isinstance(value, keras.initializers.Initializer):
            arguments[key] = fresh_initializer(value, f"{name}/{key}", seed)
    own = derive_seed(name, seed, arguments.get("seed"))
    if own is not None and ("seed" in arguments or (ours and hasattr(template, "seed"))):
        arguments["seed"] = own
    trainable = template.trainable and parent.trainable
    arguments.update(name=name, dtype=parent.dtype_policy, trainable=trainable, **overrides)
    layer = type(template)(**arguments) if ours else type(template).from_config(arguments)
    sublayers.pass_down_freezing(layer)
    return layer
