"""Stacks of Transformer layers, after Shumai's."""

from typing import Any

import keras
from keras import ops

from keras_attention.core import backend, checks
from keras_attention.core.configured import (
    Shared,
    check_template,
    clone,
    derive_seed,
    register,
    stated,
)
from keras_attention.core.layout import token_positions
from keras_attention.core.tensors import zero_rows
from keras_attention.core.types import Shape, Tensor
from keras_attention.layers import cache as caches
from keras_attention.layers import templates
from keras_attention.layers.blocks import Block, TransformerDecoderLayer, TransformerEncoderLayer
from keras_attention.layers.conditions import token_numbers
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.layers.transformer_base import TransformerBase
from keras_attention.positions import PositionScheme, Sinusoidal

StackCache = list[dict[str, caches.Cache]]


def _one_scheme(position: Any, attention: MultiHeadAttention) -> PositionScheme | None:
    brought = stated(attention, "position")
    if isinstance(position, str) and position == "auto":
        return Sinusoidal() if brought is None else brought
    if position is not None:
        check_template("position", position, PositionScheme)
        if brought is not None:
            raise ValueError(
                "A stack has one position scheme, but received one as position= and another in "
                "the attention template."
            )
    return brought if position is None else position


def _acts_in_attention(scheme: Any) -> bool:
    kind = type(scheme)
    return kind.rotate is not PositionScheme.rotate or kind.bias is not PositionScheme.bias


class Stack(TransformerBase):
    """Positions, then `layer_count` blocks, with a norm before and after them if asked for."""

    block_class: type[Block]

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
        input_norm: bool | keras.Layer = False,
        final_norm: bool | keras.Layer | None = None,
        dropout: float = 0.0,
        norm_first: bool = False,
        attention: MultiHeadAttention | None = None,
        cross_attention: MultiHeadAttention | bool | None = None,
        feed_forward: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        others = {"cross_attention": cross_attention, "feed_forward": feed_forward, "norm": norm}
        super().__init__(model_size, head_count, dropout, norm_first, seed, **kwargs)
        self.layer_count = checks.count("layer_count", layer_count)
        self.init_sequence_length = checks.count("init_sequence_length", init_sequence_length)
        attention = templates.attention_template(attention, self.dropout)
        scheme = _one_scheme(position, attention)
        self.position: Any = None if scheme is None else clone(scheme, self, "position")
        if self._adds_positions and _acts_in_attention(self.position):
            raise ValueError(
                "A stack's position acts either once on the input or in each layer, but "
                f"{type(scheme).__name__} overrides add and also rotate or bias."
            )
        in_blocks = None if scheme is None or scheme.is_absolute else Shared(self.position)
        for argument, template in others.items():
            if isinstance(template, keras.Layer):
                check_template(argument, template)

        def new_block(name: str) -> Block:
            # Each block gets templates of its own, so that seeded ones differ from block to block.
            own = {
                argument: clone(x, self, f"{name}_{argument}") if isinstance(x, keras.Layer) else x
                for argument, x in others.items()
            }
            return self.block_class(
                model_size,
                head_count,
                head_size,
                feed_forward_size,
                dropout=dropout,
                norm_first=norm_first,
                attention=clone(attention, self, f"{name}_attention", position=in_blocks),
                seed=derive_seed(name, self.seed),
                name=name,
                dtype=self.dtype_policy,
                trainable=self.trainable,
                **own,
            )

        def optional_norm(name: str, wanted: Any) -> keras.Layer | None:
            if isinstance(wanted, keras.Layer):
                return templates.new_norm(self, name, wanted)
            wanted = checks.choice(name, wanted, True, False)
            return templates.new_norm(self, name, norm) if wanted else None

        self.input_norm = optional_norm("input_norm", input_norm)
        self.blocks = [new_block(f"block_{index}") for index in range(self.layer_count)]
        final_norm = self.norm_first if final_norm is None else final_norm
        self.final_norm = optional_norm("final_norm", final_norm)
        self.has_cross_attention = self.blocks[0].has_cross_attention

    def build(
        self, x_shape: Shape | None = None, encoder_output_shape: Shape | None = None
    ) -> None:
        if self.position is not None:
            head_size = self.blocks[0].attention.head_size
            self.position.build_for(self.model_size, self.head_count, head_size)
        for block in self.blocks:
            block.build((None, None, self.model_size), encoder_output_shape)
        for norm in (self.input_norm, self.final_norm):
            if norm is not None:
                templates.build_sublayer(norm, self.model_size)

    @property
    def _adds_positions(self) -> bool:
        return self.position is not None and self.position.is_absolute

    def _block_positions(self, positions: Tensor | None) -> Tensor | None:
        """Given positions go on to the blocks, unless the stack alone has a use for them."""
        alone = self._adds_positions and not self.blocks[0].attention.uses_positions
        return None if alone else positions

    def _normalized(self, norm: keras.Layer | None, x: Tensor, mask: Tensor | None) -> Tensor:
        # Zeroing also sheds the Keras mask, about which some norms would warn.
        return x if norm is None else ops.cast(norm(zero_rows(x, mask)), x.dtype)

    def _transform(self, x: Tensor, training: bool | None, **given: Any) -> Tensor:
        mask, positions = given.get("mask"), given.pop("positions", None)
        if self._adds_positions:
            at = positions
            if at is None:
                at = token_positions(ops.shape(x)[1], mask, given.get("document_ids"))
            x = self.position.add(x, zero_rows(at, mask))
        x = self._drop(self._normalized(self.input_norm, x, mask), training)
        for block in self.blocks:
            x = block(x, positions=self._block_positions(positions), training=training, **given)
        return self._normalized(self.final_norm, x, mask)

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
        return [block.new_cache(*arguments) for block in self.blocks]

    def _cached_lengths(self, cache: StackCache, batch: int | None) -> Tensor:
        """Check `cache`, and give the number of tokens in each of its rows."""
        is_list = isinstance(cache, list | tuple) and len(cache) == self.layer_count
        if not (is_list and isinstance(cache[0], dict) and "attention" in cache[0]):
            raise ValueError(
                f"cache must come from new_cache: a list with an entry for each of the "
                f"{self.layer_count} layers. Received another {type(cache).__name__}."
            )
        first, attention = cache[0]["attention"], self.blocks[0].attention
        caches.check(first, batch, attention.key_value_head_count, attention.head_size)
        return first["length"]

    @backend.untransformed
    def extend(
        self,
        x: Tensor,
        cache: StackCache,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, StackCache]:
        """The output for the new tokens `x`, `[B,F,model_size]`, and a cache that holds them."""
        x, mask = self._new_tokens(x, mask)
        lengths = self._cached_lengths(cache, x.shape[0])
        positions = token_numbers("positions", positions, *x.shape[:2])
        if self._adds_positions:
            at = positions
            if at is None:
                at = lengths[:, None] + token_positions(ops.shape(x)[1], mask)
            x = self.position.add(x, zero_rows(at, mask))
        x, extended = self._normalized(self.input_norm, x, mask), []
        for block, own in zip(self.blocks, cache, strict=True):
            x, own = block.extend(x, own, mask, self._block_positions(positions))
            extended.append(own)
        return self._normalized(self.final_norm, x, mask), extended


@register
class TransformerEncoder(Stack):
    """Positions, then `layer_count` of `TransformerEncoderLayer`, which are held in `blocks`.

    Args:
        model_size, head_count, head_size, feed_forward_size: as for `TransformerEncoderLayer`.
        layer_count: the number of layers.
        init_sequence_length: Shumai's first table length. It sets no limit.
        position: the stack's one scheme, which all layers share: one of `ka.positions`, or None.
            `"auto"` is the attention template's scheme if it has one, else sinusoidal.
        input_norm: normalize after the positions are added, as BERT does.
        final_norm: normalize the output; by default, if `norm_first`. Either may be a template
            of its own, in place of `norm`.
        dropout: on the input, and in each layer.
        norm_first, attention, cross_attention, feed_forward, norm, seed: as for
            `TransformerEncoderLayer`.

    Call arguments:
        As for `TransformerEncoderLayer`.

    Example:
        >>> encoder = ka.TransformerEncoder(16, 4, layer_count=2, position=ka.positions.Rotary())
        >>> tuple(encoder(np.ones((2, 7, 16), "float32")).shape)
        (2, 7, 16)
    """

    block_class = TransformerEncoderLayer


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

    block_class = TransformerDecoderLayer
