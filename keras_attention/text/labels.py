"""Labels for training: those of words for their first tokens, and those of masked tokens."""

import random
from collections.abc import Mapping, Sequence, Set

import tensorflow as tf

from keras_attention.text import strings
from keras_attention.text.encoding import Encoder
from keras_attention.text.recipes import Recipe
from keras_attention.text.strings import letter_counts

IGNORED = -100


def of_words(
    encoder: Encoder,
    words: tf.RaggedTensor,
    labels: tf.Tensor | None,
    max_length: int | None,
    unit: int,
    class_names: Sequence[str] | None,
) -> tuple[dict[str, tf.Tensor], tf.Tensor | None]:
    """The words are joined by spaces, so that they get the tokens that they have in a text."""
    spaced = strings.valid_utf8(words.values) + " "
    texts = strings.joined(words.with_values(spaced))
    encoded = encoder(
        [strings.replace(texts, " $", "")], max_length, with_offsets=True, in_windows=True
    )
    # A token belongs to the word of its last letter, and a space to the word after it.
    letters = tf.gather(tf.cumsum(letter_counts(texts), exclusive=True), encoded.owners)
    letters += tf.cast(encoded.offsets[:, 1], tf.int64)
    found = tf.searchsorted(tf.cumsum(letter_counts(spaced)), letters, "right", tf.int64)
    is_word = (encoded.places >= 0) & (encoded.offsets[:, 1] > 0)
    own = tf.where(is_word & encoded.is_own)[:, 0]
    own_words = tf.gather(found, own)
    firsts = tf.boolean_mask(own, strings.begins_a_run(own_words))

    inputs = encoder.inputs(encoded, unit)
    like = inputs["tokens"]
    index = tf.cast(found - tf.gather(words.row_starts(), encoded.owners), tf.int32)
    inputs["word_index"] = encoded.dense(tf.where(is_word, index, -1), like, -1)
    inputs["text_index"] = encoded.text_numbers
    if labels is None:
        return inputs, None
    later, wanted = tf.fill(tf.shape(found), IGNORED), tf.gather(labels, tf.gather(found, firsts))
    if class_names is not None:
        message = f"Each label must be below {len(class_names)}, the number of class_names."
        labels = strings.checked(labels, labels < len(class_names), message)
        inside = tf.gather([IGNORED, *_continuations(class_names)], tf.maximum(labels + 1, 0))
        later = tf.tensor_scatter_nd_update(later, own[:, None], tf.gather(inside, own_words))
    placed = tf.tensor_scatter_nd_update(later, firsts[:, None], wanted)
    return inputs, encoded.dense(placed, like, IGNORED)


def _continuations(class_names: Sequence[str]) -> list[int]:
    """For each class, that of the tokens which follow its word's first."""
    names = [*class_names]
    if isinstance(class_names, str | Mapping | Set) or not all(isinstance(x, str) for x in names):
        raise ValueError(f"class_names must be a list of strings. Received {class_names!r}.")
    inside = [f"I-{x[2:]}" if x.startswith("B-") else x for x in names]
    if odd := [x for x in inside if x not in names or x.startswith(("E-", "S-", "L-", "U-"))]:
        raise ValueError(
            f"class_names must be BIO's, with an I- for each B-, or have no prefixes. See {odd[0]}."
        )
    return [names.index(x) for x in inside]


class Seeds:
    """New ones for each run of a graph.

    Under a global seed, TensorFlow's own random ops would start over with each epoch of a dataset.
    """

    def __init__(self) -> None:
        self._counters: list[tf.data.Iterator] = []  # A graph does not keep its own alive.

    def __call__(self) -> tf.Tensor | int:
        seed = random.getrandbits(62)  # `keras.utils.set_random_seed` sets this generator too.
        if tf.executing_eagerly():
            return seed
        with tf.init_scope():  # `Dataset.map` may not make a variable, as a generator has.
            self._counters.append(iter(tf.data.Dataset.counter(seed)))
        return self._counters[-1].get_next()


def masked(
    recipe: Recipe, tokens: tf.Tensor, real: tf.Tensor, rate: float, seed: int | tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The changed tokens, and their labels (https://arxiv.org/abs/1810.04805)."""
    specials = sorted(token for token, x in recipe.added.items() if x.special)
    shape = tf.concat([[3], tf.shape(tokens)], 0)
    # In a dataset, each batch may get the same seed, and must not get the same places.
    own = tf.bitcast(tf.fingerprint(tf.reshape(tokens, [1, -1]))[0], tf.int64)
    key = tf.stack([tf.convert_to_tensor(seed, tf.int64), own])
    draws = tf.random.stateless_uniform(shape, key, dtype=tf.float64)
    is_special = tf.not_equal(
        *(tf.searchsorted(specials, tf.reshape(tokens, [-1]), x) for x in ("left", "right"))
    )
    is_chosen = (
        tf.cast(real, tf.bool) & ~tf.reshape(is_special, tf.shape(tokens)) & (draws[0] < rate)
    )
    # The n-th ordinary token is n, plus the special ones that come before it.
    count = max(recipe.pieces) + 1 - len(specials)
    numbers = tf.reshape(tf.cast(draws[1] * count, tf.int32), [-1])
    before = [token - rank for rank, token in enumerate(specials)]
    others = tf.reshape(numbers + tf.searchsorted(before, numbers, "right"), tf.shape(tokens))
    changed = tf.where(
        draws[2] < 0.8, recipe.roles["mask"], tf.where(draws[2] < 0.9, others, tokens)
    )
    return tf.where(is_chosen, changed, tokens), tf.where(is_chosen, tokens, IGNORED)
