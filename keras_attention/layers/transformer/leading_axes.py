"""Any number of leading batch axes, folded into the one that attention takes."""

import math
from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.coordinates import Coordinates
from keras_attention.core.masks import Mask
from keras_attention.support import checks
from keras_attention.support.tensors import for_batch, with_axes


def for_each_row(x: Tensor, sequences: Tensor | None) -> Tensor:
    """`for_batch`, unless `sequences` is one bare sequence, whose first axis is no batch."""
    return for_batch(x, sequences) if sequences is not None and len(sequences.shape) > 2 else x


class LeadingAxes:
    """The axes of `x` before its last two. With exactly one, every method changes nothing."""

    def __init__(self, x: Tensor) -> None:
        self.static = tuple(x.shape[:-2])
        self.is_symbolic = isinstance(x, keras.KerasTensor)
        self.sizes = self.static if self.is_symbolic else ops.shape(x)[:-2]

    def fold(self, name: str, x: Tensor | None, trailing: int) -> Tensor | None:
        """`x`, which has `trailing` axes after the leading ones, with one batch axis."""
        if x is None or len(self.static) == 1:
            return x
        x = checks.as_tensor(x)
        wanted = (*self.static, *[None] * trailing)
        checks.shape(name, x, "leading axes" + ", ·" * trailing, wanted, broadcast=True)
        if self.is_symbolic or isinstance(x, keras.KerasTensor):
            batch = None if None in self.static else math.prod(self.static)
            return keras.KerasTensor((batch, *x.shape[len(self.static) :]), checks.dtype_of(x))
        rest = ops.shape(x)[len(self.static) :]
        x = ops.broadcast_to(x, (*self.sizes, *rest))
        return ops.reshape(x, (math.prod(self.sizes), *rest))

    def fold_pairs(self, name: str, x: Any) -> Tensor | None:
        """A mask or bias `[..., F, T]` or `[..., N, F, T]`; `[1, F, T]` serves at any rank."""
        if x is None or len(self.static) == 1 or isinstance(x, Mask):
            return x
        x = checks.as_tensor(x)
        if (len(x.shape) == 3 and x.shape[0] == 1) or (len(x.shape) == 2 and self.static):
            return x  # The attention layer refuses rank 2, and says why.
        has_heads = len(x.shape) == len(self.static) + 3
        return self.fold(name, x, 3 if has_heads else 2)

    def fold_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The tensor arguments of a block or a stack, each folded by what its name says it is."""

        def folded(name: str, x: Any) -> Tensor | None:
            if "attention_" in name:
                return self.fold_pairs(name, x)
            if name == "coordinates":
                return Coordinates(self.fold(name, x.parts, 3))
            if name == "condition":
                return self.fold(name, self._of_rows(checks.as_tensor(x)), 1)
            if name == "prefix_lengths":
                return self.fold(name, x, 0)
            return self.fold(name, x, 2 if name in ("x", "encoder_output") else 1)

        return {name: folded(name, x) for name, x in arguments.items()}

    def _of_rows(self, x: Tensor) -> Tensor:
        """`[B,C]` with an axis of 1 for each further leading axis."""
        return with_axes(x, *[1] * (len(self.static) - 1)) if len(x.shape) == 2 else x

    @property
    def sequences_per_row(self) -> Tensor:
        return 1 if self.is_symbolic else math.prod(self.sizes[1:])

    def unfold(self, x: Tensor) -> Tensor:
        return x if len(self.static) == 1 else ops.reshape(x, (*self.sizes, *ops.shape(x)[1:]))
