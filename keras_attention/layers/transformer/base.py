"""What blocks and stacks share: their call arguments, leading axes, and dropout."""

from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.arguments import check_padding, checked_ids
from keras_attention.core.coordinates import Coordinates
from keras_attention.core.dropout import dropout as drop
from keras_attention.core.masks import PairedDocuments
from keras_attention.core.scope import Scope
from keras_attention.core.unpadding import unpadded
from keras_attention.layers.base import Layer
from keras_attention.layers.scopes import CROSS_NAMES, new_scope, refuse_unused_extras
from keras_attention.layers.transformer import token_layers
from keras_attention.layers.transformer.leading_axes import LeadingAxes, for_each_row
from keras_attention.support import checks
from keras_attention.support.keras_masks import padding_of, with_mask
from keras_attention.support.overrides import Shortcut
from keras_attention.support.templates import checked_seed
from keras_attention.support.tensors import both, zero_rows

_CROSS = ("encoder_output", "encoder_output_mask", "cross_attention_mask", "encoder_document_ids")


class TransformerBase(Layer):
    """A map from `[..., L, model_size]` to the same. A subclass writes `_transform` for rank 3."""

    sequences = ("x", "encoder_output")
    has_cross_attention: bool
    _has_builtin_call = Shortcut("__call__", "call")
    _call_takes_exact = Shortcut("call")

    def __init__(
        self,
        model_size: int,
        head_count: int,
        dropout: float,
        drop_path: float,
        norm_first: bool,
        recompute: bool,
        seed: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model_size = checks.count("model_size", model_size)
        self.head_count = checks.count("head_count", head_count)
        self.dropout = checks.probability("dropout", dropout)
        self.drop_path = checks.probability("drop_path", drop_path)
        self.norm_first = norm_first
        self.recompute = checks.choice("recompute", recompute, False, True)
        self.seed = checked_seed(seed)
        if self.dropout:
            self.seed_generator = keras.random.SeedGenerator(self.seed)

    def _transform(
        self, x: Tensor, encoder_output: Tensor | None, scope: Scope, training: bool | None
    ) -> Tensor:
        raise NotImplementedError

    def _token_layers(self) -> list[keras.Layer | None]:
        """The feed-forward layers and the norms."""
        raise NotImplementedError

    def _check_positions(self, positions: Tensor | None) -> None:
        """Refuse positions that nothing would read."""
        raise NotImplementedError

    def call(
        self,
        x: Tensor,
        encoder_output: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        document_ids: Tensor | None = None,
        positions: Tensor | None = None,
        coordinates: Tensor | None = None,
        prefix_lengths: Tensor | None = None,
        condition: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
        encoder_document_ids: Tensor | None = None,
        mask: Tensor | None = None,
        encoder_output_mask: Tensor | None = None,
        training: bool | None = None,
        scope: Scope | None = None,
        max_width: int | None = None,
    ) -> Tensor:
        if scope is None:
            mask, x = padding_of(x, mask), for_each_row(x, encoder_output)
        leading, given_mask, mask = LeadingAxes(x), mask, for_each_row(mask, x)
        if scope is None:
            x, encoder_output, scope = self._checked(
                x,
                encoder_output,
                attention_mask=attention_mask,
                attention_bias=attention_bias,
                document_ids=document_ids,
                positions=positions,
                coordinates=coordinates,
                prefix_lengths=prefix_lengths,
                condition=condition,
                cross_attention_mask=cross_attention_mask,
                encoder_document_ids=encoder_document_ids,
                mask=mask,
                encoder_output_mask=encoder_output_mask,
                max_width=max_width,
            )
        output = leading.unfold(self._on_real_tokens(x, encoder_output, scope, training))
        return output if mask is given_mask else with_mask(output, mask)

    @property
    def _treats_tokens_alone(self) -> bool:
        """Whether it is known that only the attention itself mixes tokens."""
        raise NotImplementedError

    def _on_real_tokens(
        self, x: Tensor, encoder_output: Tensor | None, scope: Scope, training: bool | None
    ) -> Tensor:
        """`_transform`, on sequences whose padding is taken out if it can be, and else is zero."""
        if scope.source_unpadding:  # A stack has taken it out.
            return self._transform(self._zero_padding(x, None), encoder_output, scope, training)
        if not scope.is_unpadded and self._treats_tokens_alone:
            scope = scope.unpadded(x, encoder_output)
            if scope.cross and (other := scope.cross.target_unpadding):
                encoder_output = zero_rows(other.unpad(encoder_output), other.real)
        x = self._zero_padding(unpadded(x, scope.source_unpadding), scope.real_inputs)
        output = self._transform(x, encoder_output, scope, training)
        return scope.source_unpadding.pad(output) if scope.source_unpadding else output

    def _zero_padding(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return zero_rows(ops.cast(x, self.compute_dtype), mask)  # Padding may hold NaN.

    def _drop(self, x: Tensor, training: bool | None, rate: float | None = None) -> Tensor:
        rate = self.dropout if rate is None else rate
        return drop(x, rate, self.seed_generator) if training and rate else x

    def _checked(
        self, x: Tensor, encoder_output: Tensor | None = None, training: Any = None, **others: Any
    ) -> tuple[Tensor, Tensor | None, Scope]:
        """Check the arguments. Return the two sequences with one batch axis, and their scope."""
        checks.width("x", x.shape, "model_size", self.model_size)
        max_width = others.pop("max_width", None)
        check_padding("mask", others.get("mask"), "..., L", x.shape[:-1])
        given = {"x": x, "encoder_output": encoder_output, **others}
        given = {name: value for name, value in given.items() if value is not None}
        self._check_cross(given)
        if encoder_output is not None:
            wanted = *x.shape[:-2], None, None
            checks.shape("encoder_output", encoder_output, "..., T, D", wanted)
        self._check_positions(given.get("positions"))
        refuse_unused_extras(self, given)
        if "coordinates" in given:
            given["coordinates"] = Coordinates.read(
                "coordinates", given["coordinates"], "..., L", x.shape[:-1], given.get("mask")
            )
        if "condition" not in given:
            token_layers.check_none_needs_condition(*self._token_layers())
        leading = LeadingAxes(x)
        given = leading.fold_arguments(given) | {"sequences_per_row": leading.sequences_per_row}
        x, encoder_output = given.pop("x"), given.pop("encoder_output", None)
        given.update(max_width=max_width, target_mask=given.get("mask"))
        cross = None if encoder_output is None else self._cross_scope(x, encoder_output, given)
        own = {name: value for name, value in given.items() if name not in _CROSS}
        return x, encoder_output, new_scope(x, x, self.head_count, same=True, cross=cross, **own)

    def _cross_scope(self, x: Tensor, encoder_output: Tensor, given: dict[str, Any]) -> Scope:
        own: dict[str, Any] = {name: given.get(name) for name in ("mask", "condition", "max_width")}
        own["target_mask"], own["attention_mask"] = map(given.get, CROSS_NAMES)
        scope = new_scope(x, encoder_output, self.head_count, names=CROSS_NAMES, **own)
        if "encoder_document_ids" not in given:
            return scope
        if "document_ids" not in given:
            raise ValueError("encoder_document_ids needs document_ids to be matched with.")
        key_ids = checked_ids("encoder_document_ids", given["encoder_document_ids"])
        checks.rows("encoder_document_ids", key_ids, "B, T", *encoder_output.shape[:2])
        paired = PairedDocuments(checked_ids("document_ids", given["document_ids"]), key_ids)
        return scope.replace(mask=both(scope.mask, paired))

    def _check_cross(self, given: dict[str, Any]) -> None:
        kind = type(self).__name__
        if self.has_cross_attention and given.get("encoder_output") is None:
            raise ValueError(
                f"This {kind} has cross-attention, so it needs encoder_output. For a decoder-only "
                "model, construct it with cross_attention=False."
            )
        unused = [name for name in _CROSS if given.get(name) is not None]
        if unused and not self.has_cross_attention:
            raise ValueError(f"This {kind} has no cross-attention, but received {unused[0]}.")

    def _build_for_cache(self, encoder_output: Tensor | None, mask: Tensor | None) -> None:
        self._check_cross({"encoder_output": encoder_output, "encoder_output_mask": mask})
        if not self.built:
            shape = None if encoder_output is None else tuple(encoder_output.shape)
            self.build((None, None, self.model_size), shape)

    def compute_output_shape(self, x_shape: Shape, **other_shapes: Shape | None) -> Shape:
        return x_shape

    def compute_output_spec(self, x: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        x = for_each_row(x, args[0] if args else kwargs.get("encoder_output"))
        self._checked(x, *args, **kwargs)
        return keras.KerasTensor(x.shape, self.compute_dtype)
