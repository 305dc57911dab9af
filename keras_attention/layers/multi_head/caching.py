"""Decoding with `MultiHeadAttention`, a few tokens at a time."""

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.cache import cross, full, window
from keras_attention.cache.full import Cache
from keras_attention.core.masks.analysis import window_sides
from keras_attention.core.scope import Scope
from keras_attention.layers.base import Attention, refuse_bypassed_call
from keras_attention.layers.scopes import checked_new_tokens, extras_for
from keras_attention.layers.token_wise import check_token_wise
from keras_attention.support import checks
from keras_attention.support.overrides import Shortcut

_USE_HOOKS = "move the change into project_query, project_key_value or combine_heads"


class CachingAttention(Attention):
    """The same mechanism as in a call, on keys and values that come from a cache."""

    _has_builtin_extend = Shortcut("extend")
    _has_builtin_prepare = Shortcut("prepare")
    _has_builtin_read = Shortcut("read")
    _has_builtin_cache = Shortcut("new_cache", "extend", "prepare", "read")

    def new_cache(self, batch_size: int | Tensor, max_length: int | Tensor) -> Cache:
        """An empty cache with capacity for `max_length` real tokens in each row.

        Under a `Window`, it keeps no more tokens than a query can see, until `extend` is given
        `positions` or `coordinates`.
        """
        return self._new_cache(batch_size, max_length, full.SAFE_MODE)

    def _new_cache(self, batch_size: Tensor, max_length: Tensor, mode: full.CacheMode) -> Cache:
        reach = window_sides(self.pattern)[0]  # How many positions back a query can see.
        # An override may expect each token in the slot of its index.
        reach = reach if self._has_builtin_cache and reach is not None and reach < 2**30 else None
        is_known = not ops.is_tensor(max_length)
        sizes = self.key_value_head_count, self.head_size, self.value_head_size
        if reach is None or (is_known and checks.count("max_length", max_length) <= reach + 1):
            return full.empty(batch_size, max_length, sizes, self.compute_dtype, mode)
        capacity = reach + 1 if is_known else ops.minimum(max_length, reach + 1)
        ring = full.empty(batch_size, capacity, sizes, self.compute_dtype, mode)
        return window.as_ring(ring, max_length)

    @backend.untransformed
    def extend(
        self,
        x: Tensor,
        cache: Cache,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        *,
        coordinates: Tensor | None = None,
        prefix_lengths: Tensor | None = None,
    ) -> tuple[Tensor, Cache]:
        """Self-attention of the new tokens `x`, `[B,F,D]`, over the cached ones and themselves.

        `mask` `[B,F]` marks the real tokens; the others take no slots. Returns the output and a new
        cache, and leaves `cache` as it was. `coordinates` are the new tokens', and come with
        every call or with none. A prefix of `prefix_lengths` comes whole in the first call.
        """
        given = x, mask, positions, coordinates, prefix_lengths
        x, mask, positions, extras = checked_new_tokens(self, "source_size", *given)
        if not self.built:
            self.build(tuple(x.shape))
        full.check(cache, x.shape[0], self.key_value_head_count, self.head_size)
        cache = window.ready_for(cache, positions, coordinates)
        return self._extend(x, cache, window.new_append(cache, x, mask, positions, **extras))

    def _extend(self, x: Tensor, cache: Cache, append: full.Append) -> tuple[Tensor, Cache]:
        is_builtin = self._has_builtin_extend and self._has_builtin_read
        refuse_bypassed_call(self, "extend", is_builtin, _USE_HOOKS)
        full.check(cache, x.shape[0], self.key_value_head_count, self.head_size)
        self._check_positions(append.positions)
        key, value = self._project_target(x, None, append.tokens)
        cache, keys = append.write(cache, key, value, self._has_causal_pattern)
        if self._has_builtin_read and append.first_scope:  # The vendors' kernels take no cache.
            own = {"key": key, "value": value}
            return self._read(x, own, append.tokens, append.first_scope, heads_first=False), cache
        if self._has_builtin_read:
            return self._read(x, keys, append.tokens, append.scope), cache
        if extras := extras_for(self, append.extras):
            raise ValueError(
                f"{type(self).__name__} has its own read, which cannot be given {min(extras)}."
            )
        prepared = {**cache, "mask": append.scope.key_mask}
        return self.read(x, prepared, append.real, append.tokens.query_positions), cache

    @backend.untransformed
    def prepare(self, target: Tensor, target_mask: Tensor | None = None) -> Cache:
        """Project `target` once, for any number of calls of `read`."""
        if self.pattern is not None:
            raise ValueError(
                "Cross-attention with a pattern cannot be cached: a pattern places the queries "
                "from the end of the sequence, which is not known while decoding."
            )
        if not self.built:
            raise ValueError(
                "prepare needs a built layer, since target does not tell the source's size. Call "
                "the layer first, or build(source_shape, target_shape)."
            )
        target, target_mask = self.sequence(target, target_mask)
        checks.shape("target", target, "B, T, D", (None, None, self.target_size))
        if target_mask is None:
            target_mask = ops.ones(ops.shape(target)[:2], "bool")
        checks.shape("target_mask", target_mask, "B, T", target.shape[:2])
        tokens = Scope.of_tokens(ops.shape(target)[1], target_mask)
        positions = None if self.position is None else tokens.key_positions
        key, value = self._project_target(target, None, tokens)
        return cross.new(key, value, target_mask, positions)

    @backend.untransformed
    def read(self, x: Tensor, prepared: Cache, mask: Tensor | None, positions: Tensor) -> Tensor:
        """Attend from `x`, whose tokens stand at `positions`, to keys already projected."""
        is_builtin = self._has_builtin_prepare and self._has_builtin_read
        refuse_bypassed_call(self, "read", is_builtin, _USE_HOOKS)
        if isinstance(prepared, cross.SharedByBeams):  # A row's beams become its queries.
            beams, width = (-1, prepared.beam_size), x.shape[-1]
            x, positions = ops.reshape(x, (*beams, width)), ops.reshape(positions, beams)
            return ops.reshape(self.read(x, dict(prepared), None, positions), (-1, 1, width))
        tokens = Scope.of_tokens(ops.shape(x)[1], mask, positions)
        return self._read(x, prepared, tokens, cross.scope_of(prepared, tokens))

    def _read(
        self, x: Tensor, cache: Cache, tokens: Scope, scope: Scope, heads_first: bool = True
    ) -> Tensor:
        if not self._has_builtin_hooks:
            check_token_wise(self, self._run_hooks, self._widest_input)
        (x, query), scope = self._project_source(x, tokens), scope.under(self.pattern)
        context = self._attend(query, cache["key"], cache["value"], scope, heads_first=heads_first)
        return self._output(context, x)
