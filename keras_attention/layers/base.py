"""What all layers share: ragged inputs, explicit padding masks, and `attention_weights`."""

from collections.abc import Callable
from typing import Any, ClassVar

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.coordinates import as_argument
from keras_attention.core.recording import is_recording, recording
from keras_attention.support import checks
from keras_attention.support.configured import Configured, register
from keras_attention.support.keras_masks import padding_of
from keras_attention.support.tensors import for_batch, wide_dtype


class Layer(Configured):
    """A layer over padded sequences.

    `sequences` names the arguments of `call` that have padding masks. The first one's mask reaches
    `call` as `mask`, which Keras also puts on the output; the others' as `<argument>_mask`.
    Keras fills `mask` only when there is one tensor argument, so `call` uses `padding_of`.
    """

    sequences: ClassVar[tuple[str, ...]] = ("x",)
    _call_takes_exact: Any = False  # Whether `call` takes `Coordinates`, not only tensors.

    @backend.untransformed
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        positional, named = self._normalize(list(args), kwargs)
        return super().__call__(*positional, **named)

    def _normalize(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict]:
        """The arguments in a form that Keras accepts: dense tensors, and masks of bools."""
        alias = f"{self.sequences[0]}_mask"
        if (given := kwargs.pop(alias, None)) is not None:
            if kwargs.get("mask") is not None:
                raise ValueError(f"mask and {alias} mean the same. Received both: pass one.")
            kwargs["mask"] = checks.boolean(alias, given)
        for index, name in enumerate(self.sequences):
            holder: Any = args if index < len(args) else kwargs
            slot = index if index < len(args) else name
            mask_name = f"{name}_mask" if index else "mask"
            mask = kwargs.get(mask_name)
            if index < len(args) or kwargs.get(name) is not None:
                checks.known_rank(name, holder[slot])
                x, real = backend.densify(holder[slot])
                holder[slot] = self._as_input(x)
                mask = real if mask is None else mask
            if mask is not None:
                kwargs[mask_name] = checks.boolean(mask_name, mask)
        integers = "document_ids", "encoder_document_ids", "positions", "prefix_lengths"
        for name, value in kwargs.items():
            if name in integers and value is not None:
                kwargs[name] = checks.as_exact_tensor(name, value)  # Keras would cut it to 32 bits.
            elif name in ("coordinates", "source_coordinates") and value is not None:
                kwargs[name] = as_argument(name, value, self._call_takes_exact)
            elif isinstance(value, list) and not _holds_tensor(value):
                kwargs[name] = ops.convert_to_tensor(value)
        return args, kwargs

    def _recomputed(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if is_recording():  # Recorded weights have to outlive the call.
            return function(*args, **kwargs)
        if (scope := kwargs.pop("scope", None)) is None:
            return super()._recomputed(function, *args, **kwargs)

        def in_own_scope(own: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
            cross = scope.cross and scope.cross.replace(condition=own["condition"])
            return function(*args, scope=scope.replace(cross=cross, **own), **kwargs)

        # These are the tensors of a scope that have a gradient, so they must be inputs.
        own = {"bias": scope.bias, "condition": scope.condition}
        return super()._recomputed(in_own_scope, own, *args, **kwargs)

    def sequence(self, x: Any, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """An input and its padding mask, for a method that does not go through `__call__`."""
        x, real = backend.densify(x)
        x = self._as_input(x)
        return x, for_batch(padding_of(x, real if mask is None else mask), x)

    def _as_input(self, x: Any) -> Tensor | None:
        """Arrays and lists as tensors. Tensors stay, since a copy would lose the Keras mask."""
        is_ready = x is None or checks.is_tensor(x)
        return x if is_ready else ops.convert_to_tensor(x, self.compute_dtype)


def _holds_tensor(nest: Any) -> bool:
    return any(map(checks.is_tensor, keras.tree.flatten(nest)))


def refuse_bypassed_call(layer: Layer, method: str, is_builtin: bool, remedy: str = "") -> None:
    """Raise if `layer` overrides `call` but not `method`, which would bypass the override."""
    if is_builtin and not layer._has_builtin_call:
        raise ValueError(
            f"{type(layer).__name__} overrides call or __call__, which {method} does not run, so "
            f"it would compute something else. Override {method} too{remedy and ', or '}{remedy}."
        )


class Attention(Layer):
    """A layer that attends once, and hands its weights to `core.recording.record`."""

    def _weights_shape(self, *args: Any, **kwargs: Any) -> Shape:
        raise NotImplementedError

    @backend.untransformed
    def attention_weights(self, *args: Any, **kwargs: Any) -> Tensor:
        """The weights that a call with the same arguments attends with, in at least float32."""
        positional, named = self._normalize(list(args), kwargs)
        if any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten((positional, named))):
            self(*positional, **named)  # This checks the arguments and builds the layer.
            given = {**dict(zip(self.sequences, positional, strict=False)), **named}
            tensors = {name: x for name, x in given.items() if _holds_tensor(x)}
            options = {name: x for name, x in given.items() if name not in tensors}
            return AttentionWeights(self, options)(tensors)
        with recording() as records:
            self(*positional, **named)
        return records[-1][1]


@register
class AttentionWeights(Configured):
    """`attention_weights` as a node of a functional model."""

    def __init__(self, layer: Attention, options: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer, self.options = layer, dict(options)

    def call(self, inputs: dict[str, Tensor], training: bool | None = None) -> Tensor:
        return self.layer.attention_weights(**inputs, **self.options)

    def compute_output_spec(self, inputs: dict[str, Tensor], **_: Any) -> keras.KerasTensor:
        dtype = wide_dtype(self.layer.compute_dtype)
        return keras.KerasTensor(self.layer._weights_shape(**inputs, **self.options), dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None
