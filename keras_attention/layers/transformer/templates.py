"""Fitting the templates that a block is given to its sizes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras

from keras_attention.core.masks import Causal
from keras_attention.layers.adaptive_norm import AdaptiveNorm
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.support import checks
from keras_attention.support.templates import as_child, check_template, clone, stated
from keras_attention.support.tensors import both

Attentions: TypeAlias = MultiHeadAttention | Sequence[MultiHeadAttention] | None
USE_TEMPLATES = "move the change into a template, such as feed_forward= or the hooks of attention="


def default_head_size(model_size: int, head_count: int, head_size: int | None) -> int:
    if head_size is None and model_size % head_count:
        raise ValueError(
            "Without head_size, head_count must divide model_size. "
            f"Received model_size={model_size}, head_count={head_count}."
        )
    return checks.optional_count("head_size", head_size) or model_size // head_count


def _agreed(argument: str, template: keras.Layer, name: str, own_name: str, own: Any) -> Any:
    """The value of `name` that the template or the block states. They must not differ."""
    theirs = stated(template, name)
    if None not in (theirs, own) and theirs != own:
        raise ValueError(
            f"The {argument} template has {name}={theirs}, which contradicts {own_name}={own}."
        )
    return own if theirs is None else theirs


def attention_template(template: Any, dropout: float) -> MultiHeadAttention:
    if template is None:
        return MultiHeadAttention(attention_dropout_probability=dropout)
    check_template("attention", template, MultiHeadAttention)
    return template


def attention_templates(given: Any, dropout: float, layer_count: int) -> list[MultiHeadAttention]:
    """A template for each layer of a stack, from one or from a list that is repeated."""
    if not isinstance(given, list | tuple):
        return [attention_template(given, dropout)] * layer_count
    if not 1 <= len(given) <= layer_count:
        raise ValueError(
            f"attention must list from 1 to layer_count={layer_count} templates. "
            f"Received {len(given)}."
        )
    for template in given:
        check_template("attention", template, MultiHeadAttention)
        if template.position is not None and template.position.is_absolute:
            raise ValueError(
                f"{type(template.position).__name__} is added once, to the stack's input: pass it "
                "as position=, not in a list of attention templates."
            )
    return [given[index % len(given)] for index in range(layer_count)]


def new_attention(
    block: keras.Layer, name: str, template: Any, head_size: int | None, **overrides: Any
) -> MultiHeadAttention:
    """The attention `name` of `block`. Sizes that the template leaves out are the block's."""
    check_template(name, template, MultiHeadAttention)
    if template.matrix_result:
        raise ValueError(
            f"A block needs sequences, but the {name} template has matrix_result=True."
        )
    size, count = block.model_size, block.head_count
    _agreed(name, template, "head_count", "head_count", count)
    own_width = ("target_size",) if name == "attention" else ()
    for width in ("output_size", "source_size", *own_width):
        _agreed(name, template, width, "model_size", size)
    head_size = _agreed(name, template, "head_size", "head_size", head_size)
    sizes = {"head_count": count, "head_size": default_head_size(size, count, head_size)}
    return clone(template, block, name, output_size=size, **sizes, **overrides)


def causal_pattern(template: MultiHeadAttention) -> Any:
    return template.pattern if template._has_causal_pattern else both(template.pattern, Causal())


def new_feed_forward(block: keras.Layer, template: Any, hidden_size: int | None) -> keras.Layer:
    name = "feed_forward"
    hidden_size = checks.optional_count("feed_forward_size", hidden_size)
    template = FeedForward(block.model_size) if template is None else template
    if isinstance(template, FeedForward):
        _agreed(name, template, "model_size", "model_size", block.model_size)
        if _agreed(name, template, "hidden_size", "feed_forward_size", hidden_size):
            hidden_size = hidden_size or template.hidden_size
            return clone(template, block, name, hidden_size=hidden_size)
    elif hidden_size is not None:
        raise ValueError(
            f"feed_forward_size={hidden_size} cannot apply to a feed_forward template of type "
            f"{type(template).__name__}: give the template its own size."
        )
    return clone(template, block, name)


def new_norm(
    parent: keras.Layer, name: str, template: Any, of_a_branch: bool = False
) -> keras.Layer:
    if template is None:
        return keras.layers.LayerNormalization(epsilon=1e-6, **as_child(parent, name))
    check_template("norm", template)
    if not isinstance(template, AdaptiveNorm):
        return clone(template, parent, name)
    return clone(template, parent, name, gated=of_a_branch and template.gated is not False)


def is_norm_first(norm_first: bool | None, norm: Any) -> bool:
    return isinstance(norm, AdaptiveNorm) if norm_first is None else bool(norm_first)
