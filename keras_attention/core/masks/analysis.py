"""Taking a combined mask apart: which tokens are real, and what kind of mask it is."""

from functools import reduce
from typing import Any

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.masks.base import (
    And,
    Documents,
    Mask,
    Or,
    Padding,
    PairedDocuments,
    Pairs,
)
from keras_attention.core.masks.patterns import Blocks, Causal, First, Neighbourhood, Window
from keras_attention.support.tensors import both, with_axes

PATTERNS = Causal, Window, First, Blocks, Neighbourhood  # A config describes each of them fully.


def conjuncts(mask: Mask | None) -> list[Mask]:
    """The masks that must all hold. Only these constrain every pair, unlike one side of a `|`."""
    if isinstance(mask, And):
        return conjuncts(mask.first) + conjuncts(mask.second)
    return [] if mask is None else [mask]


def reads_positions(mask: Mask | None) -> bool:
    if isinstance(mask, And | Or):
        return reads_positions(mask.first) or reads_positions(mask.second)
    return not (mask is None or isinstance(mask, Padding | Pairs | PairedDocuments))


def grid_shapes(mask: Mask | None) -> set[tuple[int, ...]]:
    if isinstance(mask, And | Or):
        return grid_shapes(mask.first) | grid_shapes(mask.second)
    return {mask.grid_shape} if isinstance(mask, Neighbourhood) else set()


def sharing_key(pattern: Mask) -> Any:
    """A key that is equal for equal patterns; None if each use may allow other pairs."""
    if type(pattern) in (And, Or):
        parts = sharing_key(pattern.first), sharing_key(pattern.second)  # type: ignore[attr-defined]
        return None if None in parts else (type(pattern), *parts)
    if type(pattern) in PATTERNS:
        return type(pattern), *pattern.get_config().values()
    # A mask's own `operands` may draw random numbers.
    return id(pattern) if type(pattern).operands is Mask.operands else None


def window_sides(mask: Mask | None) -> tuple[int | None, int | None]:
    """The most positions that a query may see behind and ahead; None without a limit."""
    windows = [part for part in conjuncts(mask) if type(part) is Window]
    left, right = [window.left for window in windows], [window.right for window in windows]
    reaches = [x._reach for x in conjuncts(mask) if type(x) in (Blocks, Neighbourhood)]  # type: ignore[attr-defined]
    return min(left + reaches, default=None), min(right + reaches, default=None)


def real_tokens(mask: Mask | None) -> tuple[Tensor | None, Tensor | None]:
    """The padding masks of the queries, `[B,F]`, and of the keys, `[B,T]`."""
    paddings = [part for part in conjuncts(mask) if isinstance(part, Padding)]
    queries = reduce(both, (padding.query_mask for padding in paddings), None)
    return queries, reduce(both, (padding.mask for padding in paddings), None)


def document_ids(mask: Mask | None) -> Tensor | None:
    return next((part.ids for part in conjuncts(mask) if isinstance(part, Documents)), None)


def pair_mask(mask: Mask | None) -> Tensor | None:
    return reduce(both, (x.allowed for x in conjuncts(mask) if isinstance(x, Pairs)), None)


def paired_documents(mask: Mask | None) -> Tensor | None:
    """`[B,F,T]`, for a user's layer that takes only tensors."""
    paired = next((x for x in conjuncts(mask) if isinstance(x, PairedDocuments)), None)
    return paired and ops.equal(with_axes(paired.query_ids, 2), with_axes(paired.key_ids, 1))


def tokens_in_use(mask: Mask | None) -> tuple[Tensor | None, Tensor | None]:
    """The real queries and keys that no mask tensor hides altogether."""
    queries, keys = real_tokens(mask)
    for part in conjuncts(mask):
        if isinstance(part, Pairs):
            queries = both(queries, ops.any(part.allowed, axis=(1, 3)))
            keys = both(keys, ops.any(part.allowed, axis=(1, 2)))
    return queries, keys


def never_sees_ahead(mask: Mask | None) -> bool:
    """Surely so: a user's subclass inherits `is_causal` whatever it allows."""
    if type(mask) is Or:
        return never_sees_ahead(mask.first) and never_sees_ahead(mask.second)
    if type(mask) is And:
        return never_sees_ahead(mask.first) or never_sees_ahead(mask.second)
    return mask is not None and type(mask) in (Causal, Window) and mask.is_causal
