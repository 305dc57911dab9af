"""Shumai's two attention layers and its positional encoding."""

from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.attend import context_of, weights_of
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks import Pairs
from keras_attention.core.recording import attending, is_recording, record, recording
from keras_attention.core.scope import Scope
from keras_attention.layers.base import Attention
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.layers.scopes import new_scope, takes_scope
from keras_attention.layers.transformer.leading_axes import LeadingAxes, for_each_row
from keras_attention.layers.transformer.templates import default_head_size
from keras_attention.positions import Sinusoidal
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.keras_masks import padding_of, with_mask
from keras_attention.support.overrides import Shortcut
from keras_attention.support.templates import as_child, checked_seed
from keras_attention.support.tensors import both, with_axes, zero_rows


@register
class TransformerPositionalEncoding(Sinusoidal):
    """Adds sinusoidal encodings to `[..., L, size]`, at any length. Padding takes no position.

    Args:
        size: the width, even or odd.
        init_sequence_length: Shumai's first table length. Encodings are computed as they are
            needed, so it sets no limit.

    Call arguments:
        x: `[..., L, size]`.
        positions: `[..., L]`, instead of counting the real tokens.
        mask: `[..., L]`, True at real tokens; by default the Keras mask of `x`.

    Example:
        >>> encoding = ka.TransformerPositionalEncoding(5)
        >>> tuple(encoding(np.zeros((2, 3, 5), "float32")).shape)
        (2, 3, 5)
        >>> tuple(encoding.calculate(2, 9).shape)
        (7, 5)
    """

    _add_takes_exact = Shortcut("add")

    def __init__(self, size: int, init_sequence_length: int = 256, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = checks.count("size", size)
        self.init_sequence_length = checks.count("init_sequence_length", init_sequence_length)

    def calculate(self, start: int | Tensor, end: int | Tensor) -> Tensor:
        """The encodings of the positions `start … end - 1`, `[end - start, size]`."""
        if not (ops.is_tensor(start) or ops.is_tensor(end)):
            checks.count("end", end, minimum=checks.count("start", start, minimum=0))
        return self.table(ops.arange(start, end, dtype="int32"), self.size)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        checks.width("x", input_shape, "size", self.size)
        return input_shape

    def add(self, x: Tensor, positions: Tensor) -> Tensor:
        self.compute_output_shape(tuple(x.shape))
        return super().add(x, positions)


class _QueryKeyValue(Attention):
    """`layer(query, key, value)` over any leading axes, with inputs of one width."""

    sequences = ("query", "key", "value")
    size_name: str
    head_axes: tuple[int, ...]

    def _attend(self, inputs: list[Tensor], scope: Scope, leading: LeadingAxes) -> Tensor:
        raise NotImplementedError

    def call(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        attention_mask: Tensor | None = None,
        blocked: Tensor | None = None,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
    ) -> Tensor:
        mask = padding_of(query, mask)
        given = {"attention_mask": attention_mask, "blocked": blocked}
        given.update(mask=mask, key_mask=key_mask, value_mask=value_mask)
        inputs, scope, leading = self._fold(query, key, value, **given)
        output = leading.unfold(self._attend(inputs, scope, leading))
        whole = for_each_row(mask, output)
        return output if whole is mask else with_mask(output, whole)

    def _fold(
        self, query: Tensor, key: Tensor, value: Tensor, **given: Tensor | None
    ) -> tuple[list[Tensor], Scope, LeadingAxes]:
        size = getattr(self, self.size_name)
        checks.width("query", query.shape, self.size_name, size)
        query = for_each_row(query, key)
        checks.shape("key", key, f"..., T, {self.size_name}", (*query.shape[:-2], None, size))
        checks.shape("value", value, f"..., T, {self.size_name}", tuple(key.shape))
        head_count = self.head_axes[0] if self.head_axes else 1
        leading = LeadingAxes(query)
        inputs: list[Tensor] = [leading.fold("inputs", x, 2) for x in (query, key, value)]
        key_mask = both(given.get("key_mask"), given.get("value_mask"))
        scope = new_scope(
            inputs[0],
            inputs[1],
            head_count,
            mask=leading.fold("mask", given.get("mask"), 1),
            target_mask=leading.fold("key_mask", key_mask, 1),
            attention_mask=leading.fold_pairs("attention_mask", given.get("attention_mask")),
        )
        if (blocked := given.get("blocked")) is not None:
            blocked = checks.boolean("blocked", blocked)
            checks.shape("blocked", blocked, "F, T", (query.shape[-2], key.shape[-2]))
            allowed = Pairs(with_axes(ops.logical_not(blocked), 0, 1))
            scope = scope.replace(mask=both(scope.mask, allowed))
        return inputs, scope, leading

    def compute_output_shape(self, query_shape: Shape) -> Shape:
        return query_shape

    def compute_output_spec(self, query: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        self._fold(query, *args, **kwargs)
        key = args[0] if args else kwargs["key"]
        return keras.KerasTensor(for_each_row(query, key).shape, self.compute_dtype)

    def _weights_shape(self, query: Tensor, key: Tensor, **_: Any) -> Shape:
        return *key.shape[:-2], *self.head_axes, query.shape[-2], key.shape[-2]


@register
class TransformerDotProductAttention(_QueryKeyValue):
    """`softmax(query · key / √size) @ value`, with no weights of its own.

    Args:
        size: the width of all three inputs.

    Call arguments:
        query: `[..., F, size]`. A first axis of 1 serves every row of `key`.
        key, value: `[..., T, size]`.
        attention_mask: `[..., F, T]`; True means attend.
        blocked: `[F,T]`, with Shumai's polarity: 1 means do not attend.
        query_mask, key_mask: padding masks; by default the inputs' Keras masks.

    Example:
        >>> x = np.ones((2, 3, 5, 8), "float32")
        >>> blocked = ka.TransformerDecoderLayer.get_self_attention_mask(5)
        >>> tuple(ka.TransformerDotProductAttention(8)(x, x, x, blocked=blocked).shape)
        (2, 3, 5, 8)
    """

    size_name, head_axes = "size", ()

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = checks.count("size", size)

    def _attend(self, inputs: list[Tensor], scope: Scope, leading: LeadingAxes) -> Tensor:
        queries, keys = scope.tokens_in_use
        query, key, value = (
            with_axes(zero_rows(ops.cast(x, self.compute_dtype), real), 2)  # one head
            for x, real in zip(inputs, (queries, keys, keys), strict=True)
        )
        call = AttentionCall(query, key, value, scope)
        record(self, lambda: leading.unfold(weights_of(call)[:, 0]))
        with attending(self):
            return context_of(call)[:, :, 0]


@register
class TransformerMultiheadAttention(_QueryKeyValue):
    """Multi-head attention from and to `model_size`, over any leading axes.

    Its weights are in `attention`, a `MultiHeadAttention`.

    Args:
        model_size: the width of the inputs and the output.
        head_count: the number of heads.
        head_size: by default `model_size / head_count`.
        seed: for the initial weights.

    Call arguments:
        As for `TransformerDotProductAttention`; `attention_mask` may also be `[..., N, F, T]`.

    Example:
        >>> query, key = np.ones((2, 3, 8), "float32"), np.ones((2, 5, 8), "float32")
        >>> tuple(ka.TransformerMultiheadAttention(8, 2)(query, key, key).shape)
        (2, 3, 8)
    """

    size_name = "model_size"

    def __init__(
        self,
        model_size: int,
        head_count: int,
        head_size: int | None = None,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model_size = checks.count("model_size", model_size)
        self.head_count = checks.count("head_count", head_count)
        self.head_size = default_head_size(model_size, head_count, head_size)
        self.head_axes, self.seed = (self.head_count,), checked_seed(seed)
        options = {"output_size": model_size, "seed": seed, **as_child(self, "attention")}
        self.attention = MultiHeadAttention(head_count, self.head_size, **options)

    def build(self, query_shape: Shape | None = None) -> None:
        self.attention.build((None, None, self.model_size))

    def _attend(self, inputs: list[Tensor], scope: Scope, leading: LeadingAxes) -> Tensor:
        query, key, value = inputs
        masks = self._mask_arguments(scope, key is query)
        with recording(enabled=is_recording()) as records, attending(self):
            output = self.attention(query, key, value=value, **masks)
        record(self, lambda: leading.unfold(records[0][1]))
        return output

    def _mask_arguments(self, scope: Scope, is_one_tensor: bool) -> dict[str, Any]:
        if takes_scope(self.attention):
            return {"scope": scope}
        masks = [scope.query_mask, scope.key_mask]
        given = [mask for mask in masks if mask is not None]
        if is_one_tensor and given:  # `attention` would apply a lone mask to both sides.
            masks = [ops.ones_like(given[0]) if mask is None else mask for mask in masks]
        return {"attention_mask": scope.pair_mask, "mask": masks[0], "target_mask": masks[1]}
