"""Naming each public class by its public path, so that its pickles outlive a move of its file."""

import sys
from types import ModuleType

DEFINING_MODULES: dict[type, str] = {}
"""The module that defines each public class, which its `__module__` no longer says."""


def publish(path: str) -> None:
    """Rename the classes in the `__all__` of the module `path` after that module.

    The modules in `__all__` are published in turn. A class with two public names gets the shorter.
    """
    module = sys.modules[path]
    members = {name: getattr(module, name) for name in module.__all__}
    for name, x in members.items():
        if isinstance(x, type) and x not in DEFINING_MODULES:
            DEFINING_MODULES[x] = x.__module__
            x.__module__, x.__qualname__ = path, name
    for name, x in members.items():
        if isinstance(x, ModuleType):
            sys.modules[f"{path}.{name}"] = x  # So that pickle can import `keras_attention.masks`.
            publish(f"{path}.{name}")


def is_from_this_package(x: object) -> bool:
    """Whether this package defines the class or function `x`."""
    return (getattr(x, "__module__", None) or "").partition(".")[0] == "keras_attention"
