"""The base of all masks, those that hold tensors, and their combinations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core import arguments
from keras_attention.core.layout import Layout
from keras_attention.support import checks
from keras_attention.support.configured import Option, register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.target_device import on_device
from keras_attention.support.tensors import with_axes


@dataclass(frozen=True)
class Range:
    """The lowest and highest value that one of a mask's operands has in each tile.

    Example:
        >>> some, every = ka.masks.Causal().bounds(ka.masks.Range(4, 7), ka.masks.Range(0, 3))
        >>> some, every
        (True, True)
    """

    low: Tensor
    high: Tensor


class Mask(Option):
    """The base of all masks. A subclass needs `allows`; `bounds` lets long inputs skip tiles.

    A subclass that overrides `allows` does not inherit `bounds`. It does inherit `is_causal`, by
    which a decoder takes it as it is.

    Example:
        >>> class SameParity(ka.masks.Mask):
        ...     def allows(self, query, key):
        ...         return keras.ops.equal((query - key) % 2, 0)
        >>> x = np.ones((1, 4, 2, 8), "float32")
        >>> tuple(ka.attend(x, x, x, mask=SameParity() & ka.masks.Causal()).shape)
        (1, 4, 2, 8)
    """

    __array_ufunc__ = None  # So that `array & mask` comes to `__rand__`.
    _takes_device_integers: bool | Shortcut = False

    def __init_subclass__(cls, **options: Any) -> None:
        """Drop inherited `bounds` where `allows` is overridden: they would skip the wrong tiles."""
        super().__init_subclass__(**options)
        nearest = next(vars(x) for x in cls.__mro__ if {"allows", "bounds"} & set(vars(x)))
        if "bounds" not in nearest:
            cls.bounds = Mask.bounds  # type: ignore[method-assign]

    @property
    def is_pattern(self) -> bool:
        """Whether the mask is structure alone, with no tensor, and so can go in a constructor."""
        return True

    @property
    def is_causal(self) -> bool:
        """Whether the mask is known never to show a query a later position."""
        return False

    def check(self, sizes: Shape) -> None:
        """Raise a `ValueError` if the mask's tensors do not fit (B, N, F, T)."""

    def operands(self, layout: Layout) -> tuple[Any, ...]:
        """The tensors that `allows` reads. Each broadcasts to `[B,N,F,T]`.

        `layout` has `source_length`, `target_length`, `query_positions` `[B,F]`, `key_positions`
        `[B,T]`, and `of_queries(x)`, which reads `[B,T]` at the keys where the queries stand.
        """
        return self._compared(layout.query_positions, layout.key_positions)

    def _compared(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        if self._takes_device_integers:  # A user's own methods get int32.
            queries, keys = on_device(queries), on_device(keys)
        return along_queries(queries), along_keys(keys)

    def allows(self, *operands: Any) -> Tensor:
        """The rule, on the operands or on one tile of them: by default (query, key) positions."""
        raise NotImplementedError(f"{type(self).__name__} must define allows(query, key).")

    def bounds(self, *ranges: Any) -> tuple[Tensor, Tensor]:
        """From a `Range` per operand: whether a tile may allow some pair, and surely allows all."""
        return True, False

    def __and__(self, other: Any) -> "Mask":
        return And(self, as_mask(other))

    def __or__(self, other: Any) -> "Mask":
        return Or(self, as_mask(other))

    __rand__ = __and__
    __ror__ = __or__


def along_queries(x: Tensor) -> Tensor:
    """`[B,F]` as `[B,1,F,1]`."""
    return with_axes(x, 1, 3)


def along_keys(x: Tensor) -> Tensor:
    """`[B,T]` as `[B,1,1,T]`."""
    return with_axes(x, 1, 2)


class _TensorMask(Mask):
    """A mask that holds tensors, and so belongs to one call."""

    is_pattern = False


class FlagMask(_TensorMask):
    """A mask whose operands are bools that must all be True."""

    def allows(self, *operands: Tensor) -> Tensor:
        return operands[0] if len(operands) == 1 else operands[0] & operands[1]

    def bounds(self, *ranges: Range) -> tuple[Tensor, Tensor]:
        return self.allows(*(r.high for r in ranges)), self.allows(*(r.low for r in ranges))


class Padding(FlagMask):
    """Padded keys are hidden, take no position, and may hold anything, even NaN.

    Args:
        mask: `[B,T]`, True at real keys.
        query_mask: `[B,F]`, True at real queries. The others get a zero context.

    Example:
        >>> value = np.array([1, 3, np.nan], "float32").reshape(1, 3, 1, 1)
        >>> query = np.zeros((1, 1, 1, 1), "float32")
        >>> float(ka.attend(query, value, value, mask=ka.masks.Padding([[1, 1, 0]]))[0, 0, 0, 0])
        2.0
    """

    def __init__(self, mask: Tensor | None, query_mask: Tensor | None = None) -> None:
        if mask is None and query_mask is None:
            raise ValueError("Padding needs mask or query_mask. Received None for both.")
        self.mask = None if mask is None else checks.boolean("mask", mask)
        # Kernels tell self-attention by its having one mask, so that stays one object.
        self.query_mask = self.mask if query_mask is mask else None
        if query_mask is not None and query_mask is not mask:
            self.query_mask = checks.boolean("query_mask", query_mask)

    def check(self, sizes: Shape) -> None:
        if self.mask is not None:
            checks.rows("mask", self.mask, "B, T", sizes[0], sizes[3])
        if self.query_mask is not None:
            checks.rows("query_mask", self.query_mask, "B, F", sizes[0], sizes[2])

    def operands(self, layout: Layout) -> tuple[Tensor, ...]:
        sides = (along_keys, self.mask), (along_queries, self.query_mask)
        return tuple(spread(mask) for spread, mask in sides if mask is not None)


class Documents(_TensorMask):
    """Packed documents do not see each other, and each counts positions from 0.

    Args:
        ids: `[B,T]` integers, equal for the tokens of one document.

    Example:
        >>> value = np.arange(4, dtype="float32").reshape(1, 4, 1, 1)
        >>> context = ka.attend(0 * value, value, value, mask=ka.masks.Documents([[7, 7, 3, 3]]))
        >>> keras.ops.convert_to_numpy(context).ravel().tolist()
        [0.5, 0.5, 2.5, 2.5]
    """

    _takes_device_integers = Shortcut("operands", "allows", "bounds")

    def __init__(self, ids: Tensor) -> None:
        self.ids = arguments.checked_ids("ids", ids)

    def check(self, sizes: Shape) -> None:
        checks.rows("ids", self.ids, "B, T", sizes[0], sizes[3])

    def operands(self, layout: Layout) -> tuple[Tensor, ...]:
        return self._compared(layout.of_queries(self.ids), self.ids)

    def allows(self, *operands: Tensor) -> Tensor:
        return ops.equal(*operands)

    def bounds(self, *ranges: Range) -> tuple[Tensor, Tensor]:
        return bounds_of_equality(*ranges)


def bounds_of_equality(query: Range, key: Range) -> tuple[Tensor, Tensor]:
    """`Mask.bounds` for `query == key`."""
    overlap = (key.low <= query.high) & (query.low <= key.high)
    return overlap, (key.high <= query.low) & (query.high <= key.low)


class PairedDocuments(_TensorMask):
    """In cross-attention, a query `[B,F]` sees the keys `[B,T]` that have its document's id."""

    allows, bounds = Documents.allows, Documents.bounds
    _takes_device_integers = Shortcut("operands", "allows", "bounds")

    def __init__(self, query_ids: Tensor, key_ids: Tensor) -> None:
        self.query_ids, self.key_ids = query_ids, key_ids

    def operands(self, layout: Layout) -> tuple[Tensor, ...]:
        return self._compared(self.query_ids, self.key_ids)


class Pairs(FlagMask):
    """A mask tensor, `[B,F,T]` or `[B,N,F,T]`."""

    def __init__(self, allowed: Tensor) -> None:
        self._given = checks.boolean("mask", allowed)
        self.allowed = arguments.pairwise("mask", self._given, (None,) * 4, "masks.Padding(mask)")

    def check(self, sizes: Shape) -> None:
        arguments.pairwise("mask", self._given, sizes, "masks.Padding(mask)")

    def operands(self, layout: Layout) -> tuple[Tensor, ...]:
        return (self.allowed,)


def as_mask(mask: Any) -> Mask:
    return mask if isinstance(mask, Mask) else Pairs(mask)


class _Combination(Mask):
    join: Callable[[Any, Any], Any]

    def __init__(self, first: Mask, second: Mask) -> None:
        self.first, self.second = first, second

    @property
    def is_pattern(self) -> bool:
        return self.first.is_pattern and self.second.is_pattern

    def check(self, sizes: Shape) -> None:
        self.first.check(sizes)
        self.second.check(sizes)

    def operands(self, layout: Layout) -> tuple[Any, ...]:
        return self.first.operands(layout), self.second.operands(layout)

    def allows(self, *operands: Any) -> Tensor:
        return self.join(self.first.allows(*operands[0]), self.second.allows(*operands[1]))

    def bounds(self, *ranges: Any) -> tuple[Tensor, Tensor]:
        first, second = self.first.bounds(*ranges[0]), self.second.bounds(*ranges[1])
        return self.join(first[0], second[0]), self.join(first[1], second[1])

    def get_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object({"first": self.first, "second": self.second})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Mask:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})


@register
class And(_Combination):
    """`first & second`."""

    join = staticmethod(ops.logical_and)

    @property
    def is_causal(self) -> bool:
        return self.first.is_causal or self.second.is_causal


@register
class Or(_Combination):
    """`first | second`."""

    join = staticmethod(ops.logical_or)

    @property
    def is_causal(self) -> bool:
        return self.first.is_causal and self.second.is_causal
