"""Signatures that take text: a tokenizer before the model, and after it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_attention import backend
from keras_attention.generation.conditions import Condition
from keras_attention.generation.inputs import Tokens
from keras_attention.models.signature import Signature
from keras_attention.serving.generating import Generating
from keras_attention.serving.limits import MAX_TOKENS, Limits, checked, least
from keras_attention.serving.requests import Inputs
from keras_attention.text import Tokenizer

Function = Callable[..., Any]
_UNCOUNTED = "more than that; tokenizing stopped at the limit"


def check(inputs: Inputs, tokenizer: Any, **others: Any) -> None:
    """`inputs` are those that it is to make, and `others` the arguments that it replaces."""
    if not isinstance(tokenizer, Tokenizer):
        raise ValueError(f"tokenizer must be a ka.text.Tokenizer. Received {type(tokenizer)}.")
    if given := [name for name, x in others.items() if x is not None]:
        raise ValueError(
            f"Pass tokenizer or {given[0]}, not both. preprocess may call a tokenizer."
        )
    if not inputs:
        raise ValueError(
            "tokenizer needs one of this library's models, or max_new_tokens. For any other model, "
            "call the tokenizer in preprocess."
        )
    first, *rest = inputs.values()
    if not isinstance(first, Tokens):
        raise ValueError(
            f"tokenizer needs a model that reads text, but this one reads {first.name}."
        )
    if rest:
        raise ValueError("With a tokenizer, a model with an encoder needs max_new_tokens.")
    size = first.vocabulary_size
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


def wrapped(
    served: Signature | Generating, tokenizer: Tokenizer, pairs: bool, run: Function, limits: Limits
) -> tuple[dict[str, tf.TensorSpec], Function]:
    """The inputs and the function of a signature that took `tokens` and `lengths`."""
    from keras_attention.text.arguments import text_columns  # It needs the `text` extra.

    kept, allowed = _lengths(served, tokenizer, limits)
    has_types = isinstance(served, Signature) and served.token_type_count

    @backend.untransformed
    def on_text(request: dict[str, tf.Tensor], **settings: tf.Tensor) -> Any:
        columns = text_columns(request["text"], request.get("text_pair"))
        rows = _tokenized(tokenizer, columns, kept, allowed, limits)
        rows = {name: x for name, x in rows.items() if has_types or name != "token_types"}
        outputs = run(rows, **settings)
        if isinstance(served, Generating):
            new, earlier = ((x["tokens"], x["lengths"]) for x in (outputs, rows))
            if served.decoder.start_token is not None:
                with tf.control_dependencies(new):  # So `run` names a bad prompt.
                    text = served.decoder_prompts(settings, tf.size(new[1]), limits)
                if text is None:
                    return outputs | {"text": tokenizer.decode(*new)}
                earlier = tf.where(text.mask, text.values, -1)[:, 1:], None
            return outputs | {"text": tokenizer._decoder.continuation(earlier, new)}
        if any(x.shape.rank == 3 for x in outputs.values()):  # They are of no use without these.
            return outputs | {name: rows[name] for name in ("tokens", "lengths")}
        return outputs

    names = ("text", "text_pair") if pairs else ("text",)
    return {name: tf.TensorSpec([None], tf.string) for name in names}, on_text


def _lengths(
    served: Signature | Generating, tokenizer: Tokenizer, limits: Limits
) -> tuple[int | None, dict[str, int]]:
    """The length to which a text is cut, and by name the limits at which it is refused."""
    own, stated = tokenizer.max_length, tokenizer._stated_length
    allowed = {"max_length": limits.max_length, "max_tokens": limits.max_tokens}
    kept = None
    if isinstance(served, Signature) and not served.is_of_prompts:
        kept = least(own or stated, served.max_length)
    elif isinstance(served, Signature) or served.decoder.start_token is None:  # It needs its end.
        allowed["the tokenizer's max_length"] = None if own == stated else own
    elif own not in (None, stated):  # A text to translate is cut only if asked.
        kept = least(own, served.decoder.prompt.max_length)
    return kept, {name: x for name, x in allowed.items() if x is not None}


def _tokenized(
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
        columns = checked([Condition(tf.cast(size, tf.int64) <= cap, expected, size)], columns)
    name = min(allowed, key=allowed.__getitem__, default=None)
    most = None if name is None else allowed[name]
    rows = tokenizer._encoder.rows(columns, least(kept, most and most + 1), limits.max_tokens)
    lengths, conditions = rows["tokens"].row_lengths(), []
    if most is not None:
        expected = f"A row of text must have at most {most} tokens, given {name}={most}."
        conditions.append(Condition(tf.reduce_all(lengths <= most), expected, _UNCOUNTED))
    lengths = checked(conditions, lengths)
    conditions += [x._replace(received=_UNCOUNTED) for x in limits.of_tokens(lengths)]
    rows = checked(conditions, rows)
    dense = {name: x.to_tensor() for name, x in rows.items()}
    return dense | {"lengths": tf.cast(lengths, tf.int32)}
