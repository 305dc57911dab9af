"""Checks of the arguments that say who attends to whom. `sizes` is always (B, N, F, T)."""

from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.support import checks


def check_padding(name: str, mask: Tensor | None, axes: str, shape: Shape) -> None:
    if mask is not None and len(mask.shape) > len(shape):
        raise ValueError(
            f"{name} is a padding mask, [{axes}]. A mask over pairs of tokens goes in "
            f"attention_mask. Received {name}.shape={tuple(mask.shape)}."
        )
    if mask is not None:
        is_shared = len(shape) > 1 and len(mask.shape) == len(shape) and mask.shape[0] == 1
        checks.shape(name, mask, axes, (1, *shape[1:]) if is_shared else shape)


def checked_prefix_lengths(x: Any, batch: int | None) -> Tensor | None:
    """`[B]` or `[1]`, as int32."""
    if x is None:
        return None
    x = checks.integers("prefix_lengths", x)
    checks.shape("prefix_lengths", x, "B", (batch,), broadcast=True)
    if not isinstance(x, keras.KerasTensor):
        backend.check(x >= 0, "prefix_lengths must be 0 or more, but some are negative.")
    return x


def checked_positions(x: Any, batch: int | None, length: int | None) -> Tensor | None:
    """`positions` as int32, `[B,T]` or `[1,T]`."""
    if x is None:
        return None
    x = checks.as_exact_tensor("positions", x)
    if checks.dtype_of(x) == "int64":
        checks.fits_in_32_bits("positions", x)
    x = checks.integers("positions", x)
    checks.rows("positions", x, "B, T", batch, length)
    return x


def checked_ids(name: str, x: Any) -> Tensor:
    """Ids as integers. Those of 64 bits are never cut down, since two might then be equal."""
    x = checks.as_exact_tensor(name, x)
    dtype = checks.dtype_of(x)
    if dtype in ("int64", "uint64") and backend.KEEPS_64_BITS:
        return ops.cast(x, "int64")
    if dtype == "float32" and not isinstance(x, keras.KerasTensor):
        backend.check(
            ops.abs(x) <= 2**24,
            f"{name} is float32, in which ids beyond 2**24 round to each other. Pass integers.",
        )
    return ops.cast(x, "int32") if dtype == "uint32" else checks.integers(name, x)


def pairwise(name: str, x: Tensor, sizes: Shape, padding_name: str) -> Tensor:
    """A mask or bias over pairs, `[B,F,T]` or `[B,N,F,T]`, as rank 4."""
    if len(x.shape) == 2:
        raise ValueError(
            f"{name} must be [B, F, T] or [B, N, F, T]; rank 2 is ambiguous. For an [F, T] matrix "
            f"pass {name}[None]; for [B, T] padding use {padding_name}. "
            f"Received {name}.shape={tuple(x.shape)}."
        )
    if len(x.shape) == 3:
        checks.shape(name, x, "B, F, T", (sizes[0], *sizes[2:]), broadcast=True)
        return ops.expand_dims(x, 1)
    checks.shape(name, x, "B, N, F, T", sizes, broadcast=True)
    return x


def checked_bias(name: str, x: Any, sizes: Shape) -> Tensor | None:
    """A bias on the scores as rank 4."""
    if x is None:
        return None
    x = checks.as_tensor(x)
    if checks.dtype_of(x) == "bool":
        raise ValueError(f"{name} is added to the scores, so it cannot be bool: pass it as a mask.")
    return pairwise(name, x, sizes, f"{name}[:, None]")
