"""What blocks and stacks share: their call arguments, leading axes, and dropout."""

from typing import Any

import keras
from keras import ops

from keras_attention.core import checks
from keras_attention.core.configured import checked_seed
from keras_attention.core.dropout import dropout as drop
from keras_attention.core.keras_masks import padding_of
from keras_attention.core.tensors import zero_rows
from keras_attention.core.types import Shape, Tensor
from keras_attention.layers.base import Layer
from keras_attention.layers.conditions import Conditions, check_padding
from keras_attention.layers.leading_axes import LeadingAxes

_CROSS = ("encoder_output", "encoder_output_mask", "cross_attention_mask")


class TransformerBase(Layer):
    """A map from `[..., L, model_size]` to the same. A subclass writes `_transform` for rank 3."""

    sequences = ("x", "encoder_output")
    has_cross_attention: bool

    def __init__(
        self,
        model_size: int,
        head_count: int,
        dropout: float,
        norm_first: bool,
        seed: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model_size = checks.count("model_size", model_size)
        self.head_count = checks.count("head_count", head_count)
        self.dropout = checks.probability("dropout", dropout)
        self.norm_first = bool(norm_first)
        self.seed = checked_seed(seed)
        if self.dropout:
            self.seed_generator = keras.random.SeedGenerator(self.seed)

    def _transform(self, x: Tensor, training: bool | None, **given: Any) -> Tensor:
        raise NotImplementedError

    def call(
        self,
        x: Tensor,
        encoder_output: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        document_ids: Tensor | None = None,
        positions: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
        mask: Tensor | None = None,
        encoder_output_mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        leading, given = self._fold(
            x,
            encoder_output,
            attention_mask=attention_mask,
            attention_bias=attention_bias,
            document_ids=document_ids,
            positions=positions,
            cross_attention_mask=cross_attention_mask,
            mask=padding_of(x, mask),
            encoder_output_mask=encoder_output_mask,
        )
        x = self._enter(given.pop("x"), given.get("mask"))
        return leading.unfold(self._transform(x, training, **given))

    def _enter(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return zero_rows(ops.cast(x, self.compute_dtype), mask)  # Padding may hold NaN.

    def _drop(self, x: Tensor, training: bool | None) -> Tensor:
        return drop(x, self.dropout, self.seed_generator) if training and self.dropout else x

    def _fold(
        self, x: Tensor, encoder_output: Tensor | None = None, training: Any = None, **others: Any
    ) -> tuple[LeadingAxes, dict[str, Any]]:
        """Check the arguments, and give those that are there with one batch axis."""
        checks.width("x", x.shape, "model_size", self.model_size)
        check_padding("mask", others.get("mask"), "..., L", x.shape[:-1])
        given = {"x": x, "encoder_output": encoder_output, **others}
        given = {name: value for name, value in given.items() if value is not None}
        self._check_cross(given)
        if encoder_output is not None:
            wanted = *x.shape[:-2], None, None
            checks.shape("encoder_output", encoder_output, "..., T, D", wanted)
        leading = LeadingAxes(x)
        given = leading.fold_arguments(given)

        batch, length = given["x"].shape[:2]
        names = "attention_mask", "attention_bias", "document_ids", "positions"
        own = Conditions(**{name: given.get(name) for name in names})
        own = own.checked((batch, self.head_count, length, length))
        given.update({name: getattr(own, name) for name in names if name in given})
        if encoder_output is not None:
            rows = batch, encoder_output.shape[-2]
            check_padding("encoder_output_mask", given.get("encoder_output_mask"), "B, T", rows)
        if (name := "cross_attention_mask") in given:
            sizes = batch, self.head_count, length, rows[1]
            mask = checks.boolean(name, given[name])
            given[name] = checks.pairwise(name, mask, sizes, "encoder_output_mask")
        return leading, given

    def _check_cross(self, given: dict[str, Any]) -> None:
        kind = type(self).__name__
        if self.has_cross_attention and given.get("encoder_output") is None:
            raise ValueError(
                f"This {kind} has cross-attention, so it needs encoder_output. For a decoder-only "
                "model, construct it with cross_attention=False."
            )
        unused = [name for name in _CROSS if given.get(name) is not None]
        if unused and not self.has_cross_attention:
            raise ValueError(f"This {kind} has no cross-attention, but received {unused[0]}.")

    def _new_tokens(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The checked arguments of `extend`."""
        x, mask = self.sequence(x, mask)
        checks.shape("x", x, "B, F, model_size", (None, None, self.model_size))
        check_padding("mask", mask, "B, F", x.shape[:2])
        return self._enter(x, mask), mask

    def _build_for_cache(self, encoder_output: Tensor | None, mask: Tensor | None) -> None:
        self._check_cross({"encoder_output": encoder_output, "encoder_output_mask": mask})
        if not self.built:
            shape = None if encoder_output is None else tuple(encoder_output.shape)
            self.build((None, None, self.model_size), shape)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape

    def compute_output_spec(self, x: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        self._fold(x, *args, **kwargs)
        return keras.KerasTensor(x.shape, self.compute_dtype)
