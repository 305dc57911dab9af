"""Signatures that take text: a tokenizer before one of this library's models, and after it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_attention import backend
from keras_attention.models.prompts import Rule
from keras_attention.serving.generating import Generating
from keras_attention.serving.limits import MAX_TOKENS, Limits, checked, least
from keras_attention.serving.token_models import is_token_model
from keras_attention.text import Tokenizer
from keras_attention.text.arguments import text_columns

_UNCOUNTED = "more than that; tokenizing stopped at the limit"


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
    model: Any,
    tokenizer: Tokenizer,
    pairs: bool,
    run: Callable[..., Any],
    generates: Generating | None,
    limits: Limits,
) -> tuple[dict[str, tf.TensorSpec], Callable[..., Any]]:
    """The inputs and the function of a signature that took `tokens` and `lengths`."""
    kept, allowed = _lengths(model, tokenizer, generates is not None, limits)

    @backend.untransformed
    def on_text(request: dict[str, tf.Tensor], **settings: tf.Tensor) -> Any:
        columns = text_columns(request["text"], request.get("text_pair"))
        rows = _tokenized(model, tokenizer, columns, kept, allowed, limits)
        outputs = run(rows, **settings)
        if generates:
            new, earlier = (
                (outputs["tokens"], outputs["lengths"]),
                (rows["tokens"], rows["lengths"]),
            )
            if not model.continues_prompt:
                with tf.control_dependencies(new):  # So `run` names a bad prompt.
                    text = generates.text_for(model, settings, tf.size(new[1]), limits)
                if text is None:
                    return outputs | {"text": tokenizer.decode(*new)}
                earlier = tf.where(text.real, text.tokens, -1)[:, 1:], None
            return outputs | {"text": tokenizer._decoder.continuation(earlier, new)}
        if any(x.shape.rank == 3 for x in outputs.values()):  # They are of no use without these.
            return outputs | {name: rows[name] for name in ("tokens", "lengths")}
        return outputs

    names = ("text", "text_pair") if pairs else ("text",)
    return {name: tf.TensorSpec([None], tf.string) for name in names}, on_text


def _lengths(
    model: Any, tokenizer: Tokenizer, generates: bool, limits: Limits
) -> tuple[int | None, dict[str, int]]:
    """The length to which a text is cut, and by name the limits at which it is refused."""
    own, stated = tokenizer.max_length, tokenizer._stated_length
    allowed = {"max_length": limits.max_length, "max_tokens": limits.max_tokens}
    kept = None
    if getattr(model, "continues_prompt", False):  # A prompt needs its end.
        allowed["the tokenizer's max_length"] = None if own == stated else own
    elif not generates or own not in (None, stated):  # A text to translate is cut only if asked.
        kept = least(own or stated, model.max_length)
    return kept, {name: x for name, x in allowed.items() if x is not None}


def _tokenized(
    model: Any,
    tokenizer: Tokenizer,
    columns: list[tf.Tensor],
    kept: int | None,
    allowed: dict[str, int],
    limits: Limits,
) -> dict[str, tf.Tensor]:
    """The texts as inputs. Tokenizing stops as soon as a limit is passed."""
    if len(columns) == 2 and limits.max_tokens is not None:
        # It may be read to its end, since the text with more tokens keeps an odd one.
        size = tf.reduce_max(tf.pad(tf.minimum(*map(tf.strings.length, columns)), [[0, 1]]))
        cap = max(limits.max_tokens, MAX_TOKENS)
        expected = (
            f"The shorter text of a pair must have at most {cap} bytes, given "
            f"max_tokens={limits.max_tokens}."
        )
        columns = checked([Rule(tf.cast(size, tf.int64) <= cap, expected, size)], columns)
    name = min(allowed, key=allowed.__getitem__, default=None)
    most = None if name is None else allowed[name]
    rows = tokenizer._encoder.rows(columns, least(kept, most and most + 1), limits.max_tokens)
    lengths, rules = rows["tokens"].row_lengths(), []
    if most is not None:
        expected = f"A row of text must have at most {most} tokens, given {name}={most}."
        rules.append(Rule(tf.reduce_all(lengths <= most), expected, _UNCOUNTED))
    lengths = checked(rules, lengths)
    rows = checked(
        [x._replace(received=_UNCOUNTED) for x in limits.token_rules(lengths)] + rules, rows
    )
    names = rows.keys() - (set() if model._has_token_types else {"token_types"})
    return {name: rows[name].to_tensor() for name in names} | {
        "lengths": tf.cast(lengths, tf.int32)
    }
