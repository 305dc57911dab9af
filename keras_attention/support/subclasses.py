"""Telling a user's own method from ours."""

from typing import Any


def keeps_our(x: Any, *methods: str) -> bool:
    """Whether each of these methods of `x` is the one that this package defines.

    Our layers have shortcuts among themselves. An override must not be passed by, and expects the
    documented arguments, so a caller asks this before it takes a shortcut.
    """
    return all(_defining_module(x, name).startswith("keras_attention.") for name in methods)


def _defining_module(x: Any, name: str) -> str:
    # By the class, since `functools.wraps` gives an override its parent's `__module__`.
    owner = getattr(x, "__dict__", {}).get(name)
    owner = owner or next((kind for kind in type(x).__mro__ if name in vars(kind)), None)
    return getattr(owner, "__module__", None) or ""
