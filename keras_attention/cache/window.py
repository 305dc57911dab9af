"""The cache of a layer with a window, which keeps only the latest tokens.

It has the tensors of `full`, as a ring: a row's token number i is in slot i mod L, and `length`
goes on counting. One more holds no numbers, and says by its shape what was asked for:

asked        [B, 0, max_length]
"""

from functools import cached_property
from typing import Any

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.cache import full
from keras_attention.cache.full import Cache
from keras_attention.core.masks import Padding
from keras_attention.core.scope import Scope
from keras_attention.core.token_positions import real_first, take_columns
from keras_attention.support.tensors import fill, indices, swap_heads, zero_rows


def as_ring(cache: Cache, max_length: Tensor) -> Cache:
    return {**cache, "asked": ops.zeros((ops.shape(cache["length"])[0], 0, max_length), "int32")}


def grown(cache: Cache, like: Cache) -> Cache:
    """`cache` with the capacity of `like`, a larger one from the same layer. Either may be a ring.

    A ring that has wrapped around is as large as it gets, so every token keeps its slot.
    """
    like = ready_for(like, None, cache.get("coordinates"))
    added = ops.shape(like["key"])[2] - ops.shape(cache["key"])[2]
    padding = [[0, 0], [0, 0], [0, added], [0, 0]]
    cache = cache | {name: ops.pad(cache[name], padding) for name in ("key", "value")}
    if "coordinates" in cache:
        cache["coordinates"] = ops.pad(cache["coordinates"], padding[1:] + padding[:1])
    return as_ring(cache, ops.shape(like["asked"])[2]) if "asked" in like else cache


def shortest_prefix(cache: Cache) -> Tensor:
    """`[B]`: the fewest tokens to which each row can be trimmed. A wrapped ring loses none."""
    return fill(cache["length"] > ops.shape(cache["key"])[2], cache["length"], 0)


def ready_for(cache: Cache, positions: Tensor | None, coordinates: Any = None) -> Cache:
    """A ring as a full cache, if there are positions or coordinates, which a ring cannot hold."""
    if "asked" not in cache or (positions is None and coordinates is None):
        return cache
    capacity, length = ops.shape(cache["key"])[2], cache["length"][:, None, None, None]
    slots = indices(ops.shape(cache["asked"])[2])
    is_free, is_dropped = slots[:, None] >= length, slots[:, None] < length - capacity
    key = fill(~is_free, ops.take(cache["key"], slots % capacity, axis=2))
    value = fill(~is_free, ops.take(cache["value"], slots % capacity, axis=2))
    # A query that sees a token which has left the ring gets NaN, not another token's value.
    return {"key": fill(~is_dropped, key, float("nan")), "value": value, "length": cache["length"]}


def new_append(
    cache: Cache, x: Tensor, real: Tensor | None, positions: Tensor | None, **extras: Any
) -> full.Append:
    kind = full.Append if "asked" not in cache else _OneToken if x.shape[1] == 1 else _SeveralTokens
    return kind(cache, x, real, positions, **extras)


class _RingAppend(full.Append):
    def _numbers(self, length: Tensor) -> Tensor:
        """`[B,L]`: which token of its row each slot holds; negative if none."""
        last = length[:, None] - 1
        return last - ops.mod(last - indices(self._capacity), self._capacity)

    def _fits(self) -> Tensor:
        """A `max_length` that was a tensor may have been less than the window."""
        is_window = self._capacity < ops.shape(self._cache["asked"])[2]
        return ops.logical_or(super()._fits(), is_window)


class _OneToken(_RingAppend):
    """It takes the slot of a token that is out of its reach, and then reads the ring."""

    @cached_property
    def scope(self) -> Scope:
        numbers = self._numbers(self._new_length)
        return self._scope_over(numbers >= 0, numbers)

    @cached_property
    def _clipped_slots(self) -> Tensor:
        return ops.mod(self.slots, self._capacity)

    def _added(self, flat: Tensor, rows: Tensor, new: Tensor) -> Tensor:
        old = zero_rows(ops.take(flat, rows, axis=0), self.real)
        return super()._added(super()._added(flat, rows, -old), rows, new)


class _SeveralTokens(_RingAppend):
    """The first of them need slots that the last will take, so they read both before any write."""

    @cached_property
    def scope(self) -> Scope:
        numbers = self._numbers(self._cache["length"])
        new = ops.ones_like(self.slots, "bool") if self.real is None else self.real
        return Scope(
            self._count,
            self._capacity + self._count,
            Padding(ops.concatenate([numbers >= 0, new], 1), self.real),
            positions=ops.concatenate([numbers, self.slots], 1),
            query_positions=self.slots,
            prefix_lengths=self.prefix_lengths,
        )

    @cached_property
    def _sources(self) -> Tensor:
        """`[B,L]`: which of the old slots and the new tokens each slot holds after the append."""
        new = self._numbers(self._new_length) - self._cache["length"][:, None]
        columns = ops.maximum(new, 0)
        if self.real is not None:
            columns = take_columns(real_first(self.real), columns)
        return ops.where(new < 0, indices(self._capacity), self._capacity + columns)

    def _write(self, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        both = ops.concatenate([old, swap_heads(zero_rows(new, self.real))], axis=2)
        batch, heads, width, size = ops.shape(both)
        rows = ops.reshape(indices(batch * heads), (batch, heads, 1)) * width
        return ops.take(ops.reshape(both, (-1, size)), rows + self._sources[:, None], axis=0), both
