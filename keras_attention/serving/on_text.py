"""An export's signatures with a tokenizer: text before the model, and answers after it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_attention import backend
from keras_attention.generation.conditions import Condition
from keras_attention.serving.answers.base import Answers, Fields, Tensors
from keras_attention.serving.generating import Generating
from keras_attention.serving.limits import Limits, checked, one_for_each_row
from keras_attention.serving.reading import Reader, new_texts
from keras_attention.serving.requests import Specs, specs_for
from keras_attention.text import Tokenizer, arguments
from keras_attention.text.rows import Encoded

Function = Callable[..., Any]


def answering(
    answers: Answers,
    tokenizer: Tokenizer,
    pairs: bool,
    max_answers: int | None,
    run: Function,
    limits: Limits,
) -> tuple[Specs, Function]:
    """The inputs and the function of a `serving_default` that took `tokens` and `lengths`."""
    signature = answers.signature
    read = Reader.of(signature, tokenizer, limits, in_windows=answers.in_windows)
    if signature.answers == "span" and not pairs:
        raise ValueError("A SpanExtractor reads a question and a context: pass pairs=True.")
    if max_answers is not None and answers.width is None:
        raise ValueError("max_answers needs a TokenClassifier or a MaskedLanguageModel.")

    @backend.untransformed
    def on_text(request: Tensors, **own: tf.Tensor) -> Tensors:
        columns = arguments.text_columns(request["text"], request.get("text_pair"))
        encoded, count = read(columns), tf.size(columns[0])
        own = checked([one_for_each_row(name, x, count) for name, x in own.items()], own)
        rows = _request(tokenizer, encoded, bool(signature.token_type_count))
        outputs = run(rows, **{name: tf.gather(x, encoded.text_index) for name, x in own.items()})
        fields = _at_fixed_width(
            answers(outputs, encoded, columns[-1]), answers.prefix, max_answers or answers.width
        )
        if any(x.shape.rank == 3 for x in outputs.values()):  # They are of no use without these.
            outputs |= {name: rows[name] for name in ("tokens", "lengths")}
        firsts = tf.searchsorted(encoded.text_index, tf.range(tf.cast(count, tf.int64)))
        return {
            name: tf.gather(x, firsts) for name, x in outputs.items() if answers.keeps_outputs
        } | fields

    return _text_specs(pairs), on_text


def _at_fixed_width(fields: Fields, prefix: str, width: int | None) -> Tensors:
    """A server joins the answers to the parts of a large request, so their widths must not vary."""
    found = {}
    for name, x in fields.items():
        if isinstance(x, tf.RaggedTensor):
            expected = f"A text must have at most max_answers={width} of its {prefix} answers."
            most = tf.reduce_max(x.row_lengths())
            x = checked([Condition(most <= width, expected, most)], x)
            found[f"{prefix}_count"] = tf.cast(x.row_lengths(), tf.int32)
            x = x.to_tensor(shape=[None, width, *x.shape[2:]])
        found[f"{prefix}_{name}"] = x
    return found


def generating(
    served: Generating, tokenizer: Tokenizer, pairs: bool, chat: bool, run: Function
) -> tuple[Specs, Function]:
    """The same for `generate` and `sample`. A prompt of sound or images stays as it is."""
    decoder, is_text = served.decoder, served.decoder.prompt.is_text
    read = Reader.of(decoder, tokenizer, served.limits)
    read = read._replace(encoder=tokenizer._chat.encoder) if chat else read

    @backend.untransformed
    def on_text(request: Tensors, **settings: tf.Tensor) -> Tensors:
        if chat:
            roles, contents = arguments.messages(request)
            texts = tokenizer._chat.texts(_without_a_servers_padding(roles), contents)
            request = _request(tokenizer, read([texts]), has_types=False)
        elif is_text:
            columns = arguments.text_columns(request["text"], request.get("text_pair"))
            request = _request(tokenizer, read(columns), has_types=False)
        outputs = run(request, **settings)
        new, earlier = (outputs["tokens"], outputs["lengths"]), None
        if decoder.start_token is not None:
            with tf.control_dependencies(new):  # So `run` names a bad prompt.
                text = served.decoder_prompts(settings, tf.size(new[1]), served.limits)
            earlier = text and (tf.where(text.mask, text.values, -1)[:, 1:], None)
        elif not chat:
            earlier = request["tokens"], request["lengths"]
        return outputs | {"text": new_texts(tokenizer, earlier, new)}

    if chat:
        return {
            name: tf.TensorSpec([None, None], tf.string) for name in ("roles", "contents")
        }, on_text
    return _text_specs(pairs) if is_text else specs_for(served.inputs), on_text


def _without_a_servers_padding(roles: tf.Tensor) -> tf.Tensor:
    """`roles`, unless a row may have been padded with its request's first message.

    Such a row ends in the system's or the assistant's message, which is refused anyway, or else in
    two of the user's.
    """
    is_full = tf.reduce_all(tf.not_equal(roles, ""), axis=1)
    user_counts = tf.math.count_nonzero(tf.equal(roles[:, -2:], "user"), axis=1)
    count = tf.math.count_nonzero(is_full & tf.equal(user_counts, 2))
    expected = (
        'After two messages of the user, a conversation must end with the role "", since a '
        "server's padding looks the same. The number of rows without it must be 0."
    )
    return checked([Condition(tf.equal(count, 0), expected, count)], roles)


def _text_specs(pairs: bool) -> Specs:
    return {name: tf.TensorSpec([None], tf.string) for name in ("text", "text_pair")[: 1 + pairs]}


def _request(tokenizer: Tokenizer, encoded: Encoded, has_types: bool) -> Tensors:
    """As a client would send it."""
    tokens = encoded.tokens.to_tensor()
    request = {"tokens": tokens, "lengths": tf.cast(encoded.tokens.row_lengths(), tf.int32)}
    is_typed = has_types and tokenizer._encoder.recipe.has_types
    return request | ({"token_types": encoded.dense(encoded.types, tokens)} if is_typed else {})
