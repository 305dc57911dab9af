"""A `Pipeline`'s work for a model that generates, from texts, conversations or sound."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_attention.generation import arguments
from keras_attention.generation.decoder import Decoder
from keras_attention.generation.inputs import Audio
from keras_attention.generation.rows import Rows, stacked
from keras_attention.serving.limits import Limits
from keras_attention.serving.microbatches import MicrobatchSize
from keras_attention.serving.pipeline_batches import by_length
from keras_attention.serving.reading import Reader, new_texts
from keras_attention.text import Tokenizer
from keras_attention.text.arguments import messages, text_columns

BATCH = MicrobatchSize(tokens=8192, rows=32)
SOUND_ROWS = 8  # Each costs as much as the longest sound that the model takes.
NEW_TOKEN_COUNT = 256  # if neither the call nor the checkpoint gives a length


def answers(
    model: keras.Model, tokenizer: Tokenizer, given: list[list[Any]], **options: Any
) -> Iterator[tuple[np.ndarray, list[Any]]]:
    """Some of the prompts at a time: their indices, and their answers."""
    decoder, first = model._checked_decoder(), given[0][0]
    is_chat = (
        decoder.prompt.is_text and not isinstance(first, str | bytes) and hasattr(first, "__len__")
    )
    if len(given) == 2 and (is_chat or not decoder.prompt.is_text):
        raise ValueError("pairs go with texts, not with conversations or sound.")
    prompts = (
        _tokens(decoder, tokenizer, given, is_chat)
        if decoder.prompt.is_text
        else _sounds(decoder, given[0])
    )
    settings = model.generation_defaults | {k: x for k, x in options.items() if x is not None}
    begun = arguments.read_decoder_prompt(decoder, settings.get("decoder_prompt"))[0]
    lengths = np.array([*map(len, prompts)])
    size = BATCH if decoder.prompt.is_text else MicrobatchSize(2**62, SOUND_ROWS)
    has_own_rows = (begun and len(begun.values) > 1) or np.ndim(
        getattr(settings.get("strategy"), "seed", 0)
    )

    for rows in [np.arange(len(prompts))] if has_own_rows else by_length(lengths, size):
        batch, own = stacked([prompts[row] for row in rows]), dict(options)
        if not {"max_new_tokens", "max_length"} & set(settings):
            before = batch if decoder.start_token is None else begun
            room = (decoder.max_length or 2**31) - (1 if before is None else before.mask.shape[1])
            own["max_new_tokens"] = max(min(NEW_TOKEN_COUNT, room), 1)
        values, mask = batch if decoder.prompt.is_text else decoder.prompt.prepared(batch)
        tokens, counts, scores = map(
            ops.convert_to_numpy, model.generate(values, padding_mask=mask, **own)
        )
        earlier = None if is_chat else batch if decoder.start_token is None else begun
        texts = new_texts(
            tokenizer,
            _text_of(earlier, decoder, len(rows)),
            (tf.constant(tokens), tf.constant(counts)),
        )
        pairs = zip(texts.numpy(), scores.tolist(), strict=True)
        yield rows, [{"text": text.decode(), "score": score} for text, score in pairs]


def _tokens(
    decoder: Decoder, tokenizer: Tokenizer, given: list[list[Any]], is_chat: bool
) -> list[np.ndarray]:
    read = Reader.of(decoder, tokenizer, Limits(None, None, None), limits_bytes=True)
    if is_chat:
        chat = tokenizer._chat
        encoded = read._replace(encoder=chat.encoder)([chat.texts(*messages(given[0]))])
    else:
        encoded = read(text_columns(*(*given, None)[:2]))
    return np.split(encoded.tokens.values.numpy(), encoded.tokens.row_splits[1:-1].numpy())


def _sounds(decoder: Decoder, given: list[Any]) -> list[np.ndarray]:
    if not isinstance(decoder.prompt, Audio):
        raise ValueError(
            f"A Pipeline reads texts or sound, and this model reads {decoder.prompt.name}."
        )
    sounds = [np.asarray([] if isinstance(x, Mapping) else x) for x in given]
    for x, sound in zip(given, sounds, strict=True):
        if sound.ndim != 1 or sound.dtype.kind != "f" or isinstance(x, Mapping):
            raise ValueError(
                "Each sound must be one row of samples at 16 kHz, floats from -1 to 1: put a "
                f"single one in a list. Received a {type(x).__name__} of {sound.dtype}, with the "
                f"shape {sound.shape}."
            )
    return sounds


def _text_of(rows: Rows | None, decoder: Decoder, count: int) -> tuple[tf.Tensor, None] | None:
    """The tokens that the new ones continue, with -1 for the padding and for a start token."""
    if rows is None:
        return None
    tokens = np.where(rows.mask, rows.values, -1)[:, int(decoder.start_token is not None) :]
    return tf.constant(np.broadcast_to(tokens, (count, tokens.shape[1])), tf.int32), None
