"""Tokenizing only as much of each text as is kept, a few rows at a time.

A window at the kept end of a text is tokenized, and widened until it holds enough tokens that the
rest of the text cannot change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_attention.text.strings import checked, spans

_BYTES_A_TOKEN = 6  # for the first window; most text has fewer
_GROWTH = 4
_GROUP_BYTES = 2**19  # of the first windows of the rows that are tokenized together
_WHOLE_BYTES, _WINDOW_BYTES, _PAIR_BYTES = 2**23, 2**21, 2**18
_TOO_LONG = (
    "Of a text of over 8 MB, the tokenizer reads at most 2 MB, but the tokens that are kept need "
    "more. Split the text. If it is cut, and not read in windows, a small max_length will do."
)
_TOO_LONG_PAIR = (
    "The shorter text of a pair must have at most 256 KB, since it is read whole to tell which "
    "text keeps an odd token. Shorten it, or make max_length one less."
)


class Truncation(NamedTuple):
    """`tokenize` takes texts and which of them are windows, and gives their final tokens."""

    tokenize: Callable[[tf.Tensor, tf.Tensor], tf.RaggedTensor]
    width: int  # The numbers that it gives for each token.
    budget: int | None  # The most tokens of a row's texts together.
    from_left: bool
    margin: int | None  # The letters at a window's edge that give no token. None reads all.
    limits_bytes: bool  # False for an export, which has limits of its own.

    def __call__(self, columns: list[tf.Tensor], most: int | None) -> list[tf.RaggedTensor]:
        """The kept tokens of each column. Once there are over `most`, later rows stay empty."""
        sizes = tf.cast(tf.stack([*map(tf.strings.length, columns)], axis=1), tf.int64)
        if self.limits_bytes and len(columns) == 2 and (self.budget or 0) % 2:
            sizes = checked(sizes, tf.reduce_min(sizes, axis=1) <= _PAIR_BYTES, _TOO_LONG_PAIR)
        # A window may have to widen to its whole text.
        costs = tf.reduce_sum(tf.maximum(self._first_windows(sizes), sizes // 16) + 8, axis=1)
        totals, row_count = tf.pad(tf.cumsum(costs), [[1, 0]]), tf.size(costs)

        def has_more(start: tf.Tensor, count: tf.Tensor, *_: Any) -> tf.Tensor:
            return (start < row_count) & (most is None or count <= most)

        def next_group(start: tf.Tensor, count: tf.Tensor, values: Any, lengths: Any) -> Any:
            end = tf.searchsorted(totals, totals[start][None] + _GROUP_BYTES, "right")[0] - 1
            end = tf.maximum(end, start + 1)
            texts = tf.reshape(tf.stack([x[start:end] for x in columns], axis=1), [-1])
            tokens, kept = self._kept(texts, len(columns))
            values = values.write(values.size(), tokens)
            lengths = lengths.write(lengths.size(), kept)
            return end, count + tf.reduce_sum(kept), values, lengths

        begun = (0, tf.zeros((), tf.int64), _new_list(tf.int32, self.width), _new_list(tf.int64))
        *_, values, lengths = tf.while_loop(has_more, next_group, begun, parallel_iterations=1)
        lengths = lengths.concat()
        lengths = tf.pad(lengths, [[0, tf.size(sizes) - tf.size(lengths)]])
        values, starts, step = values.concat(), tf.cumsum(lengths, exclusive=True), len(columns)
        return [spans(values, starts[i::step], lengths[i::step]) for i in range(step)]

    def _first_windows(self, sizes: tf.Tensor) -> tf.Tensor:
        if self.budget is None or self.margin is None:
            return sizes
        return tf.minimum(sizes, min(_BYTES_A_TOKEN * (self.budget + self.margin), 2**31))

    def _kept(self, texts: tf.Tensor, column_count: int) -> tuple[tf.Tensor, tf.Tensor]:
        """The kept tokens of all texts, and how many each has. A pair's texts are neighbours."""
        sizes = tf.cast(tf.strings.length(texts), tf.int64)

        def read(is_open: Any, windows: Any, values: Any, starts: Any, counts: Any) -> Any:
            taken = tf.where(is_open, windows, tf.zeros_like(windows))
            if self.limits_bytes:
                fits = (sizes <= _WHOLE_BYTES) | (taken <= _WINDOW_BYTES)
                taken = checked(taken, fits, _TOO_LONG)
            begins = sizes - taken if self.from_left else tf.zeros_like(sizes)
            found = self.tokenize(tf.strings.substr(texts, begins, taken), windows < sizes)
            starts = tf.where(is_open, tf.shape(values, tf.int64)[0] + found.row_starts(), starts)
            counts = tf.where(is_open, found.row_lengths(), counts)
            is_open = (windows < sizes) & self._needs_more(counts, column_count)
            windows = tf.where(is_open, _widened(windows, sizes), windows)
            return is_open, windows, tf.concat([values, found.values], 0), starts, counts

        zeros, free = tf.zeros_like(sizes), tf.TensorShape([None])
        *_, values, starts, counts = tf.while_loop(
            lambda is_open, *_: tf.reduce_any(is_open),
            read,
            (
                sizes >= 0,
                self._first_windows(sizes),
                tf.zeros([0, self.width], tf.int32),
                zeros,
                zeros,
            ),
            shape_invariants=(free, free, tf.TensorShape([None, self.width]), free, free),
            parallel_iterations=1,
        )
        kept = self._kept_counts(counts, column_count)
        starts = starts + counts - kept if self.from_left else starts
        return spans(values, starts, kept).values, kept

    def _needs_more(self, counts: tf.Tensor, column_count: int) -> tf.Tensor:
        budget = self.budget or 0
        if column_count == 1 or budget % 2 == 0:
            return counts < budget
        # The odd token goes to the longer text, so the shorter one must be read to its end.
        others = tf.reshape(tf.reverse(tf.reshape(counts, [-1, 2]), [1]), [-1])
        return (counts < budget) | (counts <= others)

    def _kept_counts(self, counts: tf.Tensor, column_count: int) -> tf.Tensor:
        """The longer text loses tokens first. Of equal ones, the second keeps an odd token."""
        if self.budget is None or column_count == 1:
            return counts if self.budget is None else tf.minimum(counts, self.budget)
        first, second = counts[::2], counts[1::2]
        shorter = tf.minimum(tf.minimum(first, second), self.budget // 2)
        longer = tf.minimum(tf.maximum(first, second), self.budget - shorter)
        ordered = tf.stack([shorter, longer], axis=1)
        return tf.reshape(tf.where((first > second)[:, None], ordered[:, ::-1], ordered), [-1])


def _widened(windows: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """At least twice as wide. Each is a fixed share of its text, and so is the sum of them all."""
    whole, least = tf.cast(sizes, tf.float64), tf.cast(2 * windows, tf.float64)
    growth = tf.constant(_GROWTH, tf.float64)
    steps = tf.floor(tf.math.log(tf.maximum(whole / tf.maximum(least, 1), 1)) / tf.math.log(growth))
    return tf.cast(whole / growth**steps, tf.int64)


def _new_list(dtype: tf.DType, *sizes: int) -> tf.TensorArray:
    """With one empty entry, so that it can be joined even if there are no rows."""
    entries = tf.TensorArray(
        dtype, 0, dynamic_size=True, infer_shape=False, element_shape=[None, *sizes]
    )
    return entries.write(0, tf.zeros([0, *sizes], dtype))
