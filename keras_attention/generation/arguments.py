"""Reading and checking the arguments of `generate`, for Python and for an export alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_attention.decoding.one_of import OneOf
from keras_attention.decoding.plan import Plan, make_plan
from keras_attention.decoding.progress import map_tensors
from keras_attention.decoding.rules import check_below
from keras_attention.decoding.unsupported import check_supported
from keras_attention.generation.conditions import Condition, fits_positions, in_vocabulary
from keras_attention.generation.decoder import Decoder, text_of
from keras_attention.generation.inputs import Input, Tokens
from keras_attention.generation.rows import Rows, after_start_token, left_aligned, lengths_of
from keras_attention.support import checks


def plan_for(decoder: Decoder, max_new_tokens: int, options: Mapping[str, Any]) -> Plan:
    """Check the options of the loop, and fill in the decoder's own tokens."""
    ends = np.ravel([] if decoder.end_token is None else decoder.end_token).tolist()
    # What follows a row's end should be a token that a tokenizer leaves out of a text.
    pad_token = next(x for x in (decoder.pad_token, *ends, 0) if x is not None)
    plan = make_plan(max_new_tokens, pad_token, {"stop_tokens": ends, **options})
    if decoder.max_length is not None:
        most = decoder.max_length - (decoder.start_token is None)
        if plan.max_new_tokens > most:
            raise ValueError(
                f"max_new_tokens must be at most {most}, given the model's "
                f"max_length={decoder.max_length}. Received max_new_tokens={max_new_tokens}."
            )
    return plan


def read_decoder_prompt(decoder: Decoder, given: Any) -> tuple[Rows | None, tuple[int, ...]]:
    """The start token and the prompt, and the tokens of its `OneOf` if it has one.

    A second start token holds the place of a `OneOf`, until the driver has chosen.
    """
    if given is None:
        return None, ()
    if (start := decoder.start_token) is None:
        raise ValueError(
            "decoder_prompt needs a Seq2SeqTransformer, or another model with a start_token. This "
            "one continues its prompt."
        )
    check_supported("decoder_prompt", given)
    kind = Tokens(decoder.vocabulary_size, pad_token=decoder.pad_token)
    rows = [x for x in given if isinstance(x, list | tuple)] if isinstance(given, Sequence) else []
    if not any(isinstance(token, OneOf) for row in rows for token in row):
        return after_start_token(kind.read("decoder_prompt", given, None), start), ()

    row = list(rows[0])
    row = row[1:] if row[:1] == [start] else row
    if len(given) > 1 or [i for i, token in enumerate(row) if isinstance(token, OneOf)] != [0]:
        raise ValueError(
            f"OneOf can only be the first token of a decoder_prompt of one row. Received {given!r}."
        )
    check_below("The tokens of OneOf", row[0].tokens, decoder.vocabulary_size)
    tokens, mask = kind.read("decoder_prompt", [[start, start, *row[1:]]], None)
    # Both are real even where the start token is also the pad token, as in T5.
    return Rows(tokens, mask | (np.arange(len(row) + 1) < 2)), row[0].tokens


def read_prompts(
    decoder: Decoder, given: Any, padding_mask: Any, decoder_prompt: Rows | None
) -> tuple[Rows, Rows | None]:
    """Both prompts, with a row of each for every row: NumPy arrays, unless either is symbolic."""
    kind = decoder.prompt
    if isinstance(given, Mapping):
        given, padding_mask = unpack(kind, given, padding_mask)
    prompt = kind.read(kind.name, given, padding_mask)
    parts = (x for x in (*prompt, *(decoder_prompt or ())) if x is not None)
    if not (is_known := all(isinstance(x, np.ndarray) for x in parts)):
        prompt = _as_tensors(prompt, kind.dtype)
        decoder_prompt = decoder_prompt and _as_tensors(decoder_prompt, "int32")
    if decoder_prompt is not None:
        count, wanted = decoder_prompt.values.shape[0], prompt.values.shape[0]
        if None not in (count, wanted) and count not in (1, wanted):
            raise ValueError(f"decoder_prompt must have 1 or {wanted} rows. Received {count}.")
        (tokens, mask), starts = decoder_prompt, text_of(decoder, prompt, None)
        decoder_prompt = Rows(tokens + 0 * starts.values, mask & starts.mask)  # One for each row.
    if is_known:
        return left_aligned(prompt), decoder_prompt and left_aligned(decoder_prompt)
    return prompt, decoder_prompt


def _as_tensors(rows: Rows, dtype: str) -> Rows:
    return Rows(ops.cast(rows.values, dtype), map_tensors(ops.convert_to_tensor, rows.mask))


def unpack(kind: Input, inputs: Mapping[str, Any], padding_mask: Any) -> tuple[Any, Any]:
    """The prompts and their mask, from the dict of a tokenizer or of a feature extractor."""
    named = kind.with_our_names(inputs)
    if kind.name not in named or not set(named) <= {kind.name, kind.mask_name}:
        raise ValueError(
            f"A dict of prompts must hold {kind.name}, and may hold its mask, under our names or "
            f"Hugging Face's, and what the docs of generate list. Received {list(inputs)}."
        )
    mask = named.get(kind.mask_name or "")
    if padding_mask is not None and mask is not None:
        raise ValueError("Pass padding_mask or a dict that holds one. Received both.")
    return named[kind.name], mask if padding_mask is None else padding_mask


def new_token_count(
    decoder: Decoder, text: Rows, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> int | Sequence[int]:
    """The most new tokens. A length that is only a default is cut to the model's positions."""
    if "max_new_tokens" in given:
        if "max_length" in given:
            raise ValueError("Pass max_new_tokens or max_length. Received both.")
        return given["max_new_tokens"]
    lengths = given if "max_length" in given else defaults
    if not {"max_new_tokens", "max_length"} & set(lengths):
        raise ValueError("Pass max_new_tokens, since model.generation_defaults gives no length.")
    longest = 1 if text.mask.shape[1] == 1 else None
    longest = int(lengths_of(text.mask).max()) if isinstance(text.mask, np.ndarray) else longest
    if (count := lengths.get("max_new_tokens")) is None:
        total = checks.count("max_length", lengths["max_length"])
        if longest is None:
            raise ValueError(
                f"max_length={total} counts the prompt, whose length a graph does not know. "
                "Pass max_new_tokens."
            )
        if (count := total - longest) < 1:
            raise ValueError(
                f"max_length={total} leaves no room after a prompt of {longest} tokens. "
                "Pass max_new_tokens."
            )
    if lengths is defaults and decoder.max_length is not None and longest is not None:
        # The start token does not count, as the last new token is never read.
        most = decoder._max_default_length or decoder.max_length + (decoder.start_token is not None)
        count = min(count, max(most - longest, 1))
    return count


def as_counts(counts: Any) -> np.ndarray:
    """`max_new_tokens`, as a scalar or `[B]`."""
    if isinstance(counts, Sequence | np.ndarray) and np.ndim(counts):
        return np.array([checks.count("max_new_tokens", x) for x in counts])
    return np.array(checks.count("max_new_tokens", counts))


def prompt_conditions(
    decoder: Decoder, prompt: Rows, decoder_prompt: Rows | None, new_count: int
) -> list[Condition]:
    found = decoder.prompt.conditions(decoder.prompt.name, prompt)
    if decoder.start_token is not None:
        own = decoder_prompt and decoder_prompt_conditions(decoder, decoder_prompt, new_count)
        return found + (own or [])
    if decoder.max_length is not None:
        found.append(fits_positions("tokens", prompt.mask, decoder.max_length, new_count))
    empty_count = lengths_of((lengths_of(prompt.mask) == 0)[None])[0]
    expected = "A prompt needs a real token, so the number of empty rows of tokens must be 0."
    return [*found, Condition(empty_count == 0, expected, empty_count)]


def decoder_prompt_conditions(decoder: Decoder, rows: Rows, new_count: int) -> list[Condition]:
    name, most = "decoder_prompt", decoder.max_length
    found = [in_vocabulary(name, rows, decoder.vocabulary_size)]
    if most is not None:
        found.append(fits_positions(name, rows.mask[:, 1:], most, new_count))
    return found
