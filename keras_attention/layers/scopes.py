"""Building a `Scope` from a layer's call arguments, and turning it back into them."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core import arguments, masks
from keras_attention.core.coordinates import Coordinates
from keras_attention.core.masks.analysis import paired_documents
from keras_attention.core.scope import Scope
from keras_attention.support import checks
from keras_attention.support.tensors import both, with_axes, zero_rows

# What cross-attention calls the keys' padding and the mask tensor.
CROSS_NAMES = "encoder_output_mask", "cross_attention_mask"
# The extras: call arguments that only some layers use, and what a layer needs to use each.
_EXTRAS = {
    "coordinates": "a position scheme that takes them, such as Rotary, Sinusoidal or Alibi",
    "prefix_lengths": "a causal pattern",
    "condition": "a template whose call takes it, such as norm=ka.AdaptiveNorm()",
}


def new_scope(
    source: Tensor,
    target: Tensor,
    head_count: int,
    *,
    mask: Tensor | None = None,
    target_mask: Tensor | None = None,
    attention_mask: Any = None,
    attention_bias: Any = None,
    document_ids: Any = None,
    positions: Any = None,
    coordinates: Any = None,
    source_coordinates: Any = None,
    prefix_lengths: Any = None,
    condition: Any = None,
    sequences_per_row: Tensor = 1,
    names: tuple[str, str] = ("target_mask", "attention_mask"),
    same: bool = False,
    max_width: int | None = None,
    cross: Scope | None = None,
) -> Scope:
    """Check the arguments against `source` `[B,F,·]` and `target` `[B,T,·]`, and join them.

    The tensors may be symbolic, which serves to check a functional model as it is wired.
    """
    batch, source_length, target_length = source.shape[0], source.shape[1], target.shape[1]
    sizes = batch, head_count, source_length, target_length
    padding_name, pairs_name = names  # For the errors.
    arguments.check_padding("mask", mask, "B, F", (batch, source_length))
    arguments.check_padding(padding_name, target_mask, "B, T", (batch, target_length))

    joined = None if mask is None and target_mask is None else masks.Padding(target_mask, mask)
    if document_ids is not None:
        document_ids = arguments.checked_ids("document_ids", document_ids)
        checks.rows("document_ids", document_ids, "B, T", batch, target_length)
        joined = both(joined, masks.Documents(document_ids))
    if attention_mask is not None:
        if isinstance(attention_mask, masks.Mask):
            raise ValueError(
                f"{pairs_name} takes a tensor. A mask object goes in the constructor, as pattern=. "
                f"Received {type(attention_mask).__name__}."
            )
        allowed = checks.boolean(pairs_name, attention_mask)
        allowed = arguments.pairwise(pairs_name, allowed, sizes, padding_name)
        joined = both(joined, masks.Pairs(allowed))
    bias = arguments.checked_bias("attention_bias", attention_bias, sizes)
    positions = arguments.checked_positions(positions, batch, target_length)

    length = ops.shape(source)[1]
    lengths = length, length if target is source else ops.shape(target)[1]
    extras = checked_extras(target.shape[:2], target_mask, coordinates, prefix_lengths, condition)
    if source_coordinates is not None:
        if coordinates is None:
            raise ValueError("source_coordinates needs coordinates, which are those of target.")
        shape = source.shape[:2]
        own = Coordinates.read("source_coordinates", source_coordinates, "B, F", shape, mask)
        if own.axis_count != extras["coordinates"].axis_count:
            raise ValueError(
                "source_coordinates and coordinates must have the same number of axes. Received "
                f"{own.axis_count} and {extras['coordinates'].axis_count}."
            )
        extras["query_coordinates"] = own
    extras.update(max_width=max_width, sequences_per_row=sequences_per_row)
    return Scope(*lengths, joined, bias=bias, positions=positions, same=same, cross=cross, **extras)


def checked_extras(
    shape: Shape, real: Tensor | None, coordinates: Any, prefix_lengths: Any, condition: Any = None
) -> dict[str, Any]:
    """Check the extras against `[B,T]`, and return those that are given."""
    found: dict[str, Any] = {}
    if coordinates is not None:
        found["coordinates"] = Coordinates.read("coordinates", coordinates, "B, T", shape, real)
    if prefix_lengths is not None:
        found["prefix_lengths"] = arguments.checked_prefix_lengths(prefix_lengths, shape[0])
    if condition is not None:
        found["condition"] = checked_condition(condition, shape[0], real)
    return found


def checked_condition(condition: Any, batch: int | None, real: Tensor | None) -> Tensor:
    condition = checks.as_tensor(condition)
    if "float" not in (dtype := checks.dtype_of(condition)):
        raise ValueError(
            f"condition must be floats [B, C]: embed a class or a time first. Received {dtype}."
        )
    checks.rows("condition", condition, "B, C", batch, None)
    if real is None or any(isinstance(x, keras.KerasTensor) for x in (condition, real)):
        return condition
    return zero_rows(condition, ops.any(real, axis=1))  # That of a row of padding may hold NaN.


def takes_condition(layer: Any) -> bool:
    """Whether the `call` of a template, or a user's override of ours, has that argument."""
    return layer is not None and not takes_scope(layer) and "condition" in call_arguments(layer)


def call_arguments(layer: Any) -> Mapping[str, inspect.Parameter]:
    return _parameters(type(layer).call)


@functools.cache
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def checked_new_tokens(
    layer: Any, size_name: str, x: Any, mask: Tensor | None, positions: Any, *extras: Any
) -> tuple[Tensor, Tensor | None, Tensor | None, dict[str, Any]]:
    """The checked arguments of `layer.extend`. Its attribute `size_name` is the width of `x`."""
    x, mask = layer.sequence(x, mask)
    checks.shape("x", x, f"B, F, {size_name}", (None, None, getattr(layer, size_name)))
    arguments.check_padding("mask", mask, "B, F", x.shape[:2])
    given = checked_extras(x.shape[:2], mask, *extras)
    refuse_unused_extras(layer, given)
    return x, mask, arguments.checked_positions(positions, *x.shape[:2]), given


def refuse_unused_extras(layer: Any, given: Mapping[str, Any]) -> None:
    for name, needed in _EXTRAS.items():
        if given.get(name) is not None and name not in layer._extras_in_use:
            raise ValueError(f"{name} has no effect on a layer without {needed}.")


def extras_in_use(layer: Any) -> set[str]:
    """The names of the extras that `layer` reads. A user's own layer is assumed to read all."""
    own = {"condition"} if takes_condition(layer) else set()
    return getattr(layer, "_extras_in_use", set(_EXTRAS)) | own


def extras_for(layer: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in extras_in_use(layer) if given.get(name) is not None}


def as_tensors(extras: Mapping[str, Any]) -> dict[str, Tensor]:
    """The extras as plain tensors, which is what an override expects."""
    return {k: x.as_tensor() if isinstance(x, Coordinates) else x for k, x in extras.items()}


def takes_scope(layer: Any) -> bool:
    """An override of `call` expects the documented arguments instead, and may change them."""
    return getattr(layer, "_has_builtin_call", False)


def call_with_arguments(layer: Any, scope: Scope, *inputs: Tensor, training: bool | None) -> Tensor:
    """Call an attention or a block with the arguments from which it builds `scope` again."""
    found = {
        "mask": scope.query_mask,
        "target_mask": None if scope.same else scope.key_mask,
        "attention_mask": _as_tensor(scope),
        "attention_bias": scope.bias,
        "document_ids": scope.document_ids,
        "positions": scope.positions,
        **as_tensors(extras_for(layer, {name: getattr(scope, name) for name in _EXTRAS})),
    }
    if scope.cross is not None and len(inputs) == 2:
        found.update(zip(CROSS_NAMES, (scope.cross.key_mask, _as_tensor(scope.cross)), strict=True))
    return layer(*inputs, training=training, **{k: x for k, x in found.items() if x is not None})


def _as_tensor(scope: Scope) -> Tensor | None:
    paired = paired_documents(scope.mask)
    return both(scope.pair_mask, None if paired is None else with_axes(paired, 1))


def call_in(layer: Any, scope: Scope, *inputs: Tensor, training: bool | None) -> Tensor:
    if takes_scope(layer):
        return layer(*inputs, training=training, scope=scope)
    return call_with_arguments(layer, scope, *inputs, training=training)
