"""Times and places, held exactly in float32.

A Unix time has more digits than float32, and JAX and TPUs have no wider number. So a coordinate is
kept as a few parts of 24 bits, from which differences and angles are computed without loss.
"""

from fractions import Fraction
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.core import lost_digits
from keras_attention.core.token_positions import take_columns
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.tensors import fill, with_axes, zero_rows

PART_COUNT = 4  # The fraction, then the whole number's digits, lowest first.
_BASE, _HALF = 2**24, 2**12  # A product of two numbers below `_HALF` is exact.


@register
class Coordinates:
    """`parts` is `[..., L, A, PART_COUNT]`; until it is `checked`, the axis A may be missing.

    They have no gradient.
    """

    def __init__(self, parts: Tensor) -> None:
        self.parts = parts

    @classmethod
    def of(cls, name: str, x: Any) -> "Coordinates":
        """From numbers of any real dtype, which are split before Keras can round them."""
        if isinstance(x, Coordinates):
            return x
        if checks.is_tensor(x) and checks.dtype_of(x) in ("float16", "bfloat16"):
            raise ValueError(
                f"{name} are {checks.dtype_of(x)}, which is too coarse for them. Under mixed "
                "precision a layer or model of your own casts its inputs: give it autocast=False."
            )
        x = backend.densify(x)[0]
        if isinstance(x, keras.KerasTensor):
            return cls(keras.KerasTensor((*x.shape, PART_COUNT), "float32"))
        if ops.is_tensor(x):
            checks.known_rank(name, x)
            dtype, library = checks.dtype_of(x), ops
            x = ops.stop_gradient(x)
        else:
            x, library = np.asarray(x), np
            dtype = x.dtype.name
        if "int" not in dtype and "float" not in dtype:
            raise ValueError(
                f"{name} must be real numbers; give dates as seconds or days. Received {dtype}."
            )
        if library is np:
            x = x.astype("int64" if "int" in dtype else "float64")
            with np.errstate(invalid="ignore"):  # Padding may hold anything.
                return cls(ops.convert_to_tensor(np.stack(_split(x, np), -1), "float32"))
        if not dtype.endswith("64"):
            x = ops.cast(x, "int32" if "int" in dtype else "float32")
        return cls(ops.stack([ops.cast(part, "float32") for part in _split(x, ops)], -1))

    @classmethod
    def read(
        cls, name: str, x: Any, axes: str, tokens: Shape, real: Tensor | None
    ) -> "Coordinates":
        """A call's argument, `checked`. `real` marks the tokens that are no padding."""
        found = cls.of(name, x).checked(name, axes, tokens)
        if isinstance(real, keras.KerasTensor) or isinstance(x, keras.KerasTensor):
            return found
        if not ops.is_tensor(x) or (is_intact := found._is_intact(x, real)) is None:
            return found
        message = (
            f"{name} have lost digits: they are too large for 32 bits, to which Keras cuts arrays "
            "in fit, evaluate and predict, and a layer of your own its inputs. Subtract each "
            "series' start first, and pick a unit in which near tokens are about 1 apart."
        )
        return cls(lost_digits.required(is_intact, found.parts, message))

    def _is_intact(self, given: Tensor, real: Tensor | None) -> Tensor | None:
        """Whether the tensor that they come from shows no sign of a cut; None if it cannot."""
        dtype, is_in_step = checks.dtype_of(given), lost_digits.is_in_a_keras_step()
        if dtype not in (("float32", "float64", "int32") if is_in_step else ("float32",)):
            return None
        x = ops.stop_gradient(ops.cast(backend.densify(given)[0], "float32"))
        x = x if len(x.shape) == len(self.parts.shape) - 1 else with_axes(x, -1)
        if dtype == "int32":
            return lost_digits.has_no_wrap(x, real)
        is_intact = lost_digits.keeps_whole_numbers(x, real)
        if is_in_step:
            is_intact = is_intact & lost_digits.keeps_fractions(x, real)
        if dtype == "float64":  # A digit beyond float32's shows that they never were float32.
            beyond = zero_rows(ops.abs(self.parts - Coordinates.of("", x).parts), real)
            is_intact = is_intact | ops.any(beyond > 0)
        return is_intact

    def get_config(self) -> dict[str, Any]:
        """Constant ones are saved with a functional model."""
        return {"parts": ops.convert_to_numpy(self.parts).tolist()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Coordinates":
        return cls(ops.convert_to_tensor(config["parts"], "float32"))

    def as_tensor(self) -> Tensor:
        """For a user's own `call` or `extend`, in the widest floats that the backend has."""
        dtype = "float64" if backend.KEEPS_64_BITS else "float32"
        x = joined(ops.unstack(ops.cast(self.parts, dtype), axis=-1))
        if dtype != "float32":
            return x
        return lost_digits.required(
            lost_digits.keeps_whole_numbers(x),
            x,
            f"On {backend.NAME}, a subclass's own call or extend gets coordinates in float32, "
            "in which these would lose their differences. Subtract each series' start.",
        )

    def checked(self, name: str, axes: str, tokens: Shape) -> "Coordinates":
        """With the axis A, for inputs whose shape without the features is `tokens`."""
        given = tuple(self.parts.shape[:-1])
        parts = with_axes(self.parts, -2) if len(given) == len(tokens) else self.parts
        shape = tuple(parts.shape[:-1])
        # Any axis before the tokens' may be 1.
        sizes = [None if x == 1 and axis < len(tokens) - 1 else x for axis, x in enumerate(shape)]
        if not (checks.fits(sizes, (*tokens, None)) and shape[-1]):
            raise ValueError(
                f"{name} must have shape [{axes}] = {tuple(tokens)}, or that and a known number of "
                f"axes A. Received {name}.shape={given}."
            )
        return Coordinates(parts)

    @property
    def axis_count(self) -> int:
        return self.parts.shape[-2]

    def without_padding(self, real: Tensor | None) -> "Coordinates":
        return Coordinates(zero_rows(self.parts, real))

    def without_nan(self, in_use: Tensor | None) -> "Coordinates":
        """With zeros for the NaN of tokens that take no part."""
        if in_use is None:
            return self
        return Coordinates(fill(with_axes(in_use, 2, 3) | ops.isfinite(self.parts), self.parts))

    def at(self, columns: Tensor) -> "Coordinates":
        """Those of the tokens `columns`, `[B,F]`."""
        return Coordinates(take_columns(self.parts, columns))

    def rounded(self, origin: "Coordinates | None" = None) -> Tensor:
        """`[B,L,A]` in float32, measured from `origin` if one is given."""
        parts = self.parts if origin is None else self.parts - origin.parts
        return joined(ops.unstack(parts, axis=-1))

    def angles(self, frequencies: np.ndarray, axes: np.ndarray, dtype: str) -> Tensor:
        """`[B,L,R]`: `frequencies[r]` times the coordinate on `axes[r]`, less its whole turns."""
        fraction, whole = self.parts[..., 0], self.parts[..., 1:]
        high = ops.floor(whole / _HALF)
        digits = ops.concatenate([whole - high * _HALF, high], axis=-1)
        worth = [_BASE**k * half for half in (1, _HALF) for k in range(PART_COUNT - 1)]
        turns = frequencies / (2 * np.pi)
        # What one unit of each digit turns, as 12 bits and the rest.
        steps = np.array([[float(Fraction(x) * unit % 1) for unit in worth] for x in turns])
        coarse = np.floor(steps * _HALF) / _HALF

        def constant(x: np.ndarray) -> Tensor:
            return ops.convert_to_tensor(x, dtype)

        def within_a_turn(x: Tensor) -> Tensor:
            return x - ops.round(x)

        fraction, digits = (ops.cast(ops.take(x, axes, axis=2), dtype) for x in (fraction, digits))
        exact = within_a_turn(ops.sum(within_a_turn(digits * constant(coarse)), axis=-1))
        rest = ops.sum(within_a_turn(digits * constant(steps - coarse)), axis=-1)
        return within_a_turn(exact + rest + fraction * constant(turns)) * (2 * np.pi)


def as_argument(name: str, x: Any, takes_exact: bool) -> Any:
    """Coordinates for a layer's `call`, in a form that Keras's `__call__` does not round."""
    x = backend.densify(x)[0]
    if checks.is_tensor(x):
        return x
    if takes_exact:
        return Coordinates.of(name, x)
    is_exact = backend.KEEPS_64_BITS or not str(getattr(x, "dtype", "64")).endswith("64")
    return x if is_exact else Coordinates.of(name, x).as_tensor()


def _split(x: Tensor, library: Any) -> list[Tensor]:
    """With operators, since `keras.ops` would round to 32 bits first."""
    size = abs(x)
    whole = size // 1
    parts = [size - whole]
    for _ in range(PART_COUNT - 2):
        above = whole // _BASE
        parts.append(whole - above * _BASE)
        whole = above
    if library is ops:
        return [ops.cast(y, "float32") * ops.where(x < 0, -1.0, 1.0) for y in (*parts, whole)]
    return [y * np.sign(x) for y in (*parts, whole)]


def joined(parts: list[Tensor]) -> Tensor:
    """Parts as one number. The highest go first, so that in a difference they cancel exactly."""
    whole = parts[-1]
    for part in parts[-2:0:-1]:
        whole = whole * float(_BASE) + part
    return whole + parts[0]
