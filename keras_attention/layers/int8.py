"""Keras's int8 matrix product, arranged for the kernels that are fast on a CPU.

XLA has a fast integer product, but only from two rows on. TensorFlow without XLA has none, so a
caller hands the layers their int8 weights as float32, cast once. Those sum exactly below 2**24.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.compilation import TRACES
from keras_attention.backend.types import Tensor
from keras_attention.support import sublayers
from keras_attention.support.checks import dtype_of
from keras_attention.support.target_device import device_for
from keras_attention.support.tensors import with_axes


def is_faster(layer: keras.Layer) -> bool:
    """Whether `product` should take the place of Keras's own."""
    has_int8_inputs = getattr(layer, "inputs_quantizer", None) is not None
    is_int8 = layer.quantization_mode == "int8" and has_int8_inputs
    return is_int8 and TRACES and device_for(None) == "cpu"


def product(layer: keras.Layer, x: Tensor, scale: Tensor, is_table: bool = False) -> Tensor:
    """`x` `[M,K]`, rounded as Keras rounds it, times a kernel `[K,N]` or a table `[N,K]`."""

    def forward(inputs: list[Tensor], constants: Any) -> tuple[Tensor, tuple[()]]:
        (rows, rows_scale), (codes, scale) = layer.inputs_quantizer(inputs[0], axis=-1), constants
        rows = ops.cast(rows, dtype_of(codes))
        is_doubled = x.shape[0] == 1 and dtype_of(codes) == "int8"
        rows = ops.concatenate([rows, rows]) if is_doubled else rows
        if is_table:  # On the left it is not repacked; the leading axis keeps it there.
            found = ops.transpose(ops.matmul(with_axes(codes, 0), ops.transpose(rows)[None])[0])
        else:
            found = ops.matmul(rows, codes)
        found = ops.cast(found[:1] if is_doubled else found, "float32")
        return ops.cast(found / (ops.cast(rows_scale, "float32") * scale), layer.compute_dtype), ()

    def backward(inputs: list[Tensor], constants: Any, saved: Any, upstream: Tensor) -> Any:
        codes, scale = ops.cast(constants[0], "float32"), constants[1]
        codes = codes if is_table else ops.transpose(codes)
        return [ops.cast(ops.matmul(ops.cast(upstream, "float32") / scale, codes), dtype_of(x))]

    constants = backend.read_variable(_codes(layer)), ops.cast(scale, "float32")
    return backend.with_gradient(forward, backward, [x], constants)


def weights_to_cast(model: keras.Layer) -> list[keras.Variable]:
    """The int8 weights below `model` that `product` reads."""
    layers = filter(is_faster, sublayers.all_layers(model))
    tied = keras.layers.ReversibleEmbedding
    return [_codes(x) for x in layers if isinstance(x, tied) or hasattr(x, "_uses_int8_product")]


@contextmanager
def as_floats(model: keras.Layer, cast: Callable[..., Tensor] | None = None) -> Iterator[None]:
    """Trace `model` with each int8 weight as float32, which `cast` may supply."""
    if not (weights := weights_to_cast(model)):
        yield
        return
    scope = keras.StatelessScope()
    for weight in weights:
        scope.add_update((weight, cast(weight) if cast else ops.cast(weight, "float32")))
    with scope:
        yield
    for variable in model.variables:  # The scope holds back what a stateful layer assigns.
        if variable.dtype != "int8" and (value := scope.get_current_value(variable)) is not None:
            variable.assign(value)


def _codes(layer: keras.Layer) -> keras.Variable:
    return next(weight for weight in layer.weights if weight.dtype == "int8")
