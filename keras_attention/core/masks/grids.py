"""Grids whose cells are numbered in row-major order."""

import math
from typing import Any

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.layout import Layout
from keras_attention.support import checks


def checked_shape(name: str, shape: Any) -> tuple[int, ...]:
    if not (isinstance(shape, list | tuple) and shape):
        raise ValueError(f"{name} must list the size of each axis, as (8, 8). Received {shape!r}.")
    return tuple(checks.count(f"Each size of {name}", size) for size in shape)


def unravel(positions: Tensor, shape: tuple[int, ...]) -> list[Tensor]:
    """The index of each position along each axis. Only the first can be out of range."""
    cell: list[Tensor] = []
    for size in reversed(shape[1:]):
        before = positions // size
        cell.insert(0, positions - before * size)
        positions = before
    return [positions, *cell]


def check_covers(shape: tuple[int, ...], layout: Layout) -> None:
    """Require that every real key of `layout` has a cell."""
    count, length = math.prod(shape), layout.target_length
    message = f"A grid of shape {shape} has cells for the positions 0 … {count - 1} only."
    if layout.counts_slots and isinstance(length, int):
        backend.check(length <= count, f"{message} Received {length} tokens.")
        return
    is_inside = (layout.key_positions >= 0) & (layout.key_positions < count)
    backend.check(is_inside if layout.key_mask is None else is_inside | ~layout.key_mask, message)
