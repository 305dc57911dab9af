"""The cache of self-attention, which keeps every token: a dict of tensors of fixed size.

key, value   [B, K, L, H]   each row's real tokens, packed from slot 0; zeros after them
length       [B]            how many each row holds
positions    [B, L]         only once a call has passed `positions=`; else a slot is its position
coordinates  [B, L, A, ·]   only if the calls pass `coordinates=`
"""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple, TypeAlias

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.coordinates import Coordinates
from keras_attention.core.masks import Padding
from keras_attention.core.scope import Scope
from keras_attention.core.token_positions import restarts, token_positions
from keras_attention.support import checks
from keras_attention.support.tensors import fill, for_batch, indices, zero_rows

Cache: TypeAlias = dict[str, Tensor]
StackCache: TypeAlias = list[dict[str, Cache]]  # For each block, the caches of its attentions.


class CacheMode(NamedTuple):
    """What the program that holds a cache allows. Only generation allows any of it."""

    in_place: bool = False  # Nothing else refers to the cache, so an append may overwrite it.
    dynamic_shapes: bool = False  # It is a TensorFlow graph without XLA.
    is_empty: bool = False  # The cache holds no token yet, so new ones need only see each other.


SAFE_MODE = CacheMode()


def empty(
    batch_size: Tensor, max_length: Tensor, sizes: tuple[int, int, int], dtype: str, mode: CacheMode
) -> Cache:
    """`sizes` are K, and the sizes of a key head and of a value head."""
    heads, key_size, value_size = sizes
    if not ops.is_tensor(batch_size):
        batch_size = checks.count("batch_size", batch_size, minimum=0)
    if not ops.is_tensor(max_length):
        max_length = checks.count("max_length", max_length)
    zeros = backend.fresh_zeros if mode.in_place and dtype == "float32" else ops.zeros
    return {
        "key": zeros((batch_size, heads, max_length, key_size), dtype),
        "value": zeros((batch_size, heads, max_length, value_size), dtype),
        "length": ops.zeros((batch_size,), "int32"),
    }


def check(cache: Cache, batch: int | None, heads: int, size: int) -> None:
    if not (isinstance(cache, dict) and {"key", "value", "length"} <= set(cache)):
        raise ValueError(f"cache must come from this layer's new_cache. Received {type(cache)}.")
    checks.shape('cache["key"]', cache["key"], "B, K, L, H", (batch, heads, None, size))


def key_positions(cache: Cache) -> Tensor:
    return cache["positions"] if "positions" in cache else indices(ops.shape(cache["key"])[2])[None]


def trimmed(cache: Cache, like: Cache, rows: Tensor, lengths: Tensor) -> Cache:
    """The first `lengths` tokens of the `rows` of `cache`, with the capacity of `like`."""
    capacity = like["key"].shape[2]

    def trim(x: Tensor) -> Tensor:
        x = ops.take(x[:, :, :capacity], rows, axis=0)
        x = ops.pad(x, [[0, 0], [0, 0], [0, capacity - x.shape[2]], [0, 0]])
        return fill(indices(capacity)[:, None] < lengths[:, None, None, None], x)

    return like | {"key": trim(cache["key"]), "value": trim(cache["value"]), "length": lengths}


class Append:
    """Where the new tokens `x` of one `extend` go, and what they then see.

    The layers of a stack share one, if their caches are of one `kind_of`. Each part is worked
    out when first asked for.
    """

    def __init__(
        self,
        cache: Cache,
        x: Tensor,
        real: Tensor | None,
        positions: Tensor | None,
        coordinates: Coordinates | None = None,
        prefix_lengths: Tensor | None = None,
        condition: Tensor | None = None,
        mode: CacheMode = SAFE_MODE,
    ) -> None:
        self._cache, self._count, self._mode = cache, ops.shape(x)[1], mode
        self.real, self.positions = real, positions
        self.coordinates, self.prefix_lengths = coordinates, prefix_lengths
        self.extras = {"coordinates": coordinates, "prefix_lengths": prefix_lengths}
        self.extras["condition"] = self.condition = condition
        kept = cache.get("coordinates")
        if kept is not None and kept.shape[2] != (coordinates and coordinates.axis_count):
            raise ValueError(
                f"The cache holds coordinates with {kept.shape[2]} axes, so every extend needs "
                f"such. Received {coordinates.axis_count if coordinates else 'none'}."
            )

    @cached_property
    def slots(self) -> Tensor:
        """`[B,F]`: each new token's index among the real ones of its row."""
        return self._cache["length"][:, None] + token_positions(self._count, self.real)

    @cached_property
    def tokens(self) -> Scope:
        """The scope of the new tokens alone."""
        positions = self.slots if self.positions is None else self.positions
        return Scope.of_tokens(self._count, self.real, positions, self.coordinates, self.condition)

    @cached_property
    def first_scope(self) -> Scope | None:
        """If the cache is known to be empty, the scope of an ordinary call on the new tokens."""
        return Scope.of_tokens(self._count, self.real) if self._mode.is_empty else None

    @cached_property
    def scope(self) -> Scope:
        """The scope in which the new tokens attend to the cache, once it holds them too."""
        filled = indices(self._capacity)[None] < self._new_length[:, None]
        return self._scope_over(filled, key_positions({**self._cache, **self._bookkeeping}))

    def _scope_over(self, filled: Tensor, positions: Tensor) -> Scope:
        return Scope(
            self._count,
            self._capacity,
            Padding(filled, self.real),
            positions=positions,
            query_positions=self.tokens.query_positions,
            coordinates=self.coordinates and Coordinates(self._bookkeeping["coordinates"]),
            query_coordinates=self.coordinates,
            prefix_lengths=self.prefix_lengths,
            filled_length=ops.max(self._new_length, initial=0),
            dynamic_shapes=self._mode.dynamic_shapes,
        )

    def write(self, cache: Cache, key: Tensor, value: Tensor, causal: bool) -> tuple[Cache, Cache]:
        """Add the real ones of the new keys and values, `[B,F,K,H]`.

        Gives the cache to keep, and the key and the value that `scope` describes.
        """
        # Compiled code cannot raise, so there a row that fails a check turns to NaN.
        valid = self.tokens.shared("valid rows", lambda: self._valid_rows(causal), given=causal)
        kept, read = {**cache, **self._bookkeeping}, {}
        for name, new in {"key": key, "value": fill(valid, value, float("nan"))}.items():
            kept[name], read[name] = self._write(cache[name], new)
        return kept, read

    def _write(self, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        (batch, heads, capacity, _), size = ops.shape(old), old.shape[-1]

        def find_rows() -> Tensor:
            starts = ops.reshape(indices(batch * heads), (batch, 1, heads)) * capacity
            return starts + self._clipped_slots[:, :, None]  # [B, F, K]

        rows = self.tokens.shared("cache rows", find_rows, given=heads)
        flat = self._added(ops.reshape(old, (-1, size)), rows, zero_rows(new, self.real))
        written = ops.reshape(flat, (batch, heads, capacity, size))
        return written, written

    def _added(self, flat: Tensor, rows: Tensor, new: Tensor) -> Tensor:
        """A scatter, as `slice_update` needs XLA. Free slots hold zeros, and padding adds zeros."""
        return backend.add_rows(flat, rows, new, overwrite=self._mode.in_place)

    def _fits(self) -> Tensor:
        return self._new_length <= self._capacity

    def _valid_rows(self, causal: bool) -> Tensor:
        """`[B,1,1,1]`."""
        valid = self._fits()
        backend.check(valid, "The cache is full: give new_cache a larger max_length.")
        if causal and self.positions is not None:
            is_one_text = ~ops.any(restarts(self.scope.positions, self.scope.key_mask), axis=1)
            backend.check(
                is_one_text,
                "positions start again, as in packed documents, but a cache holds one document a "
                "row. Use a row for each, or call the layer with document_ids.",
            )
            valid = valid & is_one_text
        was_empty = ops.equal(self._cache["length"], 0)
        if self.coordinates is not None and "coordinates" not in self._cache:
            message = "The cached tokens came without coordinates, but these have them."
            backend.check(was_empty, message)
            valid = valid & was_empty
        if causal and self.prefix_lengths is not None:
            held = ops.where(was_empty, self._new_length, self._cache["length"])
            is_whole = (self.prefix_lengths <= held) | ops.equal(held, 0)
            backend.check(
                is_whole,
                "A prefix sees itself whole, so the first extend must hold all of prefix_lengths.",
            )
            valid = valid & is_whole
        return valid[:, None, None, None]

    @cached_property
    def _capacity(self) -> Tensor:
        return ops.shape(self._cache["key"])[2]

    @cached_property
    def _clipped_slots(self) -> Tensor:
        return ops.clip(self.slots, 0, self._capacity - 1)

    @cached_property
    def _new_length(self) -> Tensor:
        added = self._count if self.real is None else ops.sum(ops.cast(self.real, "int32"), axis=1)
        return self._cache["length"] + added

    @cached_property
    def _bookkeeping(self) -> Cache:
        """The cache's length after the append, and any positions or coordinates."""
        after, new = {"length": self._new_length}, self.tokens.key_coordinates
        if self.positions is None and new is None:
            return after
        batch = ops.shape(self._cache["key"])[0]
        shape = batch, self._capacity
        rows = indices(batch)[:, None] * self._capacity + self._clipped_slots
        if self.positions is not None:
            old = ops.reshape(ops.broadcast_to(key_positions(self._cache), shape), (-1,))
            shifts = zero_rows(self.positions - self._clipped_slots, self.real)
            after["positions"] = ops.reshape(backend.add_rows(old, rows, shifts), shape)
        if new is not None:
            each, old = tuple(new.parts.shape[2:]), self._cache.get("coordinates")
            old = ops.zeros((*shape, *each), "float32") if old is None else old
            added = ops.reshape(for_batch(new.parts, rows), (batch, self._count, math.prod(each)))
            flat = backend.add_rows(ops.reshape(old, (-1, math.prod(each))), rows, added)
            after["coordinates"] = ops.reshape(flat, (*shape, *each))
        return after


def kind_of(cache: Cache) -> Hashable:
    """Equal for caches that one `Append` serves: they share the very tensors that it reads."""
    capacity = cache["key"].shape[2]
    if capacity is None and "asked" in cache:  # Windows of unknown size may differ.
        capacity = object()
    tensors = [id(cache.get(name)) for name in ("length", "positions", "coordinates")]
    return *tensors, capacity, "asked" in cache
