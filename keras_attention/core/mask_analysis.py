"""What a combined mask says of single tokens: which are real, and where each stands."""

from functools import reduce

from keras import ops

from keras_attention.core.layout import Layout
from keras_attention.core.masks import And, Documents, Mask, Or, Padding, Pairs, Window
from keras_attention.core.tensors import both
from keras_attention.core.types import Tensor


def conjuncts(mask: Mask | None) -> list[Mask]:
    """The masks that must all hold. Only these speak for every pair, unlike one side of a `|`."""
    if isinstance(mask, And):
        return conjuncts(mask.first) + conjuncts(mask.second)
    return [] if mask is None else [mask]


def reads_positions(mask: Mask | None) -> bool:
    if isinstance(mask, And | Or):
        return reads_positions(mask.first) or reads_positions(mask.second)
    return not (mask is None or isinstance(mask, Padding | Pairs))


def window_width(mask: Mask | None) -> float:
    """The most positions that a query may see; infinite without a window."""
    windows = [part for part in conjuncts(mask) if isinstance(part, Window)]
    return min((window.left + window.right + 1 for window in windows), default=float("inf"))


def _real_tokens(mask: Mask | None) -> tuple[Tensor | None, Tensor | None]:
    paddings = [part for part in conjuncts(mask) if isinstance(part, Padding)]
    queries = reduce(both, (padding.query_mask for padding in paddings), None)
    return queries, reduce(both, (padding.mask for padding in paddings), None)


def layout_of(
    mask: Mask | None,
    source_length: Tensor,
    target_length: Tensor,
    positions: Tensor | None = None,
    same: bool = False,
) -> Layout:
    """The positions that the padding and documents in `mask` imply."""
    query_mask, key_mask = _real_tokens(mask)
    documents = [part.ids for part in conjuncts(mask) if isinstance(part, Documents)]
    return Layout(
        source_length,
        target_length,
        query_mask=query_mask,
        key_mask=key_mask,
        document_ids=documents[0] if documents else None,
        positions=positions,
        same=same,
        aligned=reads_positions(mask),
    )


def tokens_in_use(mask: Mask | None) -> tuple[Tensor | None, Tensor | None]:
    """Which queries `[B,F]` and keys `[B,T]` take part; None for all.

    The others must be zeroed before any product, since a weight of 0 does not remove their NaN.
    """
    queries, keys = _real_tokens(mask)
    for part in conjuncts(mask):
        if isinstance(part, Pairs):
            queries = both(queries, ops.any(part.allowed, axis=(1, 3)))
            keys = both(keys, ops.any(part.allowed, axis=(1, 2)))
    return queries, keys
