"""A decoder-only Transformer."""

from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.cache.full import StackCache
from keras_attention.generation.inputs import Input
from keras_attention.generation.rows import Rows, split_last
from keras_attention.layers.transformer.stacks import TransformerDecoder
from keras_attention.layers.transformer.templates import Attentions
from keras_attention.models.next_token import DECODING_METHODS, EndToken, NextTokenModel
from keras_attention.positions import PositionScheme
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.overrides import Shortcut


@register
class LanguageModel(NextTokenModel):
    """An `embedding` and a causal `decoder`: tokens `[B,L]` to next-token logits `[B,L,V]`.

    The caller shifts the labels. A label that is padding or negative, or whose input is padding,
    counts in neither loss nor metrics. If `pad_token` is also an `end_token`, the first one after
    a text is a label. A label within `prefix_lengths`, which its input can see, does not count.

    Args:
        vocabulary_size: V.
        model_size, head_count, layer_count, head_size, feed_forward_size: as for
            `TransformerDecoder`.
        pad_token: the token that is padding; None if there is none.
        end_token: the token, or tokens, at which `generate` stops; None for none.
        tie_embeddings: compute the logits with the embedding, not with an `output_projection`.
        scale_embeddings: multiply them by √model_size; by default, under sinusoidal positions.
        logit_scale: multiplies the logits.
        condition_size: the width of `condition`, if a template takes one; by default `model_size`.
        seed: for the initial weights and for dropout.
        position, input_norm, final_norm, dropout, drop_path, input_dropout, norm_first, attention,
            feed_forward, norm, norm_outputs, first_attention_norm, recompute: as for
            `TransformerDecoder`.

    Call arguments:
        inputs: the tokens, or a dict of `tokens` and any of `padding_mask` (which wins over
            `pad_token`), `document_ids` and `positions`, each `[B,L]`. Positions that start again
            mark packed documents, as `document_ids` do.
            It may also hold the stack's `coordinates`, `prefix_lengths` and `condition`, and in
            place of the tokens `embeddings` `[B,L,model_size]`, such as `embed(tokens)` gives.
        training: whether dropout acts.

    Example:
        >>> model = ka.LanguageModel(20, model_size=8, head_count=2, layer_count=1)
        >>> text = np.array([[3, 4, 5, 6, 2], [7, 8, 2, 0, 0]])
        >>> model.compile(optimizer="adam")
        >>> sorted(model.fit(text[:, :-1], text[:, 1:], verbose=0).history)
        ['loss', 'token_accuracy']
    """

    continues_prompt = True
    _parts = ("embedding", "decoder", "output_projection")
    _prompt_extras = ("embeddings", "condition", "coordinates", "new_coordinates", "prefix_lengths")
    _has_builtin_decoding = Shortcut(*DECODING_METHODS)

    def __init__(
        self,
        vocabulary_size: int,
        model_size: int,
        head_count: int,
        layer_count: int,
        head_size: int | None = None,
        feed_forward_size: int | None = None,
        *,
        pad_token: int | None = 0,
        end_token: EndToken = None,
        tie_embeddings: bool = False,
        scale_embeddings: bool | None = None,
        logit_scale: float = 1.0,
        position: PositionScheme | str | None = "auto",
        input_norm: bool | keras.Layer = False,
        final_norm: bool | keras.Layer | None = None,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        input_dropout: float | None = None,
        norm_first: bool | None = None,
        attention: Attentions = None,
        feed_forward: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        norm_outputs: bool | keras.Layer = False,
        first_attention_norm: bool = True,
        condition_size: int | None = None,
        recompute: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_size, pad_token, seed, kwargs)
        self.vocabulary_size = checks.count("vocabulary_size", vocabulary_size)
        self.input_vocabulary_sizes = {"tokens": self.vocabulary_size}
        arguments = locals() | {"cross_attention": False}
        self.decoder = self._new_stack(TransformerDecoder, "decoder", arguments)
        self._choose_scale(scale_embeddings, self.decoder)
        self.embedding = self._new_embedding("embedding", vocabulary_size, tie_embeddings)
        self._add_head(tie_embeddings, logit_scale, end_token)

    def _prompt(self) -> Input:
        return self._inputs()["tokens"]

    def _states(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        x, given = self._stack_inputs(inputs, self.decoder)
        return self.decoder(x, training=training, **given, **bound)

    def new_cache(self, batch_size: int | Tensor, max_length: int | Tensor) -> StackCache:
        """An empty cache for `extend`, with room for `max_length` real tokens in each row."""
        if not self.built:
            self.build()
        return self.decoder.new_cache(batch_size, max_length)

    def start_decoding(
        self, tokens: Tensor, padding_mask: Tensor, max_new_tokens: int
    ) -> tuple[Tensor, StackCache]:
        """Cache the prompts in one pass, but for each one's last token, which starts the loop."""
        checks.shape("tokens", tokens, "B, P", (None, None))
        batch, length = ops.shape(tokens)
        start_tokens, before = split_last(Rows(tokens, padding_mask))
        cache = self.new_cache(batch, length + max_new_tokens - 1)
        extend = self._extend_states if self._has_builtin_extend else self.extend
        return start_tokens, extend(tokens, cache, before.mask)[1]
