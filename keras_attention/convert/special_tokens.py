"""A model's pad, start and end tokens as they are now, in the configs that are written."""

import dataclasses
from typing import Any

import keras

from keras_attention.convert.config import OWN_PADDING, one_or_list, token_list
from keras_attention.convert.names import Names
from keras_attention.convert.origin import Origin
from keras_attention.models.seq2seq import Seq2SeqTransformer


def with_tokens_of(origin: Origin, model: keras.Model, names: Names) -> Origin:
    """`origin` with the tokens of `model`."""
    backbone, task, stated = getattr(model, "backbone", model), names.task, names.arguments
    if "pad_token" not in stated:  # It reads images.
        return origin
    changes: dict[str, Any] = {}
    if hasattr(backbone, "start_token"):
        changes["decoder_start_token_id"] = int(backbone.start_token)
    # Where nothing has changed, the two files may go on naming different end tokens.
    ends = token_list(getattr(backbone, "end_token", None))
    if hasattr(backbone, "end_token") and ends != token_list(stated["end_token"]):
        changes["eos_token_id"] = one_or_list(ends)

    pad = backbone.pad_token
    if origin.family.counts_from_pad_token:
        if pad not in (None, stated["pad_token"]):
            raise ValueError(
                f"pad_token={pad} cannot be written: transformers counts this model's positions "
                f"from its pad_token_id, which must stay {stated['pad_token']}."
            )
    elif pad is not None or stated["pad_token"] is not None:
        changes["pad_token_id"] = pad
    if task == "classification":
        changes |= _for_pooling(model, (origin.config | changes).get("eos_token_id"))

    config = origin.config | changes
    generation = origin.generation_config and origin.generation_config | changes
    written = dataclasses.replace(origin, config=config, generation_config=generation)
    pad_token_id = written.read_config(task).get("pad_token_id")
    written.config[OWN_PADDING] = {"pad_token_id": pad_token_id, "pad_token": pad}
    return written


def _for_pooling(model: keras.Model, ends: Any) -> dict[str, int | None]:
    """In transformers, a causal classifier skips `pad_token_id` whatever the mask says."""
    ignored, pad = model.ignore_token, model.pad_token
    if model.pooling != "last" or isinstance(model.backbone, Seq2SeqTransformer):
        if ignored is not None:
            raise ValueError(
                f"ignore_token={ignored} cannot be written: in transformers, only a causal "
                "classifier skips a token."
            )
        return {}
    if ignored is None and pad is not None and pad in token_list(ends):
        raise ValueError(
            f"pad_token={pad} also ends a text, where transformers would skip it and this model "
            f"reads it. Set ignore_token={pad}, or another pad_token."
        )
    return {"pad_token_id": pad if ignored is None else ignored}
