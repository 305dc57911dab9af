"""Keras's masks as a `Scope`. Keras counts slots, where our own layers count real tokens."""

import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core import masks
from keras_attention.core.scope import Scope
from keras_attention.drop_in.axes import Axes
from keras_attention.support import checks
from keras_attention.support.tensors import both, indices, with_axes


def _padding(name: str, mask: Tensor | None, x: Tensor) -> Tensor | None:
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
    axes: Axes, paddings: Sequence[Any], pairs: Any, pattern: masks.Mask | None, head_count: int
) -> Scope:
    """`paddings` are the masks of the query, the value and the key; `pairs` is `attention_mask`."""
    (query, value), (query_mask, value_mask, key_mask) = axes.inputs, paddings
    sizes = [[x.shape[axis] for axis in axes.attended] for x in (query, value)]
    is_square = query is value or (sizes[0] == sizes[1] and None not in sizes[0])
    keys = _padding("value_mask", value_mask, value)
    if has_key_mask := key_mask is not None and key_mask is not value_mask:
        keys = both(keys, _padding("key_mask", key_mask, value))
    shares_mask = is_square and query_mask is value_mask and not has_key_mask
    queries = keys if shares_mask else _padding("query_mask", query_mask, query)
    if pairs is not None:
        pairs = axes.fold_pairs(checks.boolean("attention_mask", pairs), head_count)
        if axes.is_plain:
            wanted = None, head_count, query.shape[1], value.shape[1]
            checks.shape("attention_mask", pairs, "B, N, F, T", wanted, broadcast=True)
    if pattern is not None and len(axes.attended) != 1:
        raise ValueError(
            "use_causal_mask and sliding_window need one axis to attend over. "
            f"Received attention_axes={tuple(axes.attended)}."
        )
    is_one_mask = queries is keys
    keys = None if keys is None else axes.fold(keys)
    queries = keys if is_one_mask else None if queries is None else axes.fold(queries)
    mask = None if queries is None and keys is None else masks.Padding(keys, queries)
    # Without a window, counting real tokens orders them as slots do, and more kernels can do it.
    counts_alike = is_one_mask and (mask is None or type(pattern) is masks.Causal)
    mask = both(pattern, both(mask, None if pairs is None else masks.Pairs(pairs)))
    lengths = math.prod(axes.queries), math.prod(axes.keys)
    if pattern is None or (is_square and counts_alike):
        return Scope(*lengths, mask, same=is_square and is_one_mask)
    query_slots, key_slots = (with_axes(indices(length), 0) for length in lengths)
    return Scope(*lengths, mask, positions=key_slots, query_positions=query_slots)
