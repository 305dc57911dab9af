"""A token of a decoder's prompt that the model chooses."""

from collections.abc import Iterable
from typing import Any

from keras_attention.decoding.rules import token_set
from keras_attention.support.configured import Option, register


@register
class OneOf(Option):
    """As the first token of a `decoder_prompt` of one row: the likeliest of `tokens`, for each row.

    This is how Whisper detects the language. Like the rest of that prompt, the token is no part of
    the result, and neither the rules nor the strategy have a say in it.

    Example:
        >>> model = ka.Seq2SeqTransformer(11, 11, model_size=8, head_count=2, layer_count=1)
        >>> prompt = [[ka.decoding.OneOf([5, 6, 7]), 9]]
        >>> tuple(model.generate([[3, 4]], max_new_tokens=2, decoder_prompt=prompt).tokens.shape)
        (1, 2)
    """

    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens = token_set("tokens", tokens)
        if not self.tokens:
            raise ValueError("OneOf needs at least one token. Received none.")

    def get_config(self) -> dict[str, Any]:
        return {"tokens": list(self.tokens)}

    def __repr__(self) -> str:
        return f"OneOf({list(self.tokens)})"
