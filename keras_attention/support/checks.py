"""Checks of arguments and shapes, with the errors that they raise."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor

INT32_MAX = 2**31 - 1  # Positions and counts are int32, and a size may be given as sys.maxsize.


def count(name: str, value: Any, minimum: int = 1) -> int:
    """`value`, which must be an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}. Received {value!r}.")
    return int(value)


def optional_count(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else count(name, value, minimum)


def number(name: str, value: Any) -> float:
    """`value`, which must be a finite number."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and abs(float(value)) < float("inf")):
        raise ValueError(f"{name} must be a finite number. Received {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value) <= 0:
        raise ValueError(f"{name} must be above 0. Received {value!r}.")
    return float(value)


def probability(name: str, value: Any) -> float:
    if not 0 <= number(name, value) < 1:
        raise ValueError(f"{name} must be a probability in [0, 1). Received {value!r}.")
    return float(value)


def choice(name: str, value: Any, *options: Any) -> Any:
    if value not in options:
        raise ValueError(f"{name} must be one of {options}. Received {value!r}.")
    return value


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def as_tensor(x: Any) -> Tensor:
    """`x` as a backend tensor; a symbolic Keras tensor stays as it is."""
    return x if isinstance(x, keras.KerasTensor) else ops.convert_to_tensor(x)


def known_rank(name: str, x: Tensor) -> None:
    """In a TensorFlow graph, as after `tf.py_function`, not even a tensor's rank need be known."""
    if getattr(getattr(x, "shape", ()), "rank", 0) is None:
        raise ValueError(
            f"{name} must have a known rank. Give it one with tf.ensure_shape or a tf.TensorSpec, "
            "in which sizes may be None."
        )


def fits(actual: Sequence[int | None], wanted: Sequence[int | None]) -> bool:
    """Whether two static shapes may be the same. None matches every size."""
    pairs = zip(actual, wanted, strict=True)
    return len(actual) == len(wanted) and all(a is None or b is None or a == b for a, b in pairs)


def shape(name: str, x: Tensor, axes: str, sizes: Shape, broadcast: bool = False) -> None:
    """Require the static shape `sizes`, whose axes are named as in "B, T". None matches all."""
    known_rank(name, x)
    actual = tuple(x.shape)
    if not fits([None if broadcast and size == 1 else size for size in actual], sizes):
        expected = f"[{axes}] = {tuple(sizes)}" + (", where any axis may be 1" if broadcast else "")
        raise ValueError(f"{name} must have shape {expected}. Received {name}.shape={actual}.")


def rows(name: str, x: Tensor, axes: str, batch: int | None, length: int | None) -> None:
    """Require one entry for each token, in a row for each of the batch or in one row for all."""
    shared = len(x.shape) == 2 and x.shape[0] == 1
    shape(name, x, axes, (1 if shared else batch, length))


def once_or_per_row(name: str, x: Tensor, row_count: int | Tensor) -> None:
    """`x` is a scalar or `[B]`. In a graph, `row_count` may be known only when it runs."""
    if len(x.shape) and (given := x.shape[0]) is not None:
        each = f"each of the {row_count} rows" if isinstance(row_count, int) else "each row"
        message = f"{name} must be one integer, or one for {each}. Received {given}."
        backend.check(row_count == given, message)


def boolean(name: str, mask: Any) -> Tensor:
    """A mask of bools, integers or floats as bools. Known values other than 0 and 1 are refused."""
    mask = as_tensor(mask)
    if dtype_of(mask) == "bool":
        return mask
    if not isinstance(mask, keras.KerasTensor):
        backend.check(
            ops.logical_or(ops.equal(mask, 0), ops.equal(mask, 1)),
            f"{name} must hold only 0 and 1 (or False and True), but it has other values. "
            "An additive mask of 0 and -inf is a bias: pass it as one.",
        )
    return ops.cast(mask, "bool")


def as_exact_tensor(name: str, x: Any) -> Tensor:
    """`x` as a tensor. Integers that would not survive that are refused."""
    if isinstance(x, list | tuple) and any(map(is_tensor, keras.tree.flatten(x))):
        return as_tensor(x)
    exact = x if is_tensor(x) else as_array(name, x)
    survives_conversion(name, exact)
    return x if is_tensor(x) else as_tensor(exact if exact.dtype == "int64" else x)


def as_array(name: str, rows: Any) -> np.ndarray:
    try:
        return np.asarray(rows)
    except ValueError as error:
        raise ValueError(f"The rows of {name} must be of one length: pad them.") from error


def survives_conversion(name: str, x: Any) -> None:
    """Beyond TensorFlow, Keras cuts integers to 32 bits as it makes tensors or batches."""
    if str(getattr(x, "dtype", "")).endswith("int64") and not backend.KEEPS_64_BITS:
        fits_in_32_bits(name, x if is_tensor(x) else np.asarray(x))


def fits_in_32_bits(name: str, x: Any) -> None:
    if isinstance(x, keras.KerasTensor):
        return
    # With operators, since `keras.ops` would cut the numbers down first.
    holds = (x >= -(2**31)) & (x <= INT32_MAX)
    backend.check(holds, f"{name} must fit in 32 bits, but has larger numbers.")


def is_tensor(x: Any) -> bool:
    return ops.is_tensor(x) or isinstance(x, keras.KerasTensor)


def integers(name: str, x: Any) -> Tensor:
    """Whole numbers as int32. Floats pass, since they are `keras.Input`'s default.

    A number beyond int32 becomes the nearest one within it, where a cast would give any other.
    """
    x = as_tensor(x)
    dtype = dtype_of(x)
    if not isinstance(x, keras.KerasTensor):
        if "float" in dtype:
            holds = ops.equal(x, ops.floor(x))
            backend.check(holds, f"{name} must hold integers, but has fractions.")
        elif dtype == "int64":
            x = ops.clip(x, -(2**31), INT32_MAX)
    return ops.cast(x, "int32")


def width(name: str, sizes: Shape, size_name: str, size: int, least_rank: int = 2) -> None:
    """Require that the static shape `sizes` of the input `name` ends in `size`."""
    if len(sizes) < least_rank or sizes[-1] not in (None, size):
        raise ValueError(
            f"{name} must have rank {least_rank} or more, and a last axis of {size_name}={size}. "
            f"Received {name}.shape={tuple(sizes)}."
        )
