"""A bias on the scores that follows from positions."""

from collections.abc import Callable
from dataclasses import dataclass

from keras_attention.backend.types import Tensor

PairFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of two positions and a head


@dataclass(frozen=True, eq=False)
class PositionBias:
    """A bias that is worked out from positions, tile by tile.

    `function(query_positions, key_positions, table)` takes `[B,1,F,1]`, `[B,1,1,T]` and the table.
    `for_pairs(table)` gives the same as a function of scalars in torch's ops, for FlexAttention.
    """

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    table: Tensor
    for_pairs: Callable[[Tensor], PairFunction] | None = None
