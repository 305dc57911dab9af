"""Signatures that take text: a tokenizer before one of this library's models, and after it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_attention import backend
from keras_attention.serving.token_models import is_token_model
from keras_attention.text import Tokenizer


def check(model: Any, tokenizer: Any, generates: bool, **others: Any) -> None:
    """`others` are the arguments that a tokenizer takes the place of."""
    if not isinstance(tokenizer, Tokenizer):
        raise ValueError(f"tokenizer must be a ka.text.Tokenizer. Received {type(tokenizer)}.")
    if given := [name for name, x in others.items() if x is not None]:
        raise ValueError(
            f"Pass tokenizer or {given[0]}, not both. preprocess may call a tokenizer."
        )
    if not is_token_model(model):
        raise ValueError(
            f"tokenizer needs one of this library's models. For a {type(model).__name__}, call the "
            "tokenizer in preprocess."
        )
    name, size = next(iter(model.input_vocabulary_sizes.items()))
    if name != "tokens" and not generates:
        raise ValueError("With a tokenizer, a Seq2SeqTransformer needs max_new_tokens.")
    if tokenizer.vocabulary_size > size:
        raise ValueError(
            f"The tokenizer has {tokenizer.vocabulary_size} tokens, but the model only {size}: "
            "they must be of one checkpoint."
        )


def wrapped(
    model: Any, tokenizer: Tokenizer, pairs: bool, run: Callable[..., Any], generates: bool
) -> tuple[dict[str, tf.TensorSpec], Callable[..., Any]]:
    """The inputs and the function of a signature that took `tokens` and `lengths`."""

    @backend.untransformed
    def on_text(request: dict[str, tf.Tensor], **settings: tf.Tensor) -> Any:
        encoded = tokenizer(request["text"], request.get("text_pair"))
        lengths = tf.reduce_sum(tf.cast(encoded["padding_mask"], tf.int32), axis=1)
        rows = {"tokens": encoded["tokens"], "lengths": lengths}
        has_types = "token_types" in encoded and model._has_token_types
        outputs = run(
            rows | ({"token_types": encoded["token_types"]} if has_types else {}), **settings
        )
        if generates:
            return outputs | {"text": tokenizer.decode(outputs["tokens"], outputs["lengths"])}
        # An answer for each token is of no use without the tokens.
        return outputs | rows if any(x.shape.rank == 3 for x in outputs.values()) else outputs

    names = ("text", "text_pair") if pairs else ("text",)
    return {name: tf.TensorSpec([None], tf.string) for name in names}, on_text
