"""What the models that predict the next token share: logits, the default loss, and their labels."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.layers.projection import new_projection
from keras_attention.layers.transformer.stacks import StackCache, TransformerDecoder
from keras_attention.models import programs
from keras_attention.models.base import TokenModel
from keras_attention.models.embedding import logits
from keras_attention.models.generation import Generative
from keras_attention.support import checks
from keras_attention.support.target_device import on_device
from keras_attention.support.tensors import both, wide_dtype
from keras_attention.training.losses import check_takes_logits
from keras_attention.training.token_metrics import TokenAccuracy, token_accuracy

EndToken = int | Sequence[int] | None


def _with_token_accuracy(metrics: Any) -> Any:
    return keras.tree.map_structure(
        lambda x: token_accuracy if isinstance(x, str) and x == "token_accuracy" else x, metrics
    )


class NextTokenModel(Generative, TokenModel):
    decoder: TransformerDecoder
    _compile_takes_keras_arguments = True  # Even a subclass's `compile` is called on loading.

    @property
    def _output_embedding(self) -> keras.layers.Embedding:
        raise NotImplementedError

    def _add_head(self, tie_embeddings: bool, logit_scale: float, end_token: EndToken) -> None:
        size = self._output_embedding.input_dim
        self.tie_embeddings = bool(tie_embeddings)
        self.logit_scale = checks.positive("logit_scale", logit_scale)
        self.output_projection = (
            None
            if tie_embeddings
            else new_projection(self, "output_projection", size, use_bias=False)
        )
        self.end_token: EndToken = self._checked_attribute("end_token", end_token)

    def _attribute_changed(self) -> None:
        super()._attribute_changed()
        programs.forget(self)

    def _logits(self, states: Tensor) -> Tensor:
        states = states if self.logit_scale == 1 else states * self.logit_scale
        return logits(self.output_projection or self._output_embedding, states)

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        size = self._output_embedding.input_dim
        return keras.KerasTensor((*rows, size), wide_dtype(self.compute_dtype))

    def _extend_states(
        self, tokens: Tensor, cache: StackCache, real: Tensor | None
    ) -> tuple[Tensor, StackCache]:
        x = self._embed(self._output_embedding, "tokens", tokens, real)
        return self.decoder.extend(x, cache, real)

    @backend.untransformed
    def extend(
        self, tokens: Tensor, cache: StackCache, mask: Tensor | None = None
    ) -> tuple[Tensor, StackCache]:
        """The logits `[B,F,V]` after the new `tokens` `[B,F]`, and a cache that holds them too.

        `mask` `[B,F]` is True at real tokens; by default, at those other than `pad_token`.
        """
        tokens, real = self._new_tokens(tokens, mask)
        if real is None and self.pad_token is not None:
            lengths = self.decoder._cached_lengths(cache, tokens.shape[0])
            real = self._unpadded_after(tokens, lengths)
        states, cache = self._extend_states(tokens, cache, real)
        return self._logits(states), cache

    def _unpadded_after(self, tokens: Tensor, cached_length: Tensor) -> Tensor:
        return ops.not_equal(tokens, self.pad_token)

    def decode_step(self, tokens: Tensor, state: StackCache) -> tuple[Tensor, StackCache]:
        """The `step` of `ka.decoding.generate`: one real token `[B]` to the logits `[B,V]`."""
        checks.shape("tokens", tokens, "B", (None,))
        states, state = self._extend_states(tokens[:, None], state, None)
        return self._logits(states[:, 0]), state

    def compile(
        self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Keras's `compile`. The loss defaults to cross-entropy, beside `token_accuracy`.

        With any other loss or metrics, `"token_accuracy"` can be asked for by name.
        """
        check_takes_logits(self, loss)
        if loss is None:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            if len(args) < 2 and kwargs.get("metrics") is None:
                kwargs["metrics"] = [TokenAccuracy("token_accuracy")]
        args = tuple(map(_with_token_accuracy, args))
        kwargs = {name: _with_token_accuracy(value) for name, value in kwargs.items()}
        super().compile(optimizer, loss, *args, **kwargs)

    def _counted(self, x: Any, y: Tensor | None) -> Tensor | None:
        """Where the input is real and the label is neither padding nor negative."""
        tokens, real = self._tokens(self._named(x), self.prefixes[-1])
        if y is None or (len(y.shape) == 3 and y.shape[-1] != 1):  # distributions, not tokens
            return real
        y = y[..., 0] if len(y.shape) == 3 else y
        checks.shape("y", y, "B, L", tuple(tokens.shape))
        y = on_device(ops.cast(y, "int32"))
        counted = y >= 0
        if self.pad_token is not None:
            counted = counted & (
                ops.not_equal(y, self.pad_token) | self._pad_is_label(tokens, real)
            )
        return both(counted, real)

    def _pad_is_label(self, tokens: Tensor, real: Tensor) -> Tensor:
        """`[B,L]`: where a label that is `pad_token` stands for a token, and not for padding."""
        is_pad = ops.equal(on_device(tokens), self.pad_token)
        # A padding mask can make `pad_token` real, and then it is real as a label too.
        is_label = _next(real & is_pad, last=False)
        ends = self.end_token if isinstance(self.end_token, tuple) else (self.end_token,)
        if self.pad_token in ends:  # The first one after a text ends it, and teaches to stop.
            is_label = is_label | (~is_pad & _next(is_pad | ~real, last=True))
        return is_label


def _next(flags: Tensor, last: bool) -> Tensor:
    """For each token, the flag of the one after it; `last` where the row ends."""
    return ops.concatenate([flags[:, 1:], ops.full_like(flags[:, :1], last)], axis=1)
