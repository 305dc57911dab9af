"""Keras's int8 product, by the kernels that are fast on a CPU, in this package's own programs.

XLA has a fast integer product, but only from two rows on. TensorFlow alone has none, so there the
codes are made floats once. Those sum exactly below 2**24, and beyond it within rounding.
"""

from collections.abc import Hashable

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support.inference import inference
from keras_attention.support.target_device import device_for
from keras_attention.support.tensors import with_axes


def is_faster(layer: keras.Layer) -> bool:
    """Whether `product` should take the place of the layer's own. It has no gradient."""
    return (
        inference().is_ours
        and backend.NAME != "torch"
        and layer.quantization_mode == "int8"
        and getattr(layer, "inputs_quantizer", None) is not None
        and device_for(None) == "cpu"
    )


def codes_of(layer: keras.Layer) -> keras.Variable:
    return next(weight for weight in layer.weights if weight.dtype == "int8")


def product(layer: keras.Layer, x: Tensor, scale: Tensor, is_table: bool = False) -> Tensor:
    """`x` `[M,K]`, rounded as Keras rounds it, times a kernel `[K,N]` or a table `[N,K]`."""
    variable, count = codes_of(layer), x.shape[0]
    rows, rows_scale = layer.inputs_quantizer(x, axis=-1)
    if inference().without_xla:
        widen = inference().widened or (lambda codes: ops.cast(codes, "float32"))
        rows, codes = ops.cast(rows, "float32"), widen(variable)
    else:
        rows = ops.concatenate([rows, rows]) if count == 1 else rows
        codes = ops.convert_to_tensor(variable)
    if is_table:  # On the left it is not repacked; the leading axis keeps it there.
        found = ops.transpose(ops.matmul(with_axes(codes, 0), ops.transpose(rows)[None])[0])
    else:
        found = ops.matmul(rows, codes)
    found = found[:1] if count == 1 else found
    scale = ops.cast(rows_scale, "float32") * ops.cast(scale, "float32")
    return ops.cast(ops.cast(found, "float32") / scale, layer.compute_dtype)


def as_floats(model: keras.Layer) -> dict[Hashable, Tensor]:
    """By the id of each int8 variable. A graph drops those that it does not use."""
    return {id(x): ops.cast(x, "float32") for x in model.variables if x.dtype == "int8"}
