"""The key/value cache: a dict of tensors of fixed size, each with the batch on axis 0.

key, value   [B, K, L, H]   each row's real tokens, packed from slot 0; zeros after them
length       [B]            how many each row holds
positions    [B, L]         only once a call has passed `positions=`; else a slot is its position
"""

from typing import TypeAlias

from keras import ops

from keras_attention.core import backend, checks
from keras_attention.core.layout import token_positions
from keras_attention.core.tensors import fill, indices, zero_rows
from keras_attention.core.types import Tensor

Cache: TypeAlias = dict[str, Tensor]


def empty(
    batch_size: Tensor, max_length: Tensor, heads: int, key_size: int, value_size: int, dtype: str
) -> Cache:
    if not ops.is_tensor(batch_size):
        batch_size = checks.count("batch_size", batch_size, minimum=0)
    if not ops.is_tensor(max_length):
        max_length = checks.count("max_length", max_length)
    return {
        "key": ops.zeros((batch_size, heads, max_length, key_size), dtype),
        "value": ops.zeros((batch_size, heads, max_length, value_size), dtype),
        "length": ops.zeros((batch_size,), "int32"),
    }


def check(cache: Cache, batch: int | None, heads: int, size: int) -> None:
    if not (isinstance(cache, dict) and {"key", "value", "length"} <= set(cache)):
        raise ValueError(f"cache must come from this layer's new_cache. Received {type(cache)}.")
    checks.shape('cache["key"]', cache["key"], "B, K, L, H", (batch, heads, None, size))


def next_slots(cache: Cache, length: Tensor, real: Tensor | None) -> Tensor:
    """`[B,F]`: where `length` new tokens go, which is also their position."""
    return cache["length"][:, None] + token_positions(length, real)


def key_positions(cache: Cache) -> Tensor:
    return cache["positions"] if "positions" in cache else indices(ops.shape(cache["key"])[2])[None]


def filled(cache: Cache) -> Tensor:
    """`[B,L]`, True at the slots that hold a token."""
    return indices(ops.shape(cache["key"])[2])[None] < cache["length"][:, None]


def append(
    cache: Cache, key: Tensor, value: Tensor, real: Tensor | None, positions: Tensor | None = None
) -> Cache:
    """A cache that also holds the real ones of the new keys and values, `[B,F,K,H]`."""
    batch, heads, capacity, _ = ops.shape(cache["key"])
    count = ops.shape(key)[1]
    length = cache["length"] + (count if real is None else ops.sum(ops.cast(real, "int32"), axis=1))
    fits = length <= capacity
    backend.check(fits, "The cache is full: give new_cache a larger max_length.")
    slots = ops.clip(next_slots(cache, count, real), 0, capacity - 1)
    starts = ops.reshape(indices(batch * heads), (batch, 1, heads)) * capacity
    rows = starts + slots[:, :, None]  # [B, F, K]

    def write(old: Tensor, new: Tensor) -> Tensor:
        # A scatter, as `slice_update` needs XLA. Free slots hold zeros, and padding adds zeros.
        size = old.shape[-1]
        written = backend.add_rows(ops.reshape(old, (-1, size)), rows, zero_rows(new, real))
        return ops.reshape(written, (batch, heads, capacity, size))

    # Compiled code cannot raise, so there a row that overflows turns to NaN.
    value = fill(fits[:, None, None, None], value, float("nan"))
    new = {**cache, "key": write(cache["key"], key), "value": write(cache["value"], value)}
    if positions is not None:
        old = ops.reshape(ops.broadcast_to(key_positions(cache), (batch, capacity)), (-1,))
        rows = indices(batch)[:, None] * capacity + slots
        moved = backend.add_rows(old, rows, zero_rows(positions - slots, real))
        new["positions"] = ops.reshape(moved, (batch, capacity))
    return {**new, "length": length}
