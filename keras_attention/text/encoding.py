"""From texts to rows of tokens."""

from functools import partial

import tensorflow as tf

from keras_attention.support import checks
from keras_attention.text import steps, strings
from keras_attention.text.long_words import WordCutter
from keras_attention.text.margin import margin_of
from keras_attention.text.pieces import WordEncoder, word_encoder
from keras_attention.text.recipes import Recipe
from keras_attention.text.rows import Encoded, Windows, assembled
from keras_attention.text.strings import moved, rows_of_values
from keras_attention.text.trimming import Trimmer
from keras_attention.text.truncation import Truncation
from keras_attention.text.words import AddedTokens, Pieces


class Encoder:
    def __init__(self, recipe: Recipe, encode_words: WordEncoder | None = None) -> None:
        self.recipe, self.encode_words = recipe, encode_words or word_encoder(recipe)
        vocabulary = recipe.vocabulary
        is_cut = vocabulary.kind != "WordPiece" and not recipe.is_byte_level
        self._cut_words = WordCutter(vocabulary.ids) if is_cut else None
        self._normalizers = [steps.normalizer(x, vocabulary.charsmap) for x in recipe.normalizers]
        self._splitters = [steps.splitter(step) for step in recipe.splitters]
        self._trim = recipe.trimming and Trimmer(recipe)
        as_text = recipe.settings.get("split_special_tokens")
        added = [(token, x) for token, x in recipe.added.items() if not (as_text and x.special)]
        raw = {x.content: (token, x) for token, x in added if not x.normalized}
        texts = tf.constant([x.content for _, x in added], tf.string)
        for normalize, _ in self._normalizers:
            texts = normalize(texts)
        texts = [text.decode() for text in texts.numpy()]
        normal = {text: x for text, x in zip(texts, added, strict=True) if text and x[1].normalized}
        self._before, self._after = (x and AddedTokens(x, not self._trim) for x in (raw, normal))
        side = recipe.settings.get("truncation_side", "right")
        self._from_left = checks.choice("truncation_side", side, "right", "left") == "left"
        self._margin = margin_of(recipe, [*raw, *texts], self._from_left)

    def _words(self, texts: tf.Tensor, with_offsets: bool) -> Pieces:
        pieces = Pieces(strings.valid_utf8(texts), with_offsets)
        if self._before:
            self._before.find_in(pieces)
        for normalize, align in self._normalizers:
            pieces.edit(normalize(pieces.texts), align)
        if self._after:
            self._after.find_in(pieces)
        for split_words, align_words in self._splitters:
            pieces.divide(split_words(pieces.texts, pieces.is_start), align_words)
        return pieces

    def _tokens(
        self, with_offsets: bool, texts: tf.Tensor, is_window: tf.Tensor
    ) -> tf.RaggedTensor:
        """`[n, None, ·]`: each token, and perhaps its offsets.

        Of a window into a longer text, these are only the tokens that the whole text has too.
        """
        pieces, row_count = self._words(texts, with_offsets), tf.size(texts, tf.int64)
        words = tf.range(tf.size(pieces.texts, tf.int64))
        if self._cut_words:
            words = pieces.divide(self._cut_words(pieces.texts))
        is_text, is_kept = pieces.is_text, ~tf.gather(is_window, pieces.rows)
        if self._margin:
            is_kept |= pieces.are_final(self._margin, self._from_left, row_count)
        found, sizes = self.encode_words(
            tf.where(is_text & is_kept, pieces.texts, ""), with_offsets
        )

        # An added token takes its piece's place.
        ends = tf.cumsum(tf.where(is_text, found.row_lengths(), tf.cast(is_kept, tf.int64)))
        origins = rows_of_values(ends)
        tokens = tf.gather(pieces.tokens, origins)
        from_text = tf.where(tokens < 0)
        tokens = tf.tensor_scatter_nd_update(tokens, from_text, found.values)
        # A run of unknown letters is one token, also where its word was cut.
        is_unknown = tf.equal(tokens, self.recipe.unknown_token)
        words = tf.gather(words, origins)
        repeats = is_unknown & moved(is_unknown, 1) & tf.equal(words, moved(words, 1))
        kept = tf.where(~repeats)[:, 0]
        columns = [tf.gather(tokens, kept)]
        if with_offsets:
            sizes = tf.tensor_scatter_nd_update(tf.ones_like(origins), from_text, sizes)
            offsets = pieces.offsets(strings.ragged(sizes, tf.pad(ends, [[1, 0]])))
            last = tf.concat([kept, [tf.size(tokens, tf.int64)]], 0)[1:] - 1
            bounds = tf.gather(offsets, kept)[:, 0], tf.gather(offsets, last)[:, 1]
            columns += self._trim(columns[0], *bounds) if self._trim else bounds
        rows = tf.gather(pieces.rows, tf.gather(origins, kept))
        splits = tf.searchsorted(rows, tf.range(row_count + 1), out_type=tf.int64)
        return strings.ragged(tf.stack(columns, axis=1), splits)

    def __call__(
        self,
        columns: list[tf.Tensor],
        max_length: int | None,
        *,
        with_offsets: bool = False,
        in_windows: bool = False,
        stride: int | None = None,
        most: int | None = None,
        limits_bytes: bool = True,
    ) -> Encoded:
        """`columns` holds the texts `[B]`, and perhaps their pairs.

        Args:
            in_windows, stride: the last texts are not cut, but read as `Windows.over` says.
            most: once over so many tokens are found, no further text is read.
            limits_bytes: False for an export, which has limits of its own.
        """
        recipe = self.recipe
        template = recipe.single if len(columns) == 1 else recipe.pair
        special_count = sum(isinstance(part, int) for part, _ in template)
        budget = None if max_length is None else max_length - special_count
        if budget is not None and budget < len(columns):
            raise ValueError(
                f"max_length={max_length} leaves no room beside {special_count} special tokens."
            )
        if recipe.prompt:
            columns = [tf.strings.join([recipe.prompt, columns[0]]), *columns[1:]]
        # Offsets count from a text's start, so that has to be read.
        has_margin = self._margin is not None and not (with_offsets and self._from_left)
        margin = self._margin.letter_count if self._margin and has_margin else None
        kept = (most and most // 2 * 2 + 2) if in_windows else budget  # An even number costs less.
        tokenize, width = partial(self._tokens, with_offsets), 3 if with_offsets else 1
        truncate = Truncation(tokenize, width, kept, self._from_left, margin, limits_bytes)
        texts = truncate(columns, most)
        if with_offsets and recipe.prompt:
            shift = len(recipe.prompt) * tf.constant([0, 1, 1])
            texts[0] = texts[0].with_values(tf.maximum(texts[0].values - shift, 0))
        counts = texts[-1].row_lengths()
        if budget is None or not in_windows:
            return assembled(template, texts, Windows.whole(counts))
        room = budget - (texts[0].row_lengths() if len(texts) == 2 else tf.zeros_like(counts))
        return assembled(template, texts, Windows.over(counts, room, budget, stride))

    def inputs(self, encoded: Encoded, unit: int = 1) -> dict[str, tf.Tensor]:
        """A model's inputs, padded on the right to a multiple of `unit`."""
        width = (encoded.tokens.bounding_shape(1) + unit - 1) // unit * unit
        real = tf.sequence_mask(encoded.tokens.row_lengths(), width)
        tokens = encoded.dense(encoded.tokens.values, real, self.recipe.pad_token or 0)
        types = {"token_types": encoded.dense(encoded.types, real)} if self.recipe.has_types else {}
        return {"tokens": tokens, "padding_mask": real} | types
