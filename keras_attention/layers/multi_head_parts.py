"""The options and weights of `MultiHeadAttention`, apart from the mechanism that uses them."""

from typing import Any

import keras
from keras import ops

from keras_attention.core import checks
from keras_attention.core.attend import IMPLEMENTATIONS, checked_score
from keras_attention.core.configured import Shared, check_template, checked_seed, clone, stated
from keras_attention.core.masks import Mask
from keras_attention.core.scores import Score
from keras_attention.core.types import Shape, Tensor
from keras_attention.layers.base import Attention
from keras_attention.layers.projection import NamedProjections, new_projection
from keras_attention.positions import PositionScheme

_PARTS = ("query", "key", "value", "output")


class MultiHeadParts(NamedProjections, Attention):
    def __init__(
        self,
        head_count: int = 1,
        head_size: int = 512,
        *,
        source_size: int | None = None,
        target_size: int | None = None,
        query_activation: Any = None,
        key_activation: Any = None,
        value_activation: Any = None,
        attention_dropout_probability: float = 0.0,
        matrix_result: bool = False,
        query_weight_initializer: Any = None,
        query_bias_initializer: Any = "zeros",
        key_weight_initializer: Any = None,
        key_bias_initializer: Any = "zeros",
        value_weight_initializer: Any = None,
        value_bias_initializer: Any = "zeros",
        output_weight_initializer: Any = None,
        output_bias_initializer: Any = "zeros",
        weight_regularizer: Any = None,
        use_bias: bool = True,
        output_size: int | None = None,
        key_value_head_count: int | None = None,
        value_head_size: int | None = None,
        score: Score | None = None,
        position: PositionScheme | None = None,
        pattern: Mask | None = None,
        query_key_norm: keras.Layer | None = None,
        implementation: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.head_count = checks.count("head_count", head_count)
        self.head_size = checks.count("head_size", head_size)
        self.value_head_size = (
            checks.optional_count("value_head_size", value_head_size) or head_size
        )
        group_count = checks.optional_count("key_value_head_count", key_value_head_count)
        self.key_value_head_count = group_count or self.head_count
        if self.head_count % self.key_value_head_count and stated(self, "head_count"):
            self._refuse_groups()  # A template may still take its head_count from a block.
        self.source_size: Any = checks.optional_count("source_size", source_size)
        self.target_size: Any = checks.optional_count("target_size", target_size)
        self.output_size = checks.optional_count("output_size", output_size)
        self.attention_dropout_probability = checks.probability(
            "attention_dropout_probability", attention_dropout_probability
        )
        self.matrix_result, self.use_bias = bool(matrix_result), bool(use_bias)
        self.implementation = checks.choice("implementation", implementation, *IMPLEMENTATIONS)
        self.seed = checked_seed(seed)
        if self.attention_dropout_probability:
            self.seed_generator = keras.random.SeedGenerator(self.seed)

        if not (pattern is None or (isinstance(pattern, Mask) and pattern.is_pattern)):
            raise ValueError(
                "pattern must be a mask without tensors, such as ka.masks.Causal(). Padding, "
                f"documents and mask tensors go in the call. Received {pattern!r}."
            )
        self.pattern = pattern
        score = checked_score(score)
        self.score = clone(score, self, "score") if isinstance(score, keras.Layer) else score
        if not (position is None or isinstance(position, Shared)):
            check_template("position", position, PositionScheme)
        self.position = None if position is None else clone(position, self, "position")
        self.query_norm = self.key_norm = None
        if query_key_norm is not None:
            check_template("query_key_norm", query_key_norm)
            self.query_norm = clone(query_key_norm, self, "query_norm")
            self.key_norm = clone(query_key_norm, self, "key_norm")

        def projection(part: str, size: int, weight: Any, bias: Any, activation: Any = None) -> Any:
            if isinstance(activation, keras.Layer):
                activation = clone(activation, self, f"{part}_activation")
            options = {"use_bias": self.use_bias, "kernel_regularizer": weight_regularizer}
            name = f"{part}_projection"
            return new_projection(self, name, size, weight, bias, activation=activation, **options)

        self.query_projection = projection(
            "query",
            self.head_count * self.head_size,
            query_weight_initializer,
            query_bias_initializer,
            query_activation,
        )
        self.key_projection = projection(
            "key",
            self.key_value_head_count * self.head_size,
            key_weight_initializer,
            key_bias_initializer,
            key_activation,
        )
        self.value_projection = projection(
            "value",
            self.key_value_head_count * self.value_head_size,
            value_weight_initializer,
            value_bias_initializer,
            value_activation,
        )
        self.output_projection = self.output_size and projection(
            "output", self.output_size, output_weight_initializer, output_bias_initializer
        )

    def _refuse_groups(self) -> None:
        raise ValueError(
            f"key_value_head_count must divide head_count. Received head_count={self.head_count}, "
            f"key_value_head_count={self.key_value_head_count}."
        )

    def build(
        self,
        source_shape: Shape,
        target_shape: Shape | None = None,
        value_shape: Shape | None = None,
    ) -> None:
        if self.head_count % self.key_value_head_count:
            self._refuse_groups()
        # Not in the constructor, since a template takes its output_size from a block.
        for name in ("output_weight_initializer", "output_bias_initializer"):
            if self.output_size is None and stated(self, name) not in (None, "zeros"):
                raise ValueError(f"{name} needs an output projection, but output_size is None.")
        self.source_size = _width("source", self.source_size, source_shape)
        self.target_size = _width("target", self.target_size, target_shape or source_shape)
        self.value_size = _width("value", None, value_shape) if value_shape else self.target_size
        widths = self.source_size, self.target_size, self.value_size
        for part, width in zip(_PARTS, (*widths, self.context_size), strict=True):
            if projection := getattr(self, f"{part}_projection"):
                projection.build((None, width))
                if isinstance(projection.activation, keras.Layer):
                    projection.activation.build((None, projection.units))
        for norm, heads in (
            (self.query_norm, self.head_count),
            (self.key_norm, self.key_value_head_count),
        ):
            if norm is not None:
                norm.build((None, None, heads, self.head_size))
        if isinstance(self.score, keras.Layer):
            self.score.build((self.head_size,))
        if self.position is not None:
            self.position.build_for(self.source_size, self.head_count, self.head_size)

    @property
    def context_size(self) -> int:
        """The width of the heads side by side."""
        return self.head_count * self.value_head_size

    @property
    def regularization_value(self) -> dict[str, Tensor]:
        """For each projection variable, by name: the weight itself, or zeros for a bias."""
        names = [f"{part}_{kind}" for part in _PARTS for kind in ("weight", "bias")]
        values = {
            name: ops.convert_to_tensor(x)
            for name in names
            if (x := getattr(self, name)) is not None
        }
        return {
            name: x if name.endswith("weight") else ops.zeros_like(x) for name, x in values.items()
        }


def _width(name: str, stated: int | None, shape: Shape) -> int:
    width = stated or (shape[-1] if shape else None)
    if width is None:
        raise ValueError(f"The last axis of {name} must be known. Received {name}.shape={shape}.")
    return width
