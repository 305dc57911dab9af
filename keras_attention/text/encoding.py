"""From texts to rows of tokens: added tokens, words, truncation and the special tokens."""

import tensorflow as tf

from keras_attention.text import steps
from keras_attention.text.files import AddedToken
from keras_attention.text.pieces import word_encoder
from keras_attention.text.recipes import Recipe
from keras_attention.text.strings import WHITESPACE, Lookup, literal, replace, split, valid_utf8

_TEXT = -1  # In place of a token, for a piece that is still text.


class _Pieces:
    """The pieces of all texts of a batch, in order. Each is text, or an added token."""

    def __init__(self, texts: tf.Tensor) -> None:
        self.texts, self.rows = texts, tf.range(tf.size(texts, tf.int64))
        self.tokens = tf.fill(tf.shape(texts), _TEXT)

    @property
    def is_start(self) -> tf.Tensor:
        return tf.not_equal(self.rows, tf.pad(self.rows, [[1, 0]], constant_values=-1)[:-1])

    def divide(self, parts: tf.RaggedTensor) -> None:
        """Put `parts[i]` in the place of the text `i`."""
        origins = parts.value_rowids()
        self.texts = parts.values
        self.rows, self.tokens = tf.gather(self.rows, origins), tf.gather(self.tokens, origins)

    def without_tokens(self, texts: tf.Tensor) -> tf.Tensor:
        """With one letter for each added token, which no step will split or drop."""
        return tf.where(tf.equal(self.tokens, _TEXT), texts, "a")


class _AddedTokens:
    def __init__(self, added: dict[str, tuple[int, AddedToken]]) -> None:
        spaces = f"[{WHITESPACE}]*"
        self._pattern = "|".join(  # The first that matches wins, so the longest go first.
            spaces * x.lstrip + literal(text) + spaces * x.rstrip
            for text, (_, x) in sorted(added.items(), key=lambda entry: -len(entry[0]))
        )
        self._ids = Lookup({text: token for text, (token, _) in added.items()}, tf.int32)
        self._strips = any(x.lstrip or x.rstrip for _, x in added.values())

    def find_in(self, pieces: _Pieces) -> None:
        pieces.divide(split(pieces.texts, self._pattern, "(?s).*"))
        found = self._ids(pieces.texts, _TEXT)
        if self._strips:
            bare = replace(pieces.texts, f"^[{WHITESPACE}]+|[{WHITESPACE}]+$", "")
            found = self._ids(pieces.texts, self._ids(bare, _TEXT))
        pieces.tokens = tf.where(tf.equal(pieces.tokens, _TEXT), found, pieces.tokens)


class Encoder:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._encode_words = recipe, word_encoder(recipe)
        charsmap = recipe.vocabulary.charsmap
        self._normalizers = [steps.normalizer(step, charsmap) for step in recipe.normalizers]
        self._splitters = [steps.splitter(step) for step in recipe.splitters]
        as_text = recipe.settings.get("split_special_tokens")
        added = [(token, x) for token, x in recipe.added.items() if not (as_text and x.special)]
        raw = {x.content: (token, x) for token, x in added if not x.normalized}
        late = [(token, x) for token, x in added if x.normalized]
        texts = self._normalized(tf.constant([x.content for _, x in late], tf.string)).numpy()
        normal = {text.decode(): x for text, x in zip(texts, late, strict=True) if text}
        self._before, self._after = (_AddedTokens(x) if x else None for x in (raw, normal))

    def _normalized(self, texts: tf.Tensor) -> tf.Tensor:
        for normalize in self._normalizers:
            texts = normalize(texts)
        return texts

    def _tokens(self, texts: tf.Tensor) -> tf.RaggedTensor:
        pieces = _Pieces(valid_utf8(texts))
        if self._before:
            self._before.find_in(pieces)
        pieces.texts = pieces.without_tokens(self._normalized(pieces.texts))
        if self._after:
            self._after.find_in(pieces)
        for split_words in self._splitters:
            pieces.divide(split_words(pieces.without_tokens(pieces.texts), pieces.is_start))
        is_text = tf.equal(pieces.tokens, _TEXT)
        added = tf.ragged.boolean_mask(pieces.tokens[:, None], ~is_text[:, None])
        tokens = tf.concat([added, self._encode_words(tf.where(is_text, pieces.texts, ""))], 1)
        rows = tf.gather(pieces.rows, tokens.value_rowids())
        return tf.RaggedTensor.from_value_rowids(tokens.values, rows, tf.size(texts, tf.int64))

    def __call__(self, columns: list[tf.Tensor], max_length: int | None) -> dict[str, tf.Tensor]:
        """`columns` holds the texts `[B]`, and perhaps their pairs."""
        recipe, count = self._recipe, tf.size(columns[0])
        template = recipe.single if len(columns) == 1 else recipe.pair
        texts = [self._tokens(x) for x in columns]
        if max_length is not None:
            room = max_length - sum(isinstance(part, int) for part, _ in template)
            if room < len(texts):
                raise ValueError(
                    f"max_length={max_length} leaves no room beside {max_length - room} special "
                    "tokens."
                )
            from_left = recipe.settings.get("truncation_side") == "left"
            lengths = _cut_lengths([x.row_lengths() for x in texts], room)
            texts = [_cut(x, length, from_left) for x, length in zip(texts, lengths, strict=True)]

        def column(part: int | str) -> tf.RaggedTensor:
            if isinstance(part, str):
                return texts["AB".index(part)]
            return tf.RaggedTensor.from_tensor(tf.fill([count, 1], part))

        parts = [(column(part), token_type) for part, token_type in template]
        tokens = tf.concat([x for x, _ in parts], axis=1)
        found = {
            "tokens": tokens.to_tensor(recipe.pad_token or 0),
            "padding_mask": tf.ones_like(tokens, tf.bool).to_tensor(False),
        }
        if recipe.has_types:
            found["token_types"] = tf.concat([x * 0 + kind for x, kind in parts], 1).to_tensor()
        return found


def _cut_lengths(lengths: list[tf.Tensor], room: int) -> list[tf.Tensor]:
    """The longer text loses tokens first. Of equal ones, the second keeps an odd token."""
    if len(lengths) == 1:
        return [tf.minimum(lengths[0], room)]
    first, second = lengths
    shorter = tf.minimum(tf.minimum(first, second), room // 2)
    longer = tf.minimum(tf.maximum(first, second), room - shorter)
    return [tf.where(first > second, longer, shorter), tf.where(first > second, shorter, longer)]


def _cut(tokens: tf.RaggedTensor, lengths: tf.Tensor, from_left: bool) -> tf.RaggedTensor:
    starts = tokens.row_limits() - lengths if from_left else tokens.row_starts()
    return tf.gather(tokens.values, tf.ragged.range(starts, starts + lengths))
