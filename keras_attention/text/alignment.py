"""Which letter of a step's input each letter of its output stands for, as Hugging Face has it.

Each function gives `[n, None]`: for the letters of n new texts, indices into all the old letters.
"""

from collections.abc import Callable

import tensorflow as tf

from keras_attention.text import strings
from keras_attention.text.strings import letter_counts, letters_of, rows_of_values

Edit = Callable[[tf.Tensor], tf.Tensor]
# What a normal form may compose with the letter before it: marks, and Hangul's and kana's parts.
_JOINS = r"[\pM\x{1160}-\x{11ff}\x{3131}-\x{318e}\x{ff9e}-\x{ffdc}]"


def of_segments(
    old: tf.Tensor, new: tf.Tensor, splits: tf.Tensor, keeps_first: bool = False
) -> tf.RaggedTensor:
    """For segments of `old` letters that become `new` ones. `splits` are the texts' among them.

    Letters are matched from a segment's end, and those that are left over stand for its first.
    """
    ends = tf.cumsum(new)
    segments = rows_of_values(ends)
    from_end = tf.gather(ends, segments) - tf.range(tf.size(segments, tf.int64))
    old_count = tf.gather(old, segments)
    if keeps_first:
        from_end = tf.where(tf.equal(from_end, tf.gather(new, segments)), old_count, from_end)
    sources = tf.gather(tf.cumsum(old), segments) - tf.minimum(from_end, old_count)
    return strings.ragged(sources, tf.gather(tf.pad(ends, [[1, 0]]), splits))


def of_whole_texts(old: tf.Tensor, new: tf.Tensor) -> tf.RaggedTensor:
    """For texts of `old` and `new` letters that differ in length only at their start."""
    return of_segments(old, new, tf.range(tf.size(old) + 1))


def of_counts(letters: tf.RaggedTensor, new: tf.Tensor) -> tf.RaggedTensor:
    """Each of `letters` becomes so many."""
    return of_segments(tf.ones_like(new), new, letters.row_splits)


def by_letter(edit: Edit, texts: tf.Tensor) -> tf.RaggedTensor:
    """For an edit that treats each letter alone."""
    letters = letters_of(texts)
    return of_counts(letters, strings.for_each_letter(lambda x: letter_counts(edit(x)), letters))


def by_cluster(edit: Edit, texts: tf.Tensor) -> tf.RaggedTensor:
    """For a normal form, which treats a letter together with its marks."""
    letters = letters_of(texts)
    joins = strings.for_each_letter(lambda x: strings.matches(x, _JOINS), letters)
    is_first = tf.equal(tf.ragged.range(letters.row_lengths()).values, 0)
    clusters = strings.cut_at(letters, tf.where(is_first | ~joins)[:, 0])
    # First each letter takes its own form, and then those of a cluster compose.
    apart = by_letter(edit, texts).values
    ends = tf.cumsum(tf.pad(letter_counts(clusters.values), [[1, 0]]))
    ends = tf.searchsorted(apart, ends, out_type=tf.int64)
    old, new = ends[1:] - ends[:-1], letter_counts(edit(clusters.values))
    found = of_segments(old, new, clusters.row_splits, keeps_first=True)
    return found.with_values(tf.gather(apart, found.values))


def by_match(pattern: str, count: int, texts: tf.Tensor) -> tf.RaggedTensor:
    """For putting `count` letters in the place of each match."""
    marked = tf.strings.regex_replace(texts, pattern, strings.CUT + b"\\0" + strings.CUT)
    parts = tf.strings.split(marked, strings.CUT)
    old = letter_counts(parts.values)
    is_match = tf.equal(tf.ragged.range(parts.row_lengths()).values % 2, 1)
    return of_segments(old, tf.where(is_match, tf.cast(count, tf.int64), old), parts.row_splits)


def fitted(sources: tf.RaggedTensor, counts: tf.Tensor) -> tf.Tensor:
    """Just `counts` for each text, so that no text can shift the next one's letters."""
    rows = rows_of_values(tf.cumsum(counts))
    last = tf.gather(sources.row_limits(), rows) - 1
    places = tf.ragged.range(sources.row_starts(), sources.row_starts() + counts).values
    return tf.gather(tf.pad(sources.values, [[1, 0]]), tf.minimum(places, last) + 1)
