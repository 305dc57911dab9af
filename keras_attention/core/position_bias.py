"""A bias on the scores that follows from positions."""

from collections.abc import Callable
from dataclasses import dataclass

from keras_attention.backend.types import Tensor

BiasFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
PairFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of two positions and a head
PairForm = Callable[[Tensor], PairFunction]  # from the table

_PAIR_FORMS: dict[int, PairForm] = {}  # by the id of a function, since a user's may have no hash


@dataclass(frozen=True, eq=False)
class PositionBias:
    """A bias that is worked out from positions, tile by tile.

    `function(query_positions, key_positions, table)` takes `[B,1,F,1]`, `[B,1,1,T]` and the table.
    """

    function: BiasFunction
    table: Tensor

    @property
    def for_pairs(self) -> PairForm | None:
        """The function on scalars and in torch's ops, for FlexAttention; None if it has no such."""
        return _PAIR_FORMS.get(id(self.function))


def with_pair_form(form: PairForm) -> Callable[[BiasFunction], BiasFunction]:
    """Decorates a module's function, to give every bias that uses it `form` as its `for_pairs`."""

    def record(function: BiasFunction) -> BiasFunction:
        _PAIR_FORMS[id(function)] = form
        return function

    return record
