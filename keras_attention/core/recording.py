"""Collecting attention weights from an ordinary call, so that they share its code path."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras

from keras_attention.backend.types import Tensor


class _State(threading.local):
    records: list[tuple[keras.Layer, Tensor]] | None = None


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
