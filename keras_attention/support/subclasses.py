"""Telling a user's own method from ours."""

from typing import Any


def keeps_our(x: Any, *methods: str) -> bool:
    """Whether each of these methods of `x` is the one that this package defines.

    Our layers have shortcuts among themselves. An override must not be passed by, and expects the
    documented arguments, so a caller asks this before it takes a shortcut.
    """
    modules = (getattr(getattr(x, name, None), "__module__", None) or "" for name in methods)
    return all(module.startswith("keras_attention.") for module in modules)
