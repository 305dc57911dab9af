"""Configs and clones made from the arguments that a layer was constructed with."""

import functools
import inspect
import numbers
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import keras

from keras_attention.support import sublayers
from keras_attention.support.overrides import is_overridden
from keras_attention.support.public_paths import is_from_this_package
from keras_attention.support.recompute import Recomputable

register = keras.saving.register_keras_serializable(package="keras_attention")

_KEPT_BY_KERAS = ("name", "trainable", "dtype")
# For each plain Keras sublayer, its arguments' attributes when it was given to its parent.
_first_values: weakref.WeakKeyDictionary[keras.Layer, dict[str, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Shared:
    """Marks a layer that `clone` hands on as it is, so that several parents share its weights."""

    layer: keras.Layer


@dataclass(frozen=True)
class _Arguments:
    """Hides the templates among the arguments from Keras, which would take them for sublayers."""

    given: dict[str, Any]
    assigned: set[str] = field(default_factory=set)  # Arguments whose attribute was set again.
    replaced: dict[str, Any] = field(default_factory=dict)  # First values that are no settings.
    lists: dict[str, list[Any]] = field(default_factory=dict)  # Of sublayers, as constructed.


class Option:
    """An object without weights that a layer takes as an argument, and so saves in its config."""

    _config_names: ClassVar[tuple[str, ...]] = ()  # The arguments, which attributes hold.

    def get_config(self) -> dict[str, Any]:
        if not self._config_names and (arguments := list(inspect.signature(type(self)).parameters)):
            # An empty config would load without complaint, as another object with the defaults.
            raise ValueError(
                f"{type(self).__name__} takes {arguments}, so to be saved it needs a get_config() "
                "that returns them by name."
            )
        return {name: getattr(self, name) for name in self._config_names}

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


def _has_own_constructor(layer: keras.Layer) -> bool:
    return is_overridden(layer, builtin_class(layer), "__init__")


def builtin_class(layer: keras.Layer) -> type:
    """The class of this package that `layer` is, or that a user's class most directly extends."""
    ours = (x for x in type(layer).__mro__ if is_from_this_package(x))
    return next(ours, keras.Layer)


def _defaults(layer: keras.Layer, builtin_only: bool = True) -> dict[str, Any]:
    kind: type = type(layer)
    return _defaults_of(kind, builtin_only)


@functools.cache
def _defaults_of(cls: type, builtin_only: bool) -> dict[str, Any]:
    """The arguments of the constructors of `cls`, or only of this package's, with defaults."""
    return {
        name: parameter.default
        for ancestor in reversed(cls.__mro__)
        if "__init__" in vars(ancestor) and (not builtin_only or is_from_this_package(ancestor))
        for name, parameter in inspect.signature(vars(ancestor)["__init__"]).parameters.items()
        if name not in _KEPT_BY_KERAS
    }


def _is_setting(value: Any) -> bool:
    """Whether a config can hold `value`, which a sublayer or a weight is not."""
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    if inspect.isfunction(value):
        return value.__module__.startswith("keras.")
    return value is None or isinstance(value, str | numbers.Real | Option)


def _is_same(setting: Any, other: Any) -> bool:
    are_settings = _is_setting(setting) and _is_setting(other)
    return are_settings and keras.tree.flatten(setting) == keras.tree.flatten(other)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_constructing() -> bool:
    """Whether some layer's constructor or `build` is running, as it will again on loading."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        constructs = frame.f_code.co_name in ("__init__", "build")
        if constructs and isinstance(frame.f_locals.get("self"), keras.Layer):
            return True
    return False


def _note_first_values(layer: keras.Layer) -> None:
    """A plain Keras layer does not report a change, so its attributes are compared on saving."""
    saved_apart = "lora_rank", "lora_alpha", "quantization_config"  # by `sublayers.changes`
    for part in () if isinstance(layer, Configured) else sublayers.all_layers(layer):
        if not isinstance(part, Configured) and part not in _first_values:
            names = _defaults(part, builtin_only=False).keys() & vars(part).keys() - {*saved_apart}
            _first_values[part] = {name: vars(part)[name] for name in sorted(names)}


def set_inferred(layer: keras.Layer, **sizes: int) -> None:
    """Give a plain sublayer sizes that its parent's `build` has found. A config will omit them."""
    vars(layer).update(sizes)
    _first_values[layer].update(sizes)


def _changes_of_plain(layer: keras.Layer) -> dict[str, Any]:
    kind = type(layer)
    is_users = not (kind.__module__.startswith("keras.") or is_from_this_package(kind))
    found = {}
    for name, first in _first_values.get(layer, {}).items():
        value = getattr(layer, name, first)
        if value is first or _is_same(value, first):
            continue
        # `build` may have inferred a size, or put a weight or a sublayer in an argument's place.
        is_size = all(type(x) is int for x in _items(value)) and not isinstance(first, float)
        is_inferred = is_size and (is_users or first is None or _is_same(first, -1))
        is_function = inspect.isfunction(value) if is_users else callable(value)
        if not is_inferred and (_is_setting(value) or is_function):
            found[name] = value
    return found


def _changes_of_configured(layer: "Configured") -> dict[str, Any]:
    arguments = layer._arguments
    values = {name: getattr(layer, name) for name in sorted(arguments.assigned)}
    found = {name: x for name, x in values.items() if _is_setting(x)}
    if not _has_own_constructor(layer):  # What that hands on to ours is not known.
        first = _defaults(layer) | arguments.given
        found = {name: x for name, x in found.items() if not _is_same(x, first[name])}
    for name, old in arguments.replaced.items():
        if [*map(id, _items(value := getattr(layer, name)))] != [*map(id, _items(old))]:
            found[name] = value
    return found


def _changed_attributes(layer: keras.Layer) -> dict[str, Any]:
    """The attributes that were set after construction, and that loading has to set again."""
    is_ours = isinstance(layer, Configured)
    found = _changes_of_configured(layer) if is_ours else _changes_of_plain(layer)
    for name, x in found.items():
        has_config = hasattr(x, "get_config") and not isinstance(x, keras.Layer)
        if not (_is_setting(x) or inspect.isfunction(x) or has_config):
            raise ValueError(
                f"{name} of the layer {layer.name!r} was set to a {type(x).__name__} after "
                "construction, which a config cannot hold. Pass it to a constructor, as a template "
                "if it is a layer, or set it in the __init__ of a subclass."
            )
    # Keras tracks a list in a wrapper.
    return {name: list(x) if isinstance(x, list) else x for name, x in found.items()}


def _check_lists(layers: list[keras.Layer]) -> None:
    """Refuse a list of sublayers that was edited in place, which loading would not repeat."""
    for layer in (x for x in layers if isinstance(x, Configured)):
        for name, first in layer._arguments.lists.items():
            if [*map(id, _items(getattr(layer, name)))] != [*map(id, first)]:
                raise ValueError(
                    f"{name} of the layer {layer.name!r} was edited after construction, which a "
                    "config cannot hold. Pass a template, or edit it in the __init__ of a subclass."
                )


def _reporting_its_end(constructor: Callable[..., None]) -> Callable[..., None]:
    """`constructor`, and then `_constructed` if no subclass's constructor is still to go on."""

    @functools.wraps(constructor)
    def construct(self: "Configured", *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        if type(self).__init__ is construct:
            self._constructed()

    # Keras reads a constructor's arguments without looking through a wrapper.
    vars(construct).update(__signature__=inspect.signature(constructor), _reports_its_end=True)
    return construct


class Configured(Recomputable, keras.Layer):
    """A layer whose config is its constructor's arguments, so that none can be forgotten.

    An attribute with the name of an argument is saved too if it is set later, also in a sublayer.
    A sublayer that was replaced is refused on saving.
    """

    _settable: ClassVar[tuple[str, ...]] = ()  # Attributes that are checked as their arguments are.
    _sublayer_lists: ClassVar[tuple[str, ...]] = ()  # Attributes that only a constructor may edit.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        is_inherited = "__init__" not in vars(cls) and cls.__init__ is Configured.__init__
        if not (is_inherited or hasattr(cls.__init__, "_reports_its_end")):
            cls.__init__ = _reporting_its_end(cls.__init__)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Configured":
        layer = super().__new__(cls, *args, **kwargs)
        given = {**_by_name(cls, args), **kwargs}
        for name in _KEPT_BY_KERAS:
            given.pop(name, None)
        object.__setattr__(layer, "_arguments", _Arguments(given))
        return layer

    def __init__(self, **kwargs: Any) -> None:
        # Autocasting would round a bias or a position to half precision. Layers cast their inputs.
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.supports_masking = True

    def _constructed(self) -> None:
        """Called once the outermost constructor has returned. Loading repeats what that did."""
        is_users = not is_from_this_package(type(self))
        given = keras.tree.flatten(self._arguments.given) if is_users else ()
        others = [y for x in given if isinstance(x, keras.Layer) for y in sublayers.all_layers(x)]
        for layer in sublayers.all_layers(self) if is_users else [self]:
            if isinstance(layer, Configured) and all(layer is not x for x in others):
                layer._arguments.lists.update(
                    {x: [*getattr(layer, x)] for x in layer._sublayer_lists}
                )

    def __setattr__(self, name: str, value: Any) -> None:
        is_argument = name in vars(self) and name in _defaults(self)
        if not name.startswith("_") and name not in self._settable:
            self._note_object(name, value, is_argument)
        if not is_argument:
            super().__setattr__(name, value)
            return
        if name in self._settable:
            value = self._checked_attribute(name, value)
        elif vars(self)[name] is None and isinstance(value, int) and not self.built:
            super().__setattr__(name, value)  # `build` has inferred a size.
            return
        is_new = not _is_same(value, vars(self)[name])
        super().__setattr__(name, value)
        if is_new:
            self._arguments.assigned.add(name)
            self._attribute_changed()

    def _note_object(self, name: str, value: Any, is_argument: bool) -> None:
        """Remember what a layer, a function or another object that is no setting replaces."""
        layers = [x for x in _items(value) if isinstance(x, keras.Layer)]
        for layer in layers:
            _note_first_values(layer)
        is_removed = value is None and isinstance(getattr(self, name, None), keras.Layer)
        is_object = (is_argument or layers) and not _is_setting(value)
        if (is_object or is_removed) and not _is_constructing() and hasattr(self, name):
            self._arguments.replaced.setdefault(name, getattr(self, name))

    def _checked_attribute(self, name: str, value: Any) -> Any:
        """The value to hold for one of `_settable`."""
        return value

    def _attribute_changed(self) -> None:
        """Forget what was compiled with the old value."""

    def get_config(self) -> dict[str, Any]:
        held = sublayers.all_layers(self)
        _check_lists([self, *held])
        arguments, own = dict(self._arguments.given), _changed_attributes(self)
        if not _has_own_constructor(self):  # That may not take these.
            arguments |= {name: own.pop(name) for name in self._settable if name in own}
        config = {name: _serialize(value, held) for name, value in arguments.items()}
        if changes := sublayers.changes(self):
            config["sublayers"] = keras.saving.serialize_keras_object(changes)
        attributes = {"": own} | {at: _changed_attributes(x) for at, x, _ in sublayers.walk(self)}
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
