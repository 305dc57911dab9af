"""A model's pad, start and end tokens as they are now, in the configs that are written."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_attention.convert.families.family import OWN_PADDING
from keras_attention.convert.files import Tensors
from keras_attention.convert.origin import Origin
from keras_attention.models.seq2seq import Seq2SeqTransformer


def updated(origin: Origin, model: keras.Model, task: str | None) -> Origin:
    """`origin` with the tokens of `model`."""
    backbone = getattr(model, "backbone", model)
    config = origin.read_config(task, dropout=0.0).changed(**{OWN_PADDING: None})
    _, stated, _ = origin.family.recipe(config, Tensors())
    if "pad_token" not in stated:  # It reads images.
        return origin
    changes: dict[str, Any] = {}
    if hasattr(backbone, "start_token"):
        changes["decoder_start_token_id"] = int(backbone.start_token)
    # Where nothing has changed, the two files may go on naming different end tokens.
    if hasattr(backbone, "end_token") and _plain(backbone.end_token) != _plain(stated["end_token"]):
        changes["eos_token_id"] = _plain(backbone.end_token)

    pad = _plain(backbone.pad_token)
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

    generation = origin.generation_config and origin.generation_config | changes
    written = dataclasses.replace(
        origin, config=origin.config | changes, generation_config=generation
    )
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
    if ignored is None and pad is not None and pad in keras.tree.flatten(ends):
        raise ValueError(
            f"pad_token={pad} also ends a text, where transformers would skip it and this model "
            f"reads it. Set ignore_token={pad}, or another pad_token."
        )
    return {"pad_token_id": pad if ignored is None else ignored}


def _plain(tokens: Any) -> int | list[int] | None:
    """As JSON has them."""
    listed = [] if tokens is None else np.ravel(tokens).tolist()
    return listed[0] if len(listed) == 1 else listed or None
