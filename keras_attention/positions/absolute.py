"""Schemes that add a vector for each position to the inputs."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.arguments import check_padding
from keras_attention.core.coordinates import Coordinates, as_argument
from keras_attention.core.token_positions import token_positions
from keras_attention.positions.scheme import PositionScheme, as_coordinates, rounded
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.keras_masks import padding_of
from keras_attention.support.overrides import Shortcut
from keras_attention.support.target_device import on_device
from keras_attention.support.templates import checked_seed, fresh_initializer
from keras_attention.support.tensors import fill, for_batch, indices, wide_dtype, zero_rows


class _Absolute(PositionScheme):
    """Can also be called on `[..., L, D]`, as a layer of its own."""

    _call_takes_exact = Shortcut("call")

    @backend.untransformed
    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x, real = backend.densify(x)
        if real is not None and kwargs.get("mask") is None:
            kwargs["mask"] = real
        if (given := kwargs.get("coordinates")) is not None:
            kwargs["coordinates"] = as_argument("coordinates", given, self._call_takes_exact)
        return super().__call__(x, *args, **kwargs)

    def build_for(self, size: int, head_count: int, head_size: int) -> None:
        if not self.built:
            self.build((None, None, size))

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 2 or input_shape[-1] is None:
            raise ValueError(
                f"{type(self).__name__} takes [..., L, D] with a known D. Received {input_shape}."
            )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def call(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        coordinates: Tensor | None = None,
    ) -> Tensor:
        mask, shape = padding_of(x, mask), ops.shape(x)
        check_padding("mask", mask, "..., L", x.shape[:-1])
        mask = for_batch(mask, x) if len(shape) > 2 else mask
        if coordinates is not None:
            if not self.takes_coordinates or positions is not None or len(shape) != 3:
                raise ValueError(
                    "coordinates need a scheme that takes them, such as Sinusoidal, an input "
                    f"[B, L, D], and no positions. Received {type(self).__name__} and {x.shape}."
                )
            places = Coordinates.read("coordinates", coordinates, "B, L", x.shape[:2], mask)
            places = places.without_padding(mask)
            return self._add_in(ops.cast(x, self.compute_dtype), places, mask)
        if positions is not None:
            positions = checks.integers("positions", positions)
            checks.shape("positions", positions, "..., L", x.shape[:-1], broadcast=True)
        elif mask is None:
            positions = indices(shape[-2])
        else:
            rows = ops.reshape(mask, (math.prod(shape[:-2]), shape[-2]))
            positions = ops.reshape(token_positions(shape[-2], rows), shape[:-1])
        return self.add(ops.cast(x, self.compute_dtype), zero_rows(positions, mask))


@register
class Sinusoidal(_Absolute):
    """Adds `sin(p / base^(2i/D))` at feature 2i and the cosine at 2i+1, at any length.

    From https://arxiv.org/abs/1706.03762.

    Args:
        base: sets the longest wavelength.
        axis_count: A, for `coordinates` `[B,T,A]`. Each axis gets an equal run of the features,
            which it encodes as if they were all.

    Example:
        >>> encoded = ka.positions.Sinusoidal()(np.zeros((1, 2, 2), "float32"))
        >>> keras.ops.convert_to_numpy(encoded)[0, 0].tolist()
        [0.0, 1.0]
    """

    takes_coordinates = True
    _table_takes_exact = Shortcut("table")
    _add_takes_exact = Shortcut("add")

    def __init__(self, base: float = 10_000.0, *, axis_count: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base = checks.positive("base", base)
        self.axis_count = checks.count("axis_count", axis_count)

    def table(self, positions: Tensor, size: int) -> Tensor:
        """The encodings of `positions`, on a new last axis of `size`."""
        if size % self.axis_count:
            raise ValueError(
                f"axis_count={self.axis_count} must divide the width. Received {size}."
            )
        dtype, run = wide_dtype(self.compute_dtype), size // self.axis_count
        axes, features = np.divmod(np.arange(size), run)
        frequencies = self.base ** (-(features // 2 * 2) / run)
        places = positions if isinstance(positions, Coordinates) else checks.as_tensor(positions)
        if coordinates := as_coordinates(self, places):
            angles = coordinates.angles(frequencies, axes, dtype)
        else:
            frequencies = ops.convert_to_tensor(frequencies, dtype)
            angles = ops.expand_dims(ops.cast(places, dtype), -1) * frequencies
        is_sine = ops.convert_to_tensor(features % 2 == 0)
        return ops.cast(ops.where(is_sine, ops.sin(angles), ops.cos(angles)), self.compute_dtype)

    def add(self, x: Tensor, positions: Tensor) -> Tensor:
        places = positions if self._table_takes_exact else rounded(positions)
        return x + self.table(places, x.shape[-1])


@register
class Learned(_Absolute):
    """Adds a trained vector for each position, held in the variable `embeddings`.

    A position outside the table is an error. Compiled code cannot raise one, and gives NaN there.

    Args:
        max_length: the number of positions.
        initializer: by default truncated normal with stddev 0.02.
        seed: for the initial weights.

    Example:
        >>> layer = ka.positions.Learned(16)
        >>> _ = layer(np.zeros((1, 3, 8), "float32"))
        >>> tuple(layer.embeddings.shape)
        (16, 8)
    """

    max_length: int

    def __init__(
        self, max_length: int, *, initializer: Any = None, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.max_length = checks.count("max_length", max_length)
        self.seed = checked_seed(seed)
        initializer = initializer or keras.initializers.TruncatedNormal(stddev=0.02)
        self.initializer = fresh_initializer(initializer, "embeddings", self.seed)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        shape = self.max_length, input_shape[-1]
        self.embeddings = self.add_weight(
            shape, self.initializer, name="embeddings", autocast=False
        )

    def add(self, x: Tensor, positions: Tensor) -> Tensor:
        checks.shape("x", x, "..., D", (*x.shape[:-1], self.embeddings.shape[1]))
        positions = on_device(positions)
        inside = (positions >= 0) & (positions < self.max_length)
        backend.check(
            inside,
            f"The sequence is longer than Learned's max_length={self.max_length}, "
            "or a position is negative.",
        )
        rows = ops.take(self.embeddings, ops.clip(positions, 0, self.max_length - 1), axis=0)
        return x + ops.cast(fill(ops.expand_dims(inside, -1), rows, float("nan")), x.dtype)
