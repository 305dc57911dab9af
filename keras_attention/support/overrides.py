"""Fast paths that hold only while a subclass leaves certain methods alone."""

from typing import Any


class Shortcut:
    """A class attribute that is true unless one of `methods` is overridden.

    A class declares one for each fast path that bypasses its public methods, or that passes them
    more than the documented arguments. Callers take the documented route when it is false:

        class Block(Layer):
            _takes_scope = Shortcut("__call__", "call")

    It compares with the class that declares it, so a class of this package that overrides one of
    the methods and still supports the fast path declares it again.
    """

    def __init__(self, *methods: str) -> None:
        self._methods = methods

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner

    def __get__(self, x: Any, kind: type | None = None) -> bool:
        return x is None or not is_overridden(x, self._owner, *self._methods)


def is_overridden(x: Any, owner: type, *methods: str) -> bool:
    """Whether `x`, or its class, replaces any of these methods of `owner`."""
    return any(
        name in vars(x) or getattr(type(x), name) is not getattr(owner, name) for name in methods
    )
