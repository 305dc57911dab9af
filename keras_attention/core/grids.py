"""Grids whose cells are numbered in row-major order."""

import math
from typing import TYPE_CHECKING, Any

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support import checks

if TYPE_CHECKING:
    from keras_attention.core.scope import Scope


def checked_shape(name: str, shape: Any) -> tuple[int, ...]:
    if not (isinstance(shape, list | tuple) and shape):
        raise ValueError(f"{name} must list the size of each axis, as (8, 8). Received {shape!r}.")
    return tuple(checks.count(f"Each size of {name}", size) for size in shape)


def places_of(positions: Tensor, shape: tuple[int, ...]) -> list[Tensor]:
    """The place of each position along each axis. Only that on the first can be out of range."""
    places: list[Tensor] = []
    for size in reversed(shape[1:]):
        before = positions // size
        places.insert(0, positions - before * size)
        positions = before
    return [positions, *places]


def check_filled(shape: tuple[int, ...], scope: "Scope") -> None:
    """Require that every real key of `scope` has a cell."""
    count, length = math.prod(shape), scope.target_length
    message = f"A grid of shape {shape} has cells for the positions 0 … {count - 1} only."
    if scope.counts_slots and isinstance(length, int):
        backend.check(length <= count, f"{message} Received {length} tokens.")
        return
    is_inside = (scope.key_positions >= 0) & (scope.key_positions < count)
    backend.check(is_inside if scope.key_mask is None else is_inside | ~scope.key_mask, message)
