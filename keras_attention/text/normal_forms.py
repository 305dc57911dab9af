"""Unicode's normal forms, in linear time.

ICU orders a run of combining marks by insertion, which is quadratic. So a text that may hold a long
run is decomposed in short blocks, and its marks are then put in order by one sort.
"""

import unicodedata
from functools import cache
from itertools import accumulate, pairwise

import tensorflow as tf

from keras_attention.text import strings
from keras_attention.text.strings import Lookup, letters_of, tensorflow_text

FORMS = ("NFC", "NFD", "NFKC", "NFKD")
_SHORT = 128  # letters, which ICU orders at once
_LOWEST, _HIGHEST = "\u0334", "\u0345"  # Marks of the first and of the last combining class.


class NormalForm:
    def __init__(self, form: str) -> None:
        self._form, self._ranks = form, Lookup(_ranks_of_marks(), tf.int64)

    def __call__(self, texts: tf.Tensor) -> tf.Tensor:
        most_marks = tf.strings.length(texts) - tf.strings.length(texts, "UTF8_CHAR")
        has_many = tf.reduce_any(most_marks > _SHORT)
        ordered = tf.cond(has_many, lambda: self._decomposed(texts), lambda: texts)
        return tf.ensure_shape(tensorflow_text.normalize_utf8(ordered, self._form), [None])

    def _decomposed(self, texts: tf.Tensor) -> tf.Tensor:
        letters = letters_of(texts)
        starts = tf.ragged.range(letters.row_starts(), letters.row_limits(), _SHORT).values
        blocks = strings.cut_at(letters, starts)
        decomposed = tensorflow_text.normalize_utf8(blocks.values, self._form.replace("C", "D"))
        letters = letters_of(strings.joined(blocks.with_values(tf.reshape(decomposed, [-1]))))

        ranks = self._ranks(letters.values)
        marks = tf.where(ranks >= 0)[:, 0]
        rows = tf.searchsorted(letters.row_splits, marks, "right", tf.int64)
        runs = marks - tf.range(tf.size(marks, tf.int64)) + rows  # The same for neighbours only.
        order = tf.argsort(runs * 256 + tf.cast(tf.gather(ranks, marks), tf.int64), stable=True)
        moved = tf.gather(letters.values, tf.gather(marks, order))
        ordered = tf.tensor_scatter_nd_update(letters.values, marks[:, None], moved)
        return strings.texts_of(ordered, letters.row_splits)


@cache
def _ranks_of_marks() -> dict[int, int]:
    """The order of each mark's combining class, by ICU, whose tables may be newer than Python's."""

    def decomposed(texts: list[str]) -> list[str]:
        return [x.decode() for x in tensorflow_text.normalize_utf8(texts, "NFD").numpy()]

    kinds = "Mn", "Mc", "Cn"  # Marks, and what Python does not know yet.
    letters = [x for x in map(chr, range(0x300, 0x1F000)) if unicodedata.category(x) in kinds]
    # The outer marks change places only across another mark.
    between = zip(letters, decomposed([_HIGHEST + x + _LOWEST for x in letters]), strict=True)
    marks = [x for x, found in between if x in found and found != _HIGHEST + x + _LOWEST]
    [ordered] = decomposed(["".join(marks)])
    swapped = [second + first for first, second in pairwise(ordered)]
    rises = (x != found for x, found in zip(swapped, decomposed(swapped), strict=True))
    return dict(zip(map(ord, ordered), accumulate(rises, initial=0), strict=True))
