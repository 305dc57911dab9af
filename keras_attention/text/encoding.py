"""From texts to rows of tokens: added tokens, words and the special tokens."""

import tensorflow as tf

from keras_attention.support import checks
from keras_attention.text import steps, strings
from keras_attention.text.files import AddedToken
from keras_attention.text.long_words import WordCutter
from keras_attention.text.margin import Margin, margin_of
from keras_attention.text.pieces import word_encoder
from keras_attention.text.recipes import Recipe
from keras_attention.text.strings import WHITESPACE, Lookup, moved, replace, rows_of_values
from keras_attention.text.truncation import Truncation

_TEXT = -1  # In place of a token, for a piece that is still text.


class _Pieces:
    """The pieces of all texts of a batch, in order. Each is text, or an added token."""

    def __init__(self, texts: tf.Tensor) -> None:
        self.texts, self.rows = texts, tf.range(tf.size(texts, tf.int64))
        self.tokens = tf.fill(tf.shape(texts), _TEXT)

    @property
    def is_start(self) -> tf.Tensor:
        return tf.not_equal(self.rows + 1, moved(self.rows + 1, 1))

    def divide(self, parts: tf.RaggedTensor) -> tf.Tensor:
        """Put `parts[i]` in the place of the text `i`, and return each part's `i`."""
        origins = rows_of_values(parts.row_limits())
        self.texts = parts.values
        self.rows, self.tokens = tf.gather(self.rows, origins), tf.gather(self.tokens, origins)
        return origins

    def without_tokens(self, texts: tf.Tensor) -> tf.Tensor:
        """With one letter for each added token, which no step will split or drop."""
        return tf.where(tf.equal(self.tokens, _TEXT), texts, "a")

    def are_final(self, margin: Margin, from_left: bool, row_count: tf.Tensor) -> tf.Tensor:
        """Which lie so far from where their text was cut that the rest of it cannot change them."""
        texts = self.without_tokens(self.texts)
        counted = replace(texts, f"[{margin.uncounted}]+", "") if margin.uncounted else texts
        counts = tf.cast(tf.strings.length(counted, "UTF8_CHAR"), tf.int64)
        of_rows = tf.math.unsorted_segment_sum(counts, self.rows, row_count)
        beyond = tf.cumsum(counts, exclusive=True, reverse=not from_left)
        beyond_row = tf.cumsum(of_rows, exclusive=True, reverse=not from_left)
        return beyond - tf.gather(beyond_row, self.rows) >= margin.letter_count


class _AddedTokens:
    def __init__(self, added: dict[str, tuple[int, AddedToken]]) -> None:
        # The first that matches wins, so the longest go first.
        self._pattern = "|".join(map(strings.literal, sorted(added, key=len, reverse=True)))
        self._ids = Lookup({text: token for text, (token, _) in added.items()}, tf.string)
        self._lstrip = [token for token, x in added.values() if x.lstrip]
        self._rstrip = [token for token, x in added.values() if x.rstrip]

    def find_in(self, pieces: _Pieces) -> None:
        origins = pieces.divide(strings.split(pieces.texts, self._pattern, "(?s).*"))
        found = tf.where(tf.equal(pieces.tokens, _TEXT), self._ids(pieces.texts), _TEXT)
        pieces.tokens = tf.maximum(pieces.tokens, found)

        def strip(tokens: list[int], side: int, spaces: str) -> None:
            """Those pieces that have one of the tokens on that side, within one text."""
            strips = tf.reduce_any(tf.equal(found[:, None], tokens), axis=1)
            is_stripped = tf.equal(moved(tf.where(strips, origins + 1, 0), -side), origins + 1)
            pieces.texts = tf.where(is_stripped, replace(pieces.texts, spaces, ""), pieces.texts)

        if self._lstrip:
            strip(self._lstrip, 1, f"[{WHITESPACE}]+$")
        if self._rstrip:
            strip(self._rstrip, -1, f"^[{WHITESPACE}]+")


class Encoder:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._encode_words = recipe, word_encoder(recipe)
        vocabulary = recipe.vocabulary
        self._cut_words = None if vocabulary.kind == "WordPiece" else WordCutter(vocabulary.ids)
        self._normalizers = [steps.normalizer(x, vocabulary.charsmap) for x in recipe.normalizers]
        self._splitters = [steps.splitter(step) for step in recipe.splitters]
        as_text = recipe.settings.get("split_special_tokens")
        added = [(token, x) for token, x in recipe.added.items() if not (as_text and x.special)]
        raw = {x.content: (token, x) for token, x in added if not x.normalized}
        texts = self._normalized(tf.constant([x.content for _, x in added], tf.string)).numpy()
        texts = [text.decode() for text in texts]
        normal = {text: x for text, x in zip(texts, added, strict=True) if text and x[1].normalized}
        self._before, self._after = (_AddedTokens(x) if x else None for x in (raw, normal))
        side = recipe.settings.get("truncation_side", "right")
        self._from_left = checks.choice("truncation_side", side, "right", "left") == "left"
        self._margin = margin_of(recipe, [*raw, *texts], self._from_left)

    def _normalized(self, texts: tf.Tensor) -> tf.Tensor:
        for normalize in self._normalizers:
            texts = normalize(texts)
        return texts

    def _words(self, texts: tf.Tensor) -> _Pieces:
        pieces = _Pieces(strings.valid_utf8(texts))
        if self._before:
            self._before.find_in(pieces)
        pieces.texts = pieces.without_tokens(self._normalized(pieces.texts))
        if self._after:
            self._after.find_in(pieces)
        for split_words in self._splitters:
            pieces.divide(split_words(pieces.without_tokens(pieces.texts), pieces.is_start))
        return pieces

    def _tokens(self, texts: tf.Tensor, is_window: tf.Tensor) -> tf.RaggedTensor:
        """Of a window into a longer text, only the tokens that the whole text has too."""
        pieces, row_count = self._words(texts), tf.size(texts, tf.int64)
        words = tf.range(tf.size(pieces.texts, tf.int64))
        if self._cut_words:
            words = pieces.divide(self._cut_words(pieces.without_tokens(pieces.texts)))
        is_text = tf.equal(pieces.tokens, _TEXT)
        is_kept = ~tf.gather(is_window, pieces.rows)
        if self._margin:
            is_kept |= pieces.are_final(self._margin, self._from_left, row_count)
        found = self._encode_words(tf.where(is_text & is_kept, pieces.texts, ""))

        # An added token takes its piece's place.
        counts = tf.where(is_text, found.row_lengths(), tf.cast(is_kept, tf.int64))
        origins = rows_of_values(tf.cumsum(counts))
        tokens = tf.gather(pieces.tokens, origins)
        tokens = tf.tensor_scatter_nd_update(tokens, tf.where(tokens < 0), found.values)
        # A run of unknown letters is one token, also where its word was cut.
        is_unknown = tf.equal(tokens, self._recipe.unknown_token)
        words = tf.gather(words, origins)
        repeats = is_unknown & moved(is_unknown, 1) & tf.equal(words, moved(words, 1))
        kept = tf.where(~repeats)
        rows = tf.gather(pieces.rows, tf.gather_nd(origins, kept))
        counts = tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, row_count)
        return tf.RaggedTensor.from_row_lengths(tf.gather_nd(tokens, kept), counts, validate=False)

    def __call__(
        self, columns: list[tf.Tensor], max_length: int | None, unit: int = 1
    ) -> dict[str, tf.Tensor]:
        """`columns` holds the texts `[B]`, and perhaps their pairs. `unit` divides the width."""
        rows = self.rows(columns, max_length, limits_bytes=True)
        tokens = rows.pop("tokens")
        count, longest = tf.unstack(tokens.bounding_shape(), 2)
        shape = tf.stack([count, (longest + unit - 1) // unit * unit])
        return {
            "tokens": tokens.to_tensor(self._recipe.pad_token or 0, shape=shape),
            "padding_mask": tf.sequence_mask(tokens.row_lengths(), shape[1]),
        } | {name: x.to_tensor(shape=shape) for name, x in rows.items()}

    def rows(
        self,
        columns: list[tf.Tensor],
        max_length: int | None,
        most: int | None = None,
        limits_bytes: bool = False,
    ) -> dict[str, tf.RaggedTensor]:
        """The same without padding. Once over `most` tokens are found, no further text is read."""
        recipe, count = self._recipe, tf.size(columns[0])
        template = recipe.single if len(columns) == 1 else recipe.pair
        special_count = sum(isinstance(part, int) for part, _ in template)
        budget = None if max_length is None else max_length - special_count
        if budget is not None and budget < len(columns):
            raise ValueError(
                f"max_length={max_length} leaves no room beside {special_count} special tokens."
            )
        if recipe.prompt:
            columns = [tf.strings.join([recipe.prompt, columns[0]]), *columns[1:]]
        margin = self._margin.letter_count if self._margin else None
        truncate = Truncation(self._tokens, budget, self._from_left, margin, limits_bytes)
        texts = truncate(columns, most)

        def column(part: int | str) -> tf.RaggedTensor:
            if isinstance(part, str):
                return texts["AB".index(part)]
            return tf.RaggedTensor.from_tensor(tf.fill([count, 1], part))

        parts = [(column(part), token_type) for part, token_type in template]
        found = {"tokens": tf.concat([x for x, _ in parts], axis=1)}
        if recipe.has_types:
            found["token_types"] = tf.concat([x * 0 + kind for x, kind in parts], axis=1)
        return found
