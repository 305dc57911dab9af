"""What users pass to a tokenizer, as checked TensorFlow tensors, and its results as theirs."""

from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from keras_attention import backend
from keras_attention.support import checks
from keras_attention.text.strings import checked


def text_columns(texts: Any, pairs: Any) -> list[tf.Tensor]:
    columns = [_strings("texts", texts), *([] if pairs is None else [_strings("pairs", pairs)])]
    checks.shape("pairs", columns[-1], "B", tuple(columns[0].shape))
    is_paired = tf.equal(tf.size(columns[0]), tf.size(columns[-1]))
    return [checked(x, is_paired, "Each text needs one pair.") for x in columns]


def _strings(name: str, texts: Any) -> tf.Tensor:
    if not tf.is_tensor(texts):
        texts = np.asarray(texts, object)  # NumPy's own strings would lose a final NUL.
        if others := [x for x in texts.flat if not isinstance(x, str | bytes)]:
            raise ValueError(f"{name} must hold strings. Received {others[0]!r}.")
        encoded = [
            x.encode(errors="surrogatepass") if isinstance(x, str) else x for x in texts.flat
        ]
        texts = tf.constant(encoded, tf.string, texts.shape)
    if texts.dtype != tf.string or texts.shape.rank != 1:
        raise ValueError(
            f"{name} must be a batch of strings, [B]: put one text in a list, and batch a dataset "
            f"before mapping it. Received {texts.dtype.name} of shape {texts.shape}."
        )
    return texts


def token_rows(tokens: Any, lengths: Any) -> tuple[tf.Tensor, tf.Tensor | None]:
    if isinstance(tokens, list | tuple):  # The rows may differ in length.
        tokens = tf.ragged.constant([np.asarray(row).tolist() for row in tokens], tf.int32)
    if isinstance(tokens, tf.RaggedTensor):
        tokens = tokens.to_tensor(-1)
    tokens = _integers("tokens", tokens)
    checks.shape("tokens", tokens, "B, L", (None, None))
    if lengths is not None:
        lengths = _integers("lengths", lengths)
        checks.shape("lengths", lengths, "B", (tokens.shape[0],))
    return tokens, lengths


def _integers(name: str, x: Any) -> tf.Tensor:
    x = tf.convert_to_tensor(x if tf.is_tensor(x) else ops.convert_to_numpy(x))
    if not x.dtype.is_integer:
        raise ValueError(f"{name} must hold integers. Received {x.dtype.name}.")
    return tf.saturate_cast(x, tf.int32)


def for_the_backend(results: Any) -> Any:
    """JAX and torch take NumPy's arrays, but not TensorFlow's."""
    if backend.TAKES_TF_TENSORS or not tf.executing_eagerly():
        return results
    return tf.nest.map_structure(lambda x: x.numpy(), results)
