"""A norm whose scale and shift follow from a condition."""

from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.scope import Scope
from keras_attention.core.unpadding import for_each_token
from keras_attention.layers.base import Layer
from keras_attention.layers.projection import new_projection
from keras_attention.support import checks
from keras_attention.support.configured import register, set_inferred
from keras_attention.support.keras_masks import padding_of
from keras_attention.support.templates import as_child, clone
from keras_attention.support.tensors import for_batch, zero_rows


@register
class AdaptiveNorm(Layer):
    """`norm(x) * (1 + scale) + shift`: adaLN-Zero (https://arxiv.org/abs/2212.09748).

    The scale, the shift and a gate are projections of `silu(condition)`, and start at zero. They
    are the sublayers `scale_projection`, `shift_projection` and `gate_projection`. As a block's
    `norm` it goes before each branch, unless `norm_first=False`, and the block multiplies the
    branch by the gate. So a new block is the identity.

    Args:
        norm: a template; by default a layer norm without weights, with epsilon 1e-6.
        gated: whether it has a gate. By default a block's `norm` has one, and a stack's input and
            final norms and a layer on its own have none.

    Call arguments:
        x: `[B, ..., D]`.
        condition: `[B,C]`, or `[1,C]` for all rows.
        mask: `[B, ...]`, True at real tokens; by default the Keras mask of `x`.
        scope: internal; a block passes it with tokens whose padding it has taken out.

    Example:
        >>> block = ka.TransformerEncoderLayer(8, 2, norm=ka.AdaptiveNorm())
        >>> x, condition = np.ones((2, 3, 8), "float32"), np.ones((2, 5), "float32")
        >>> bool(keras.ops.all(keras.ops.equal(block(x, condition=condition), x)))
        True
    """

    def __init__(
        self, norm: keras.Layer | None = None, *, gated: bool | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.gated = checks.choice("gated", gated, None, True, False)
        plain = {"center": False, "scale": False, "epsilon": 1e-6, **as_child(self, "norm")}
        is_default = norm is None
        self.norm = (
            keras.layers.LayerNormalization(**plain) if is_default else clone(norm, self, "norm")
        )
        # They are made here, so that a config can name them. `build` gives them their width.
        self.scale_projection = new_projection(self, "scale_projection", 1, "zeros")
        self.shift_projection = new_projection(self, "shift_projection", 1, "zeros")
        self.gate_projection = (
            new_projection(self, "gate_projection", 1, "zeros") if gated else None
        )

    def build(self, x_shape: Shape, condition_shape: Shape | None = None) -> None:
        self.size = checks.count("The last axis of x", x_shape[-1])
        width = (condition_shape or x_shape)[-1]
        self.condition_size = checks.count("The last axis of condition", width)
        self.norm(keras.KerasTensor(x_shape, self.compute_dtype))
        for projection in (self.scale_projection, self.shift_projection, self.gate_projection):
            if projection is not None:
                set_inferred(projection, units=self.size)
                projection.build((None, self.condition_size))

    def call(
        self, x: Tensor, condition: Tensor, mask: Tensor | None = None, scope: Scope | None = None
    ) -> Tensor:
        unpadding = scope.source_unpadding if scope else None
        x_in = ops.cast(x, self.compute_dtype)
        if scope is None:
            self.compute_output_spec(x, condition)
            x_in = zero_rows(x_in, for_batch(padding_of(x, mask), x))  # Padding may hold NaN.
        scale, shift = (
            for_each_token(self._project(part, condition), x, unpadding)
            for part in (self.scale_projection, self.shift_projection)
        )
        normalized = ops.cast(self.norm(x_in * 1), self.compute_dtype)
        return normalized + normalized * scale + shift  # In 16 bits, 1 + scale would lose scale.

    def gate(self, condition: Tensor) -> Tensor:
        """The factors `[B,D]` for the branch that follows this norm, in a block of your own."""
        if not (self.gated and self.built):
            raise ValueError(
                "gate needs an AdaptiveNorm(gated=True) that has been called or built."
            )
        return self._project(self.gate_projection, condition)

    def _project(self, projection: keras.layers.Dense, condition: Tensor) -> Tensor:
        checks.shape("condition", condition, "B, condition_size", (None, self.condition_size))
        return projection(ops.silu(ops.cast(condition, self.compute_dtype)))

    def compute_output_shape(self, x_shape: Shape, condition_shape: Shape | None = None) -> Shape:
        return x_shape

    def compute_output_spec(
        self, x: Tensor, condition: Tensor, *_: Any, **__: Any
    ) -> keras.KerasTensor:
        checks.width("x", x.shape, "D", self.size)
        checks.rows("condition", condition, "B, condition_size", x.shape[0], self.condition_size)
        return keras.KerasTensor(x.shape, self.compute_dtype)
