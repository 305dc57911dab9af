"""Refusing coordinates that have lost digits before a layer sees them.

Keras's `fit`, `evaluate` and `predict` cast float64 arrays to float32, in which Unix seconds are
128 apart, and may cut int64 to 32 bits. A float64 `keras.Input` then widens what is left.
"""

import inspect

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support.target_device import is_portable
from keras_attention.support.tensors import fill

WHOLE_LIMIT = 2.0**24  # Beyond it, float32 skips whole numbers.
FRACTION_LIMIT = 2.0**16  # Beyond it, float32's steps are over 1/256.
_STEPS = ("_step", "step_on_data", "_on_batch", "fit", "evaluate", "predict")  # Keras's functions


def required(holds: Tensor, x: Tensor, message: str) -> Tensor:
    """`x` if all of `holds`. Otherwise an error, or NaN where compiled code cannot fail."""
    if is_portable():
        return x
    backend.check(holds, message)
    return fill(ops.all(holds), x, float("nan"))


def keeps_whole_numbers(x: Tensor, real: Tensor | None = None) -> Tensor:
    """Whether float32 tells apart all whole numbers up to `x`, which is `[..., L, A]`."""
    return ~ops.any(ops.abs(_counted(x, real)) > WHOLE_LIMIT)


def keeps_fractions(x: Tensor, real: Tensor | None) -> Tensor:
    """False for a row that has fractions, and has spent its digits on starting far from zero."""
    size = ops.abs(_counted(x, real))
    is_far = ~ops.any((size <= FRACTION_LIMIT) & _counts(x, real), axis=-2)
    had_fraction = ops.not_equal(size, ops.floor(size)) | (size > WHOLE_LIMIT / 2)
    return ~ops.any(is_far & ops.any(had_fraction, axis=-2))


def has_no_wrap(x: Tensor, real: Tensor | None) -> Tensor:
    """Integers that were cut to 32 bits keep their differences, unless they reach both ends."""
    x = _counted(x, real)
    return ~ops.any(ops.any(x > 2.0**30, axis=-2) & ops.any(x < -(2.0**30), axis=-2))


def is_in_a_keras_step() -> bool:
    """Whether Keras has prepared the data. Nothing but the call stack tells."""
    frame = inspect.currentframe()
    while frame is not None and not (
        frame.f_globals.get("__name__", "").startswith("keras.")
        and frame.f_code.co_name.endswith(_STEPS)
    ):
        frame = frame.f_back
    return frame is not None


def _counts(x: Tensor, real: Tensor | None) -> Tensor:
    """Padding may hold anything, and a token that a mask hides may hold NaN."""
    is_finite = ops.abs(x) < float("inf")
    return is_finite if real is None else is_finite & ops.expand_dims(real, -1)


def _counted(x: Tensor, real: Tensor | None) -> Tensor:
    return fill(_counts(x, real), x)
