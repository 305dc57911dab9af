"""Collecting attention's weights, or the paths that it takes, from an ordinary call."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras

from keras_attention.backend.types import Tensor


class _State(threading.local):
    records: list[tuple[keras.Layer, Tensor]] | None = None
    paths: list[tuple[keras.Layer | None, tuple[str, str]]] | None = None


_state = _State()


@contextmanager
def recording(enabled: bool = True) -> Iterator[list[tuple[keras.Layer, Tensor]]]:
    """Give a list that gains (layer, weights) for each attention that this thread computes."""
    records: list[tuple[keras.Layer, Tensor]] = []
    outer, _state.records = _state.records, records if enabled else None
    try:
        yield records
    finally:
        _state.records = outer


def is_recording() -> bool:
    return _state.records is not None


def record(layer: keras.Layer, weights: Callable[[], Tensor]) -> None:
    """Compute and keep a layer's weights, but only inside `recording()`."""
    if _state.records is not None:
        _state.records.append((layer, weights()))


@contextmanager
def listing_paths() -> Iterator[list[tuple[keras.Layer | None, tuple[str, str]]]]:
    """Give a list that gains (layer, (path, reason)) for each attention, likewise."""
    paths: list[tuple[keras.Layer | None, tuple[str, str]]] = []
    outer, _state.paths = _state.paths, paths
    try:
        yield paths
    finally:
        _state.paths = outer


@contextmanager
def attending(layer: keras.Layer) -> Iterator[None]:
    """List what attends inside as one use of `layer`, be it in a sublayer or in a loop."""
    paths = _state.paths
    start = len(paths or ())
    yield
    if paths is not None and paths[start:]:
        paths[start:] = [(layer, paths[-1][1])]


def note_path(name: str, reason: str) -> None:
    if _state.paths is not None:
        _state.paths.append((None, (name, reason)))
