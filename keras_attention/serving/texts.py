"""Signatures that take text: a tokenizer before one of this library's models, and after it."""

import copy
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
    if not model._reads_tokens:
        raise ValueError(
            "tokenizer needs a model that reads text, but this one reads images or sound."
        )
    name, size = next(iter(model.input_vocabulary_sizes.items()))
    if name != "tokens" and not generates:
        raise ValueError("With a tokenizer, a Seq2SeqTransformer needs max_new_tokens.")
    if tokenizer.vocabulary_size > size:
        raise ValueError(
            f"The tokenizer has {tokenizer.vocabulary_size} tokens, but the model only {size}: "
            "they must be of one checkpoint."
        )


def taking_a_tokenizers_dict(model: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, of one of this library's signatures, for a `preprocess` that may call a tokenizer."""

    @backend.untransformed
    def on_either(inputs: Any, **settings: tf.Tensor) -> Any:
        is_encoded = is_token_model(model) and isinstance(inputs, dict) and "padding_mask" in inputs
        return run(_as_rows(model, inputs) if is_encoded else inputs, **settings)

    return on_either


def _as_rows(model: Any, encoded: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    real = tf.cast(encoded["padding_mask"], tf.bool)
    names = (
        encoded.keys() - {"padding_mask"} - (set() if model._has_token_types else {"token_types"})
    )
    rows = {name: tf.ragged.boolean_mask(encoded[name], real).to_tensor() for name in names}
    return rows | {"lengths": tf.reduce_sum(tf.cast(real, tf.int32), axis=1)}


def wrapped(
    model: Any, tokenizer: Tokenizer, pairs: bool, run: Callable[..., Any], generates: bool
) -> tuple[dict[str, tf.TensorSpec], Callable[..., Any]]:
    """The inputs and the function of a signature that took `tokens` and `lengths`."""
    # One long text must not fail its batch, but a prompt needs its end.
    if model.max_length is not None and not (generates and model.continues_prompt):
        tokenizer = copy.copy(tokenizer)
        tokenizer.max_length = min(tokenizer.max_length or model.max_length, model.max_length)

    @backend.untransformed
    def on_text(request: dict[str, tf.Tensor], **settings: tf.Tensor) -> Any:
        rows = _as_rows(model, tokenizer(request["text"], request.get("text_pair")))
        outputs = run(rows, **settings)
        if generates:
            return outputs | {"text": tokenizer.decode(outputs["tokens"], outputs["lengths"])}
        if any(x.shape.rank == 3 for x in outputs.values()):  # They are of no use without these.
            return outputs | {name: rows[name] for name in ("tokens", "lengths")}
        return outputs

    names = ("text", "text_pair") if pairs else ("text",)
    return {name: tf.TensorSpec([None], tf.string) for name in names}, on_text
