"""Keras attends over any axes of its inputs. The core takes one batch axis and one of tokens."""

import math
from collections.abc import Sequence

from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.support.tensors import with_axes


class Axes:
    """Folds the attended axes into one, and all others into the batch.

    Args:
        query, key: the inputs, whose last axis holds the features.
        attended: the axes that attention runs over.
    """

    def __init__(self, query: Tensor, key: Tensor, attended: Sequence[int]) -> None:
        self.inputs, self.attended = (query, key), list(attended)
        self.others = [axis for axis in range(len(query.shape) - 1) if axis not in attended]
        self.is_plain = (self.others, self.attended) == ([0], [1])
        self.queries, self.keys = ([ops.shape(x)[i] for i in attended] for x in (query, key))
        # One query, or one memory, may serve a whole batch.
        self.batch = [ops.shape(key if query.shape[i] == 1 else query)[i] for i in self.others]

    def fold(self, x: Tensor) -> Tensor:
        """An input's tokens as `[B,L]`, before any axes of its own."""
        count = len(self.others) + len(self.attended)
        if not self.is_plain:
            x = ops.transpose(x, [*self.others, *self.attended, *range(count, len(x.shape))])
        tokens, own = ops.shape(x)[len(self.others) : count], x.shape[count:]
        is_one = [isinstance(size, int) and size == 1 for size in self.batch]
        if any(x.shape[i] == 1 and not one for i, one in enumerate(is_one)):
            x = ops.broadcast_to(x, (*self.batch, *tokens, *own))
        return x if self.is_plain else ops.reshape(x, (*map(math.prod, (self.batch, tokens)), *own))

    def unfold(self, x: Tensor, tokens: Sequence[Tensor]) -> Tensor:
        """The inverse, for `self.queries` or `self.keys`."""
        if self.is_plain:
            return x
        order, own = [*self.others, *self.attended], x.shape[2:]
        x = ops.broadcast_to(x, (math.prod(self.batch), math.prod(tokens), *own))
        x = ops.reshape(x, (*self.batch, *tokens, *own))
        back = [order.index(axis) for axis in range(len(order))]
        return ops.transpose(x, [*back, *range(len(order), len(x.shape))])

    def scores_shape(self, head_count: int) -> Shape:
        return *self.batch, head_count, *self.queries, *self.keys

    def fold_pairs(self, mask: Tensor, head_count: int) -> Tensor:
        """A mask that Keras would broadcast to its scores, as one that does to `[B,N,F,T]`."""
        rank, pair_rank = len(self.scores_shape(1)), 2 * len(self.attended)
        if len(mask.shape) > rank:
            raise ValueError(
                f"attention_mask must have at most the rank of the scores, {rank}. "
                f"Received attention_mask.shape={tuple(mask.shape)}."
            )
        mask = with_axes(mask, *[0] * (pair_rank - len(mask.shape)))
        mask = with_axes(mask, *[-pair_rank - 1] * (rank - len(mask.shape)))
        if self.is_plain:
            return mask
        groups, start = [], 0
        for sizes in (self.batch, [head_count], self.queries, self.keys):
            is_shared = all(size == 1 for size in mask.shape[start : start + len(sizes)])
            groups.append([1] * len(sizes) if is_shared else sizes)
            start += len(sizes)
        mask = ops.broadcast_to(mask, [size for sizes in groups for size in sizes])
        return ops.reshape(mask, [*map(math.prod, groups)])
