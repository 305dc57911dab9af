"""Scores: how well a query matches a key, before the softmax."""

import dataclasses
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.support import checks
from keras_attention.support.configured import Option, register
from keras_attention.support.tensors import with_axes

__all__ = ["Additive", "Dot", "Score"]


class Score(Option):
    """The base of all scores. A subclass needs `pairs`, which then runs on every path.

    A score with weights is also a Keras layer, and hands them over in `operands`.

    Example:
        >>> class Distance(ka.scores.Score):
        ...     def pairs(self, query, key):
        ...         gaps = query[:, :, :, None] - key[:, :, None]
        ...         return -keras.ops.sum(gaps * gaps, axis=-1)
        >>> x = np.ones((1, 4, 2, 8), "float32")
        >>> tuple(ka.attend(x, x, x, score=Distance()).shape)
        (1, 4, 2, 8)
    """

    def prepare(self, query: Tensor) -> Tensor:
        """Work on the queries that need not be repeated for each key."""
        return query

    def operands(self, head_size: int) -> tuple[Tensor, ...]:
        """The weights that `pairs` takes after the key, and that get gradients."""
        return ()

    def pairs(self, query: Tensor, key: Tensor, *operands: Tensor) -> Tensor:
        """`[B,N,F,H]` and `[B,N,T,H]` to `[B,N,F,T]`, for all tokens or for one tile of them."""
        raise NotImplementedError(f"{type(self).__name__} must define pairs(query, key).")

    def width(self, head_size: int) -> int:
        """How many numbers `pairs` holds for each pair. Tiles shrink to match."""
        return head_size


@register
class Dot(Score):
    """`scale * query·key`, optionally squeezed into ±`soft_cap` by a tanh.

    Args:
        scale: by default 1/√H.
        soft_cap: the score becomes `soft_cap * tanh(score / soft_cap)`, before any bias
            (https://arxiv.org/abs/2408.00118).

    Example:
        >>> x = np.ones((1, 4, 2, 8), "float32")
        >>> tuple(ka.attend(x, x, x, score=ka.scores.Dot(scale=1.0, soft_cap=50.0)).shape)
        (1, 4, 2, 8)
    """

    _config_names = ("scale", "soft_cap")

    def __init__(self, scale: float | None = None, soft_cap: float | None = None) -> None:
        self.scale = None if scale is None else checks.number("scale", scale)
        self.soft_cap = None if soft_cap is None else checks.positive("soft_cap", soft_cap)

    def scale_for(self, head_size: int) -> float:
        return head_size**-0.5 if self.scale is None else self.scale

    def prepare(self, query: Tensor) -> Tensor:
        factor = self.scale_for(query.shape[-1]) / (self.soft_cap or 1)
        return query if factor == 1 else query * factor

    def pairs(self, query: Tensor, key: Tensor, *operands: Tensor) -> Tensor:
        scores = backend.matmul(query, key, transpose_b=True)
        return scores if self.soft_cap is None else ops.tanh(scores) * self.soft_cap

    def width(self, head_size: int) -> int:
        return 1


@register
class Additive(keras.layers.Layer, Score):
    """`v · tanh(query + key)` (https://arxiv.org/abs/1409.0473). All heads share `v`, of size H.

    Args:
        initializer: for `v`; by default uniform in ±√(3/H).

    Example:
        >>> layer = ka.MultiHeadAttention(2, 8, score=ka.scores.Additive())
        >>> _ = layer(np.ones((1, 4, 6), "float32"))
        >>> tuple(layer.score.v.shape)
        (8,)
    """

    def __init__(self, initializer: Any = "glorot_uniform", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.initializer = keras.initializers.get(initializer)

    def build(self, input_shape: Shape) -> None:
        self.v = self.add_weight((input_shape[-1],), self.initializer, name="v", autocast=False)

    def call(self, query: Tensor) -> Tensor:
        raise ValueError("Additive is not called: pass it as score= to attend() or to a layer.")

    def operands(self, head_size: int) -> tuple[Tensor, ...]:
        if not self.built:
            self.build((head_size,))
        checks.shape("Additive's v", self.v, "H", (head_size,))
        return (self.v,)

    def pairs(self, query: Tensor, key: Tensor, *operands: Tensor) -> Tensor:
        hidden = ops.tanh(ops.expand_dims(query, 3) + ops.expand_dims(key, 2))  # [B, N, F, T, H]
        scores = backend.matmul(ops.reshape(hidden, (-1, key.shape[-1])), with_axes(operands[0], 1))
        return ops.reshape(scores, ops.shape(hidden)[:-1])

    def get_config(self) -> dict[str, Any]:
        initializer = keras.initializers.serialize(self.initializer)
        return {**super().get_config(), "initializer": initializer}


@dataclasses.dataclass(frozen=True)
class NarrowDot(Score):
    """`Dot` on an accelerator: the factors stay in 16 bits, and their product is in float32.

    It scales that product, since scaling the query would round it again.
    """

    scale: float
    soft_cap: float | None
    dtype: str

    def pairs(self, query: Tensor, key: Tensor, *operands: Tensor) -> Tensor:
        scores = backend.wide_matmul(query, key, self.dtype, transpose_b=True)
        scores = scores * (self.scale / (self.soft_cap or 1))
        return scores if self.soft_cap is None else ops.tanh(scores) * self.soft_cap
