"""A bias on the scores that follows from positions."""

from collections.abc import Callable
from dataclasses import dataclass

from keras_attention.backend.types import Tensor
from keras_attention.core.scope import Scope

BiasFunction = Callable[..., Tensor]
PairFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of two positions and a head
PairForm = Callable[[Tensor], PairFunction]  # from the table
Places = tuple[Tensor, Tensor]  # of the queries and the keys, each [B, L, ·]

_BUILTIN: dict[int, PairForm | None] = {}  # By a function's id, since a user's may have no hash.


@dataclass(frozen=True, eq=False)
class PositionBias:
    """A term for the scores that is worked out from positions tile by tile, in linear memory.

    A `PositionScheme` returns one from its `bias`.

    Args:
        function: `function(query, key, table)` takes the positions `[B,1,F,1]` and `[B,1,1,T]` of
            any part of the tokens, and gives what broadcasts to `[B,N,F,T]`. B may be 1. If the
            scheme `takes_coordinates` and the call has them, it gets those instead: `[B,A,F,1]`
            and `[B,A,1,T]` in float32, measured from each row's first real key.
        table: the one tensor or variable that `function` reads, and that gets a gradient.

    Example:
        >>> class Fading(ka.positions.PositionScheme):
        ...     def build_for(self, size, head_count, head_size):
        ...         if not self.built:
        ...             self.rates = self.add_weight((1, head_count, 1, 1), "ones")
        ...             self.built = True
        ...     def bias(self, head_count, causal):
        ...         def fade(query, key, rates):
        ...             distance = keras.ops.cast(keras.ops.abs(key - query), rates.dtype)
        ...             return -rates * keras.ops.log1p(distance)
        ...         return ka.positions.PositionBias(fade, self.rates)
        >>> layer = ka.MultiHeadAttention(2, 4, position=Fading())
        >>> tuple(layer(np.ones((1, 3, 8), "float32")).shape)
        (1, 3, 8)
    """

    function: BiasFunction
    table: Tensor

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(
                "function must be callable, as function(query, key, table). "
                f"Received {self.function!r}."
            )

    @property
    def for_pairs(self) -> PairForm | None:
        # The function on scalars and in torch's ops, for FlexAttention, if it has such a form.
        return _BUILTIN.get(id(self.function))


@dataclass(frozen=True, eq=False)
class PlacedBias(PositionBias):
    """A bias whose function takes what `read` gives, such as coordinates, instead of positions."""

    read: Callable[[Scope], Places]


@dataclass(frozen=True, eq=False)
class ContentBias(PositionBias):
    """A bias that is linear in the query or in the key, and is scaled as their dot product is.

    Its function also takes the query `[B,N,F,H]` and the key `[B,K,T,H]`. The first axis of its
    table has an entry for each of the `terms`, which are "query" and "key".
    """

    terms: tuple[str, ...]


def builtin_bias(for_pairs: PairForm | None) -> Callable[[BiasFunction], BiasFunction]:
    """Declare that a bias function holds no tensor, and takes positions of any integer dtype."""

    def declare(function: BiasFunction) -> BiasFunction:
        _BUILTIN[id(function)] = for_pairs
        return function

    return declare


def is_builtin_bias(function: BiasFunction) -> bool:
    return id(function) in _BUILTIN
