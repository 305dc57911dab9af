"""A `Pipeline`'s work for a model that generates, from texts, conversations or sound."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_attention.decoding.sample import Sample
from keras_attention.generation import arguments
from keras_attention.generation.decoder import Decoder
from keras_attention.generation.inputs import Audio
from keras_attention.generation.rows import Rows, stacked
from keras_attention.serving.limits import Limits
from keras_attention.serving.microbatches import MicrobatchSize
from keras_attention.serving.pipeline_batches import by_length
from keras_attention.serving.reading import Reader, new_texts
from keras_attention.support import checks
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
    options = {name: x for name, x in options.items() if x is not None}
    settings = model.generation_defaults | options
    begun = arguments.read_decoder_prompt(decoder, settings.get("decoder_prompt"))[0]
    if begun is not None and len(begun.values) not in (1, len(prompts)):
        raise ValueError(
            f"decoder_prompt must have 1 or {len(prompts)} rows. Received {len(begun.values)}."
        )
    lengths = np.array([*map(len, prompts)])
    if decoder.start_token is None and not lengths.all():
        raise ValueError(
            f"A prompt needs a token to continue, and row {lengths.argmin()} has none."
        )
    continued = lengths if decoder.start_token is None else begun.mask.sum(1) if begun else 1
    continued = continued + 0 * lengths
    budgets = _budgets(decoder, continued, options, model.generation_defaults)
    size = BATCH if decoder.prompt.is_text else MicrobatchSize(2**62, SOUND_ROWS)
    alike = by_length(lengths, size)
    seeds = _seeds(settings.get("strategy"), prompts)

    for rows in (x for some in alike for x in _within_positions(decoder, some, continued, budgets)):
        batch, own_start = stacked([prompts[row] for row in rows]), begun
        own: dict[str, Any] = options | {"max_new_tokens": budgets[rows], "max_length": None}
        if seeds is not None:
            own["strategy"] = copy.copy(settings["strategy"])
            own["strategy"].seed = seeds[rows].tolist()
        if begun is not None and len(begun.values) > 1:
            own_start = Rows(begun.values[rows], begun.mask[rows])
            own["decoder_prompt"] = [x[real].tolist() for x, real in zip(*own_start, strict=True)]
        values, mask = batch if decoder.prompt.is_text else decoder.prompt.prepared(batch)
        tokens, counts, scores = map(
            ops.convert_to_numpy, model.generate(values, padding_mask=mask, **own)
        )
        earlier = None if is_chat else batch if decoder.start_token is None else own_start
        texts = new_texts(
            tokenizer,
            _text_of(earlier, decoder, len(rows)),
            (tf.constant(tokens), tf.constant(counts)),
        )
        pairs = zip(texts.numpy(), scores.tolist(), strict=True)
        yield rows, [{"text": text.decode(), "score": score} for text, score in pairs]


def _budgets(
    decoder: Decoder, lengths: np.ndarray, options: dict[str, Any], defaults: Mapping[str, Any]
) -> np.ndarray:
    """The most new tokens of each row, were it alone. `lengths` are of the texts to continue."""
    if not {"max_new_tokens", "max_length"} & set(defaults):
        defaults = {"max_new_tokens": NEW_TOKEN_COUNT}
    if "max_new_tokens" in options and "max_length" not in options:
        given = arguments.as_counts(options["max_new_tokens"])
        checks.once_or_per_row("max_new_tokens", given, len(lengths))
        return np.broadcast_to(given, lengths.shape)
    distinct, kinds = np.unique(lengths, return_inverse=True)
    texts = (Rows(np.zeros((1, n), "int32"), np.ones((1, n), bool)) for n in distinct)
    counts = (arguments.new_token_count(decoder, x, options, defaults) for x in texts)
    return np.array([checks.count("max_new_tokens", x) for x in counts])[kinds]


def _within_positions(
    decoder: Decoder, rows: np.ndarray, lengths: np.ndarray, budgets: np.ndarray
) -> Iterator[np.ndarray]:
    """Cut a batch: a row that has ended is stepped on, and must not pass learned positions."""
    most = (decoder.max_length or np.inf) + (decoder.start_token is not None)
    while len(rows):
        ends = np.maximum.accumulate(lengths[rows]) + np.maximum.accumulate(budgets[rows])
        fitting, rows = np.split(rows, [max(int(np.sum(ends <= most)), 1)])
        yield fitting


def _seeds(strategy: Any, prompts: list[np.ndarray]) -> np.ndarray | None:
    """One for each row, so that repeats of a prompt differ, whichever batches they are in."""
    if not isinstance(strategy, Sample) or (seed := strategy.seed) is None:
        return None
    if np.ndim(seed):
        checks.once_or_per_row("seed", np.array(seed), len(prompts))
        return np.array(seed)
    seen: dict[int, Iterator[int]] = defaultdict(itertools.count)
    repeats = np.array([next(seen[hash(x.tobytes())]) for x in prompts])
    return (seed + repeats * 0x9E3779B9).astype("int32")


def _tokens(
    decoder: Decoder, tokenizer: Tokenizer, given: list[list[Any]], is_chat: bool
) -> list[np.ndarray]:
    read = Reader.of(decoder, tokenizer, Limits(None, None, None), limits_bytes=True)
    if is_chat:
        chat = tokenizer._chat
        encoded = read._replace(encoder=chat.encoder)([chat.texts(*messages(given[0]))])
    else:
        encoded = read(text_columns(*given))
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
