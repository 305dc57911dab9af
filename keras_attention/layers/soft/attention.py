"""Global soft attention over any axis, after pydrobert-pytorch's."""

import numbers
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.paths import dense
from keras_attention.core.recording import attending, note_path, record, recording
from keras_attention.layers.base import Attention, refuse_bypassed_call
from keras_attention.layers.soft.broadcasting import Folding, any_along, broadcast_shape
from keras_attention.support import checks
from keras_attention.support.keras_masks import padding_of
from keras_attention.support.overrides import Shortcut
from keras_attention.support.tensors import both, zero_rows

Prepared: TypeAlias = dict[str, Tensor]


def check_soft_attention(name: str, attention: "GlobalSoftAttention") -> None:
    """Check the argument of a layer that runs `attention` through `prepare` and `read`."""
    if not isinstance(attention, GlobalSoftAttention):
        raise ValueError(f"{name} must be a GlobalSoftAttention. Received {attention!r}.")
    refuse_bypassed_call(attention, "read", attention._has_builtin_read, "override only score")


class GlobalSoftAttention(Attention):
    """Sums away one axis of `value`, weighted by `softmax(score(query, key))` along that axis.

    This is the base of the soft attention layers. A subclass needs only `score`.

    Args:
        query_size, key_size: the last axes of the query and the key.
        axis: the key's sequence axis. A negative one counts from the key's end; -1 is the features.

    Call arguments:
        query: `[A*, query_size]`, with one axis fewer than `key`. `A*` broadcasts with `B*, C*`.
        key: `[B*, T, C*, key_size]`.
        value: `[B*, T, C*, V]`; by default `key`. The result is `[A*, V]`, after broadcasting.
        attention_mask: has the scores' rank, that of `[B*, T, C*]`, and broadcasts with them.
            True means attend.
        query_mask, key_mask, value_mask: padding masks, shaped like their input without its last
            axis; by default the inputs' Keras masks.

    Example:
        >>> class Nearest(ka.GlobalSoftAttention):
        ...     def score(self, query, key):
        ...         gaps = keras.ops.expand_dims(query, self.axis) - key
        ...         return -keras.ops.sum(gaps * gaps, axis=-1)
        >>> query, key = np.ones((2, 4), "float32"), np.ones((2, 7, 4), "float32")
        >>> layer = Nearest(4, 4)
        >>> tuple(layer(query, key).shape), tuple(layer.attention_weights(query, key).shape)
        ((2, 4), (2, 7))
    """

    sequences = ("query", "key", "value")
    _has_builtin_call = Shortcut("__call__", "call")
    _has_builtin_read = Shortcut("prepare", "read")
    _value_size: int | None = None  # Any width will do, unless the layer projects the values.

    def __init__(self, query_size: int, key_size: int, axis: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.query_size = checks.count("query_size", query_size)
        self.key_size = checks.count("key_size", key_size)
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral) or axis == -1:
            raise ValueError(
                f"axis must be an integer other than -1, the key's features. Received {axis!r}."
            )
        self.axis: int = int(axis)

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """The scores `[B*, T, C*]`, broadcast with the query. The query has no sequence axis."""
        raise NotImplementedError(f"{type(self).__name__} must define score(query, key).")

    def call(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
    ) -> Tensor:
        self._scores_shape(query, key, value, attention_mask, mask, key_mask, value_mask)
        allowed = both(key_mask, value_mask)
        if attention_mask is not None:
            allowed = both(allowed, checks.boolean("attention_mask", attention_mask))
        return self.read(query, self.prepare(key, value, allowed), padding_of(query, mask))

    @backend.untransformed
    def prepare(
        self, key: Tensor, value: Tensor | None = None, mask: Tensor | None = None
    ) -> Prepared:
        """Do the work on the keys once, for any number of `read`s. `mask` has the scores' rank."""
        key, own = self.sequence(key, None)
        value = key if value is None else self._as_input(value)
        mask = own if mask is None else checks.boolean("mask", mask)
        key, value = (self._zero_padding(x, mask) for x in (key, value))
        return {**self._prepare(key, value, mask), **({} if mask is None else {"mask": mask})}

    @backend.untransformed
    def read(self, query: Tensor, prepared: Prepared, query_mask: Tensor | None = None) -> Tensor:
        """The context of `query` over the result of `prepare`."""
        query = self._as_input(query)
        axis, mask = self._axis(len(query.shape) + 1), prepared.get("mask")
        if query_mask is not None:
            mask = both(mask, ops.expand_dims(query_mask, axis))
        query = self._zero_padding(query, None if mask is None else ops.any(mask, axis=axis))
        return self._read(query, prepared, mask)

    def read_weights(self, query: Tensor, prepared: Prepared) -> Tensor:
        """The weights that `read` attends with."""
        with recording() as records:
            self.read(query, prepared)
        return records[-1][1]

    def _zero_padding(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Zero the rows that take no part, since a weight of 0 would not remove their NaN."""
        x = ops.cast(x, self.compute_dtype)
        return x if mask is None else zero_rows(x, any_along(mask, x.shape[:-1]))

    def _prepare(self, key: Tensor, value: Tensor, mask: Tensor | None) -> Prepared:
        return {"key": key, "value": value}

    def _read(self, query: Tensor, prepared: Prepared, mask: Tensor | None) -> Tensor:
        key, value = prepared["key"], prepared["value"]
        axis = self._axis(len(key.shape))
        wide_query = ops.expand_dims(query, axis)
        scores = self.score(query, key)
        wanted = broadcast_shape({"query": wide_query.shape[:-1], "key": key.shape[:-1]})
        checks.shape("score's result", scores, "B*, T, C*", wanted, broadcast=True)
        folding = Folding(wide_query, key, value, mask, axis)
        allowed = None if mask is None else folding.pairs(mask, keep_ones=True)
        weights = dense.normalize(folding.pairs(scores), allowed)  # [B, 1, F, T]
        record(self, lambda: folding.unfold_pairs(weights))
        with attending(self):
            note_path("dense", "no other path takes a subclass's own score method")
        context = backend.matmul(ops.cast(weights[:, 0], value.dtype), folding.keys(value)[:, :, 0])
        return folding.unfold_context(context)

    # Static shapes.

    def _axis(self, key_rank: int) -> int:
        if not -key_rank <= self.axis <= key_rank - 2:
            raise ValueError(
                f"axis must be an axis of the key other than its last. Received axis={self.axis} "
                f"for a key of rank {key_rank}."
            )
        return self.axis % key_rank

    def check_input(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> None:
        """Raise a `ValueError` unless the shapes fit each other and this layer."""
        value = key if value is None else value
        rank = len(key.shape)
        if len(query.shape) != rank - 1 or len(value.shape) != rank:
            raise ValueError(
                "query must have one axis fewer than key, and value the key's rank. Received "
                f"query.shape={tuple(query.shape)}, key.shape={tuple(key.shape)}, "
                f"value.shape={tuple(value.shape)}."
            )
        checks.width("query", query.shape, "query_size", self.query_size, least_rank=1)
        checks.width("key", key.shape, "key_size", self.key_size)
        if self._value_size is not None:
            checks.width("value", value.shape, "value_size", self._value_size)
        if attention_mask is not None and len(attention_mask.shape) != rank - 1:
            raise ValueError(
                f"attention_mask must have the scores' rank, {rank - 1}. "
                f"Received attention_mask.shape={tuple(attention_mask.shape)}."
            )
        self._broadcast(query, key, value, attention_mask)

    def _broadcast(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Shape:
        axis = self._axis(len(key.shape))
        shapes = {
            "query": (*query.shape[:axis], 1, *query.shape[axis:-1]),
            "key": key.shape[:-1],
            "value": value.shape[:-1],
        }
        return broadcast_shape(shapes if mask is None else {**shapes, "attention_mask": mask.shape})

    def _scores_shape(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None = None,
        attention_mask: Tensor | None = None,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
    ) -> Shape:
        value = key if value is None else value
        attention_mask = None if attention_mask is None else checks.as_tensor(attention_mask)
        self.check_input(query, key, value, attention_mask)
        if mask is not None and len(mask.shape) == len(query.shape):
            raise ValueError(
                "mask is the query's padding mask. A mask over the keys goes in attention_mask. "
                f"Received mask.shape={tuple(mask.shape)}."
            )
        paddings = ("query", query, mask), ("key", key, key_mask), ("value", value, value_mask)
        for name, x, padding in paddings:
            if padding is None:
                continue
            # One row, of the input or of its mask, serves the whole batch.
            rows = tuple(x.shape[:-1])
            is_shared = rows and 1 in (rows[0], *padding.shape[:1]) and self._axis(len(key.shape))
            wanted = (None, *rows[1:]) if is_shared else rows
            checks.shape(f"{name}_mask", padding, f"{name}.shape[:-1]", wanted)
            if name == "query" and is_shared:
                broadcast_shape({"query_mask": padding.shape[:1], "key": key.shape[:1]})
        return self._broadcast(query, key, value, attention_mask)

    def _weights_shape(self, *args: Any, **kwargs: Any) -> Shape:
        return self._scores_shape(*args, **kwargs)

    def _output_size(self, value: Tensor) -> int:
        return value.shape[-1]

    def compute_output_spec(
        self, query: Tensor, key: Tensor, value: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> keras.KerasTensor:
        shape = list(self._scores_shape(query, key, value, *args, **kwargs))
        del shape[self._axis(len(key.shape))]
        size = self._output_size(key if value is None else value)
        return keras.KerasTensor((*shape, size), self.compute_dtype)
