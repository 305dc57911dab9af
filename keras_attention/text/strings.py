"""Small string operations that the steps of a tokenizer share. Patterns are RE2's."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_attention.support.extras import import_extra

tensorflow_text = import_extra("tensorflow_text", "text")

WHITESPACE = r"\t-\r\x{85}\pZ"  # Unicode's, for use between brackets
CUT = b"\xff"  # It marks where to split. No valid text holds this byte, and no pattern matches it.


def checked(x: tf.Tensor, condition: tf.Tensor, message: str) -> tf.Tensor:
    """`x`, if all of `condition` holds. These are TensorFlow's tensors on any backend."""
    if tf.executing_eagerly() and not tf.reduce_all(condition):
        raise ValueError(message)
    with tf.control_dependencies([tf.Assert(tf.reduce_all(condition), [message])]):
        return tf.identity(x)


def literal(text: str) -> str:
    """A pattern that matches `text` itself."""
    return "".join(rf"\x{{{ord(letter):x}}}" for letter in text)


def matches(texts: tf.Tensor, pattern: str) -> tf.Tensor:
    return tf.strings.regex_full_match(texts, f"(?s){pattern}")


def replace(texts: tf.Tensor, pattern: str, text: str) -> tf.Tensor:
    return tf.strings.regex_replace(texts, pattern, text.replace("\\", "\\\\"))


def split(texts: tf.Tensor, pattern: str) -> tf.RaggedTensor:
    """The pieces between the matches of `pattern`, without the empty ones."""
    return _at_cuts(tf.strings.regex_replace(texts, pattern, CUT))


def isolate(texts: tf.Tensor, pattern: str) -> tf.RaggedTensor:
    """The same, and the matches too."""
    return _at_cuts(tf.strings.regex_replace(texts, pattern, CUT + b"\\0" + CUT))


def _at_cuts(texts: tf.Tensor) -> tf.RaggedTensor:
    places, pieces, _ = tf.raw_ops.StringSplit(input=texts, delimiter=CUT, skip_empty=True)
    rows = tf.range(tf.size(texts, tf.int64) + 1)
    return ragged(pieces, tf.searchsorted(places[:, 0], rows, out_type=tf.int64))


def ragged(values: tf.Tensor, splits: tf.Tensor) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def spans(values: tf.Tensor, starts: tf.Tensor, lengths: tf.Tensor) -> tf.RaggedTensor:
    """A row for each run of `values`."""
    places = tf.ragged.range(starts, starts + lengths)
    return places.with_values(tf.gather(values, places.values))


def rows_of_values(ends: tf.Tensor) -> tf.Tensor:
    """The row of each value, from where each row ends. `value_rowids` takes far more operations."""
    size = tf.maximum(tf.reduce_max(ends, keepdims=True), 0) + 1
    return tf.cumsum(tf.scatter_nd(tf.expand_dims(ends, 1), tf.ones_like(ends), size))[:-1]


def joined(pieces: tf.RaggedTensor) -> tf.Tensor:
    """The strings of each row as one."""
    rows = rows_of_values(pieces.row_limits())
    texts = tf.strings.unsorted_segment_join(pieces.values, rows, pieces.nrows())
    return tf.ensure_shape(texts, [None])


def valid_utf8(texts: tf.Tensor) -> tf.Tensor:
    """With U+FFFD for each sequence of bytes that is no UTF-8."""
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8", errors="replace")


def letters_of(texts: tf.Tensor) -> tf.RaggedTensor:
    """The int32 code points `[n, None]` of texts `[n]`."""
    return tf.strings.unicode_decode(texts, "UTF-8")


def letter_counts(texts: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(texts, "UTF8_CHAR"), tf.int64)


def for_each_letter(
    function: Callable[[tf.Tensor], tf.Tensor], letters: tf.RaggedTensor
) -> tf.Tensor:
    """What `function` gives for each letter as a text. It is run on the distinct ones alone."""
    distinct, kinds = tf.unique(letters.values)
    return tf.gather(function(texts_of(distinct, tf.range(tf.size(distinct, tf.int64) + 1))), kinds)


def texts_of(letters: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """The text of the code points between each two neighbours among `splits`."""
    return tf.raw_ops.UnicodeEncode(
        input_values=letters, input_splits=splits, output_encoding="UTF-8"
    )


def cut_at(letters: tf.RaggedTensor, starts: tf.Tensor) -> tf.RaggedTensor:
    """Each row as strings. `starts` are rising places in all the letters, each row's among them."""
    parts = texts_of(letters.values, tf.concat([starts, letters.row_splits[-1:]], 0))
    splits = tf.searchsorted(starts, letters.row_splits, out_type=tf.int64)
    return ragged(parts, splits)


def moved(x: tf.Tensor, places: int) -> tf.Tensor:
    """Each value that many places on, with zeros or False where there is none."""
    if places > 0:
        return tf.pad(x, [[places, 0]])[:-places]
    return tf.pad(x, [[0, -places]])[-places:]


def begins_a_run(numbers: tf.Tensor) -> tf.Tensor:
    """Which of `numbers`, all 0 or more, are the first or differ from the one before."""
    return tf.not_equal(numbers + 1, moved(numbers + 1, 1))


def pair_key(first: Any, second: Any) -> Any:
    """One number for two code points, which are integers, or arrays or tensors of int64."""
    return (first + 1) * 2**21 + second


def new_sentencepiece_model() -> Any:
    """One without pieces, which will only cut words up, and change none of their letters."""
    model = import_extra("sentencepiece.sentencepiece_model_pb2", "text").ModelProto()
    for option in ("add_dummy_prefix", "remove_extra_whitespaces", "escape_whitespaces"):
        setattr(model.normalizer_spec, option, False)
    return model


class Lookup:
    """A table from strings or int64 to numbers of 0 or more. Any other key gives -1."""

    def __init__(self, entries: Mapping[Any, int], key_dtype: tf.DType) -> None:
        keys, values = list(entries), list(entries.values())
        pairs = tf.lookup.KeyValueTensorInitializer(keys, values, key_dtype, "int32")
        self._table = tf.lookup.StaticHashTable(pairs, default_value=-1)

    def __call__(self, keys: tf.Tensor) -> tf.Tensor:
        return self._table.lookup(tf.cast(keys, self._table.key_dtype))
