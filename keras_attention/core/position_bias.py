"""A bias on the scores that follows from positions."""

from collections.abc import Callable
from dataclasses import dataclass

from keras_attention.backend.types import Tensor


@dataclass(frozen=True, eq=False)
class PositionBias:
    """A bias that is worked out from positions, tile by tile.

    `function(query_positions, key_positions, table)` takes `[B,1,F,1]`, `[B,1,1,T]` and the table.
    `of_pair(query_position, key_position, head, table)` is the same on scalars, in torch's own
    ops, for FlexAttention.
    """

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    table: Tensor
    of_pair: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None
