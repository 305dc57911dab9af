"""Checking that a tokenizer fits a model, and taking its dict from a `preprocess`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_attention import backend
from keras_attention.generation.decoder import Decoder
from keras_attention.generation.inputs import Tokens
from keras_attention.models.signature import Signature
from keras_attention.serving.generating import Generating
from keras_attention.text import Tokenizer

Function = Callable[..., Any]


def check(served: Signature | Decoder | None, tokenizer: Any, **others: Any) -> None:
    """`others` are the arguments that the tokenizer replaces."""
    if not isinstance(tokenizer, Tokenizer):
        raise ValueError(f"tokenizer must be a ka.text.Tokenizer. Received {type(tokenizer)}.")
    if given := [name for name, x in others.items() if x is not None]:
        raise ValueError(
            f"Pass tokenizer or {given[0]}, not both. preprocess may call a tokenizer."
        )
    if served is None:
        raise ValueError(
            "tokenizer needs one of this library's models, or max_new_tokens. For any other model, "
            "call the tokenizer in preprocess."
        )
    first, *rest = served.inputs.values() if isinstance(served, Signature) else [served.prompt]
    if rest:
        raise ValueError("With a tokenizer, a model with an encoder needs max_new_tokens.")
    if isinstance(first, Tokens):
        size = first.vocabulary_size
    elif isinstance(served, Signature):
        raise ValueError(
            f"tokenizer needs a model that reads or writes text, but this one reads {first.name}."
        )
    else:
        size = served.vocabulary_size
    if tokenizer.vocabulary_size > size:
        raise ValueError(
            f"The tokenizer has {tokenizer.vocabulary_size} tokens, but the model only {size}: "
            "they must be of one checkpoint."
        )


def taking_a_tokenizers_dict(served: Signature | Generating, run: Function) -> Function:
    """`run`, which takes tokens and lengths, for a `preprocess` that may call a tokenizer."""
    has_types = isinstance(served, Signature) and served.token_type_count

    @backend.untransformed
    def on_either(inputs: Any, **settings: tf.Tensor) -> Any:
        if isinstance(inputs, dict) and "padding_mask" in inputs:
            real = tf.cast(inputs["padding_mask"], tf.bool)
            names = inputs.keys() - {"padding_mask"} - (set() if has_types else {"token_types"})
            inputs = {name: tf.ragged.boolean_mask(inputs[name], real) for name in names}
        return run(inputs, **settings)

    return on_either
