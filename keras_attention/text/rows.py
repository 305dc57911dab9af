"""Putting the tokens of texts into rows: with the special tokens, and in windows if need be."""

from typing import NamedTuple

import tensorflow as tf

from keras_attention.text import strings
from keras_attention.text.recipes import Template
from keras_attention.text.strings import checked, rows_of_values


class Encoded(NamedTuple):
    """Rows without padding. The last text of a row is its only one, or the second of its pair.

    The attributes after `text_index` have an entry for each of `tokens.values`.
    """

    tokens: tf.RaggedTensor  # [R, None]
    text_index: tf.Tensor  # [R]
    types: tf.Tensor
    offsets: tf.Tensor  # [·, 2], in letters; [·, 0] unless they were asked for
    places: tf.Tensor  # among the tokens of all last texts; -1 for any other token
    is_own: tf.Tensor  # True once for each of those, in the window in which it is most central

    def dense(self, values: tf.Tensor, like: tf.Tensor, padding: object = 0) -> tf.Tensor:
        """`[R, L, ...]`, from an entry for each token. `like` is `[R, L]`."""
        shape = tf.concat([tf.shape(like, tf.int64), tf.shape(values, tf.int64)[1:]], 0)
        found = self.tokens.with_values(values).to_tensor(padding, shape=shape)
        return tf.ensure_shape(found, [None, None, *values.shape[1:]])

    def flat(self, dense: tf.Tensor) -> tf.Tensor:
        """The inverse."""
        return tf.boolean_mask(
            dense, tf.sequence_mask(self.tokens.row_lengths(), tf.shape(dense)[1])
        )

    @property
    def text_numbers(self) -> tf.Tensor:
        return tf.cast(self.text_index, tf.int32)

    @property
    def owners(self) -> tf.Tensor:
        """For each token, the index of its text."""
        return tf.gather(self.text_index, rows_of_values(self.tokens.row_limits()))


class Windows(NamedTuple):
    """Runs of the last texts' tokens, of which each becomes a row. All are `[R]`."""

    text_index: tf.Tensor
    starts: tf.Tensor  # within the text, as are the next three
    ends: tf.Tensor
    own_starts: tf.Tensor
    own_ends: tf.Tensor

    @classmethod
    def whole(cls, counts: tf.Tensor) -> "Windows":
        zeros = tf.zeros_like(counts)
        return cls(tf.range(tf.size(counts, tf.int64)), zeros, counts, zeros, counts)

    @classmethod
    def over(cls, counts: tf.Tensor, room: tf.Tensor, budget: int, stride: int | None) -> "Windows":
        """Of up to `room` tokens that overlap by `stride`, or by up to a quarter of `budget`."""
        if stride is None:
            overlap, fits = tf.minimum(room // 2, budget // 4), room > budget // 4
            message = f"The first text of a pair must have under {budget - budget // 4} tokens."
        else:
            overlap, fits = tf.zeros_like(room) + stride, room > stride
            message = (
                f"stride={stride} must be below the {budget} tokens that max_length leaves for a "
                "text, less those of the first text of its pair."
            )
        step = checked(tf.maximum(room - overlap, 1), fits | (counts <= room), message)
        window_counts = 1 + (tf.maximum(counts - room, 0) + step - 1) // step
        owners, numbers = (
            rows_of_values(tf.cumsum(window_counts)),
            tf.ragged.range(window_counts).values,
        )
        counts, room, overlap, step = (tf.gather(x, owners) for x in (counts, room, overlap, step))
        starts = numbers * step
        ends = tf.minimum(starts + room, counts)
        own_starts = tf.where(numbers > 0, starts + overlap // 2, starts)
        own_ends = tf.where(ends < counts, starts + step + overlap // 2, ends)
        return cls(owners, starts, ends, own_starts, own_ends)


def assembled(template: Template, texts: list[tf.RaggedTensor], windows: Windows) -> Encoded:
    """`texts` holds the one or two columns `[B, None, ·]`: each token, and perhaps its offsets."""
    width = texts[0].values.shape[1]
    specials = [[part, 0, 0][:width] for part, _ in template if isinstance(part, int)]
    # One table holds the last texts, then any first ones, and then the special tokens.
    table = [x.values for x in texts[::-1]] + [
        tf.constant(specials, tf.int32, (len(specials), width))
    ]
    bounds = tf.cumsum([tf.shape(x, tf.int64)[0] for x in table])
    rows, ones = windows.text_index, tf.ones_like(windows.text_index)
    base, runs, special_count = tf.gather(texts[-1].row_starts(), rows), [], 0
    for part, _ in template:
        if isinstance(part, int):
            runs.append((ones * (bounds[-2] + special_count), ones))
            special_count += 1
        elif part == "AB"[len(texts) - 1]:
            runs.append((base + windows.starts, windows.ends - windows.starts))
        else:
            starts, lengths = texts[0].row_starts() + bounds[0], texts[0].row_lengths()
            runs.append((tf.gather(starts, rows), tf.gather(lengths, rows)))
    starts, lengths = (tf.reshape(tf.stack(x, axis=1), [-1]) for x in zip(*runs, strict=True))
    found = tf.ragged.range(starts, starts + lengths)
    places, runs_of_tokens = found.values, rows_of_values(found.row_limits())
    entries, owners = tf.gather(tf.concat(table, 0), places), runs_of_tokens // len(template)
    own_starts, own_ends = (tf.gather(base + x, owners) for x in windows[3:])
    return Encoded(
        strings.ragged(entries[:, 0], found.row_splits[:: len(template)]),
        rows,
        tf.gather([kind for _, kind in template], runs_of_tokens % len(template)),
        entries[:, 1:],
        tf.where(places < bounds[0], places, -1),
        (places >= own_starts) & (places < own_ends),
    )
