"""Making and applying the `Dense` sublayers that hold the projections."""

from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.layers import int8
from keras_attention.support.configured import fresh_initializer, register
from keras_attention.support.recompute import Recomputable


@register
class Projection(Recomputable, keras.layers.Dense):
    """A `Dense` whose LoRA can train on after it has been saved and loaded, and can be removed."""

    lora_rank: Any
    lora_alpha: Any
    holds_an_update = False  # Whether an earlier one has been added into the kernel.

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self.lora_enabled:
            # Keras saves the update within the kernel and zeroes both factors, which leaves
            # neither a gradient. With B still zero, a new A changes no output.
            self.lora_kernel_a.assign(keras.initializers.HeUniform()(self.lora_kernel_a.shape))
            self.holds_an_update = True

    def remove_lora(self, merge: bool) -> None:
        """Keep the update, in the kernel, or drop it."""
        merged: dict[str, Any] = {}
        if merge:
            self.save_own_variables(merged)  # Keras adds the update in, even to integer codes.
        del self.lora_kernel_a, self.lora_kernel_b
        self.lora_enabled, self.holds_an_update = False, self.holds_an_update or merge
        self.lora_rank = self.lora_alpha = None
        if merge:
            self.load_own_variables(merged)

    def quantized_call(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (int8.is_faster(self) and len(inputs.shape) == 2):
            return super().quantized_call(inputs, *args, **kwargs)
        x = int8.product(self, inputs, self.kernel_scale)
        if self.lora_enabled:
            update = ops.matmul(ops.matmul(inputs, self.lora_kernel_a), self.lora_kernel_b)
            x = x + self.lora_alpha / self.lora_rank * update
        return self.activation(x if self.bias is None else x + self.bias)

    def quantize(self, mode: str | None = None, type_check: bool = True, **options: Any) -> None:
        super().quantize(mode, type_check=False, **options)  # The check refuses subclasses.


def new_projection(
    parent: keras.Layer,
    name: str,
    size: int,
    weight_initializer: Any = None,
    bias_initializer: Any = None,
    **options: Any,
) -> keras.layers.Dense:
    """A `Dense`, so that Keras's quantization and LoRA apply. Weights start as Swift's do."""
    if not options.get("use_bias", True) and bias_initializer not in (None, "zeros"):
        raise ValueError(f"With use_bias=False, {name} has no use for a bias initializer.")
    seed = getattr(parent, "seed", None)
    weights = weight_initializer or keras.initializers.TruncatedNormal(stddev=0.02)
    return Projection(
        size,
        kernel_initializer=fresh_initializer(weights, f"{name}/weight", seed),
        bias_initializer=fresh_initializer(bias_initializer or "zeros", f"{name}/bias", seed),
        name=name,
        dtype=parent.dtype_policy,
        trainable=parent.trainable,
        **options,
    )


def project(projection: keras.layers.Dense, x: Tensor, *sizes: int) -> Tensor:
    """Apply `projection` to the last axis, and split the result into `sizes` if they are given."""
    # One matrix product is faster than a batch of them, above all in the backward pass.
    rows = projection(ops.reshape(x, (-1, x.shape[-1])))
    return ops.reshape(rows, (*ops.shape(x)[:-1], *(sizes or (projection.units,))))


class ProjectionVariable:
    """An attribute, such as `query_weight`, that reads and assigns a variable of a projection."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.part, self.kind = name.split("_")

    def __get__(self, layer: Any, owner: type | None = None) -> Any:
        if layer is None:
            return self
        projection = getattr(layer, f"{self.part}_projection")
        if projection is None:
            return None
        if not projection.built:
            raise _Unavailable(f"{self.name} exists once the layer is built: call it first.")
        if self.kind == "bias":
            return projection.bias
        if projection.quantization_mode:
            raise _Unavailable(f"{self.name} holds integer codes, since the layer is quantized.")
        # `projection.kernel` would be a sum with the LoRA update, not a variable.
        return next(weight for weight in projection.weights if weight.name == "kernel")

    def __set__(self, layer: Any, value: Tensor) -> None:
        variable = self.__get__(layer)
        if variable is None:
            raise ValueError(f"This layer has no {self.name} to assign.")
        variable.assign(value)


class NamedProjections:
    """Names for the variables of `query_projection` and its three fellows."""

    query_weight = ProjectionVariable()
    query_bias = ProjectionVariable()
    key_weight = ProjectionVariable()
    key_bias = ProjectionVariable()
    value_weight = ProjectionVariable()
    value_bias = ProjectionVariable()
    output_weight = ProjectionVariable()
    output_bias = ProjectionVariable()

    def __getattr__(self, name: str) -> Any:
        """Read the variable again, since torch would put an error of its own in place of ours."""
        if isinstance(variable := vars(NamedProjections).get(name), ProjectionVariable):
            return variable.__get__(self)
        return getattr(super(), "__getattr__", super().__getattribute__)(name)


class _Unavailable(ValueError, AttributeError):
    """Also an `AttributeError`, since Keras and TensorFlow read every attribute when they save."""
