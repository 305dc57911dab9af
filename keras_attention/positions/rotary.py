"""Rotary positions."""

from typing import Any

import numpy as np
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.scope import Scope
from keras_attention.positions.rotary_scaling import Scaling
from keras_attention.positions.scheme import PositionScheme, as_coordinates
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.tensors import wide_dtype, widen, with_axes


@register
class Rotary(PositionScheme):
    """Turns pairs of query and key features by their position, so that scores see only distance.

    From https://arxiv.org/abs/2104.09864. With R features rotated, pair i turns by
    `position / base^(2i/R)`.

    Args:
        base: sets the longest wavelength.
        pairing: `"half"` pairs feature i with i + R/2, as Llama does; `"interleaved"` pairs 2i
            with 2i + 1, as the paper does.
        fraction: the share of each head to rotate, from its start.
        scaling: a `LinearScaling`, `Llama3Scaling` or `YarnScaling`, for longer contexts.
        axis_count: A, for `coordinates` `[B,T,A]`. Each axis gets an equal run of the pairs, which
            it turns as if they were all.

    Example:
        >>> layer = ka.MultiHeadAttention(2, 8, position=ka.positions.Rotary(base=5e5))
        >>> tuple(layer(np.ones((1, 3, 6), "float32")).shape)
        (1, 3, 16)
    """

    takes_coordinates = True
    _rotate_takes_exact = Shortcut("rotate")
    _shares_angles = Shortcut("rotate", "frequencies", "add")

    def __init__(
        self,
        base: float = 10_000.0,
        pairing: str = "half",
        fraction: float = 1.0,
        scaling: Scaling | None = None,
        *,
        axis_count: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.axis_count = checks.count("axis_count", axis_count)
        self.base = checks.positive("base", base)
        self.pairing = checks.choice("pairing", pairing, "half", "interleaved")
        self.fraction = checks.positive("fraction", fraction)
        if fraction > 1:
            raise ValueError(f"fraction must be in (0, 1]. Received {fraction}.")
        if not (scaling is None or isinstance(scaling, Scaling)):
            raise ValueError(
                f"scaling must be an object such as LinearScaling(2.0). Received {scaling!r}."
            )
        self.scaling = scaling

    def frequencies(self, head_size: int) -> np.ndarray:
        """The angle per position of each rotated pair."""
        size = int(head_size * self.fraction + 1e-9)
        if size == 0 or size % 2:
            raise ValueError(
                "Rotary turns pairs of features, so head_size * fraction must be even and above 0. "
                f"Received head_size={head_size}, fraction={self.fraction}."
            )
        if size % (2 * self.axis_count):
            raise ValueError(
                f"axis_count={self.axis_count} must divide the {size // 2} pairs to turn. "
                f"Received head_size={head_size}, fraction={self.fraction}."
            )
        size //= self.axis_count
        frequencies = self.base ** (-np.arange(0, size, 2) / size)
        frequencies = self.scaling.scale(frequencies, self.base) if self.scaling else frequencies
        return np.tile(frequencies, self.axis_count)

    def build_for(self, size: int, head_count: int, head_size: int) -> None:
        self.frequencies(head_size)  # An odd size fails here, not at the first batch.
        self.built = True

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        return self._turn(heads, *self._cos_and_sin(heads, positions))

    def _rotate_in(self, scope: Scope, heads: Tensor, places: Any) -> Tensor:
        if not self._shares_angles:
            return super()._rotate_in(scope, heads, places)
        name = "rotary", "keys" if places is self._input_places(scope, "key") else "queries"
        own = self.base, self.fraction, self.scaling, self.axis_count
        given = *own, heads.shape[-1], checks.dtype_of(heads)
        cos, sin = scope.shared(name, lambda: self._cos_and_sin(heads, places), given)
        return self._turn(heads, cos, sin)

    def _cos_and_sin(self, heads: Tensor, places: Any) -> tuple[Tensor, Tensor]:
        """Each `[B,L,1,R/2]`."""
        dtype, frequencies = wide_dtype(checks.dtype_of(heads)), self.frequencies(heads.shape[-1])
        if coordinates := as_coordinates(self, places):
            axes = np.arange(len(frequencies)) * self.axis_count // len(frequencies)
            angles = with_axes(coordinates.angles(np.asarray(frequencies), axes, dtype), 2)
        else:
            frequencies = ops.convert_to_tensor(frequencies, dtype)
            angles = with_axes(ops.cast(places, dtype), 2, 3) * frequencies
        magnitude = self.scaling.magnitude if self.scaling else 1.0
        return ops.cos(angles) * magnitude, ops.sin(angles) * magnitude

    def _turn(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x, count = widen(heads), cos.shape[-1]
        turned = x if 2 * count == x.shape[-1] else x[..., : 2 * count]
        # Not two slices: without XLA, TensorFlow writes their gradients one number at a time.
        if self.pairing == "half":
            first, second = ops.split(turned, 2, axis=-1)
        else:
            first, second = ops.unstack(ops.reshape(turned, (*ops.shape(x)[:3], count, 2)), axis=-1)
        parts = [first * cos - second * sin, second * cos + first * sin]
        if self.pairing == "interleaved":
            parts = [ops.reshape(ops.stack(parts, axis=-1), (*ops.shape(x)[:3], 2 * count))]
        if 2 * count < x.shape[-1]:
            parts.append(x[..., 2 * count :])
        return ops.cast(ops.concatenate(parts, axis=-1), heads.dtype)
