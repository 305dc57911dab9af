"""Swift's matrix forms of the inputs, read as batches of sequences."""

from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.layers.multi_head.attention_input import check_ranks
from keras_attention.support import checks
from keras_attention.support.keras_masks import padding_of, with_mask
from keras_attention.support.templates import stated
from keras_attention.support.tensors import both, for_batch


class InputForm:
    """How the inputs of one call are laid out: as `[B,L,D]`, `[B*L,D]` or `[B,L*D]`.

    Constructing it checks their static shapes against `layer` and each other. `source`, `target`
    and `value` are then the inputs as `[B,L,D]`; `value` is None unless it was given.
    """

    def __init__(
        self, layer: Any, inputs: tuple[Tensor, Tensor | None, Tensor | None], batch_size: Any
    ) -> None:
        self._layer, self._batch_size = layer, batch_size
        source, target, value = inputs
        self._inputs = {"source": source, "target": target, "value": value}
        target = source if target is None else target
        check_ranks(tuple(source.shape), tuple(target.shape))
        self._rank = len(source.shape)
        self._is_wide = self._rank == 2 and batch_size is None  # [B, L*D]
        sizes = stated(layer, "source_size"), stated(layer, "target_size")
        if self._is_wide and (None in sizes or (source.shape[1], target.shape[1]) == sizes):
            raise ValueError(
                f"Matrix inputs need batch_size. Received source.shape={tuple(source.shape)}, "
                "batch_size=None."
            )
        self.source_rows = self._rows("source", source)
        self.target_rows = self._rows("target", target)
        if self.source_rows[0] == 1:  # One row of queries serves the whole batch.
            self.source_rows = self.target_rows[0], self.source_rows[1]
        value_rows = self._rows("value", target if value is None else value)
        batches = self.source_rows[0], self.target_rows[0]
        pairs = batches, *zip(self.target_rows, value_rows, strict=True)
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            given = {name: x for name, x in self._inputs.items() if x is not None}
            shapes = ", ".join(f"{name}.shape={tuple(x.shape)}" for name, x in given.items())
            raise ValueError(
                "The inputs must have one batch size, and target and value one length. "
                f"Received {shapes}."
            )
        source, target, self.value = (self._sequence(*item) for item in self._inputs.items())
        self.source: Tensor = for_batch(source, target)
        self.target: Tensor = source if target is None else target

    def _rows(self, name: str, x: Tensor) -> Shape:
        """The static `(B, L)` of an input."""
        size = getattr(self._layer, f"{name}_size")
        batch = self._batch_size if isinstance(self._batch_size, int) else None
        received = f"Received {name}.shape={tuple(x.shape)}"
        if self._is_wide:
            if x.shape[1] is not None and x.shape[1] % size:
                raise ValueError(f"{name}_size={size} must divide the width. {received}.")
            return x.shape[0], None if x.shape[1] is None else x.shape[1] // size
        if len(x.shape) != self._rank or x.shape[-1] not in (None, size):
            raise ValueError(
                f"{name} must have rank {self._rank} and a last axis of {name}_size={size}. "
                f"{received}."
            )
        if self._rank == 3:
            if None not in (batch, x.shape[0]) and batch != x.shape[0]:
                raise ValueError(f"batch_size={batch} must equal the first axis. {received}.")
            return tuple(x.shape[:2])
        if batch is None or x.shape[0] is None:
            return batch, None
        if x.shape[0] % batch:
            raise ValueError(f"batch_size={batch} must divide the number of rows. {received}.")
        return batch, x.shape[0] // batch

    def _sequence(self, name: str, x: Tensor | None) -> Tensor | None:
        if x is None or self._rank == 3:
            return x
        size = getattr(self._layer, f"{name}_size")
        if isinstance(x, keras.KerasTensor):
            return keras.KerasTensor((*self._rows(name, x), size), x.dtype)
        rows, width = ops.shape(x)
        if self._is_wide:
            return ops.reshape(x, (rows, width // size, size))
        batch = self._batch_size
        batch = batch if isinstance(batch, int) else checks.integers("batch_size", batch)
        backend.check(rows % batch == 0, f"batch_size must divide the number of rows of {name}.")
        return ops.reshape(x, (batch, rows // batch, size))

    def masks(self, given: Iterable[Tensor]) -> dict[str, Any]:
        """The call's masks as arguments of `new_scope`."""
        mask, target_mask, value_mask, attention_mask, flat_mask = given
        source, target = self.source, self.target
        mask = _padding("mask", padding_of(self._inputs["source"], mask), source, self._rank)
        target_mask = _padding("target_mask", target_mask, target, self._rank)
        same = self._inputs["target"] is None
        if same:  # One sequence has one padding, by whichever name it came.
            mask = target_mask if mask is None else mask
            target_mask = mask if target_mask is None else target_mask
        target_mask = both(target_mask, _padding("value_mask", value_mask, target, self._rank))
        if flat_mask is not None:
            if attention_mask is not None:
                raise ValueError("flat_mask and attention_mask mean the same. Received both.")
            pair_count = _product(source.shape[1], target.shape[1])
            checks.rows("mask", flat_mask, "B, F*T", source.shape[0], pair_count)
            shape = ops.shape(flat_mask)[0], ops.shape(source)[1], ops.shape(target)[1]
            attention_mask = _reshape(flat_mask, shape)
        found = {"mask": mask, "target_mask": target_mask, "attention_mask": attention_mask}
        return {**found, "same": same}

    def with_padding(self, output: Tensor, mask: Tensor | None) -> Tensor:
        """Give the output its Keras mask, where `compute_mask` cannot tell its shape."""
        is_shared = mask is not None and mask.shape[0] == 1 != output.shape[0]
        needs_mask = (self._rank == 2 or is_shared) and len(output.shape) == 3
        return with_mask(output, for_batch(mask, output)) if needs_mask else output

    @property
    def token_count(self) -> int | None:
        """B*F, if it is known."""
        if self._rank == 2 and not self._is_wide:
            return self._inputs["source"].shape[0]
        return _product(*self.source_rows)


def _product(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a * b


def _padding(name: str, mask: Tensor | None, x: Tensor, rank: int) -> Tensor | None:
    """The padding mask of the sequences `x` as `[B,L]`; a matrix's own mask is `[B*L]`."""
    if mask is None or rank == 3 or len(mask.shape) != 1:
        return mask
    checks.shape(name, mask, "B*L", (_product(*x.shape[:2]),))
    return _reshape(mask, ops.shape(x)[:2])


def _reshape(x: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """`ops.reshape`, which for a symbolic tensor would refuse unknown sizes."""
    is_symbolic = isinstance(x, keras.KerasTensor) or any(size is None for size in shape)
    return keras.KerasTensor(shape, x.dtype) if is_symbolic else ops.reshape(x, shape)
