"""The dicts that a model takes besides its own: a Hugging Face tokenizer's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_attention import backend
from keras_attention.support import checks


def with_our_names(inputs: Mapping[str, Any], prefix: str, has_types: bool) -> dict[str, Any]:
    """`prefix` is that of the tokens which the model reads first."""
    ours = {
        "input_ids": f"{prefix}tokens",
        "attention_mask": f"{prefix}padding_mask",
        "token_type_ids": "token_types",
        "decoder_input_ids": "decoder_tokens",
        "decoder_attention_mask": "decoder_padding_mask",
    }
    if "input_ids" not in inputs:  # An `attention_mask` beside our names may be meant for pairs.
        return dict(inputs)
    if twice := [theirs for theirs, name in ours.items() if theirs in inputs and name in inputs]:
        raise ValueError(f"{twice[0]} and {ours[twice[0]]} mean the same. Received both: pass one.")
    # Some tokenizers give types although their model has none, and transformers drops them too.
    kept = (name for name in inputs if has_types or name != "token_type_ids")
    return {ours.get(name, name): inputs[name] for name in kept}


def for_batching(x: Any) -> Any:
    """The inputs of `fit`, `evaluate` or `predict`, in a form that Keras cuts up without loss."""
    if not isinstance(x, Mapping):
        return x
    x = {
        name: _as_array(name, rows) if isinstance(rows, list) else rows for name, rows in x.items()
    }
    for name, ids in x.items():
        # Beyond TensorFlow, Keras cuts arrays to 32 bits as it makes batches.
        is_wide = name.endswith("document_ids") and str(getattr(ids, "dtype", "")).endswith("int64")
        if is_wide and backend.NAME != "tensorflow":
            checks.fits_in_32_bits(name, ids)
    return x


def _as_array(name: str, rows: list[Any]) -> np.ndarray:
    try:
        return np.asarray(rows)
    except ValueError as error:
        raise ValueError(f"The rows of {name} must be of one length: pad them.") from error
