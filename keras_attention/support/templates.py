"""Cloning the unbuilt layers that a parent takes as templates, each with seeds of its own."""

import inspect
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
    own = derive_seed(name, seed, config["seed"])
    return type(initializer).from_config({**config, "seed": own})


def as_child(parent: keras.Layer, name: str) -> dict[str, Any]:
    """The keywords that name a new layer, and give it the dtype policy and freezing of `parent`."""
    return {"name": name, "dtype": parent.dtype_policy, "trainable": parent.trainable}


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
    arguments = dict(template._arguments.given) if ours else _config(template)
    seed = getattr(parent, "seed", None)
    for key, value in arguments.items():
        if isinstance(value, keras.initializers.Initializer):
            arguments[key] = fresh_initializer(value, f"{name}/{key}", seed)
        elif key.endswith("initializer") and isinstance(value, dict):
            with _custom_objects(template):
                fresh = fresh_initializer(value, f"{name}/{key}", seed)
            arguments[key] = keras.initializers.serialize(fresh)
        elif isinstance(value, keras.Layer) and value in sublayers.all_layers(template):
            arguments[key] = clone(value, parent, f"{name}_{key}")  # Or all clones would share it.
    own = derive_seed(name, seed, arguments.get("seed"))
    if own is not None and ("seed" in arguments or (ours and hasattr(template, "seed"))):
        arguments["seed"] = own
    # As a config, which a layer without a `get_config` of its own can hand on to the next clone.
    dtype = parent.dtype_policy if ours else keras.dtype_policies.serialize(parent.dtype_policy)
    arguments.update(name=name, dtype=dtype, trainable=template.trainable and parent.trainable)
    arguments.update(overrides)
    layer = _construct(template, arguments) if ours else _from_config(template, arguments)
    sublayers.pass_down_freezing(layer)
    return layer


def _construct(template: Configured, arguments: dict[str, Any]) -> Any:
    try:
        return type(template)(**arguments)
    except TypeError as error:
        raise ValueError(
            f"As a template, {type(template).__name__} is constructed again with the keywords "
            f"{sorted(arguments)}, so it must take **kwargs and pass them on: {error}"
        ) from error


def _config(layer: keras.Layer) -> dict[str, Any]:
    if type(layer) in (keras.Sequential, keras.layers.Lambda):  # `_from_config` needs none.
        return {"name": layer.name, "trainable": layer.trainable}
    try:
        return layer.get_config()
    except NotImplementedError as error:
        raise ValueError(
            f"{type(layer).__name__} takes arguments other than numbers and strings, so to be "
            "cloned as a template, or saved, it needs a get_config() that returns them."
        ) from error


def _from_config(template: keras.Layer, config: dict[str, Any]) -> keras.Layer:
    """`from_config`, also for what is not registered or takes none of Keras's keywords."""
    kind: Any = type(template)
    if kind is keras.layers.Lambda:  # It has no weights, and a config would lose its globals.
        return template
    if kind is keras.Sequential:
        layers = [_from_config(layer, _config(layer)) for layer in template.layers]
        return kind(layers, trainable=config["trainable"], name=config["name"])
    parameters = inspect.signature(kind.__init__).parameters
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    refused = set() if takes_all else {"name", "dtype", "trainable"} - set(parameters)
    with _custom_objects(template):
        layer = kind.from_config({k: x for k, x in config.items() if k not in refused})
    for key in refused & set(config):
        setattr(layer, "dtype_policy" if key == "dtype" else key, config[key])
    return layer


def _custom_objects(template: keras.Layer) -> Any:
    """A scope in which a config finds the classes and functions that `template` holds."""
    held = (x for layer in sublayers.all_layers(template) for x in (layer, *vars(layer).values()))
    kinds = {
        x if inspect.isfunction(x) else type(x)
        for x in held
        if inspect.isfunction(x) or hasattr(x, "get_config")
    }
    return keras.saving.custom_object_scope({keras.saving.get_registered_name(x): x for x in kinds})
