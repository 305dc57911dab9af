"""What this package knows of a program that it makes itself, and a graph cannot find out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Inference(NamedTuple):
    is_ours: bool = False  # No gradient will be asked of it.
    without_xla: bool = False  # It is a TensorFlow graph, so its shapes may depend on values.
    owns_caches: bool = False  # Nobody else holds its caches, so a step may overwrite them.
    longest: int | None = None  # No sequence is longer, whatever its shape leaves open.
    widened: Callable[[Any], Any] | None = None  # From int8 codes to the same as floats.


_current = ContextVar("inference", default=Inference())  # noqa: B039  A tuple cannot change.
inference = _current.get


@contextmanager
def inferring(**facts: Any) -> Iterator[None]:
    token = _current.set(inference()._replace(is_ours=True, **facts))
    try:
        yield
    finally:
        _current.reset(token)
