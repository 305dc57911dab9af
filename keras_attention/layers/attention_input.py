"""`AttentionInput`, and reading Swift's matrix forms as batches of sequences."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention.core import backend, checks
from keras_attention.core.types import Shape, Tensor


class _Fields(NamedTuple):
    source: Tensor
    target: Tensor
    mask: Tensor | None
    batch_size: Tensor | int | None


class AttentionInput(_Fields):
    """The inputs of one call of `MultiHeadAttention`.

    Args:
        source: the sequence that attends: `[B,F,D]`, or the matrix `[B*F,D]`.
        target: the sequence attended to: `[B,T,D]`, or the matrix `[B*T,D]`.
        mask: `[B,F,T]` or the flat `[B,F*T]`; True or 1 means attend.
        batch_size: B, an integer or a tensor. Matrices need it.

    Example:
        >>> source, target = np.ones((6, 4), "float32"), np.ones((10, 4), "float32")
        >>> inputs = ka.AttentionInput(source, target, np.ones((2, 15)), batch_size=2)
        >>> tuple(ka.MultiHeadAttention(2, 8)(inputs).shape)
        (2, 3, 16)
    """

    def __new__(
        cls,
        source: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        batch_size: Tensor | int | None = None,
    ) -> "AttentionInput":
        if hasattr(source, "shape") and hasattr(target, "shape"):  # Tree maps put anything here.
            _check_ranks(tuple(source.shape), tuple(target.shape))
        return super().__new__(cls, source, target, mask, batch_size)

    def as_arguments(self) -> dict[str, Any]:
        """The keyword arguments of the same call. Keras passes on neither a tuple nor its ints."""
        mask = None if self.mask is None else checks.as_tensor(self.mask)
        mask_name = "flat_mask" if mask is not None and len(mask.shape) == 2 else "attention_mask"
        arguments = {mask_name: mask, "batch_size": self.batch_size}
        return {name: value for name, value in arguments.items() if value is not None}


def _check_ranks(source: Shape, target: Shape) -> None:
    if len(source) != len(target) or len(source) not in (2, 3):
        raise ValueError(
            "source and target must both have rank 3, or both rank 2 as matrices. "
            f"Received source.shape={source}, target.shape={target}."
        )


def known_batch_size(batch_size: Any) -> Tensor | int | None:
    """`batch_size` as an int if its value can be read, else as a scalar tensor."""
    if not hasattr(batch_size, "shape"):
        return checks.optional_count("batch_size", batch_size)
    checks.shape("batch_size", batch_size, "", ())
    if isinstance(batch_size, keras.KerasTensor) or not backend.is_concrete(batch_size):
        return batch_size
    return checks.count("batch_size", int(checks.integers("batch_size", batch_size)))


@dataclass(frozen=True)
class Form:
    """How the inputs of one call are laid out, and how to read each as `[B,L,D]`."""

    rank: int
    batch_size: Tensor | int | None
    wide: bool  # matrices are [B, L*D], not [B*L, D]

    @classmethod
    def of(
        cls, source: Shape, target: Shape, batch_size: Any, stated_sizes: tuple[int | None, ...]
    ) -> "Form":
        _check_ranks(source, target)
        wide = len(source) == 2 and batch_size is None
        if wide and (None in stated_sizes or (source[1], target[1]) == stated_sizes):
            raise ValueError(
                f"Matrix inputs need batch_size. Received source.shape={source}, batch_size=None."
            )
        return cls(len(source), batch_size, wide)

    def shape(self, name: str, x: Tensor, size: int) -> Shape:
        """The static `(B, L)` of the input `x`, whose tokens have `size` features."""
        batch = self.batch_size if isinstance(self.batch_size, int) else None
        received = f"Received {name}.shape={tuple(x.shape)}"
        if self.wide:
            if x.shape[1] is not None and x.shape[1] % size:
                raise ValueError(f"{name}_size={size} must divide the width. {received}.")
            return x.shape[0], None if x.shape[1] is None else x.shape[1] // size
        if len(x.shape) != self.rank or x.shape[-1] not in (None, size):
            raise ValueError(
                f"{name} must have rank {self.rank} and a last axis of {name}_size={size}. "
                f"{received}."
            )
        if self.rank == 3:
            if None not in (batch, x.shape[0]) and batch != x.shape[0]:
                raise ValueError(f"batch_size={batch} must equal the first axis. {received}.")
            return tuple(x.shape[:2])
        if batch is None or x.shape[0] is None:
            return batch, None
        if x.shape[0] % batch:
            raise ValueError(f"batch_size={batch} must divide the number of rows. {received}.")
        return batch, x.shape[0] // batch

    def sequences(self, name: str, x: Tensor, size: int) -> Tensor:
        """`x` as `[B,L,size]`."""
        if self.rank == 3:
            return x
        rows, width = ops.shape(x)
        if self.wide:
            return ops.reshape(x, (rows, width // size, size))
        batch = self.batch_size
        batch = batch if isinstance(batch, int) else checks.integers("batch_size", batch)
        backend.check(rows % batch == 0, f"batch_size must divide the number of rows of {name}.")
        return ops.reshape(x, (batch, rows // batch, size))

    def padding(self, name: str, mask: Tensor | None, x: Tensor) -> Tensor | None:
        """The padding mask of the sequences `x` as `[B,L]`; a matrix's own mask is `[B*L]`."""
        if mask is None or self.rank == 3 or len(mask.shape) != 1:
            return mask
        batch, length = x.shape[:2]
        checks.shape(name, mask, "B*L", (None if None in (batch, length) else batch * length,))
        return ops.reshape(mask, ops.shape(x)[:2])
