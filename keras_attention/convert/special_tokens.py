"""A model's pad, start and end tokens as they are now, in the configs that are written."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_attention.convert.families.family import OWN_PADDING
from keras_attention.convert.files import Tensors
from keras_attention.convert.origin import Origin


def updated(origin: Origin, backbone: keras.Model, task: str | None) -> Origin:
    """`origin` with the tokens of `backbone`."""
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
    elif pad is not None or (stated["pad_token"] is not None and task != "classification"):
        changes["pad_token_id"] = pad  # Without one, a causal classifier takes no batches.

    generation = origin.generation_config and origin.generation_config | changes
    written = dataclasses.replace(
        origin, config=origin.config | changes, generation_config=generation
    )
    pad_token_id = written.read_config(task).get("pad_token_id")
    written.config[OWN_PADDING] = {"pad_token_id": pad_token_id, "pad_token": pad}
    return written


def _plain(tokens: Any) -> int | list[int] | None:
    """As JSON has them."""
    listed = [] if tokens is None else np.ravel(tokens).tolist()
    return listed[0] if len(listed) == 1 else listed or None
