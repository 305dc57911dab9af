"""Soft attention's broadcasting over any axes, as the batch of matrix products that the core takes.

All shapes here are the scores' shape, perhaps with a last axis of features. An axis along which the
keys are 1 only adds queries, so it joins F, and no key is copied for it. The others join B.
"""

import math
from collections.abc import Sequence

from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.support import checks
from keras_attention.support.tensors import transposed


def broadcast_shape(shapes: dict[str, Shape]) -> Shape:
    """The static shape that the named shapes, which have one rank, broadcast to."""
    result = []
    for sizes in zip(*shapes.values(), strict=True):
        known = {size for size in sizes if size not in (None, 1)}
        if len(known) > 1:
            listed = ", ".join(f"{name}: {tuple(shape)}" for name, shape in shapes.items())
            raise ValueError(
                "The inputs must broadcast against each other, once the query has an axis of 1 for "
                f"the sequence. Without their last axes they are {listed}."
            )
        result.append(known.pop() if known else None if None in sizes else 1)
    return tuple(result)


def _broadcast_size(sizes: Sequence[Tensor]) -> Tensor:
    known = [size for size in sizes if isinstance(size, int) and size != 1]
    unknown = [size for size in sizes if not isinstance(size, int)]
    if known or not unknown:
        return known[0] if known else 1
    size = unknown[0]
    if not ops.is_tensor(size):  # JAX's symbolic sizes broadcast only if they are equal.
        return size
    for other in unknown[1:]:
        size = ops.where(ops.equal(size, 1), other, size)
    return size


def any_along(mask: Tensor, like: Shape) -> Tensor:
    """`mask` reduced over the axes on which the shape `like` is 1."""
    axes = [axis for axis, size in enumerate(like) if size == 1 and mask.shape[axis] != 1]
    return ops.any(mask, axis=tuple(axes), keepdims=True) if axes else mask


class Folding:
    """Between the scores' axes and `[B,F,T]`. `query` has an axis of 1 at the sequence `axis`."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, axis: int
    ) -> None:
        shapes = [ops.shape(x)[:-1] for x in (query, key, value)]
        shapes += [] if mask is None else [ops.shape(mask)]
        self.sizes = [_broadcast_size(sizes) for sizes in zip(*shapes, strict=True)]
        self.axis = axis
        others = [other for other in range(len(self.sizes)) if other != axis]
        self.query_axes = [other for other in others if key.shape[other] == value.shape[other] == 1]
        self.batch_axes = [other for other in others if other not in self.query_axes]

    def _fold(self, x: Tensor, groups: list[list[int]], keep_ones: bool = False) -> Tensor:
        """Merge each group of axes into one. The axes in no group are 1, or the features."""
        own, rank = list(ops.shape(x)), len(self.sizes)
        wanted = list(own)
        for group in groups:
            if not (keep_ones and all(x.shape[axis] == 1 for axis in group)):
                for axis in group:
                    wanted[axis] = self.sizes[axis]
        if not all(isinstance(a, int) and a is b for a, b in zip(own, wanted, strict=True)):
            # In a loop under TensorFlow's XLA a sum has a gradient, and `broadcast_to` has none.
            is_mask = checks.dtype_of(x) == "bool"
            x = ops.broadcast_to(x, wanted) if is_mask else x + ops.zeros(wanted, x.dtype)
        order = [axis for group in groups for axis in group]
        order += [axis for axis in range(len(own)) if axis not in order]
        merged = [math.prod(wanted[axis] for axis in group) for group in groups]
        return ops.reshape(transposed(x, order), (*merged, *own[rank:]))

    def queries(self, x: Tensor) -> Tensor:
        """`[B,F,1,H]`."""
        return self._fold(x, [self.batch_axes, self.query_axes, []])

    def keys(self, x: Tensor) -> Tensor:
        """`[B,T,1,H]`."""
        return self._fold(x, [self.batch_axes, [self.axis], []])

    def pairs(self, x: Tensor, keep_ones: bool = False) -> Tensor:
        """`[B,1,F,T]`; with `keep_ones`, an axis that `x` does not vary along stays 1."""
        return self._fold(x, [self.batch_axes, [], self.query_axes, [self.axis]], keep_ones)

    def _unfold(self, x: Tensor, axes: list[int], features: tuple[int, ...]) -> Tensor:
        x = ops.reshape(x, (*(self.sizes[axis] for axis in axes), *features))
        order = [axes.index(axis) for axis in sorted(axes)]
        return transposed(x, order + [len(axes)] * len(features))

    def unfold_context(self, x: Tensor) -> Tensor:
        return self._unfold(x, self.batch_axes + self.query_axes, (x.shape[-1],))

    def unfold_pairs(self, x: Tensor) -> Tensor:
        return self._unfold(x, [*self.batch_axes, *self.query_axes, self.axis], ())
