"""The three places at which a position scheme can act."""

from typing import Any, Protocol

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core import lost_digits
from keras_attention.core.coordinates import Coordinates
from keras_attention.core.position_bias import PlacedBias, Places, PositionBias
from keras_attention.core.scope import Scope
from keras_attention.core.scores import Score
from keras_attention.support import checks
from keras_attention.support.configured import Configured
from keras_attention.support.overrides import Shortcut
from keras_attention.support.tensors import with_axes, zero_rows


class Attending(Protocol):
    """What a scheme may ask of the attention in which it acts."""

    head_count: int
    score: Score

    @property
    def _has_causal_pattern(self) -> bool: ...

    def _position_heads(self, part: str, vectors: Tensor) -> Tensor:
        """`[R,D]` through the "query" or the "key" projection, as `[N,R,H]`."""


class PositionScheme(Configured):
    """The base of all position schemes. A subclass overrides one of `add`, `rotate` and `bias`.

    Positions are `[B,L]` or `[1,L]` integers. Padding's is 0 in `add`, and else any number.

    A subclass that sets `takes_coordinates` gets a call's `coordinates` in their place, as float32
    `[B,L,A]`; see also `PositionBias`. Any other scheme goes by positions whatever the call has.

    Example:
        >>> class Ramp(ka.positions.PositionScheme):
        ...     def add(self, x, positions):
        ...         return x + keras.ops.cast(positions, x.dtype)[..., None] / 100
        >>> encoder = ka.TransformerEncoder(8, 2, 1, position=Ramp())
        >>> tuple(encoder(np.ones((1, 3, 8), "float32")).shape)
        (1, 3, 8)
    """

    max_length: int | None = None
    takes_coordinates = False
    _add_takes_exact = Shortcut("add")
    _rotate_takes_exact = Shortcut("rotate")
    _shares_bias = Shortcut("bias")  # A user's own bias may differ from layer to layer.

    @property
    def is_absolute(self) -> bool:
        """Whether the scheme changes the inputs, and so acts once in a stack, not in each layer."""
        return type(self).add is not PositionScheme.add

    def build_for(self, size: int, head_count: int, head_size: int) -> None:
        """Make the weights for inputs of width `size`. Each layer that shares them calls this."""
        self.built = True

    def add(self, x: Tensor, positions: Tensor) -> Tensor:
        """The inputs `[B,L,D]` with their positions added."""
        return x

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        """The queries or keys `[B,L,N,H]` with their positions worked in."""
        return heads

    def bias(self, head_count: int, causal: bool) -> PositionBias | None:
        """A term for the scores."""
        return None

    # Attention calls these, so that the layers of a call can share the work. Built-in methods take
    # `Coordinates`, which are exact. A user's own get float32.

    def _places(self, scope: Scope, side: str) -> Any:
        """The `Coordinates` of the "query" or "key" side, if they apply; else its positions."""
        found = getattr(scope, f"{side}_coordinates") if self.takes_coordinates else None
        return getattr(scope, f"{side}_positions") if found is None else found

    def _input_places(self, scope: Scope, side: str) -> Any:
        """`_places` for the tokens as the layers get them, which may be without padding."""
        places = self._places(scope, side)
        unpadding = scope.source_unpadding if side == "query" else scope.target_unpadding
        if unpadding is None:
            return places

        def unpad() -> Any:
            if isinstance(places, Coordinates):
                return Coordinates(unpadding.unpad_broadcast(places.parts))
            return unpadding.unpad_broadcast(places)

        return scope.shared(("unpadded places", id(places), id(unpadding)), unpad)

    def _add_in(self, x: Tensor, places: Any, real: Tensor | None) -> Tensor:
        places = places if isinstance(places, Coordinates) else zero_rows(places, real)
        return self.add(x, places if self._add_takes_exact else rounded(places))

    def _rotate_in(self, scope: Scope, heads: Tensor, places: Any) -> Tensor:
        return self.rotate(heads, places if self._rotate_takes_exact else rounded(places))

    def _new_projections(self) -> tuple[str, ...]:
        """Which of "query" and "key" each layer holds a second projection of, for this scheme."""
        return ()

    def _bias_in(
        self, scope: Scope, layer: Attending, training: bool | None
    ) -> PositionBias | None:
        head_count, causal = layer.head_count, layer._has_causal_pattern

        def make() -> PositionBias | None:
            bias = self.bias(head_count, causal)
            if bias is None or isinstance(bias, PlacedBias):
                return bias
            if not isinstance(bias, PositionBias):
                raise ValueError(
                    f"{type(self).__name__}.bias must return a ka.positions.PositionBias or None. "
                    f"Received a {type(bias).__name__}."
                )
            is_placed = self.takes_coordinates and scope.coordinates is not None
            return self._over_coordinates(bias) if is_placed else bias

        if not self._shares_bias:
            return make()
        return scope.shared("position scheme", make, (id(self), head_count, causal))

    def _over_coordinates(self, bias: PositionBias) -> PositionBias:
        return PlacedBias(bias.function, bias.table, _from_first_key)

    def call(self, x: Tensor) -> Tensor:
        raise ValueError(
            f"{type(self).__name__} acts inside attention: do not call it, pass it as position=."
        )


def _from_first_key(scope: Scope) -> Places:
    queries, keys, real = scope.query_coordinates, scope.key_coordinates, scope.tokens_in_use[1]
    assert queries and keys
    first = ops.zeros((1,), "int32") if real is None else backend.argmax(ops.cast(real, "float32"))
    origin = keys.at(with_axes(ops.cast(first, "int32"), 1))
    return queries.rounded(origin), _in_float32(keys.rounded(origin), real)


def rounded(places: Any) -> Tensor:
    """Positions or `Coordinates` as a tensor, for a user's own method."""
    return _in_float32(places.rounded()) if isinstance(places, Coordinates) else places


def _in_float32(x: Tensor, real: Tensor | None = None) -> Tensor:
    return lost_digits.required(
        lost_digits.keeps_whole_numbers(x, real),
        x,
        "A position scheme of your own gets coordinates in float32, in which these would lose "
        "their differences. Subtract the start of each series, and of each packed document.",
    )


def as_coordinates(scheme: Any, places: Any) -> Coordinates | None:
    """The coordinates of a scheme that has an `axis_count`; None if `places` are positions."""
    name, count = type(scheme).__name__, scheme.axis_count
    if not isinstance(places, Coordinates):
        is_float = "float" in checks.dtype_of(places) and len(places.shape) == 3
        places = Coordinates.of("coordinates", places) if is_float else None  # from a subclass
    received = 1 if places is None else places.axis_count
    if received != count:
        raise ValueError(
            f"{name} has {count} {'axis' if count == 1 else 'axes'}, so it needs coordinates "
            f"[B, T, {count}]. Received {'none' if places is None else f'[B, T, {received}]'}."
        )
    return places
