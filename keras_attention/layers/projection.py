"""Making and applying the `Dense` sublayers that hold the projections."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.layers import int8
from keras_attention.layers.low_rank import LowRank
from keras_attention.support.configured import register
from keras_attention.support.recompute import Recomputable
from keras_attention.support.templates import as_child, fresh_initializer
from keras_attention.support.tensors import leading_sizes

PARTS = ("query", "key", "value", "output")
_HOLDS_AN_UPDATE = "holds_an_update"


@register
class Projection(Recomputable, keras.layers.Dense):
    """A `Dense` whose LoRA update is saved beside the kernel, and can be removed.

    Keras saves their sum. That rounds the update out of an int8 kernel, and leaves a resumed run
    with an optimizer's state for factors that are gone.
    """

    lora_rank: Any
    lora_alpha: Any
    lora_enabled: bool
    _uses_int8_product = True
    has_default_initializer = False
    gain: float | None = None  # If set, that initializer's stddev is `gain / √fan_in`, not 0.02.
    holds_an_update = False  # Whether an earlier one has been added into the kernel.

    def build(self, input_shape: Shape) -> None:
        if self.has_default_initializer and self.gain and (fan_in := input_shape[-1]):
            self.kernel_initializer.stddev = self.gain / fan_in**0.5
        super().build(input_shape)

    def save_own_variables(self, store: Any) -> None:
        entries = self._base_entries()
        if self.lora_enabled:
            entries |= LowRank.of(self).stored()
            if self.holds_an_update:
                entries[_HOLDS_AN_UPDATE] = np.ones(1, "int8")
        for name, value in entries.items():
            store[name] = value

    def load_own_variables(self, store: Any) -> None:
        entries = {name: store[name] for name in list(store.keys())}
        update = LowRank.taken_from(entries)
        held = entries.pop(_HOLDS_AN_UPDATE, None) is not None
        resumes = update is not None and self.lora_enabled and len(update.b) == self.lora_rank
        if update is not None and not resumes:
            self.check_mergeable()
        super().load_own_variables(entries)  # It zeroes both factors.
        if update is not None and resumes:
            self.lora_kernel_a.assign(update.a)
            self.lora_kernel_b.assign(update.b * (update.scale / self._update_scale))
            self.holds_an_update = held
            return
        if update is not None:
            self._merge(update)
        if self.lora_enabled:
            # Two zero factors have no gradient. With B still zero, a new A changes no output.
            self.lora_kernel_a.assign(keras.initializers.HeUniform()(self.lora_kernel_a.shape))
            self.holds_an_update = True  # A file without factors may have them in its kernel.

    def remove_lora(self, merge: bool) -> None:
        """Keep the update, in the kernel, or drop it."""
        update = LowRank.of(self)
        del self.lora_kernel_a, self.lora_kernel_b
        self.lora_enabled, self.lora_rank, self.lora_alpha = False, None, None
        if merge:
            self._merge(update)

    def check_mergeable(self) -> None:
        if self.quantization_mode not in (None, "int8"):
            raise ValueError(
                f"A LoRA update cannot be added into {self.quantization_mode} weights, which would "
                "round it away. Keep it beside them, in a model with LoRA of the same rank, or "
                "merge it before you quantize."
            )

    @property
    def _update_scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    def _base_entries(self) -> dict[str, Any]:
        """What Keras would save if there were no update."""
        entries: dict[str, Any] = {}
        is_enabled, self.lora_enabled = self.lora_enabled, False
        try:
            super().save_own_variables(entries)
        finally:
            self.lora_enabled = is_enabled
        return entries

    def _merge(self, update: LowRank) -> None:
        kernel = kernel_of(self)
        if self.quantization_mode:
            codes, scales = update.added_to_int8(kernel, self.kernel_scale)
            kernel.assign(codes)
            self.kernel_scale.assign(scales)
        else:
            kernel.assign(update.added_to(kernel))
        self.holds_an_update = True

    def quantized_call(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (int8.is_faster(self) and len(inputs.shape) == 2):
            return super().quantized_call(inputs, *args, **kwargs)
        x = int8.product(self, inputs, self.kernel_scale)
        if self.lora_enabled:
            update = ops.matmul(ops.matmul(inputs, self.lora_kernel_a), self.lora_kernel_b)
            x = x + self._update_scale * update
        return self.activation(x if self.bias is None else x + self.bias)

    def quantize(self, mode: str | None = None, type_check: bool = True, **options: Any) -> None:
        super().quantize(mode, type_check=False, **options)  # The check refuses subclasses.


def kernel_of(projection: keras.layers.Dense) -> keras.Variable:
    """The kernel variable. With LoRA, `projection.kernel` is a sum and not a variable."""
    return next(weight for weight in projection.weights if weight.name == "kernel")


def new_projection(
    parent: keras.Layer,
    name: str,
    size: int,
    weight_initializer: Any = None,
    bias_initializer: Any = None,
    gain: float | None = None,
    **options: Any,
) -> keras.layers.Dense:
    """A `Dense`, so that Keras's quantization and LoRA apply. `gain` is as in `Projection`."""
    if not options.get("use_bias", True) and bias_initializer not in (None, "zeros"):
        raise ValueError(f"With use_bias=False, {name} has no use for a bias initializer.")
    seed = getattr(parent, "seed", None)
    weights = weight_initializer or keras.initializers.TruncatedNormal(stddev=0.02)
    weights = fresh_initializer(weights, f"{name}/weight", seed)
    bias = fresh_initializer(bias_initializer or "zeros", f"{name}/bias", seed)
    options |= as_child(parent, name)
    projection = Projection(size, kernel_initializer=weights, bias_initializer=bias, **options)
    projection.has_default_initializer, projection.gain = not weight_initializer, gain
    return projection


def project(projection: keras.layers.Dense, x: Tensor, *sizes: int) -> Tensor:
    """Apply `projection` to the last axis, and split the result into `sizes` if they are given."""
    # One matrix product is faster than a batch of them, above all in the backward pass.
    rows = projection(ops.reshape(x, (-1, x.shape[-1])))
    return ops.reshape(rows, (*leading_sizes(x, -1), *(sizes or (projection.units,))))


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
        return kernel_of(projection)

    def __set__(self, layer: Any, value: Tensor) -> None:
        variable = self.__get__(layer)
        if variable is None:
            raise ValueError(f"This layer has no {self.name} to assign.")
        variable.assign(value)


class NamedProjections:
    """Names for the variables of the query, key, value and output projections."""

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
