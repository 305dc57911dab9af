"""A call's mask over queries and keys that are filled up to whole blocks, as accelerators like."""

from typing import Any, NamedTuple

import keras

from keras_attention.core.call import AttentionCall
from keras_attention.core.masks import Mask
from keras_attention.core.paths import sizes, tile_grid


class Blocks(NamedTuple):
    queries: tile_grid.Axis
    keys: tile_grid.Axis
    mask: Mask | None  # It also hides the keys that only fill up.
    operands: Any

    @classmethod
    def of(cls, call: AttentionCall) -> "Blocks":
        """For a call whose lengths are known."""

        def compute() -> Blocks:
            queries, keys = (
                tile_grid.Axis.cut(length, sizes.BLOCK, sizes.BLOCK)
                for length in call.static_lengths
            )
            blocks = cls(queries, keys, *tile_grid.hiding_the_filling(call.scope, keys))
            return blocks._replace(operands=blocks.spread(blocks.operands))

        return call.scope.shared("blocks", compute)

    def spread(self, operands: Any) -> Any:
        """Each tensor of a nest, which broadcasts to `[B,N,F,T]`, filled up likewise."""
        return keras.tree.map_structure(
            lambda x: self.keys.spread(self.queries.spread(x, 2)[0], 3)[0], operands
        )
