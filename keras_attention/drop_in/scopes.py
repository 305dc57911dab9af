"""Keras's masks as a `Scope`. Keras counts slots, where our own layers count real tokens."""

import math

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core import masks
from keras_attention.core.scope import Scope
from keras_attention.drop_in.axes import Axes
from keras_attention.support import checks
from keras_attention.support.tensors import both, indices, with_axes


def padding(name: str, mask: Tensor | None, x: Tensor) -> Tensor | None:
    """A checked padding mask for the input `x`. At higher ranks, it may leave out the last axes."""
    if mask is None:
        return None
    mask = checks.boolean(name, mask)
    missing = len(x.shape) - 1 - len(mask.shape)
    mask = with_axes(mask, *[-1] * missing) if len(mask.shape) > 1 else mask
    checks.shape(name, mask, "B, ...", x.shape[:-1], broadcast=True)
    is_whole = all(a == b or a != 1 for a, b in zip(mask.shape, x.shape, strict=False))
    return mask if is_whole else ops.broadcast_to(mask, ops.shape(x)[:-1])


def scope_for(
    axes: Axes,
    query_mask: Tensor | None,
    key_mask: Tensor | None,
    pairs: Tensor | None,
    pattern: masks.Mask | None,
    is_square: bool,
) -> Scope:
    """`pairs` is folded already. `is_square` says that there are as many queries as keys."""
    if pattern is not None and len(axes.attended) != 1:
        raise ValueError(
            "use_causal_mask and sliding_window need one axis to attend over. "
            f"Received attention_axes={tuple(axes.attended)}."
        )
    is_one_mask = query_mask is key_mask
    mask: masks.Mask | None = None
    if query_mask is not None or key_mask is not None:
        keys = None if key_mask is None else axes.fold(key_mask)
        queries = keys if is_one_mask else None if query_mask is None else axes.fold(query_mask)
        mask = masks.Padding(keys, queries)
    # Without a window, counting real tokens orders them as slots do, and more kernels can do it.
    counts_alike = is_one_mask and (mask is None or type(pattern) is masks.Causal)
    mask = both(pattern, both(mask, None if pairs is None else masks.Pairs(pairs)))
    lengths = math.prod(axes.queries), math.prod(axes.keys)
    if pattern is None or (is_square and counts_alike):
        return Scope(*lengths, mask, same=is_square and is_one_mask)
    query_slots, key_slots = (with_axes(indices(length), 0) for length in lengths)
    return Scope(*lengths, mask, positions=key_slots, query_positions=query_slots)
