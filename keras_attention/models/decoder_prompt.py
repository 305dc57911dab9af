"""What the decoder of a model with an encoder reads before its first new token."""

from typing import Any

import numpy as np

from keras_attention.decoding.one_of import OneOf
from keras_attention.decoding.rules import check_below
from keras_attention.decoding.unsupported import check_supported
from keras_attention.models.generation_defaults import checked_defaults
from keras_attention.models.prompts import read_prompts
from keras_attention.models.stepping import Rows


def read_decoder_prompt(model: Any, given: Any) -> tuple[Rows | None, tuple[int, ...]]:
    """The prompt that is given, or else the model's, and the tokens of its `OneOf` if it has one.

    The start token holds the place of a `OneOf`, until the driver has chosen.
    """
    if given is None:
        given = checked_defaults(model.generation_defaults).get("decoder_prompt")
    if given is None:
        return None, ()
    if model.continues_prompt:
        raise ValueError(
            f"decoder_prompt needs a Seq2SeqTransformer. A {type(model).__name__} continues tokens."
        )
    check_supported("decoder_prompt", given)
    rows = (
        [x for x in given if isinstance(x, list | tuple)] if isinstance(given, list | tuple) else []
    )
    if not any(isinstance(token, OneOf) for row in rows for token in row):
        return read_prompts(given, None, model.pad_token, "decoder_prompt"), ()

    row = list(rows[0])
    row = row[1:] if row[:1] == [model.start_token] else row
    if len(given) > 1 or [i for i, token in enumerate(row) if isinstance(token, OneOf)] != [0]:
        raise ValueError(
            f"OneOf can only be the first token of a decoder_prompt of one row. Received {given!r}."
        )
    first, *rest = row
    check_below("The tokens of OneOf", first.tokens, model.input_vocabulary_sizes["decoder_tokens"])
    row = [model.start_token, model.start_token, *rest]
    tokens, real = read_prompts([row], None, model.pad_token, "decoder_prompt")
    # They are real even where the start token is also the pad token, as in T5.
    return Rows(tokens, real | (np.arange(len(row)) < 2)), first.tokens
