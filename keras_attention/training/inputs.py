"""A model's inputs in training: batching them, and finding those that gave an output."""

import weakref
from collections.abc import Mapping
from typing import Any

import keras

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support import checks

_BEHIND = "_keras_attention_inputs"
_behind_by_id: dict[int, Any] = {}  # For JAX, whose arrays take no attributes.


def for_batching(x: Any) -> Any:
    """The inputs of `fit`, `evaluate` or `predict`, in a form that Keras cuts up without loss."""
    if not isinstance(x, Mapping):
        return x
    x = {k: checks.as_array(k, y) if isinstance(y, list) else for_batching(y) for k, y in x.items()}
    for name, ids in x.items():
        if getattr(getattr(ids, "dtype", None), "kind", "") in ("S", "U", "O"):
            raise ValueError(
                f"{name} must hold numbers: tokenize texts first. Received {ids.dtype}."
            )
        if name.endswith("document_ids"):
            checks.survives_conversion(name, ids)
    return x


def refuse_ragged(data: Any) -> None:
    """For arrays or a dataset that XLA is to read."""
    for part in keras.tree.flatten(data):
        specs = keras.tree.flatten(getattr(part, "element_spec", part))
        if any(hasattr(x, "ragged_rank") for x in specs):
            raise ValueError(
                "XLA cannot compile a tf.RaggedTensor. Pad the rows first, with to_tensor() and a "
                "pad_token or a padding mask, or compile with jit_compile=False."
            )


def put_behind(output: Tensor, x: Any) -> None:
    """Keep the inputs `x` for as long as `output` lives, as Keras keeps its mask."""
    if backend.TENSORS_TAKE_ATTRIBUTES:
        setattr(output, _BEHIND, x)
    else:
        _behind_by_id[id(output)] = x
        weakref.finalize(output, _behind_by_id.pop, id(output), None)


def behind(output: Tensor) -> Any:
    """The inputs from which a compiled model made this very tensor, or else None."""
    return getattr(output, _BEHIND, _behind_by_id.get(id(output)))
