"""The keys and values of a whole sequence, projected once for cross-attention.

key, value   [B, K, T, H]
mask         [B, T]         True at real tokens
positions    [B, T]         only for a layer with a position scheme
"""

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.cache.full import Cache, key_positions
from keras_attention.core.masks import Padding
from keras_attention.core.scope import Scope
from keras_attention.support.tensors import swap_heads


def new(key: Tensor, value: Tensor, real: Tensor, positions: Tensor | None) -> Cache:
    """From the key and the value as `[B,T,K,·]`."""
    cache = {"key": swap_heads(key), "value": swap_heads(value), "mask": real}
    return cache if positions is None else {**cache, "positions": positions}


class SharedByBeams(dict):
    """One row of keys for each `beam_size` rows of queries."""

    def __init__(self, cache: Cache, beam_size: int) -> None:
        super().__init__(cache)
        self.beam_size = beam_size


def scope_of(cache: Cache, queries: Scope) -> Scope:
    """The scope in which the tokens of `queries` attend to `cache`."""
    return Scope(
        queries.source_length,
        ops.shape(cache["key"])[2],
        Padding(cache["mask"], queries.query_mask),
        positions=key_positions(cache),
        query_positions=queries.query_positions,
    )
