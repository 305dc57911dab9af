"""The three places at which a position scheme can act."""

from keras_attention.backend.types import Tensor
from keras_attention.core.position_bias import PositionBias
from keras_attention.core.scope import Scope
from keras_attention.support.configured import Configured
from keras_attention.support.subclasses import keeps_our


class PositionScheme(Configured):
    """The base of all position schemes. A subclass overrides one of `add`, `rotate` and `bias`.

    Positions are `[B,L]` or `[1,L]` integers. Padding's is 0 in `add`, and else any number.

    Example:
        >>> class Ramp(ka.positions.PositionScheme):
        ...     def add(self, x, positions):
        ...         return x + keras.ops.cast(positions, x.dtype)[..., None] / 100
        >>> encoder = ka.TransformerEncoder(8, 2, 1, position=Ramp())
        >>> tuple(encoder(np.ones((1, 3, 8), "float32")).shape)
        (1, 3, 8)
    """

    max_length: int | None = None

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

    # Attention asks through these two, so that the layers of a call can share the work.

    def _rotate_in(self, scope: Scope, heads: Tensor, positions: Tensor) -> Tensor:
        return self.rotate(heads, positions)

    def _bias_in(self, scope: Scope, head_count: int, causal: bool) -> PositionBias | None:
        if not keeps_our(self, "bias"):  # A user's may differ from layer to layer.
            return self.bias(head_count, causal)
        given = id(self), head_count, causal
        return scope.shared("position scheme", lambda: self.bias(head_count, causal), given)

    def call(self, x: Tensor) -> Tensor:
        raise ValueError(
            f"{type(self).__name__} acts inside attention: do not call it, pass it as position=."
        )
