"""`MultiHeadAttention`: its weights, and the mechanism that uses them."""

from functools import partial
from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.attend import checked_score, context_of, weights_of
from keras_attention.core.call import AttentionCall
from keras_attention.core.length_groups import LengthGroups
from keras_attention.core.masks import Mask
from keras_attention.core.paths.choose import IMPLEMENTATIONS
from keras_attention.core.recording import attending, is_recording, record
from keras_attention.core.scope import Scope
from keras_attention.core.scores import Score
from keras_attention.core.unpadding import spread, unpadded
from keras_attention.layers.multi_head.arguments import CheckedAttention
from keras_attention.layers.multi_head.attention_input import AttentionInput, unbundled
from keras_attention.layers.multi_head.caching import CachingAttention
from keras_attention.layers.multi_head.hooks import HookedAttention
from keras_attention.layers.multi_head.matrix_forms import InputForm
from keras_attention.layers.projection import PARTS, NamedProjections, new_projection
from keras_attention.positions import PositionScheme
from keras_attention.support import checks
from keras_attention.support.configured import Shared, register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.templates import check_template, checked_seed, clone, stated
from keras_attention.support.tensors import zero_rows


@register
class MultiHeadAttention(NamedProjections, HookedAttention, CachingAttention, CheckedAttention):
    """Each token of `source` attends to `target` with N heads (https://arxiv.org/abs/1706.03762).

    A head computes `softmax(query · key / √H) @ value` from projections of the inputs. The heads'
    contexts are joined, and projected if `output_size` is given. Once built, the variables are
    `query_weight` `[source_size, N*H]` and `query_bias`, and likewise `key_`, `value_`, `output_`.

    A subclass may override the hooks `project_query`, `project_key_value` and `combine_heads`,
    which `call`, `extend`, `prepare` and `read` share. Its `projections` lists those of the four
    that it keeps, and `context_size` is the width that the output projection reads, at first N*V.

    Args:
        head_count, head_size: N and H.
        source_size, target_size: the inputs' widths; inferred, and checked if given. With both
            given, matrices `[B, F*D]` and `[B, T*D]` are read too.
        query_activation, key_activation, value_activation: applied to the projections.
        attention_dropout_probability: the share of weights to drop in training.
        matrix_result: return `[B*F, ·]` instead of `[B, F, ·]`.
        query_weight_initializer, query_bias_initializer: by default truncated normal with stddev
            0.02, and zeros. In a block the stddev follows the width and the depth. Likewise for
            `key_`, `value_` and `output_`.
        weight_regularizer: for every projection weight, never a bias.
        use_bias: whether the projections have biases.
        use_output_bias: the same for the output projection alone; by default `use_bias`.
        output_size: the width of an output projection; None for none.
        key_value_head_count: K, which divides N, for grouped-query attention.
        value_head_size: the size of a value head; by default H.
        score: one of `ka.scores`; by default the scaled dot product.
        position: one of `ka.positions`.
        pattern: a mask without tensors, such as `ka.masks.Causal()`.
        query_key_norm: a norm layer, cloned for the query heads and for the key heads.
        sink: adds the variable `sink`, `[N]`: a logit for each head that takes weight and gives
            no value, so that a head may attend to nothing. It starts at 0.
        implementation: as in `ka.attend`.
        seed: for the initial weights and for dropout.

    Call arguments:
        source: `[B,F,D]`, or an `AttentionInput`. `[1,F,D]` serves every row of `target`.
        target: `[B,T,D]`; by default `source`. Any other tensor, even a copy of `source`, has a
            padding mask of its own.
        value: `[B,T,D]`, to project the values from; by default `target`.
        attention_mask: `[B,F,T]` or `[B,N,F,T]`, where any axis may be 1. True means attend.
        attention_bias: added to the scores; shaped like `attention_mask`.
        document_ids: `[B,T]`; packed documents do not see each other.
        positions: `[B,T]`, instead of counting the real tokens of each document. Under a causal
            pattern, positions that start again (0,1,2,0,1) mark packed documents, unless
            `document_ids`, `attention_mask` or `attention_bias` is given.
        coordinates: `[B,T]` or `[B,T,A]`: times or places, which the position scheme reads instead
            of positions. They get no gradient.
        source_coordinates: those of `source`, if its tokens are not the last of `target`.
        prefix_lengths: `[B]`. Under a causal pattern, the tokens at positions below it all see
            each other.
        source_mask (or mask), target_mask: `[B,F]` and `[B,T]`, True at real tokens; by default
            the inputs' Keras masks.
        batch_size: B, when the inputs are matrices `[B*F,D]` and `[B*T,D]`.
        training: whether dropout acts.
        scope: internal; a block passes its checked masks and positions in it.

    Example:
        >>> layer = ka.MultiHeadAttention(head_count=4, head_size=8, pattern=ka.masks.Causal())
        >>> x = np.ones((2, 5, 16), "float32")
        >>> tuple(layer(x).shape), tuple(layer.attention_weights(x).shape)
        ((2, 5, 32), (2, 4, 5, 5))
        >>> output, cache = layer.extend(x[:, :1], layer.new_cache(2, max_length=5))
    """

    sequences = ("source", "target", "value")
    projections: tuple[str, ...] = PARTS
    _has_builtin_call = Shortcut("__call__", "call")
    _call_takes_exact = Shortcut("call")
    _is_from_keras = False

    def __init__(
        self,
        head_count: int = 1,
        head_size: int = 512,
        *,
        source_size: int | None = None,
        target_size: int | None = None,
        query_activation: Any = None,
        key_activation: Any = None,
        value_activation: Any = None,
        attention_dropout_probability: float = 0.0,
        matrix_result: bool = False,
        query_weight_initializer: Any = None,
        query_bias_initializer: Any = "zeros",
        key_weight_initializer: Any = None,
        key_bias_initializer: Any = "zeros",
        value_weight_initializer: Any = None,
        value_bias_initializer: Any = "zeros",
        output_weight_initializer: Any = None,
        output_bias_initializer: Any = "zeros",
        weight_regularizer: Any = None,
        use_bias: bool = True,
        use_output_bias: bool | None = None,
        output_size: int | None = None,
        key_value_head_count: int | None = None,
        value_head_size: int | None = None,
        score: Score | None = None,
        position: PositionScheme | None = None,
        pattern: Mask | None = None,
        query_key_norm: keras.Layer | None = None,
        sink: bool = False,
        implementation: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.head_count = checks.count("head_count", head_count)
        self.head_size = checks.count("head_size", head_size)
        value_head_size = checks.optional_count("value_head_size", value_head_size)
        self.value_head_size = value_head_size or head_size
        group_count = checks.optional_count("key_value_head_count", key_value_head_count)
        self.key_value_head_count = group_count or self.head_count
        if stated(self, "head_count"):  # Else a template may still take it from a block.
            self._check_groups()
        self.source_size: Any = checks.optional_count("source_size", source_size)
        self.target_size: Any = checks.optional_count("target_size", target_size)
        self.output_size = checks.optional_count("output_size", output_size)
        self.context_size = self.head_count * self.value_head_size
        dropout = checks.probability("attention_dropout_probability", attention_dropout_probability)
        self.attention_dropout_probability = dropout
        self.matrix_result, self.use_bias = bool(matrix_result), bool(use_bias)
        checks.choice("use_output_bias", use_output_bias, None, True, False)
        self.use_output_bias = self.use_bias if use_output_bias is None else use_output_bias
        self.implementation = checks.choice("implementation", implementation, *IMPLEMENTATIONS)
        self.has_sink = checks.choice("sink", sink, False, True)
        self.sink: Any = None
        self.seed = checked_seed(seed)
        if dropout:
            self.seed_generator = keras.random.SeedGenerator(self.seed)

        if not (pattern is None or (isinstance(pattern, Mask) and pattern.is_pattern)):
            raise ValueError(
                "pattern must be a mask without tensors, such as ka.masks.Causal(). Padding, "
                f"documents and mask tensors go in the call. Received {pattern!r}."
            )
        self.pattern = pattern
        score = checked_score(score)
        self.score = clone(score, self, "score") if isinstance(score, keras.Layer) else score
        if not (position is None or isinstance(position, Shared)):
            check_template("position", position, PositionScheme)
        self.position: Any = None if position is None else clone(position, self, "position")
        self.query_norm = self.key_norm = None
        if query_key_norm is not None:
            check_template("query_key_norm", query_key_norm)
            self.query_norm = clone(query_key_norm, self, "query_norm")
            self.key_norm = clone(query_key_norm, self, "key_norm")

        def projection(part: str, size: Any, weight: Any, bias: Any, activation: Any = None) -> Any:
            if size is None or part not in self.projections:
                return None
            if isinstance(activation, keras.Layer):
                activation = clone(activation, self, f"{part}_activation")
            has_bias = self.use_output_bias if part == "output" else self.use_bias
            options = {"use_bias": has_bias, "kernel_regularizer": weight_regularizer}
            name = f"{part}_projection"
            return new_projection(self, name, size, weight, bias, activation=activation, **options)

        size = self.head_count * self.head_size
        self.query_projection = projection(
            "query", size, query_weight_initializer, query_bias_initializer, query_activation
        )
        size = self.key_value_head_count * self.head_size
        self.key_projection = projection(
            "key", size, key_weight_initializer, key_bias_initializer, key_activation
        )
        size = self.key_value_head_count * self.value_head_size
        self.value_projection = projection(
            "value", size, value_weight_initializer, value_bias_initializer, value_activation
        )
        self.output_projection = projection(
            "output", self.output_size, output_weight_initializer, output_bias_initializer
        )
        self.position_query_projection = self.position_key_projection = None
        for part in self.position._new_projections() if self.position else ():
            count = self.head_count if part == "query" else self.key_value_head_count
            name, options = (
                f"position_{part}_projection",
                {"kernel_regularizer": weight_regularizer},
            )
            size = count * self.head_size
            setattr(self, name, new_projection(self, name, size, use_bias=self.use_bias, **options))

    def _check_groups(self) -> None:
        if self.head_count % self.key_value_head_count:
            raise ValueError(
                "key_value_head_count must divide head_count. Received "
                f"head_count={self.head_count}, key_value_head_count={self.key_value_head_count}."
            )

    def build(
        self,
        source_shape: Shape,
        target_shape: Shape | None = None,
        value_shape: Shape | None = None,
    ) -> None:
        self._check_groups()
        self._refuse_unused_options()  # Only now, since a block gives a template its output_size.
        self.source_size = _width("source", self.source_size, source_shape)
        self.target_size = _width("target", self.target_size, target_shape or source_shape)
        self.value_size = _width("value", None, value_shape) if value_shape else self.target_size
        widths = self.source_size, self.target_size, self.value_size
        for part, width in zip(PARTS, (*widths, self.context_size), strict=True):
            if projection := getattr(self, f"{part}_projection"):
                projection.build((None, width))
                if isinstance(projection.activation, keras.Layer):
                    projection.activation.build((None, projection.units))
        if self.query_norm is not None:
            self.query_norm.build((None, None, self.head_count, self.head_size))
        if self.key_norm is not None:
            self.key_norm.build((None, None, self.key_value_head_count, self.head_size))
        if isinstance(self.score, keras.Layer):
            self.score.build((self.head_size,))
        if self.has_sink and self.sink is None:
            self.sink = self.add_weight((self.head_count,), "zeros", name="sink", autocast=False)
        if self.position is not None:
            self.position.build_for(self.source_size, self.head_count, self.head_size)
        for projection in (self.position_query_projection, self.position_key_projection):
            if projection is not None:
                projection.build((None, self.source_size))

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
        coordinates: Tensor | None = None,
        source_coordinates: Tensor | None = None,
        prefix_lengths: Tensor | None = None,
        mask: Tensor | None = None,
        target_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        flat_mask: Tensor | None = None,
        batch_size: Tensor | int | None = None,
        training: bool | None = None,
        scope: Scope | None = None,
    ) -> Tensor:
        if scope is not None and (scope.source_unpadding or scope.target_unpadding):
            return self._in_scope(source, target, value, scope, training)
        form = InputForm(self, (source, target, value), batch_size)  # [B, F, D], [B, T, D]
        if scope is None:
            masks = mask, target_mask, value_mask, attention_mask, flat_mask
            places = document_ids, positions, coordinates, source_coordinates, prefix_lengths
            scope = self._new_scope(form, masks, places, attention_bias)
        output = self._in_scope(form.source, form.target, form.value, scope, training)
        return form.with_padding(output, scope.query_mask)

    def _in_scope(
        self, source: Tensor, target: Tensor, value: Tensor, scope: Scope, training: bool | None
    ) -> Tensor:
        scope, target = scope.under(self.pattern), source if target is None else target
        source, query = self._project_source(source, scope)  # [B, F, N, H]
        key, value = self._project_target(target, value, scope)  # [B, T, K, H]
        context = self._attend_in_form(query, key, value, scope, training)  # [B, F, N, H]
        return self._output(context, source)  # [B, F, N * H]

    def _project_source(self, source: Tensor, scope: Scope) -> tuple[Tensor, Tensor]:
        """The source as the hooks get it, and the queries."""
        positions = self.position and self.position._input_places(scope, "query")
        if ops.is_tensor(positions) and self.position.is_absolute and not scope.same:
            positions = ops.maximum(positions, 0)  # A row may have fewer real keys than queries.
        source = self._prepare_input(source, scope.unpadded_in_use[0], positions)
        return source, self._prepare_heads(self._queries(source), self.query_norm, positions, scope)

    def _project_target(
        self, target: Tensor, value: Tensor | None, scope: Scope
    ) -> tuple[Tensor, Tensor]:
        positions = self.position and self.position._input_places(scope, "key")
        in_use = scope.unpadded_in_use[1]
        target = self._prepare_input(target, in_use, positions)
        value = target if value is None else self._prepare_input(value, in_use, positions)
        key, value = self._keys_and_values(target, value)
        return self._prepare_heads(key, self.key_norm, positions, scope), value

    def _prepare_input(self, x: Tensor, in_use: Tensor | None, positions: Tensor | None) -> Tensor:
        x = zero_rows(ops.cast(x, self.compute_dtype), in_use)  # Padding may hold NaN.
        if self.position is None or not self.position.is_absolute:
            return x
        return self.position._add_in(x, positions, in_use)

    def _prepare_heads(
        self, heads: Tensor, norm: keras.Layer | None, positions: Tensor | None, scope: Scope
    ) -> Tensor:
        heads = heads if norm is None else ops.cast(norm(heads), self.compute_dtype)
        return heads if self.position is None else self.position._rotate_in(scope, heads, positions)

    def _attend_in_form(
        self, query: Tensor, key: Tensor, value: Tensor, scope: Scope, training: bool | None
    ) -> Tensor:
        """`_attend` for heads whose padding a block may have taken out."""
        attend = partial(self._attend, training=training)
        may_split = training and not is_recording() and (scope.same or self.position is None)
        if may_split and (groups := scope.shared("groups", lambda: LengthGroups.of(scope))):
            return groups.context(attend, query, key, value)
        key, value = (spread(x, scope.target_unpadding) for x in (key, value))
        context = attend(spread(query, scope.source_unpadding), key, value, scope)
        return unpadded(context, scope.source_unpadding)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scope: Scope,
        training: bool | None = False,
        heads_first: bool = False,
    ) -> Tensor:
        bias = self.position and self.position._bias_in(scope, self, training)
        options = {"score": self.score, "position_bias": bias, "sink": self.sink}
        if training and self.attention_dropout_probability:
            options.update(dropout=self.attention_dropout_probability, seed=self.seed_generator)
        call = AttentionCall(query, key, value, scope, heads_first=heads_first, **options)
        record(self, lambda: weights_of(call))
        with attending(self):
            return context_of(call, self.implementation)

    def _normalize(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict]:
        has_value = self._is_from_keras and kwargs.get("value") is not None
        is_bundled = isinstance(args[0] if args else kwargs.get("source"), AttentionInput)
        if has_value and not (len(args) > 1 or "target" in kwargs or is_bundled):
            raise ValueError(
                "Keras's layer(query, value=v) takes the keys from v, and this layer takes them "
                "from target, so value needs a target. For Keras's result, call layer(query, v)."
            )
        args, kwargs = unbundled(args, kwargs)
        if has_value and len(args) == 1:  # A functional model repeats the call as it is left here.
            kwargs["target"] = None
        return super()._normalize(args, kwargs)

    @property
    def regularization_value(self) -> dict[str, Tensor]:
        """For each projection variable, by name: the weight itself, or zeros for a bias."""
        values = {}
        for part in PARTS:
            if (weight := getattr(self, f"{part}_weight")) is not None:
                values[f"{part}_weight"] = ops.convert_to_tensor(weight)
            if (bias := getattr(self, f"{part}_bias")) is not None:
                values[f"{part}_bias"] = ops.zeros_like(ops.convert_to_tensor(bias))
        return values


def _width(name: str, stated: int | None, shape: Shape) -> int:
    width = stated or (shape[-1] if shape else None)
    if width is None:
        raise ValueError(f"The last axis of {name} must be known. Received {name}.shape={shape}.")
    return width
