"""Building and calling the layers around attention: feed-forward networks and norms."""

import functools
import inspect
from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.scope import Scope
from keras_attention.layers.adaptive_norm import AdaptiveNorm
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.layer_scale import LayerScale
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.layers.projection import PARTS
from keras_attention.layers.scopes import call_arguments, takes_condition, takes_scope
from keras_attention.layers.token_wise import check_token_wise, is_known_token_wise
from keras_attention.support import checks
from keras_attention.support.public_paths import is_from_this_package
from keras_attention.support.tensors import for_batch, zero_rows

# These would only zero the padding, which their block has done.
_NEED_NO_MASK = AdaptiveNorm.call, FeedForward.call, LayerScale.call


def build(width: int, condition_shape: Shape | None, *layers: keras.Layer | None) -> None:
    """Build any layers for sequences of `width`, even those that have no `build` of their own."""
    shape = None, None, width
    for layer in layers:
        if layer is None:
            continue
        if type(layer) is keras.Sequential and any(map(takes_condition, layer.layers)):
            raise ValueError(
                f"A Sequential, such as {layer.name!r}, cannot hand a condition to its layers. "
                "Write a layer whose call takes condition."
            )
        is_plain = isinstance(layer, FeedForward | keras.layers.LayerNormalization)
        if is_plain and not takes_condition(layer):
            layer.build(shape)
            continue
        if _takes_mask(layer):  # It keeps the tokens. Keras would warn that it drops a mask.
            layer.supports_masking = True
        given = {}
        if takes_condition(layer) and (condition_shape or needs_condition(layer)):
            size = condition_shape[-1] if condition_shape else width
            given["condition"] = keras.KerasTensor((None, size), layer.compute_dtype)
        output = layer(keras.KerasTensor(shape, layer.compute_dtype), **given)
        checks.shape(f"{layer.name}'s output", output, "B, L, model_size", shape)


def call(layer: keras.Layer | None, x: Tensor, scope: Scope | None, **kwargs: Any) -> Tensor:
    """Apply a layer, if there is one, with the padding mask and the condition if it takes them."""
    if layer is None:
        return x
    kwargs |= _condition_for(layer, scope and scope.condition, x, scope)
    mask = None if scope is None or scope.source_unpadding else scope.query_mask
    if mask is None or not _takes_mask(layer):
        output = layer(x, **kwargs)
    else:  # Zeroing the output also drops its Keras mask, about which the next layer might warn.
        mask = for_batch(mask, x)
        output = zero_rows(layer(zero_rows(x, mask), mask=mask, **kwargs), mask)
    return ops.cast(output, x.dtype)  # The layers inside a Sequential keep their own dtypes.


def _condition_for(
    layer: keras.Layer, condition: Tensor | None, x: Tensor, scope: Scope | None
) -> dict[str, Any]:
    if condition is None:
        check_none_needs_condition(layer)
    if condition is None or not takes_condition(layer):
        return {}
    if scope and scope.source_unpadding:  # The layer is then an `AdaptiveNorm`.
        return {"condition": condition, "scope": scope}
    return {"condition": for_batch(condition, x)}


def needs_condition(layer: keras.Layer | None) -> bool:
    empty = inspect.Parameter.empty
    return takes_condition(layer) and call_arguments(layer)["condition"].default is empty


def check_none_needs_condition(*layers: keras.Layer | None) -> None:
    """For a call that has none."""
    for layer in filter(needs_condition, layers):
        assert layer is not None
        raise ValueError(
            f"The {type(layer).__name__} {layer.name!r} needs a condition [B, C], but received "
            'none. Pass it to a block or a stack as condition=, and to a model as "condition".'
        )


def _takes_mask(layer: keras.Layer) -> bool:
    if type(layer) is keras.Sequential:
        return any(map(_takes_mask, layer.layers))
    return type(layer).call not in _NEED_NO_MASK and "mask" in call_arguments(layer)


def projects_tokens_alone(attention: MultiHeadAttention) -> bool:
    """Whether `attention` can take its inputs without their padding."""
    if (
        not (takes_scope(attention) and attention._has_builtin_hooks)
        or attention.activity_regularizer
    ):
        return False
    scheme = attention.position
    if scheme and (scheme.is_absolute or not is_from_this_package(type(scheme))):
        return False
    projections = (getattr(attention, f"{part}_projection") for part in PARTS)
    return all(map(is_known_token_wise, (*projections, attention.query_norm, attention.key_norm)))


def check_decodable(width: int, condition: Tensor | None, *layers: keras.Layer | None) -> None:
    """Refuse a feed-forward layer or a norm that mixes tokens."""

    def run(layer: keras.Layer, x: Tensor) -> Tensor:
        ones = None if condition is None else ops.ones((1, condition.shape[-1]), x.dtype)
        return layer(x, training=False, **_condition_for(layer, ones, x, None))

    for layer in layers:
        if layer is not None and not is_known_token_wise(layer):
            check_token_wise(layer, functools.partial(run, layer), width)
