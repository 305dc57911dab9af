"""Transformer encoder and decoder layers, after Shumai's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.cache import full, window
from keras_attention.core.scope import Scope
from keras_attention.core.unpadding import for_each_token
from keras_attention.layers import scopes
from keras_attention.layers.adaptive_norm import AdaptiveNorm
from keras_attention.layers.base import refuse_bypassed_call
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.layers.token_wise import is_known_token_wise
from keras_attention.layers.transformer import templates, token_layers
from keras_attention.layers.transformer.base import TransformerBase
from keras_attention.layers.transformer.initial_values import scale_initial_values
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.tensors import indices, with_axes

BlockCache: TypeAlias = dict[str, full.Cache]
_Sublayer = Callable[[Tensor], Tensor]
_SUBLAYERS = "attention", "cross_attention", "feed_forward"


def is_block_cache(cache: Any) -> bool:
    return isinstance(cache, dict) and isinstance(cache.get("attention"), dict)


class Block(TransformerBase):
    """Self-attention, cross-attention if any, and feed-forward, with residuals and norms."""

    causal = False
    _has_builtin_extend = Shortcut("extend")
    _has_builtin_cache = Shortcut("new_cache", "extend")

    def __init__(
        self,
        model_size: int,
        head_count: int,
        head_size: int | None = None,
        feed_forward_size: int | None = None,
        *,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        norm_first: bool | None = None,
        attention: MultiHeadAttention | None = None,
        cross_attention: MultiHeadAttention | bool | None = None,
        feed_forward: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        norm_outputs: bool | keras.Layer = False,
        attention_norm: bool = True,
        recompute: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        options = dropout, drop_path, templates.is_norm_first(norm_first, norm), recompute, seed
        super().__init__(model_size, head_count, *options, **kwargs)
        if self.drop_path and not self.dropout:
            self.seed_generator = keras.random.SeedGenerator(self.seed)
        template = templates.attention_template(attention, self.dropout)
        own = {"pattern": templates.causal_pattern(template)} if self.causal else {}
        self.attention = templates.new_attention(self, "attention", template, head_size, **own)
        is_own = isinstance(norm_outputs, keras.Layer)
        self.norm_outputs = is_own or checks.choice("norm_outputs", norm_outputs, False, True)
        output_template = norm_outputs if is_own else norm
        branch_norm = functools.partial(templates.new_norm, self, template=norm, of_a_branch=True)
        self.attention_norm = self.cross_attention_norm = self.cross_attention_output_norm = None
        if checks.choice("attention_norm", attention_norm, True, False):
            self.attention_norm = branch_norm("attention_norm")

        def output_norm(sublayer: str) -> keras.Layer | None:
            name = f"{sublayer}_output_norm"
            return templates.new_norm(self, name, output_template) if self.norm_outputs else None

        self.attention_output_norm = output_norm("attention")

        cross: Any = self.causal if cross_attention is None else cross_attention
        self.has_cross_attention = cross is not False
        self.cross_attention = None
        if self.has_cross_attention:
            # Positions and patterns relate the tokens of one sequence, so they are not inherited.
            no_positions = {"position": None, "pattern": None, "target_size": None}
            template, overrides = (template, no_positions) if cross is True else (cross, {})
            self.cross_attention = templates.new_attention(
                self, "cross_attention", template, head_size, **overrides
            )
            self.cross_attention_norm = branch_norm("cross_attention_norm")
            self.cross_attention_output_norm = output_norm("cross_attention")

        self.feed_forward = templates.new_feed_forward(self, feed_forward, feed_forward_size)
        self.feed_forward_norm = branch_norm("feed_forward_norm")
        self.feed_forward_output_norm = output_norm("feed_forward")
        scale_initial_values(self, depth=1)

    def build(
        self,
        x_shape: Shape | None = None,
        encoder_output_shape: Shape | None = None,
        condition_shape: Shape | None = None,
    ) -> None:
        shape = None, None, self.model_size
        self.attention.build(shape)
        if self.cross_attention is not None:
            width = encoder_output_shape[-1] if encoder_output_shape else self.model_size
            self.cross_attention.build(shape, (None, None, width))
        token_layers.build(self.model_size, condition_shape, *self._token_layers())

    def _norms(self, sublayer: str) -> tuple[keras.Layer | None, keras.Layer | None]:
        return getattr(self, f"{sublayer}_norm"), getattr(self, f"{sublayer}_output_norm")

    def _token_layers(self) -> list[keras.Layer | None]:
        return [self.feed_forward, *(norm for name in _SUBLAYERS for norm in self._norms(name))]

    def _run(
        self,
        x: Tensor,
        scope: Scope,
        attend: _Sublayer,
        cross_attend: _Sublayer,
        training: bool | None,
    ) -> Tensor:
        """The one forward pass, for whole sequences and for decoding."""
        apply = functools.partial(token_layers.call, scope=scope)

        def residual(x: Tensor, sublayer: _Sublayer, name: str) -> Tensor:
            norm, output_norm = self._norms(name)
            change = ops.cast(sublayer(apply(norm, x) if self.norm_first else x), x.dtype)
            if output_norm is not None:  # A new tensor has no Keras mask, about which norms warn.
                change = apply(output_norm, change * 1)
            for factors in self._branch_factors(norm, x, scope, training):
                change *= for_each_token(ops.cast(factors, x.dtype), x, scope.source_unpadding)
            total = x + self._drop(change, training)
            return total if self.norm_first else apply(norm, total)

        x = residual(x, attend, "attention")
        if self.has_cross_attention:
            x = residual(x, cross_attend, "cross_attention")
        return residual(x, lambda x: apply(self.feed_forward, x, training=training), "feed_forward")

    def _branch_factors(
        self, norm: keras.Layer | None, x: Tensor, scope: Scope, training: bool | None
    ) -> Iterator[Tensor]:
        """What multiplies each row's branch: its norm's gate `[B,D]`, and `drop_path`'s `[B,1]`."""
        if isinstance(norm, AdaptiveNorm) and norm.gated:
            yield norm.gate(scope.condition)
        if training and self.drop_path:
            padded = scope.source_unpadding.padding_mask if scope.source_unpadding else x
            count = ops.shape(padded)[0]
            factors = self._drop(ops.ones((count, 1), self.compute_dtype), training, self.drop_path)
            yield ops.take(factors, indices(count) // scope.sequences_per_row, axis=0)

    def _transform(
        self, x: Tensor, encoder_output: Tensor | None, scope: Scope, training: bool | None
    ) -> Tensor:
        if not self.recompute:
            return self._in_scope(x, encoder_output, scope, training)
        return self._recomputed(self._in_scope, x, encoder_output, scope=scope, training=training)

    @property
    def _treats_tokens_alone(self) -> bool:
        attentions = filter(None, (self.attention, self.cross_attention))
        is_builtin = all(map(token_layers.projects_tokens_alone, attentions))
        return is_builtin and all(map(is_known_token_wise, self._token_layers()))

    def _in_scope(
        self, x: Tensor, encoder_output: Tensor | None, scope: Scope, training: bool | None
    ) -> Tensor:
        call_in = functools.partial(scopes.call_in, training=training)

        def cross_attend(x: Tensor) -> Tensor:
            assert scope.cross is not None
            return call_in(self.cross_attention, scope.cross, x, encoder_output)

        attend = functools.partial(call_in, self.attention, scope)
        return self._run(x, scope, attend, cross_attend, training)

    @property
    def _extras_in_use(self) -> set[str]:
        layers = self.cross_attention, *self._token_layers()
        own = {"condition"} if any(map(scopes.takes_condition, (self, *layers))) else set()
        return scopes.extras_in_use(self.attention) | own

    def _check_positions(self, positions: Tensor | None) -> None:
        if scopes.takes_scope(self.attention):  # A user's subclass checks them when it is called.
            self.attention._check_positions(positions)

    @backend.untransformed
    def new_cache(
        self,
        batch_size: int | Tensor,
        max_length: int | Tensor,
        encoder_output: Tensor | None = None,
        encoder_output_mask: Tensor | None = None,
    ) -> BlockCache:
        """An empty cache for `max_length` real tokens a row. `encoder_output` is projected here."""
        self._build_for_cache(encoder_output, encoder_output_mask)
        cache = {"attention": self.attention.new_cache(batch_size, max_length)}
        if self.cross_attention is not None:
            batch = batch_size if isinstance(batch_size, int) else None
            checks.shape("encoder_output", encoder_output, "B, T, D", (batch, None, None))
            prepared = self.cross_attention.prepare(encoder_output, encoder_output_mask)
            cache["cross_attention"] = prepared
        return cache

    @backend.untransformed
    def extend(
        self,
        x: Tensor,
        cache: BlockCache,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        *,
        coordinates: Tensor | None = None,
        prefix_lengths: Tensor | None = None,
        condition: Tensor | None = None,
    ) -> tuple[Tensor, BlockCache]:
        """The output for the new tokens `x`, `[B,F,model_size]`, and a cache that holds them."""
        given = x, mask, positions, coordinates, prefix_lengths, condition
        x, mask, positions, extras = scopes.checked_new_tokens(self, "model_size", *given)
        if not is_block_cache(cache):
            raise ValueError(f"cache must come from a block's new_cache. Received {type(cache)}.")
        ready = window.ready_for(cache["attention"], positions, coordinates)
        append = window.new_append(ready, x, mask, positions, **extras)
        return self._extend(x, {**cache, "attention": ready}, append)

    def _extend(
        self, x: Tensor, cache: BlockCache, append: full.Append
    ) -> tuple[Tensor, BlockCache]:
        refuse_bypassed_call(self, "extend", self._has_builtin_extend, templates.USE_TEMPLATES)
        if append.condition is None:
            token_layers.check_none_needs_condition(*self._token_layers())
        elif scopes.takes_condition(self.cross_attention):
            raise ValueError("In decoding, a cross-attention's read cannot be given condition.")
        token_layers.check_decodable(self.model_size, append.condition, *self._token_layers())
        extended, mask, positions = dict(cache), append.real, append.positions

        def attend(x: Tensor) -> Tensor:
            attention, own = self.attention, cache["attention"]
            if attention._has_builtin_extend:
                output, extended["attention"] = attention._extend(x, own, append)
            else:
                extras = scopes.as_tensors(scopes.extras_for(attention, append.extras))
                output, extended["attention"] = attention.extend(x, own, mask, positions, **extras)
            return output

        def cross_attend(x: Tensor) -> Tensor:
            assert self.cross_attention is not None
            return self.cross_attention.read(x, cache["cross_attention"], mask, append.slots)

        x = self._zero_padding(x, mask)
        return self._run(x, append.tokens, attend, cross_attend, training=False), extended


@register
class TransformerEncoderLayer(Block):
    """Self-attention, then a feed-forward network, each with a residual connection and a norm.

    The sublayers are `attention`, `attention_norm`, `feed_forward` and `feed_forward_norm`. A
    template is an unbuilt layer. It is cloned with this layer's dtype policy, and takes the sizes
    that it does not state from this layer.

    Args:
        model_size: the width of the input and the output.
        head_count: the number of heads.
        head_size: by default `model_size / head_count`.
        feed_forward_size: by default `model_size`.
        dropout: on each sublayer's output, and on the weights of the default attention.
        drop_path: stochastic depth: the chance that, in training, a row goes without one of the
            residual branches (https://arxiv.org/abs/1603.09382). The others are scaled up.
        norm_first: normalize each sublayer's input (pre-norm), not the sum after it. By default,
            only if `norm` is an `AdaptiveNorm`.
        attention: a `MultiHeadAttention` template.
        cross_attention: as for `TransformerDecoderLayer`, but False by default.
        feed_forward: a `FeedForward` template, or any layer that keeps the width. Like a norm,
            it gets the padding if its `call` takes `mask`, and the condition if it takes
            `condition`. To decode, both must treat each token alone.
        norm: a template; by default `LayerNormalization(epsilon=1e-6)`.
        norm_outputs: also normalize each sublayer's output before it is added, as Gemma does.
            These norms are `attention_output_norm` and `feed_forward_output_norm`. It may be a
            template of its own, such as `LayerScale()`, in place of `norm`.
        attention_norm: False leaves out that sublayer.
        recompute: keep only the layer's input for the gradient, and compute the rest again then,
            with the same dropout masks. It trades a second forward pass for memory.
        seed: for the initial weights and for dropout.

    Call arguments:
        x: `[..., L, model_size]`.
        attention_mask, attention_bias, document_ids, positions, coordinates, prefix_lengths: as for
            `MultiHeadAttention`.
        condition: `[B,C]`, such as an embedded time step, for `AdaptiveNorm` and any other
            template whose `call` takes it. The first call fixes C.
        mask: `[..., L]`, True at real tokens; by default the Keras mask of `x`.
        training: whether `dropout` and `drop_path` act.
        scope: internal; a stack passes its checked masks and positions in it.
        max_width: an upper bound on the padded length, for inputs whose static length is
            unknown. Short sequences then take the dense path.

    Example:
        >>> layer = ka.TransformerEncoderLayer(
        ...     16, 4, norm_first=True, norm=keras.layers.RMSNormalization(),
        ...     attention=ka.MultiHeadAttention(pattern=ka.masks.Window(2, 2)),
        ... )
        >>> tuple(layer(np.ones((2, 7, 16), "float32")).shape)
        (2, 7, 16)
    """


@register
class TransformerDecoderLayer(Block):
    """Causal self-attention, attention to an encoder's output, then a feed-forward network.

    Args:
        cross_attention: True (the default) for attention like the `attention` template's, without
            its position and pattern; False for a decoder-only layer; or a template of its own.
        The others: as for `TransformerEncoderLayer`. A template's pattern is made causal.

    Call arguments:
        x: `[..., L, model_size]`. One row serves every row of `encoder_output`.
        encoder_output: `[..., T, D]`, if the layer has cross-attention.
        encoder_output_mask: `[..., T]`; by default the Keras mask of `encoder_output`.
        cross_attention_mask: `[..., L, T]`; True means attend.
        encoder_document_ids: `[..., T]`, for packed pairs: a token attends only to the encoder's
            tokens that have its `document_ids`.
        The others: as for `TransformerEncoderLayer`.

    Example:
        >>> x, encoder_output = np.ones((2, 3, 16), "float32"), np.ones((2, 7, 16), "float32")
        >>> layer = ka.TransformerDecoderLayer(16, 4)
        >>> tuple(layer(x, encoder_output).shape)
        (2, 3, 16)
        >>> output, cache = layer.extend(x[:, :1], layer.new_cache(2, 3, encoder_output))
    """

    causal = True

    @staticmethod
    def get_self_attention_mask(length: int | Tensor) -> Tensor:
        """The causal mask `[length, length]` for `blocked=`: True where the key comes later."""
        slots = indices(length if ops.is_tensor(length) else checks.count("length", length, 0))
        return with_axes(slots, 0) > with_axes(slots, 1)
