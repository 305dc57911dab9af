"""Subclasses of Keras's attention layers, which keep their weights and replace their `call`."""

import inspect
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.attend import context_of, weights_of
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks import Causal, Window
from keras_attention.core.recording import attending, record
from keras_attention.drop_in.axes import Axes
from keras_attention.drop_in.scopes import scope_for
from keras_attention.support import checks, sublayers
from keras_attention.support.overrides import Shortcut
from keras_attention.support.recompute import Recomputable
from keras_attention.support.tensors import both, for_batch, zero_rows

# A package of its own, since `ka.MultiHeadAttention` has the same name.
_register = keras.saving.register_keras_serializable(package="keras_attention.drop_in")


class _OnOurCore(Recomputable, keras.Layer):
    _uses_core: Shortcut

    @backend.untransformed
    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
    ) -> Any:
        if not self._uses_core:
            masks = query_mask, value_mask, key_mask, attention_mask
            options = return_attention_scores, training, use_causal_mask
            return super().call(query, value, key, *masks, *options)
        key = value if key is None else key
        checks.shape("key", key, "B, ..., D", (*value.shape[:-1], None))
        query = query if query_mask is None else for_batch(query, ops.convert_to_tensor(query_mask))
        axes = Axes(query, value, getattr(self, "attention_axes", (1,)))
        window = self.get_config().get("sliding_window")
        pattern = both(Causal() if use_causal_mask else None, window and Window(*[window - 1] * 2))
        paddings = query_mask, value_mask, key_mask
        scope = scope_for(axes, paddings, attention_mask, pattern, self._head_count)

        # Padding may hold NaN, which a weight of 0 would not remove.
        queries, keys = (
            None if in_use is None else axes.unfold(in_use, tokens)
            for in_use, tokens in zip(scope.tokens_in_use, (axes.queries, axes.keys), strict=True)
        )
        query, key, value = zero_rows(query, queries), zero_rows(key, keys), zero_rows(value, keys)
        inputs = {"query": query, "key": key, "value": value}
        # What Keras's `build` has made. It has no public attribute for some of these.
        parts = {child.name: child for _, child in sublayers.children(self)}
        dropout = next(x for x in parts.values() if isinstance(x, keras.layers.Dropout))
        heads = {name: axes.fold(parts[name](x)) for name, x in inputs.items()}  # [B, L, N, H]
        rate, seed = self.dropout if training else 0.0, getattr(dropout, "seed_generator", None)
        call = AttentionCall(**heads, scope=scope, dropout=rate, seed=seed)
        record(self, lambda: weights_of(call))
        with attending(self):
            context = axes.unfold(context_of(call), axes.queries)
        if "gate" in parts:
            context = context * parts["gate"](query)
        output = parts["attention_output"](context)
        if not return_attention_scores:
            return output
        scores = ops.cast(weights_of(AttentionCall(**heads, scope=scope)), self.compute_dtype)
        return output, ops.reshape(scores, axes.scores_shape(self._head_count))

    @property
    def _head_count(self) -> int:
        return getattr(self, "num_query_heads", None) or self.num_heads

    def compute_output_spec(self, query: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        attended = getattr(self, "attention_axes", (1,))
        rows = [
            other if size == 1 and axis not in attended else size
            for axis, (size, other) in enumerate(zip(query.shape[:-1], value.shape, strict=False))
        ]
        features = self.get_config().get("output_shape") or query.shape[-1:]
        output = keras.KerasTensor((*rows, *features), self.compute_dtype)
        given = inspect.signature(_OnOurCore.call).bind(self, query, value, *args, **kwargs)
        if not given.arguments.get("return_attention_scores"):
            return output
        batch = [size for axis, size in enumerate(rows) if axis not in attended]
        pairs = [x.shape[axis] for x in (query, value) for axis in attended]
        return output, keras.KerasTensor((*batch, self._head_count, *pairs), self.compute_dtype)


def _private_steps(keras_class: type) -> list[str]:
    """The methods that Keras's `call` runs and ours does not. An override needs Keras's `call`."""
    return [name for name in vars(keras_class) if name.startswith(("_compute", "_masked"))]


@_register
class MultiHeadAttention(_OnOurCore, keras.layers.MultiHeadAttention):
    """`keras.layers.MultiHeadAttention`, with exact masks and in linear memory.

    Its arguments, its call, its results and its weight files are Keras's. `flash_attention` has
    nothing to choose: each call takes the fastest path that is exact.

    Example:
        >>> layer = ka.drop_in.MultiHeadAttention(num_heads=2, key_dim=4)
        >>> x = np.ones((3, 5, 8), "float32")
        >>> tuple(layer(x, x, use_causal_mask=True).shape)
        (3, 5, 8)
    """

    _uses_core = Shortcut(*_private_steps(keras.layers.MultiHeadAttention))


@_register
class GroupedQueryAttention(_OnOurCore, keras.layers.GroupQueryAttention):
    """`keras.layers.GroupQueryAttention`, as `ka.drop_in.MultiHeadAttention` is Keras's.

    Example:
        >>> layer = ka.drop_in.GroupQueryAttention(4, num_query_heads=4, num_key_value_heads=2)
        >>> x = np.ones((3, 5, 8), "float32")
        >>> tuple(layer(x, x).shape)
        (3, 5, 8)
    """

    # Weight files name a layer after its class, and Keras's class has this longer name.
    _uses_core = Shortcut(*_private_steps(keras.layers.GroupQueryAttention))
