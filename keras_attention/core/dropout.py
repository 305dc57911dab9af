"""Dropout from a hash of (seed, row, column), so that any tile of the mask can be made again.

Rows and columns are hashed well, once each. An element then costs one product and one comparison:
the high bits of a random number times a random odd number are uniform, and nearly independent
between rows and between columns (multiply-shift hashing).
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support.remat_draws import same_when_recomputed
from keras_attention.support.target_device import device_integer
from keras_attention.support.tensors import device_indices

_LOWEST = -(2**31) if backend.HASH_DTYPE == "int32" else 0


def word(value: int) -> Tensor:
    """The low 32 bits of `value`."""
    return ops.convert_to_tensor(np.array((value - _LOWEST) % 2**32 + _LOWEST, backend.HASH_DTYPE))


def _fold(x: Tensor, bits: int) -> Tensor:
    high = ops.right_shift(x, bits)
    if _LOWEST:  # A signed shift copies the sign bit.
        high = ops.bitwise_and(high, word(2 ** (32 - bits) - 1))
    return ops.bitwise_xor(x, high)


def mix(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer: a bijection in which every input bit reaches every output bit."""
    x = _fold(x, 16) * word(0x85EBCA6B)
    return _fold(_fold(x, 13) * word(0xC2B2AE35), 16)


def draw_key(seed: Any) -> Tensor:
    """Two words for one use of dropout, different on each replica, and the same when recomputed.

    Call this outside loops and custom gradients, which would draw again.
    """
    return same_when_recomputed(lambda: new_key(seed))


def new_key(seed: Any) -> Tensor:
    if isinstance(seed, keras.random.SeedGenerator):
        pair = seed.next()
    else:
        pair = keras.random.randint((2,), 0, 2**31 - 1, dtype="int32", seed=seed)
    pair, replica = ops.cast(pair, backend.HASH_DTYPE), backend.replica_id()
    if isinstance(replica, int) and replica == 0:
        return pair
    return pair + mix(ops.cast(replica, backend.HASH_DTYPE))


@backend.traced_once
def hashed(key: Tensor, numbers: Tensor) -> Tensor:
    """A word for each integer. Without the product, near seeds would give one sequence."""
    return mix(mix(ops.cast(numbers, backend.HASH_DTYPE) + key[0] * word(0x9E3779B9)) + key[1])


def hashes(key: Tensor, shape: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """The hashes of the rows `[..., 1]` and of the columns `[1, ..., L]` of a tensor of `shape`."""
    *leading, length = shape
    found = hashed(key, device_indices(length + math.prod(leading)))
    rows, columns = found[length:], ops.bitwise_or(found[:length], word(1))
    return ops.reshape(rows, (*leading, 1)), ops.reshape(columns, (*[1] * len(leading), length))


def kept(rows: Tensor, columns: Tensor, rate: float) -> Tensor:
    """True for the share `1 - rate` of the elements."""
    return rows * columns >= word(_LOWEST + int(rate * 2**32))


def dropout(x: Tensor, rate: float, seed: Any) -> Tensor:
    """Zero the share `rate` of `x`, and scale the rest to keep the mean."""
    # On a CPU, `where` is slower than this product.
    return x * _factors(rate, device_integer())(draw_key(seed), ops.stop_gradient(x))


@functools.lru_cache(maxsize=64)
def _factors(rate: float, index_dtype: str) -> Callable[[Tensor, Tensor], Tensor]:
    """From a key and a tensor to its mask. `index_dtype` keeps two devices' traces apart."""

    def factors(key: Tensor, like: Tensor) -> Tensor:
        return ops.cast(kept(*hashes(key, ops.shape(like)), rate), like.dtype) * (1 / (1 - rate))

    return backend.traced_once(factors)
