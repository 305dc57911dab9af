"""Stacks of Transformer layers, after Shumai's."""

from collections import UserList
from typing import Any

import keras

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.cache import full, window
from keras_attention.cache.full import StackCache
from keras_attention.core.scope import Scope
from keras_attention.layers import scopes
from keras_attention.layers.base import refuse_bypassed_call
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.layers.token_wise import is_known_token_wise
from keras_attention.layers.transformer import blocks, templates, token_layers
from keras_attention.layers.transformer.base import TransformerBase
from keras_attention.layers.transformer.initial_values import scale_initial_values
from keras_attention.positions import PositionScheme, Sinusoidal
from keras_attention.support import checks
from keras_attention.support.configured import Shared, register
from keras_attention.support.overrides import Shortcut
from keras_attention.support.public_paths import is_from_this_package
from keras_attention.support.templates import as_child, check_template, clone, derive_seed, stated
from keras_attention.support.tensors import zero_rows


def _position_scheme(position: Any, in_template: PositionScheme | None) -> PositionScheme | None:
    """The scheme that `position=` asks for, given the one in the attention template, if any."""
    if isinstance(position, str) and position == "auto":
        return Sinusoidal() if in_template is None else None
    if position is not None:
        check_template("position", position, PositionScheme)
        if in_template is not None and (in_template.is_absolute or not position.is_absolute):
            raise ValueError(
                "A stack has one position scheme, but received one as position= and another in "
                "the attention template. Only an absolute position= goes with a relative one there."
            )
    return position


def _acts_in_attention(scheme: Any) -> bool:
    kind = type(scheme)
    return kind.rotate is not PositionScheme.rotate or kind.bias is not PositionScheme.bias


def _is_builtin(layer: keras.Layer | None) -> bool:
    """Whether `layer` overrides neither `call` nor a decoding method. Hooks do not count."""
    return scopes.takes_scope(layer) and getattr(layer, "_has_builtin_cache", False)


def _uses_positions(block: blocks.Block) -> bool:
    return getattr(getattr(block, "attention", None), "uses_positions", True)


class Stack(TransformerBase):
    """Positions, then `layer_count` blocks, with a norm before and after them if asked for."""

    block_class: type[blocks.Block]
    _sublayer_lists = ("blocks",)
    _has_builtin_extend = Shortcut("extend")
    _has_builtin_cache = Shortcut("new_cache", "extend")

    def __init__(
        self,
        model_size: int,
        head_count: int,
        layer_count: int,
        head_size: int | None = None,
        feed_forward_size: int | None = None,
        init_sequence_length: int = 256,
        *,
        position: PositionScheme | str | None = "auto",
        input_scale: float = 1.0,
        input_norm: bool | keras.Layer = False,
        final_norm: bool | keras.Layer | None = None,
        dropout: float = 0.0,
        input_dropout: float | None = None,
        drop_path: float = 0.0,
        norm_first: bool | None = None,
        attention: templates.Attentions = None,
        cross_attention: MultiHeadAttention | bool | None = None,
        feed_forward: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        norm_outputs: bool | keras.Layer = False,
        first_attention_norm: bool = True,
        recompute: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        others = {"cross_attention": cross_attention, "feed_forward": feed_forward, "norm": norm}
        norm_first = templates.is_norm_first(norm_first, norm)
        options = dropout, drop_path, norm_first, recompute, seed
        super().__init__(model_size, head_count, *options, **kwargs)
        self.layer_count = checks.count("layer_count", layer_count)
        self.init_sequence_length = checks.count("init_sequence_length", init_sequence_length)
        self.input_scale = checks.positive("input_scale", input_scale)
        input_dropout = self.dropout if input_dropout is None else input_dropout
        self.input_dropout = checks.probability("input_dropout", input_dropout)
        if self.input_dropout and not self.dropout:
            self.seed_generator = keras.random.SeedGenerator(self.seed)
        checks.choice("first_attention_norm", first_attention_norm, True, False)
        attentions = templates.attention_templates(attention, self.dropout, self.layer_count)
        schemes = (stated(x, "position") or x.position for x in attentions)
        in_template = next(filter(None, schemes), None)
        scheme = _position_scheme(position, in_template)
        # The templates of a list may differ in their schemes, so each layer keeps its own.
        keeps_own = in_template is not None and isinstance(attention, list | tuple)
        in_template = None if keeps_own else in_template
        scheme, second = (in_template, None) if scheme is None else (scheme, in_template)
        self.position: Any = None if scheme is None else clone(scheme, self, "position")
        self.relative_position = second and clone(second, self, "relative_position")
        if self._adds_positions and _acts_in_attention(self.position):
            raise ValueError(
                "A stack's position acts either once on the input or in each layer, but "
                f"{type(scheme).__name__} overrides add and also rotate or bias."
            )
        relative = self.relative_position if self._adds_positions else self.position
        for argument, template in others.items():
            if isinstance(template, keras.Layer):
                check_template(argument, template)

        shared = {} if keeps_own else {"position": relative and Shared(relative)}
        sizes = model_size, head_count, head_size, feed_forward_size

        def new_block(index: int) -> blocks.Block:
            name = f"block_{index}"
            # Each block gets templates of its own, so that seeded ones differ from block to block.
            own: dict[str, Any] = {
                argument: clone(x, self, f"{name}_{argument}") if isinstance(x, keras.Layer) else x
                for argument, x in others.items()
            }
            # Only if asked for, since a user's `block_class` may not take these.
            if norm_outputs is not False:
                own["norm_outputs"] = norm_outputs
            if drop_path:
                own["drop_path"] = drop_path * (index / (layer_count - 1) if layer_count > 1 else 1)
            if index == 0 and not first_attention_norm:
                own["attention_norm"] = False
            own["attention"] = clone(attentions[index], self, f"{name}_attention", **shared)
            own.update(dropout=dropout, norm_first=norm_first, recompute=recompute)
            own.update(as_child(self, name), seed=derive_seed(name, self.seed))
            return self.block_class(*sizes, **own)

        def optional_norm(name: str, wanted: Any) -> keras.Layer | None:
            if isinstance(wanted, keras.Layer):
                return templates.new_norm(self, name, wanted)
            wanted = checks.choice(name, wanted, True, False)
            return templates.new_norm(self, name, norm) if wanted else None

        self.input_norm = optional_norm("input_norm", input_norm)
        self.blocks = [new_block(index) for index in range(self.layer_count)]
        for block in self.blocks:
            scale_initial_values(block, self.layer_count)
        final_norm = self.norm_first if final_norm is None else final_norm
        self.final_norm = optional_norm("final_norm", final_norm)
        self.has_cross_attention = self.blocks[0].has_cross_attention

    def build(
        self,
        x_shape: Shape | None = None,
        encoder_output_shape: Shape | None = None,
        condition_shape: Shape | None = None,
    ) -> None:
        for scheme in filter(None, (self.position, self.relative_position)):
            scheme.build_for(self.model_size, self.head_count, self.blocks[0].attention.head_size)
        for block in self.blocks:
            own = scopes.extras_for(block, {"condition": condition_shape}).values()
            block.build((None, None, self.model_size), encoder_output_shape, *own)
        token_layers.build(self.model_size, condition_shape, self.input_norm, self.final_norm)

    @property
    def layers(self) -> UserList[keras.Layer]:
        """The parts in the order in which they act, as `summary(expand_nested=True)` lists them."""
        first = self.position, self.input_norm, self.relative_position
        # Not a list, under whose name Keras would save these layers.
        return UserList(filter(None, (*first, *self.blocks, self.final_norm)))

    def _token_layers(self) -> list[keras.Layer | None]:
        in_blocks = (x for block in self.blocks for x in getattr(block, "_token_layers", list)())
        return [self.input_norm, *in_blocks, self.final_norm]

    @property
    def _adds_positions(self) -> bool:
        return self.position is not None and self.position.is_absolute

    @property
    def _extras_in_use(self) -> set[str]:
        own = {"coordinates"} if self._adds_positions and self.position.takes_coordinates else set()
        if any(map(scopes.takes_condition, (self, self.input_norm, self.final_norm))):
            own.add("condition")
        return own.union(*map(scopes.extras_in_use, self.blocks))

    def _check_positions(self, positions: Tensor | None) -> None:
        first = self.blocks[0]
        if scopes.takes_scope(first) and not self._withholds_positions(first):
            first._check_positions(positions)

    def _withholds_positions(self, block: blocks.Block) -> bool:
        """Whether `block` would refuse given positions that the stack or other blocks use."""
        is_used = self._adds_positions or any(map(_uses_positions, self.blocks))
        return is_used and not _uses_positions(block)

    def _normalized(self, norm: keras.Layer | None, x: Tensor, scope: Scope | None) -> Tensor:
        # Zeroing also drops the Keras mask, about which some norms would warn.
        real = scope and scope.real_inputs
        return x if norm is None else token_layers.call(norm, zero_rows(x, real), scope)

    def _add_positions(self, x: Tensor, scope: Scope) -> Tensor:
        x = x if self.input_scale == 1 else x * self.input_scale
        if not self._adds_positions:
            return x
        places = self.position._input_places(scope, "key")
        return self.position._add_in(x, places, scope.real_inputs)

    @property
    def _treats_tokens_alone(self) -> bool:
        if self._adds_positions and not is_from_this_package(type(self.position)):
            return False
        return all(map(is_known_token_wise, (self.input_norm, self.final_norm))) and all(
            scopes.takes_scope(x) and x._treats_tokens_alone and not x.activity_regularizer
            for x in self.blocks
        )

    def _transform(
        self, x: Tensor, encoder_output: Tensor | None, scope: Scope, training: bool | None
    ) -> Tensor:
        real = scope.real_inputs
        x = self._normalized(self.input_norm, self._add_positions(x, scope), scope)
        x = self._drop(x, training, self.input_dropout)
        no_positions = scope if scope.positions is None else scope.replace(positions=None)
        others = () if encoder_output is None else (encoder_output,)
        # A user's block may change the length or the Keras mask for all the blocks after it.
        share_scope = all(map(scopes.takes_scope, self.blocks))
        for block in self.blocks:
            own = no_positions if self._withholds_positions(block) else scope
            if scope.source_unpadding and block is self.blocks[-1]:
                x = zero_rows(x, real)  # Padded, each block does so. Only the last one's shows.
            if share_scope:
                x = block(x, *others, training=training, scope=own)
            else:
                x = scopes.call_with_arguments(block, own, x, *others, training=training)
        return self._normalized(self.final_norm, x, scope)

    @backend.untransformed
    def new_cache(
        self,
        batch_size: int | Tensor,
        max_length: int | Tensor,
        encoder_output: Tensor | None = None,
        encoder_output_mask: Tensor | None = None,
    ) -> StackCache:
        """An empty cache for `max_length` real tokens a row. `encoder_output` is projected here."""
        self._build_for_cache(encoder_output, encoder_output_mask)
        arguments = batch_size, max_length, encoder_output, encoder_output_mask
        return self._with_one_length([block.new_cache(*arguments) for block in self.blocks])

    def _cached_lengths(self, cache: StackCache, batch: int | None) -> Tensor:
        """Check `cache`, and give the number of tokens in each of its rows."""
        is_list = isinstance(cache, list | tuple) and len(cache) == self.layer_count
        if not (is_list and blocks.is_block_cache(cache[0])):
            raise ValueError(
                f"cache must come from new_cache: a list with an entry for each of the "
                f"{self.layer_count} layers. Received another {type(cache).__name__}."
            )
        first, attention = cache[0]["attention"], self.blocks[0].attention
        full.check(first, batch, attention.key_value_head_count, attention.head_size)
        return first["length"]

    @backend.untransformed
    def extend(
        self,
        x: Tensor,
        cache: StackCache,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        *,
        coordinates: Tensor | None = None,
        prefix_lengths: Tensor | None = None,
        condition: Tensor | None = None,
    ) -> tuple[Tensor, StackCache]:
        """The output for the new tokens `x`, `[B,F,model_size]`, and a cache that holds them."""
        given = x, mask, positions, coordinates, prefix_lengths, condition
        x, mask, positions, extras = scopes.checked_new_tokens(self, "model_size", *given)
        self._cached_lengths(cache, x.shape[0])
        return self._extend(x, cache, mask, positions, extras, full.SAFE_MODE)

    def _extend(
        self,
        x: Tensor,
        cache: StackCache,
        mask: Tensor | None,
        positions: Tensor | None,
        extras: dict[str, Any],
        mode: full.CacheMode,
    ) -> tuple[Tensor, StackCache]:
        refuse_bypassed_call(self, "extend", self._has_builtin_extend, templates.USE_TEMPLATES)
        first = full.Append(cache[0]["attention"], x, mask, positions, **extras)
        x = self._before_blocks(x, first)
        extended = []
        is_builtin, appends = self._has_builtin_blocks, {}
        for block, own in zip(self.blocks, cache, strict=True):
            given = None if self._withholds_positions(block) else positions
            used = scopes.extras_for(block, extras)
            if is_builtin and blocks.is_block_cache(own):
                ready = window.ready_for(own["attention"], given, used.get("coordinates"))
                own = {**own, "attention": ready}
                kind = full.kind_of(ready), given is None, *sorted(used)
                if kind not in appends:
                    appends[kind] = window.new_append(ready, x, mask, given, mode=mode, **used)
                x, own = block._extend(x, own, appends[kind])
            else:
                x, own = block.extend(x, own, mask, given, **scopes.as_tensors(used))
            extended.append(own)
        return self._normalized(self.final_norm, x, first.tokens), extended

    def _before_blocks(self, x: Tensor, append: full.Append) -> Tensor:
        norms = self.input_norm, self.final_norm
        token_layers.check_decodable(self.model_size, append.condition, *norms)
        x = self._add_positions(self._zero_padding(x, append.real), append.tokens)
        return self._normalized(self.input_norm, x, append.tokens)

    @property
    def _has_builtin_blocks(self) -> bool:
        """Whether the blocks' caches are the built-in ones, and so may share one `Append`."""
        held = (x for block in self.blocks for x in (block.attention, block.cross_attention))
        return all(map(_is_builtin, self.blocks)) and all(x is None or _is_builtin(x) for x in held)

    @property
    def _uses_builtin_caches(self) -> bool:
        """Whether generation may use the private methods of this stack and of its blocks."""
        return _is_builtin(self) and self._has_builtin_blocks

    def _with_one_length(self, cache: StackCache) -> StackCache:
        """Give equally long caches one `length` tensor, so that they share one `Append`."""
        if not self._has_builtin_blocks:
            return cache
        length = cache[0]["attention"]["length"]
        return [{**own, "attention": {**own["attention"], "length": length}} for own in cache]


@register
class TransformerEncoder(Stack):
    """Positions, then `layer_count` of `TransformerEncoderLayer`, which are held in `blocks`.

    Args:
        model_size, head_count, head_size, feed_forward_size: as for `TransformerEncoderLayer`.
        layer_count: the number of layers.
        init_sequence_length: Shumai's first table length. It sets no limit.
        position: the stack's one scheme, which all layers share: one of `ka.positions`, or None.
            `"auto"` is the attention template's scheme if it has one, else sinusoidal. An absolute
            one goes with a relative one in the template, as in MPNet; that is `relative_position`.
        input_scale: multiplies the input before the positions are added. After a Keras
            `Embedding`, whose values start within ±0.05, pass 30, or sinusoids swamp the tokens.
        input_norm: normalize after the positions are added, as BERT does.
        final_norm: normalize the output; by default, if `norm_first`. Either may be a template
            of its own, in place of `norm`.
        dropout: in each layer.
        input_dropout: on the input; by default `dropout`.
        drop_path: that of the last layer. It rises evenly from 0 in the first.
        attention: a template, or a list of them that is repeated in order, such as `[local, local,
            full]`. The scheme of a listed template is not shared: each layer gets its own.
        first_attention_norm: False leaves out the first layer's `attention_norm`, as ModernBERT
            does after its `input_norm`.
        norm_first, cross_attention, feed_forward, norm, norm_outputs, recompute, seed: as for
            `TransformerEncoderLayer`.

    Call arguments:
        As for `TransformerEncoderLayer`.

    Example:
        >>> encoder = ka.TransformerEncoder(16, 4, layer_count=2, position=ka.positions.Rotary())
        >>> tuple(encoder(np.ones((2, 7, 16), "float32")).shape)
        (2, 7, 16)
    """

    block_class = blocks.TransformerEncoderLayer


@register
class TransformerDecoder(Stack):
    """Positions, then `layer_count` of `TransformerDecoderLayer`, which are held in `blocks`.

    Args:
        cross_attention: as for `TransformerDecoderLayer`; False for a decoder-only stack.
        The others: as for `TransformerEncoder`.

    Call arguments:
        As for `TransformerDecoderLayer`.

    Example:
        >>> decoder = ka.TransformerDecoder(16, 4, layer_count=2, cross_attention=False)
        >>> x = np.ones((2, 7, 16), "float32")
        >>> output, cache = decoder.extend(x, decoder.new_cache(2, max_length=10))
        >>> tuple(output.shape)
        (2, 7, 16)
    """

    block_class = blocks.TransformerDecoderLayer
