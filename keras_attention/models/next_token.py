"""What the models that predict the next token share: logits, the default loss, and their labels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.cache.full import StackCache
from keras_attention.core.arguments import checked_ids
from keras_attention.core.masks.analysis import never_sees_ahead
from keras_attention.core.token_positions import token_positions
from keras_attention.generation.decoder import Decoder
from keras_attention.generation.generative import Generative
from keras_attention.generation.inputs import Input
from keras_attention.layers.projection import new_projection
from keras_attention.layers.transformer.stacks import TransformerDecoder
from keras_attention.models.base import TransformerModel, class_labels
from keras_attention.models.decoders import OverrideDecoder, StackDecoder
from keras_attention.models.embedding import is_plain_product, logits
from keras_attention.models.prompt_extras import with_extras
from keras_attention.support import checks
from keras_attention.support.overrides import Shortcut
from keras_attention.support.target_device import on_device
from keras_attention.support.tensors import both, wide_dtype, with_axes
from keras_attention.training.chunked_loss import Head
from keras_attention.training.losses import TokenCrossentropy, check_takes_logits
from keras_attention.training.token_metrics import TokenAccuracy, token_accuracy

EndToken = int | Sequence[int] | None
DECODING_METHODS = "start_decoding", "new_cache", "extend", "decode_step"


class NextTokenModel(Generative, TransformerModel):
    """A subclass writes `_states`, `new_cache`, `start_decoding` and `_prompt`."""

    decoder: TransformerDecoder
    continues_prompt: bool
    _prompt_extras: tuple[str, ...] = ("condition",)  # What a dict of prompts may also hold.
    _has_builtin_decoding: Shortcut  # Each subclass declares it, for `DECODING_METHODS`.
    _has_builtin_extend = Shortcut("extend")
    _has_builtin_step = Shortcut("extend", "decode_step")
    _has_builtin_objective = Shortcut("__call__", "call", "compute_loss", "compute_metrics")
    _compile_takes_keras_arguments = True  # Even a subclass's `compile` is called on loading.

    @property
    def _output_embedding(self) -> keras.layers.Embedding:
        return self._embedding_of(self._prefixes[-1])

    def _add_head(self, tie_embeddings: bool, logit_scale: float, end_token: EndToken) -> None:
        size = self._output_embedding.input_dim
        self.tie_embeddings = bool(tie_embeddings)
        self.logit_scale = checks.positive("logit_scale", logit_scale)
        options = {"use_bias": False, "gain": 1.0}
        new_head = partial(new_projection, self, "output_projection", size, **options)
        self.output_projection = None if tie_embeddings else new_head()
        self.end_token: EndToken = self._checked_attribute("end_token", end_token)

    def _outputs(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        states = self._states(inputs, training, **bound)
        return self._scaled(states) if self._gives_states else self._logits(states)

    def _scaled(self, states: Tensor) -> Tensor:
        return states if self.logit_scale == 1 else states * self.logit_scale

    def _logits(self, states: Tensor) -> Tensor:
        return logits(self.output_projection or self._output_embedding, self._scaled(states))

    @property
    def _can_skip_logits(self) -> bool:
        is_plain = is_plain_product(self.output_projection or self._output_embedding)
        return self._has_builtin_objective and is_plain and not self.activity_regularizer

    def _head(self) -> tuple[Head, bool]:
        layer, is_table = (
            self.output_projection or self._output_embedding,
            not self.output_projection,
        )
        kernel = ops.convert_to_tensor(layer.embeddings if is_table else layer.kernel)
        return Head(kernel, is_table, layer.compute_dtype), bool(layer.trainable_weights)

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        size = self._output_embedding.input_dim
        return keras.KerasTensor((*rows, size), wide_dtype(self.compute_dtype))

    # Decoding.

    def _prompt(self) -> Input:
        raise NotImplementedError

    def make_decoder(self) -> Decoder:
        """The `ka.generation.Decoder` through which `generate` and an export use this model."""
        if not self.built:
            self.build()
        self._check_decodes_as_it_calls()
        # Only then may a prompt be prefilled in chunks, into caches that this package resizes.
        is_builtin = self._has_builtin_decoding and self.decoder._uses_builtin_caches
        is_builtin &= all(never_sees_ahead(x.attention.pattern) for x in self.decoder.blocks)
        start_token = None if self.continues_prompt else self.start_token
        decoder = (StackDecoder if is_builtin else OverrideDecoder)(
            self, self._prompt(), start_token
        )
        decoder._with_extras = partial(with_extras, self, decoder)
        decoder._row_inputs = self._row_inputs
        return decoder

    def _check_decodes_as_it_calls(self) -> None:
        if self._has_builtin_step and not self._has_builtin_call:
            raise ValueError(
                f"{type(self).__name__} overrides call, which decoding would skip. Override extend "
                "to do the same. If call leaves the logits alone, extend may just call super()."
            )

    def _embed_new(
        self, tokens: Tensor, mask: Tensor | None, embeddings: Tensor | None = None
    ) -> Tensor:
        return self._embed(self._prefixes[-1], tokens, mask, embeddings)

    def _extend_states(
        self, tokens: Tensor, cache: StackCache, real: Tensor | None, **extras: Tensor
    ) -> tuple[Tensor, StackCache]:
        self._check_decodes_as_it_calls()
        return self.decoder.extend(self._embed_new(tokens, real), cache, real, **extras)

    @backend.untransformed
    def extend(
        self,
        tokens: Tensor,
        cache: StackCache,
        mask: Tensor | None = None,
        *,
        coordinates: Tensor | None = None,
        prefix_lengths: Tensor | None = None,
        condition: Tensor | None = None,
    ) -> tuple[Tensor, StackCache]:
        """The logits `[B,F,V]` after the new `tokens` `[B,F]`, and a cache that holds them too.

        `mask` `[B,F]` is True at real tokens; by default, at those other than `pad_token`. The
        keywords go to the stack's `extend`.
        """
        tokens, real = backend.densify(tokens)
        tokens = checks.integers("tokens", checks.as_exact_tensor("tokens", tokens))
        checks.shape("tokens", tokens, "B, F", (None, None))
        real = real if mask is None else checks.boolean("mask", mask)
        if real is not None:
            checks.shape("mask", real, "B, F", tuple(tokens.shape))
        elif self.pad_token is not None:
            lengths = self.decoder._cached_lengths(cache, tokens.shape[0])
            real = self._unpadded_after(tokens, lengths)
        given = {
            "coordinates": coordinates,
            "prefix_lengths": prefix_lengths,
            "condition": condition,
        }
        extras = {name: x for name, x in given.items() if x is not None}
        states, cache = self._extend_states(tokens, cache, real, **extras)
        return self._logits(states), cache

    def _unpadded_after(self, tokens: Tensor, cached_length: Tensor) -> Tensor:
        return ops.not_equal(tokens, self.pad_token)

    def decode_step(self, tokens: Tensor, state: StackCache) -> tuple[Tensor, StackCache]:
        """The `step` of `ka.decoding.generate`: one real token `[B]` to the logits `[B,V]`."""
        checks.shape("tokens", tokens, "B", (None,))
        if not self._has_builtin_extend:
            real = ops.ones_like(tokens, "bool")
            found, state = self.extend(tokens[:, None], state, real[:, None])
            return found[:, 0], state
        states, state = self._extend_states(tokens[:, None], state, None)
        return self._logits(states[:, 0]), state

    # Training.

    def compile(
        self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Keras's `compile`. The default is `ka.losses.TokenCrossentropy`, with `token_accuracy`.

        With any other loss or metrics, `"token_accuracy"` can be asked for by name.
        """
        check_takes_logits(self, loss)
        self._compile_with_defaults(optimizer, loss, *args, **kwargs)

    def _default_objective(self) -> tuple[Any, Any]:
        return TokenCrossentropy(), TokenAccuracy("token_accuracy")

    def _metric_named(self, name: str) -> Any:
        return token_accuracy if name == "token_accuracy" else name

    def _counted(self, x: Any, y: Tensor | None) -> Tensor | None:
        """Where the input is real and the label is neither padding nor negative."""
        inputs, prefix = self._named(x), self._prefixes[-1]
        tokens, real = self._tokens(inputs, prefix)
        ids = inputs.get(f"{prefix}document_ids")
        counted = both(real, self._cannot_see_label(inputs, prefix, tokens, real))
        if (classes := class_labels(y, tokens)) is None:
            return counted
        counted = both(counted, classes >= 0)
        if self.pad_token is not None:
            real = ops.ones_like(tokens, "bool") if real is None else real
            counted &= ops.not_equal(classes, self.pad_token) | self._pad_is_label(
                tokens, real, ids
            )
        return counted

    def _cannot_see_label(
        self, inputs: dict[str, Tensor], prefix: str, tokens: Tensor, real: Tensor | None
    ) -> Tensor | None:
        """`[B,L]`: False where the next token is in the prefix too; None without a prefix."""
        if (lengths := inputs.get(f"{prefix}prefix_lengths")) is None:
            return None
        if (positions := inputs.get(f"{prefix}positions")) is None:
            ids = inputs.get(f"{prefix}document_ids")
            ids = None if ids is None else checked_ids("document_ids", ids)
            positions = token_positions(ops.shape(tokens)[1], real, ids)
        is_last = ops.cast(positions, "int32") + 1 >= with_axes(ops.cast(lengths, "int32"), 1)
        return ops.broadcast_to(is_last, ops.shape(tokens))

    def _pad_is_label(self, tokens: Tensor, real: Tensor, ids: Tensor | None) -> Tensor:
        """`[B,L]`: where a label that is `pad_token` stands for a token, and not for padding."""
        is_pad = ops.equal(on_device(tokens), self.pad_token)
        # A padding mask can make `pad_token` real, and then it is real as a label too.
        is_label = _next(real & is_pad, last=False)
        ends = self.end_token if isinstance(self.end_token, tuple) else (self.end_token,)
        if self.pad_token in ends:  # The first one after a text ends it, and teaches to stop.
            is_after_a_text = is_pad | ~real
            if ids is not None:
                is_after_a_text |= ops.not_equal(ids, ops.roll(ids, 1, axis=1))
            is_label = is_label | (~is_pad & _next(is_after_a_text, last=True))
        return is_label


def _next(flags: Tensor, last: bool) -> Tensor:
    """For each token, the flag of the one after it; `last` where the row ends."""
    return ops.concatenate([flags[:, 1:], ops.full_like(flags[:, :1], last)], axis=1)
