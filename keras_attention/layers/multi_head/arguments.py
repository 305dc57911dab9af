"""Checking the call arguments of `MultiHeadAttention`, and the static shapes that follow."""

from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.scope import Scope
from keras_attention.layers.base import Attention
from keras_attention.layers.multi_head.matrix_forms import InputForm
from keras_attention.layers.projection import PARTS
from keras_attention.layers.scopes import new_scope, refuse_unused_extras
from keras_attention.support.templates import stated

_MASKS = "mask", "target_mask", "value_mask", "attention_mask", "flat_mask"
_PLACES = "document_ids", "positions", "coordinates", "source_coordinates", "prefix_lengths"


class CheckedAttention(Attention):
    def _new_scope(
        self, form: InputForm, masks: Iterable[Any], places: Iterable[Any], bias: Tensor | None
    ) -> Scope:
        """`masks` and `places` are the call arguments that `_MASKS` and `_PLACES` name."""
        given = form.masks(masks) | dict(zip(_PLACES, places, strict=True))
        self._check_positions(given["positions"])
        refuse_unused_extras(self, given)
        return new_scope(form.source, form.target, self.head_count, attention_bias=bias, **given)

    @property
    def _has_causal_pattern(self) -> bool:
        return self.pattern is not None and self.pattern.is_causal

    @property
    def _extras_in_use(self) -> set[str]:
        takes_coordinates = self.position is not None and self.position.takes_coordinates
        uses = {"coordinates": takes_coordinates, "prefix_lengths": self._has_causal_pattern}
        return {name for name, is_used in uses.items() if is_used}

    @property
    def uses_positions(self) -> bool:
        return self.position is not None or self.pattern is not None

    def _check_positions(self, positions: Tensor | None) -> None:
        if positions is not None and not self.uses_positions:
            raise ValueError("positions has no effect on a layer with no position and no pattern.")

    def _refuse_unused_options(self) -> None:
        for part in PARTS:
            kinds = "weight_initializer", "bias_initializer", "activation"
            for name in (*(f"{part}_{kind}" for kind in kinds), f"use_{part}_bias"):
                is_given = stated(self, name) not in (None, "zeros")
                if is_given and getattr(self, f"{part}_projection") is None:
                    reason = f"{type(self).__name__}.projections leaves it out"
                    reason = "output_size is None" if part in self.projections else reason
                    raise ValueError(f"{name} needs the {part} projection, but {reason}.")

    def _checked_form(
        self, source: Tensor, target: Tensor | None = None, **given: Any
    ) -> InputForm:
        """The form of a symbolic call, whose arguments get the checks of a real one."""
        form = InputForm(self, (source, target, given.get("value")), given.get("batch_size"))
        masks, places = map(given.get, _MASKS), map(given.get, _PLACES)
        self._new_scope(form, masks, places, given.get("attention_bias"))
        return form

    def _weights_shape(self, *args: Any, **kwargs: Any) -> Shape:
        form = self._checked_form(*args, **kwargs)
        return form.source_rows[0], self.head_count, form.source_rows[1], form.target_rows[1]

    def _output_shape(self, rows: Shape, token_count: int | None) -> Shape:
        width = self.output_size or self.context_size
        return (token_count, width) if self.matrix_result else (*rows, width)

    def compute_output_shape(self, source_shape: Shape) -> Shape:
        batch, length = source_shape[:2] if len(source_shape) == 3 else (None, None)
        token_count = None if batch is None or length is None else batch * length
        return self._output_shape((batch, length), token_count)

    def compute_output_spec(self, source: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        form = self._checked_form(source, *args, **kwargs)
        shape = self._output_shape(form.source_rows, form.token_count)
        return keras.KerasTensor(shape, self.compute_dtype)

    def compute_mask(self, source: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        if previous_mask is None or self.matrix_result:
            return None if previous_mask is None else ops.reshape(previous_mask, (-1,))
        return previous_mask if len(previous_mask.shape) == 2 else None
