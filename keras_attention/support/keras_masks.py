"""Reading and setting a tensor's Keras mask, for which Keras has no public function."""

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.support import checks


class _Reader(keras.Layer):
    def call(self, x: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        return [] if mask is None else [mask]

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None


class _Writer(keras.Layer):
    def call(self, inputs: list[Tensor]) -> Tensor:
        return inputs[0] * ops.ones((), inputs[0].dtype)  # A new tensor, which has no mask yet.

    def compute_mask(self, inputs: list[Tensor], previous_mask: Tensor | None) -> Tensor:
        return inputs[1]


_read = _Reader(name="read_mask", autocast=False, dtype="float32")
_write = _Writer(name="write_mask", autocast=False, dtype="float32")


def padding_of(x: Tensor, given: Tensor | None = None, name: str = "mask") -> Tensor | None:
    """The padding mask `given` as bools, or else the Keras mask that `x` carries, or None."""
    if given is None and not isinstance(x, keras.KerasTensor):
        given = next(iter(_read(x)), None)
    return None if given is None else checks.boolean(name, given)


def with_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """A tensor equal to `x` whose Keras mask is `mask`."""
    return x if mask is None else _write([x, mask])
