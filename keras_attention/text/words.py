"""From texts to words and added tokens, with each letter's place in its text if that is wanted."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from keras_attention.text import alignment, strings
from keras_attention.text.files import AddedToken
from keras_attention.text.margin import Margin
from keras_attention.text.strings import (
    WHITESPACE,
    Lookup,
    letter_counts,
    moved,
    replace,
    rows_of_values,
)

TEXT = -1  # In place of a token, for a piece that is still text.
Aligner = Callable[[tf.Tensor], tf.RaggedTensor]  # One of `alignment`, from the old texts.


class Pieces:
    """The pieces of all texts of a batch, in order. Each is text, or an added token.

    The text of an added token is one letter, which no step will split or drop.

    Attributes:
        spans: `[letters, 2]`, where each letter of the pieces starts and ends in its whole text.
    """

    def __init__(self, texts: tf.Tensor, with_spans: bool) -> None:
        self.texts, self.rows = texts, tf.range(tf.size(texts, tf.int64))
        self.tokens, self.spans = tf.fill(tf.shape(texts), TEXT), None
        if with_spans:
            starts = tf.cast(tf.ragged.range(letter_counts(texts)).values, tf.int32)
            self.spans = tf.stack([starts, starts + 1], axis=1)

    @property
    def is_text(self) -> tf.Tensor:
        return tf.equal(self.tokens, TEXT)

    @property
    def is_start(self) -> tf.Tensor:
        return strings.begins_a_run(self.rows)

    def edit(self, texts: tf.Tensor, align: Aligner) -> None:
        old, self.texts = self.texts, tf.where(self.is_text, texts, "a")
        if self.spans is not None:
            self._move_spans(align(old), letter_counts(self.texts))

    def divide(self, parts: tf.RaggedTensor, align: Aligner | None = None) -> tf.Tensor:
        """Put `parts[i]` in the place of the text `i`, and return each part's `i`.

        Without `align`, the parts hold the whole text, and perhaps a letter before it.
        """
        old, origins = self.texts, rows_of_values(parts.row_limits())
        self.rows, self.tokens = tf.gather(self.rows, origins), tf.gather(self.tokens, origins)
        self.texts = tf.where(self.is_text, parts.values, "a")
        if self.spans is not None:
            counts = tf.math.unsorted_segment_sum(letter_counts(self.texts), origins, tf.size(old))
            whole = partial(alignment.of_whole_texts, new=counts)
            self._move_spans(align(old) if align else whole(letter_counts(old)), counts)
        return origins

    def _move_spans(self, sources: tf.RaggedTensor, counts: tf.Tensor) -> None:
        last = tf.shape(self.spans, tf.int64)[0] - 1
        self.spans = tf.gather(self.spans, tf.minimum(alignment.fitted(sources, counts), last))

    def offsets(self, sizes: tf.RaggedTensor) -> tf.Tensor:
        """`[tokens, 2]`, for tokens that take `sizes` `[pieces, None]` of their piece's bytes."""
        owners, lengths = rows_of_values(sizes.row_limits()), tf.strings.length(self.texts)
        before = tf.cumsum(tf.pad(sizes.values, [[1, 0]]))
        shifts = tf.cumsum(tf.cast(lengths, tf.int64), exclusive=True)
        starts = before[:-1] + tf.gather(shifts - tf.gather(before, sizes.row_starts()), owners)
        data = tf.io.decode_raw(tf.strings.reduce_join(self.texts), tf.uint8)
        letters = tf.cumsum(tf.cast((data < 0x80) | (data >= 0xC0), tf.int32)) - 1  # Of each byte.
        first, last = (tf.gather(letters, x) for x in (starts, starts + sizes.values - 1))
        return tf.stack([tf.gather(self.spans, first)[:, 0], tf.gather(self.spans, last)[:, 1]], 1)

    def are_final(self, margin: Margin, from_left: bool, row_count: tf.Tensor) -> tf.Tensor:
        """Which lie so far from where their text was cut that the rest of it cannot change them."""
        texts = self.texts
        counts = letter_counts(
            replace(texts, f"[{margin.uncounted}]+", "") if margin.uncounted else texts
        )
        of_rows = tf.math.unsorted_segment_sum(counts, self.rows, row_count)
        beyond = tf.cumsum(counts, exclusive=True, reverse=not from_left)
        beyond_row = tf.cumsum(of_rows, exclusive=True, reverse=not from_left)
        return beyond - tf.gather(beyond_row, self.rows) >= margin.letter_count


class AddedTokens:
    """`spans_spaces` says whether a token's offsets hold the whitespace that it strips."""

    def __init__(self, added: dict[str, tuple[int, AddedToken]], spans_spaces: bool) -> None:
        # The first that matches wins, so the longest go first.
        self._pattern = "|".join(map(strings.literal, sorted(added, key=len, reverse=True)))
        self._ids = Lookup({text: token for text, (token, _) in added.items()}, tf.string)
        self._lstrip = [token for token, x in added.values() if x.lstrip]
        self._rstrip = [token for token, x in added.values() if x.rstrip]
        self._spans_spaces = spans_spaces

    def find_in(self, pieces: Pieces) -> None:
        origins = pieces.divide(strings.isolate(pieces.texts, self._pattern))
        found = tf.where(pieces.is_text, self._ids(pieces.texts), TEXT)
        pieces.tokens = tf.maximum(pieces.tokens, found)

        def strip(texts: tf.Tensor, tokens: list[int], side: int, spaces: str) -> tf.Tensor:
            """Those pieces that have one of the tokens on that side, within one text."""
            if not tokens:
                return texts
            strips = tf.reduce_any(tf.equal(found[:, None], tokens), axis=1)
            is_stripped = tf.equal(moved(tf.where(strips, origins + 1, 0), -side), origins + 1)
            return tf.where(is_stripped & pieces.is_text, replace(texts, spaces, ""), texts)

        whole = pieces.texts
        tail = strip(whole, self._rstrip, -1, f"^[{WHITESPACE}]+")
        middle = strip(tail, self._lstrip, 1, f"[{WHITESPACE}]+$")
        pieces.texts = tf.where(pieces.is_text, middle, "a")
        if pieces.spans is not None:
            pieces.spans = self._spans(pieces, *map(letter_counts, (whole, tail, middle)))

    def _spans(
        self, pieces: Pieces, whole: tf.Tensor, tail: tf.Tensor, middle: tf.Tensor
    ) -> tf.Tensor:
        """From each piece's letters before stripping, after that on its left, and after both."""
        starts = tf.cumsum(whole) - tail
        if self._spans_spaces:
            starts -= moved(tail - middle, 1)
            middle += moved(tail - middle, 1) + moved(whole - tail, -1)
        counts = letter_counts(pieces.texts)
        first = tf.ragged.range(starts, starts + counts).values
        last = first + tf.gather(middle - counts, rows_of_values(tf.cumsum(counts)))
        return tf.stack(
            [tf.gather(pieces.spans, first)[:, 0], tf.gather(pieces.spans, last)[:, 1]], 1
        )
