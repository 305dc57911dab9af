"""Moving each row's real tokens to its front, which turns any padding into a length.

A token's slot is then its position, so a kernel's own causal mask and window are right.
"""

from typing import Any, NamedTuple

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.scope import Scope
from keras_attention.core.token_positions import real_first
from keras_attention.support.tensors import indices, pad_to, zero_rows


class Compaction(NamedTuple):
    """The moves between L slots with padding and W ≥ L slots with the real tokens first."""

    lengths: Tensor  # [B]
    origins: Tensor  # [B, W]: where each of the new slots reads from
    is_filled: Tensor  # [B, W]
    destinations: Tensor  # [B, L]
    real: Tensor  # [B, L]

    @classmethod
    def of(cls, scope: Scope, real: Tensor, x: Tensor, width: int | None = None) -> "Compaction":
        """For the sequences `x`. W is `width`, or else L."""

        def compute() -> Compaction:
            batch, length = ops.shape(x)[:2]
            flags = ops.broadcast_to(real, (batch, length))
            counts = ops.cast(ops.cumsum(ops.cast(flags, "int32"), axis=1), "int32")
            lengths = ops.sum(ops.cast(flags, "int32"), axis=1, keepdims=True)
            origins = real_first(flags)
            destinations = ops.where(flags, counts - 1, lengths + indices(length) - counts)
            origins = pad_to(origins, width) if width else origins
            is_filled = indices(width or length) < lengths
            return cls(lengths[:, 0], origins, is_filled, destinations, flags)

        side = "keys" if real is scope.key_mask else "queries"
        return scope.shared(f"compacted {side}", compute, given=(x.shape[0], width))

    def compact(self, x: Tensor) -> Tensor:
        """`[B,L,N,H]` as `[B,W,N,H]`. The slots past a row's length are finite, if `x` is."""
        return _move(x, (self.origins, None), (self.destinations, self.real))

    def restore(self, x: Tensor) -> Tensor:
        """The inverse, with zeros at padding whatever stood past the lengths."""
        return _move(x, (self.destinations, self.real), (self.origins, self.is_filled))


def _move(x: Tensor, there: tuple[Tensor, Tensor | None], back: tuple[Tensor, Tensor]) -> Tensor:
    """A gather whose gradient is the gather `back`. The automatic one would be a slow scatter."""

    def take(x: Tensor, slots: Tensor, real: Tensor | None) -> Tensor:
        return zero_rows(backend.kernels.take_tokens(x, slots), real)

    def forward(inputs: list[Tensor], moves: Any) -> Any:
        return take(inputs[0], *moves[0]), ()

    def backward(inputs: list[Tensor], moves: Any, saved: Any, upstream: Tensor) -> list[Tensor]:
        return [take(upstream, *moves[1])]

    return backend.with_gradient(forward, backward, [x], (there, back))
