"""Multi-head attention, after Swift for TensorFlow's."""

from typing import Any

import keras
from keras import ops

from keras_attention.core import backend, checks
from keras_attention.core.attend import solve, solve_weights
from keras_attention.core.configured import register, stated
from keras_attention.core.keras_masks import padding_of, with_mask
from keras_attention.core.layout import Layout, token_positions
from keras_attention.core.mask_analysis import layout_of, tokens_in_use
from keras_attention.core.masks import Mask
from keras_attention.core.problem import Problem
from keras_attention.core.recording import record
from keras_attention.core.tensors import both, swap_heads, zero_rows
from keras_attention.core.types import Shape, Tensor
from keras_attention.layers import cache as caches
from keras_attention.layers.attention_input import AttentionInput, Form, known_batch_size
from keras_attention.layers.cache import Cache
from keras_attention.layers.conditions import Conditions
from keras_attention.layers.multi_head_parts import MultiHeadParts
from keras_attention.layers.projection import project


@register
class MultiHeadAttention(MultiHeadParts):
    """Each token of `source` attends to `target` with N heads (https://arxiv.org/abs/1706.03762).

    A head computes `softmax(query · key / √H) @ value` from projections of the inputs. The heads'
    contexts are joined, and projected if `output_size` is given. Once built, the variables are
    `query_weight` `[source_size, N*H]` and `query_bias`, and likewise `key_`, `value_`, `output_`.

    Args:
        head_count, head_size: N and H.
        source_size, target_size: the inputs' widths; inferred, and checked if given. With both
            given, matrices `[B, F*D]` and `[B, T*D]` are read too.
        query_activation, key_activation, value_activation: applied to the projections.
        attention_dropout_probability: the share of weights to drop in training.
        matrix_result: return `[B*F, ·]` instead of `[B, F, ·]`.
        query_weight_initializer, query_bias_initializer: by default truncated normal with stddev
            0.02, and zeros. Likewise for `key_`, `value_` and `output_`.
        weight_regularizer: for every projection weight, never a bias.
        use_bias: whether the projections have biases.
        output_size: the width of an output projection; None for none.
        key_value_head_count: K, which divides N, for grouped-query attention.
        value_head_size: the size of a value head; by default H.
        score: one of `ka.scores`; by default the scaled dot product.
        position: one of `ka.positions`.
        pattern: a mask without tensors, such as `ka.masks.Causal()`.
        query_key_norm: a norm layer, cloned for the query heads and for the key heads.
        implementation: as in `ka.attend`.
        seed: for the initial weights and for dropout.

    Call arguments:
        source: `[B,F,D]`, or an `AttentionInput`.
        target: `[B,T,D]`; by default `source`.
        value: `[B,T,D]`, to project the values from; by default `target`.
        attention_mask: `[B,F,T]` or `[B,N,F,T]`, where any axis may be 1. True means attend.
        attention_bias: added to the scores; shaped like `attention_mask`.
        document_ids: `[B,T]`; packed documents do not see each other.
        positions: `[B,T]`, instead of counting the real tokens of each document.
        source_mask (or mask), target_mask: `[B,F]` and `[B,T]`, True at real tokens; by default
            the inputs' Keras masks.
        batch_size: B, when the inputs are matrices `[B*F,D]` and `[B*T,D]`.
        training: whether dropout acts.

    Example:
        >>> layer = ka.MultiHeadAttention(head_count=4, head_size=8, pattern=ka.masks.Causal())
        >>> x = np.ones((2, 5, 16), "float32")
        >>> tuple(layer(x).shape), tuple(layer.attention_weights(x).shape)
        ((2, 5, 32), (2, 4, 5, 5))
        >>> output, cache = layer.extend(x[:, :1], layer.new_cache(2, max_length=5))
    """

    sequences = ("source", "target", "value")

    def call(
        self,
        source: Tensor,
        target: Tensor | None = None,
        *,
        value: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        document_ids: Tensor | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        target_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        flat_mask: Tensor | None = None,
        batch_size: Tensor | int | None = None,
        training: bool | None = None,
    ) -> Tensor:
        form, sizes = self._measure(source, target, value, batch_size, flat_mask)
        same, mask = target is None, padding_of(source, mask)
        source = form.sequences("source", source, self.source_size)
        target = source if same else form.sequences("target", target, self.target_size)
        value = None if value is None else form.sequences("value", value, self.value_size)
        mask = form.padding("mask", mask, source)
        target_mask = form.padding("target_mask", target_mask, target)
        if same:  # One sequence has one padding, by whichever name it came.
            mask = target_mask if mask is None else mask
            target_mask = mask if target_mask is None else target_mask
        target_mask = both(target_mask, form.padding("value_mask", value_mask, target))
        lengths = ops.shape(source)[1], ops.shape(target)[1]
        if flat_mask is not None:
            if attention_mask is not None:
                raise ValueError("flat_mask and attention_mask mean the same. Received both.")
            attention_mask = ops.reshape(flat_mask, (ops.shape(flat_mask)[0], *lengths))
        given = Conditions(
            mask, target_mask, attention_mask, attention_bias, document_ids, positions
        )
        given = self.check_conditions(given, sizes)

        allowed = given.mask(self.pattern)
        layout = layout_of(allowed, *lengths, given.positions, same)
        queries_in_use, keys_in_use = tokens_in_use(allowed)
        placed = self.position is not None
        query_positions = layout.query_positions if placed else None
        if self.position is not None and self.position.is_absolute and not layout.same:
            query_positions = ops.maximum(query_positions, 0)  # A row may have too few real keys.
        query = self._query(source, queries_in_use, query_positions)
        key, value = self._key_value(
            target, value, keys_in_use, layout.key_positions if placed else None
        )
        output = self._attend(query, key, value, layout, allowed, given.attention_bias, training)
        # `compute_mask` cannot fold a matrix's flat mask, since it never sees batch_size.
        return with_mask(output, mask) if form.rank == 2 and not self.matrix_result else output

    def _query(self, source: Tensor, real: Tensor | None, positions: Tensor | None) -> Tensor:
        """`[B,F,N,H]`."""
        source = self._enter(source, real, positions)
        query = project(self.query_projection, source, self.head_count, self.head_size)
        return self._place(query, self.query_norm, positions)

    def _key_value(
        self, target: Tensor, value: Tensor | None, real: Tensor | None, positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`[B,T,K,H]` and `[B,T,K,V]`."""
        target, heads = self._enter(target, real, positions), self.key_value_head_count
        value = target if value is None else self._enter(value, real, positions)
        key = project(self.key_projection, target, heads, self.head_size)
        value = project(self.value_projection, value, heads, self.value_head_size)
        return self._place(key, self.key_norm, positions), value

    def _enter(self, x: Tensor, real: Tensor | None, positions: Tensor | None) -> Tensor:
        x = zero_rows(ops.cast(x, self.compute_dtype), real)  # Padding may hold NaN.
        if self.position is None or positions is None or not self.position.is_absolute:
            return x
        return self.position.add(x, zero_rows(positions, real))

    def _place(self, heads: Tensor, norm: keras.Layer | None, positions: Tensor | None) -> Tensor:
        heads = heads if norm is None else ops.cast(norm(heads), self.compute_dtype)
        return heads if self.position is None else self.position.rotate(heads, positions)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Layout,
        mask: Mask | None,
        bias: Tensor | None = None,
        training: bool | None = False,
        heads_first: bool = False,
    ) -> Tensor:
        causal = self.pattern is not None and self.pattern.is_causal
        dropout = self.attention_dropout_probability if training else 0.0
        problem = Problem(
            query,
            key,
            value,
            layout,
            mask=mask,
            bias=bias,
            score=self.score,
            position_bias=self.position and self.position.bias(self.head_count, causal),
            dropout=dropout,
            seed=self.seed_generator if dropout else None,
            heads_first=heads_first,
        )
        record(self, lambda: solve_weights(problem))
        context = solve(problem, self.implementation)  # [B, F, N, V]
        leading = (-1,) if self.matrix_result else ops.shape(context)[:2]
        output = ops.reshape(context, (*leading, self.context_size))
        return output if self.output_projection is None else project(self.output_projection, output)

    # Decoding, a few tokens at a time.

    def new_cache(self, batch_size: int | Tensor, max_length: int | Tensor) -> Cache:
        """An empty cache with room for `max_length` real tokens in each row."""
        sizes = self.key_value_head_count, self.head_size, self.value_head_size
        return caches.empty(batch_size, max_length, *sizes, self.compute_dtype)

    @backend.untransformed
    def extend(
        self, x: Tensor, cache: Cache, mask: Tensor | None = None, positions: Tensor | None = None
    ) -> tuple[Tensor, Cache]:
        """Self-attention of the new tokens `x`, `[B,F,D]`, over the cached ones and themselves.

        `mask` `[B,F]` marks the real tokens; the others take no room. Returns the output and a new
        cache, and leaves `cache` as it was.
        """
        x, mask = self.sequence(x, mask)
        checks.shape("x", x, "B, F, D", (None, None, self.source_size))
        if not self.built:
            self.build(tuple(x.shape))
        caches.check(cache, x.shape[0], self.key_value_head_count, self.head_size)
        sizes = x.shape[0], self.head_count, x.shape[1], x.shape[1]
        positions = self.check_conditions(Conditions(mask, positions=positions), sizes).positions
        at = caches.next_slots(cache, ops.shape(x)[1], mask) if positions is None else positions
        cache = caches.append(cache, *self._key_value(x, None, mask, at), mask, positions)
        return self.read(x, {**cache, "mask": caches.filled(cache)}, mask, at), cache

    def prepare(self, target: Tensor, target_mask: Tensor | None = None) -> Cache:
        """Project `target` once, for any number of calls of `read`."""
        if self.pattern is not None:
            raise ValueError(
                "Cross-attention with a pattern cannot be cached: a pattern places the queries "
                "from the end of the sequence, which is not known while decoding."
            )
        if not self.built:
            raise ValueError(
                "prepare needs a built layer, since target does not tell the source's size. Call "
                "the layer first, or build(source_shape, target_shape)."
            )
        target, target_mask = self.sequence(target, target_mask)
        checks.shape("target", target, "B, T, D", (None, None, self.target_size))
        if target_mask is None:
            target_mask = ops.ones(ops.shape(target)[:2], "bool")
        checks.shape("target_mask", target_mask, "B, T", target.shape[:2])
        positions = token_positions(ops.shape(target)[1], target_mask)
        key, value = self._key_value(target, None, target_mask, positions)
        prepared = {"key": swap_heads(key), "value": swap_heads(value), "mask": target_mask}
        return prepared if self.position is None else {**prepared, "positions": positions}

    def read(self, x: Tensor, prepared: Cache, mask: Tensor | None, positions: Tensor) -> Tensor:
        """Attend from `x`, whose tokens stand at `positions`, to keys already projected."""
        layout = Layout.at(positions, caches.key_positions(prepared))
        allowed = Conditions(mask, prepared["mask"]).mask(self.pattern)
        query = self._query(x, mask, positions)
        key, value = prepared["key"], prepared["value"]
        return self._attend(query, key, value, layout, allowed, heads_first=True)

    # Arguments and static shapes.

    def _normalize(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict]:
        if not args and "source" in kwargs:
            args = [kwargs.pop("source")]
        if args and isinstance(args[0], AttentionInput):
            bundled = args[0].as_arguments()
            taken = {*bundled, "target", *(["attention_mask"] if "flat_mask" in bundled else [])}
            if twice := ["target"] * (len(args) > 1) + [
                n for n in taken if kwargs.get(n) is not None
            ]:
                raise ValueError(f"The AttentionInput already gives {twice[0]}. Received it twice.")
            args, kwargs = [args[0].source, args[0].target], {**kwargs, **bundled}
        if len(args) > 2:
            raise ValueError(
                "MultiHeadAttention takes source and target by position. Pass the rest by name, "
                f"as in value=. Received {len(args)} positional arguments."
            )
        target = args.pop() if len(args) == 2 else kwargs.pop("target", None)
        if target is not None and target is not args[0]:
            args.append(target)
        if kwargs.get("batch_size") is not None:
            kwargs["batch_size"] = known_batch_size(kwargs["batch_size"])
        return super()._normalize(args, kwargs)

    def _measure(
        self,
        source: Tensor,
        target: Tensor | None = None,
        value: Tensor | None = None,
        batch_size: Any = None,
        flat_mask: Tensor | None = None,
        **_: Any,
    ) -> tuple[Form, Shape]:
        """Check the inputs' static shapes, and give their form and (B, N, F, T)."""
        target = source if target is None else target
        stated_sizes = stated(self, "source_size"), stated(self, "target_size")
        form = Form.of(tuple(source.shape), tuple(target.shape), batch_size, stated_sizes)
        batch, source_length = form.shape("source", source, self.source_size)
        target_rows = form.shape("target", target, self.target_size)
        value_rows = form.shape("value", target if value is None else value, self.value_size)
        pairs = (batch, target_rows[0]), *zip(target_rows, value_rows, strict=True)
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            inputs = {"source": source, "target": target, "value": value}
            shapes = [f"{k}.shape={tuple(x.shape)}" for k, x in inputs.items() if x is not None]
            raise ValueError(
                "The inputs must have one batch size, and target and value one length. "
                f"Received {', '.join(shapes)}."
            )
        if flat_mask is not None:
            known = source_length is not None and target_rows[1] is not None
            flat_size = source_length * target_rows[1] if known else None  # type: ignore[operator]
            checks.rows("mask", flat_mask, "B, F*T", batch, flat_size)
        return form, (batch, self.head_count, source_length, target_rows[1])

    @property
    def uses_positions(self) -> bool:
        return self.position is not None or self.pattern is not None

    def check_conditions(self, conditions: Conditions, sizes: Shape) -> Conditions:
        if conditions.positions is not None and not self.uses_positions:
            raise ValueError("positions has no effect on a layer with no position and no pattern.")
        return conditions.checked(sizes)

    def _weights_shape(self, *args: Any, **kwargs: Any) -> Shape:
        return self._measure(*args, **kwargs)[1]

    def _output_shape(self, batch: int | None, length: int | None, rows: int | None) -> Shape:
        width = self.output_size or self.context_size
        if not self.matrix_result:
            return batch, length, width
        return rows if batch is None or length is None else batch * length, width

    def compute_output_shape(self, source_shape: Shape) -> Shape:
        if len(source_shape) == 3:
            return self._output_shape(source_shape[0], source_shape[1], None)
        return self._output_shape(None, None, None)

    def compute_output_spec(self, source: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        form, sizes = self._measure(source, *args, **kwargs)
        names = (
            "mask",
            "target_mask",
            "attention_mask",
            "attention_bias",
            "document_ids",
            "positions",
        )
        given = [kwargs.get(name) for name in names]
        if form.rank == 2:  # A matrix's padding masks are flat until the call.
            given[:2] = None, None
        self.check_conditions(Conditions(*given), sizes)
        rows = source.shape[0] if form.rank == 2 and not form.wide else None
        return keras.KerasTensor(self._output_shape(sizes[0], sizes[2], rows), self.compute_dtype)

    def compute_mask(self, source: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        if previous_mask is None or self.matrix_result:
            return None if previous_mask is None else ops.reshape(previous_mask, (-1,))
        return previous_mask if len(previous_mask.shape) == 2 else None
