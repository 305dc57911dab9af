"""Configs and clones made from the arguments that a layer was constructed with."""

import functools
import inspect
import numbers
from dataclasses import dataclass, field
from typing import Any, ClassVar

import keras

from keras_attention.support import sublayers
from keras_attention.support.recompute import Recomputable
from keras_attention.support.subclasses import keeps_our

register = keras.saving.register_keras_serializable(package="keras_attention")


@dataclass(frozen=True)
class Shared:
    """Marks a layer that `clone` hands on as it is, so that several parents share its weights."""

    layer: keras.Layer


@dataclass(frozen=True)
class _Arguments:
    """Hides the templates among the arguments from Keras, which would take them for sublayers."""

    given: dict[str, Any]
    assigned: set[str] = field(default_factory=set)  # Arguments whose attribute was set again.


class Option:
    """An object without weights that a layer takes as an argument, and so saves in its config."""

    def get_config(self) -> dict[str, Any]:
        if arguments := list(inspect.signature(type(self)).parameters):
            # An empty config would load without complaint, as another object with the defaults.
            raise ValueError(
                f"{type(self).__name__} takes {arguments}, so to be saved it needs a get_config() "
                "that returns them by name."
            )
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**config)


def _by_name(cls: type, args: tuple[Any, ...]) -> dict[str, Any]:
    """Name positional arguments. What a constructor takes as `*args` is named by its parent's."""
    names: list[str] = []
    for ancestor in cls.__mro__:
        if "__init__" in vars(ancestor):
            parameters = list(inspect.signature(vars(ancestor)["__init__"]).parameters.values())
            names += [p.name for p in parameters[1:] if p.kind == p.POSITIONAL_OR_KEYWORD]
            if all(p.kind != p.VAR_POSITIONAL for p in parameters):
                break
    return dict(zip(names, args, strict=False))


def _is_template(value: Any, held: list[keras.Layer]) -> bool:
    return isinstance(value, keras.Layer) and all(value is not x for x in held)


def _serialize(value: Any, held: list[keras.Layer]) -> Any:
    """An argument's config. A layer is either one of those `held` as given, or a template."""
    is_template = _is_template(value, held)
    if isinstance(value, list | tuple) and value and all(_is_template(x, held) for x in value):
        return [_serialize(x, held) for x in value]
    if is_template or isinstance(value, Shared):
        # A template must come back unbuilt and on its own, even if it has been put to use since.
        config = keras.saving.serialize_keras_object(value if is_template else value.layer)
        return {k: v for k, v in config.items() if k not in ("build_config", "shared_object_id")}
    if any(isinstance(x, keras.Layer) for x in keras.tree.flatten(value)):
        # While saving, Keras marks a layer as shared when it meets it again, which is too late for
        # a config that it has copied by then. Meeting it twice here keeps one layer one on loading.
        keras.saving.serialize_keras_object(value)
    return keras.saving.serialize_keras_object(value)


def _defaults(layer: keras.Layer) -> dict[str, Any]:
    kind: type = type(layer)
    return _defaults_of(kind)


@functools.cache
def _defaults_of(cls: type) -> dict[str, Any]:
    """The arguments of those constructors of `cls` that are this package's, with their defaults."""
    ours = (x for x in reversed(cls.__mro__) if x.__module__.startswith("keras_attention."))
    return {
        name: parameter.default
        for ancestor in ours
        if "__init__" in vars(ancestor)
        for name, parameter in inspect.signature(vars(ancestor)["__init__"]).parameters.items()
        if name not in ("name", "trainable", "dtype")
    }


def _is_setting(value: Any) -> bool:
    """Whether a config can hold `value`, which a sublayer or a weight is not."""
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    if inspect.isfunction(value):
        return value.__module__.startswith("keras.")
    return value is None or isinstance(value, str | numbers.Real | Option)


def _plain(value: Any) -> Any:
    """Without the wrapper in which Keras tracks a list."""
    return list(value) if isinstance(value, list) else value


def _changed_attributes(layer: "Configured") -> dict[str, Any]:
    """The attributes that have the name of an argument, but no longer its value."""
    values = {name: getattr(layer, name) for name in sorted(layer._arguments.assigned)}
    settings = {name: _plain(x) for name, x in values.items() if _is_setting(x)}
    if not keeps_our(layer, "__init__"):  # What it hands on to ours is not known.
        return settings
    first = _defaults(layer) | layer._arguments.given
    return {name: x for name, x in settings.items() if not _is_same(x, first[name])}


def _is_same(setting: Any, other: Any) -> bool:
    return _is_setting(other) and keras.tree.flatten(setting) == keras.tree.flatten(other)


class Configured(Recomputable, keras.Layer):
    """A layer whose config is its constructor's arguments, so that none can be forgotten.

    An attribute with the name of an argument is saved too if it is set later, also in a sublayer.
    """

    _settable: ClassVar[tuple[str, ...]] = ()  # Attributes that are checked as their arguments are.

    def __new__(cls, *args: Any, **kwargs: Any) -> "Configured":
        layer = super().__new__(cls, *args, **kwargs)
        given = {**_by_name(cls, args), **kwargs}
        for name in ("name", "trainable", "dtype"):  # Keras keeps these up to date itself.
            given.pop(name, None)
        object.__setattr__(layer, "_arguments", _Arguments(given))
        return layer

    def __init__(self, **kwargs: Any) -> None:
        # Autocasting would round a bias or a position to half precision. Layers cast their inputs.
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.supports_masking = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) or name not in _defaults(self):
            super().__setattr__(name, value)
            return
        if name in self._settable:
            value = self._checked_attribute(name, value)
        elif vars(self)[name] is None and isinstance(value, int) and not self.built:
            super().__setattr__(name, value)  # `build` has inferred a size.
            return
        is_new = not (_is_setting(value) and _is_same(value, vars(self)[name]))
        super().__setattr__(name, value)
        if is_new:
            self._arguments.assigned.add(name)
            self._attribute_changed()

    def _checked_attribute(self, name: str, value: Any) -> Any:
        """The value to hold for one of `_settable`."""
        return value

    def _attribute_changed(self) -> None:
        """Forget what was compiled with the old value."""

    def get_config(self) -> dict[str, Any]:
        held = sublayers.all_layers(self)
        arguments, own = dict(self._arguments.given), _changed_attributes(self)
        if keeps_our(self, "__init__"):  # Another constructor may not take these.
            arguments |= {name: own.pop(name) for name in self._settable if name in own}
        config = {name: _serialize(value, held) for name, value in arguments.items()}
        if changes := sublayers.changes(self):
            config["sublayers"] = keras.saving.serialize_keras_object(changes)
        attributes = {"": own} | {
            path: _changed_attributes(child)
            for path, child, _ in sublayers.walk(self)
            if isinstance(child, Configured)
        }
        if attributes := {path: values for path, values in attributes.items() if values}:
            config["changed_attributes"] = keras.saving.serialize_keras_object(attributes)
        return {**config, **keras.Layer.get_config(self)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        arguments = {k: keras.saving.deserialize_keras_object(v) for k, v in config.items()}
        changes, attributes = (arguments.pop(k, {}) for k in ("sublayers", "changed_attributes"))
        layer = cls(**arguments)
        sublayers.apply_changes(layer, changes)
        for path, part, _ in [("", layer, None), *sublayers.walk(layer)] if attributes else ():
            for name, value in attributes.get(path, {}).items():
                setattr(part, name, value)
        return layer

    def get_build_config(self) -> dict[str, Any] | None:
        config = super().get_build_config()
        frozen = sublayers.frozen_weights(self)
        return {**(config or {}), "frozen": frozen} if frozen else config

    def build_from_config(self, config: dict[str, Any]) -> None:
        super().build_from_config({k: v for k, v in config.items() if k != "frozen"})
        sublayers.freeze_weights(self, config.get("frozen", []))
