"""What users pass to a tokenizer, as checked TensorFlow tensors, and its results as theirs."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from keras_attention import backend
from keras_attention.support import checks
from keras_attention.text.strings import checked


def text_columns(texts: Any, pairs: Any = None) -> list[tf.Tensor]:
    columns = [_strings("texts", texts), *([] if pairs is None else [_strings("pairs", pairs)])]
    checks.shape("pairs", columns[-1], "B", tuple(columns[0].shape))
    is_paired = tf.equal(tf.size(columns[0]), tf.size(columns[-1]))
    return [checked(x, is_paired, "Each text needs one pair.") for x in columns]


def _strings(name: str, texts: Any, rank: int = 1) -> tf.Tensor:
    if not tf.is_tensor(texts):
        texts = np.asarray(texts, object)  # NumPy's own strings would lose a final NUL.
        for place, x in np.ndenumerate(texts):
            if not isinstance(x, str | bytes):
                raise ValueError(f"{name} must hold strings. Received {x!r} at {[*place]}.")
        encoded = [
            x.encode(errors="surrogatepass") if isinstance(x, str) else x for x in texts.flat
        ]
        texts = tf.constant(encoded, tf.string, texts.shape)
    if texts.dtype != tf.string or texts.shape.rank != rank:
        raise ValueError(
            f"{name} must be a batch of strings, [{'B, M' if rank == 2 else 'B'}]: put one text "
            f"in a list, and batch a dataset before mapping it. Received {texts.dtype.name} of "
            f"shape {texts.shape}."
        )
    return texts


def messages(conversations: Any) -> list[tf.Tensor]:
    """The roles and the contents `[B,M]`, with "" after a conversation's end."""
    if isinstance(conversations, Mapping) and set(conversations) == {"roles", "contents"}:
        roles, contents = (_strings(x, conversations[x], rank=2) for x in ("roles", "contents"))
        is_alike = tf.equal(tf.shape(roles), tf.shape(contents))
        return [checked(x, is_alike, "Each role needs one content.") for x in (roles, contents)]
    rows = _rows("conversations", conversations)
    found = np.full((2, len(rows), max(map(len, rows), default=0)), "", object)
    for number, row in enumerate(rows):
        for column, x in enumerate(row):
            if not (isinstance(x, Mapping) and set(x) == {"role", "content"} and x["role"]):
                raise ValueError(
                    'conversations must be a list of lists of {"role": …, "content": …}, without '
                    f"other keys. Received the message {x!r}."
                )
            for side, key in enumerate(("role", "content")):
                found[side, number, column] = x[key]
    return [_strings(name, x, rank=2) for name, x in zip(("role", "content"), found, strict=True)]


def word_rows(words: Any, labels: Any) -> tuple[tf.RaggedTensor, tf.Tensor | None]:
    """The words `[B, None]`, and all their labels in one row."""
    words = _ragged("words", words, lambda x: _strings("words", x))
    if labels is None:
        return words, None
    labels = _ragged(
        "labels",
        labels,
        lambda x: _integers("labels", x if tf.is_tensor(x) else np.array(x or np.zeros(0, int))),
    )
    counts = [x.row_lengths() for x in (words, labels)]
    message = "labels must have one label for each word."
    own = checked(counts[1], tf.equal(*map(tf.size, counts)), message)
    if tf.executing_eagerly() and len(rows := np.flatnonzero(counts[0] != own)):
        message += f" Row {rows[0]} has {own[rows[0]]} for {counts[0][rows[0]]}."
    return words, checked(labels.values, tf.equal(counts[0], own), message)


def _ragged(name: str, rows: Any, convert: Callable[[Any], tf.Tensor]) -> tf.RaggedTensor:
    if isinstance(rows, tf.Tensor) and rows.shape.rank == 2:
        rows = tf.RaggedTensor.from_tensor(rows)
    if isinstance(rows, tf.RaggedTensor):
        return rows.with_values(convert(rows.values)).with_row_splits_dtype(tf.int64)
    rows = _rows(name, rows)
    lengths = tf.constant([*map(len, rows)], tf.int64)
    return tf.RaggedTensor.from_row_lengths(convert([x for row in rows for x in row]), lengths)


def _rows(name: str, rows: Any) -> list[Any]:
    for x in (rows, *(rows if isinstance(rows, Iterable) else ())):
        if isinstance(x, str | bytes | Mapping) or not isinstance(x, Collection):
            raise ValueError(
                f"{name} must be a list of lists: put a single one in a list. Received {x!r}."
            )
    return [*rows]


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
