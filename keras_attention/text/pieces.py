"""From words to tokens, by TensorFlow Text's WordPiece and SentencePiece."""

import re
from collections.abc import Callable

import tensorflow as tf

from keras_attention.support import checks
from keras_attention.text.byte_level import ByteEncoder
from keras_attention.text.recipes import Recipe
from keras_attention.text.strings import new_sentencepiece_model, rows_of_values, tensorflow_text

BYTE = re.compile(r"<0x([0-9A-F]{2})>")
WordEncoder = Callable[[tf.Tensor, bool], tuple[tf.RaggedTensor, tf.Tensor]]
"""From words `[n]` to their int32 tokens `[n, None]`, and if asked to their sizes in bytes."""


def word_encoder(recipe: Recipe) -> WordEncoder:
    if recipe.is_byte_level:
        return ByteEncoder(recipe)
    ids = recipe.vocabulary.ids
    # Where a file lists a piece twice, the last one counts. No word holds a space.
    pieces = [f" {token}" for token in range(max(recipe.unknown_token, *ids.values()) + 1)]
    for piece, token in ids.items():
        pieces[token] = piece or pieces[token]
    return (_wordpiece if recipe.vocabulary.kind == "WordPiece" else _sentencepiece)(recipe, pieces)


def _wordpiece(recipe: Recipe, pieces: list[str]) -> WordEncoder:
    longest = recipe.model_options.get("max_input_chars_per_word", 100)
    matcher = tensorflow_text.FastWordpieceTokenizer(
        pieces,
        suffix_indicator=recipe.model_options.get("continuing_subword_prefix", "##"),
        max_bytes_per_word=4 * longest + 1,
        token_out_type=tf.int32,
        unknown_token=pieces[recipe.unknown_token],
        no_pretokenization=True,
    )

    def encode(words: tf.Tensor, with_sizes: bool) -> tuple[tf.RaggedTensor, tf.Tensor]:
        is_long = tf.strings.length(words, "UTF8_CHAR") > longest
        short = tf.where(is_long, pieces[recipe.unknown_token], words)
        tokens, starts, ends = matcher.tokenize_with_offsets(short)
        if not with_sizes:
            return tokens, None
        whole = tf.cast(tf.strings.length(words), tf.int64)
        whole, is_long = (
            tf.gather(x, rows_of_values(tokens.row_limits())) for x in (whole, is_long)
        )
        return tokens, tf.where(is_long, whole, ends.values - starts.values)

    return encode


def _sentencepiece(recipe: Recipe, pieces: list[str]) -> WordEncoder:
    model = new_sentencepiece_model()
    spec, scores, options = model.trainer_spec, recipe.vocabulary.scores, recipe.model_options
    is_bpe = recipe.vocabulary.kind == "BPE"
    for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout", "ignore_merges"):
        checks.choice(f"The tokenizer's {key}", options.get(key) or None, None)
    has_bytes = sum(BYTE.fullmatch(piece) is not None for piece in pieces) == 256
    spec.byte_fallback = has_bytes and options.get("byte_fallback", is_bpe)
    if is_bpe and not spec.byte_fallback:
        checks.choice("The tokenizer's fuse_unk", options.get("fuse_unk", True), True)
    spec.model_type = spec.BPE if is_bpe else spec.UNIGRAM
    for token, piece in enumerate(pieces):
        entry = model.pieces.add(piece=piece, score=scores.get(piece, 0.0))
        if token == recipe.unknown_token:
            entry.type = entry.UNKNOWN
        elif spec.byte_fallback and BYTE.fullmatch(piece):
            entry.type = entry.BYTE
        elif is_bpe and len(piece) > 1 and piece not in scores:  # No merge makes it.
            entry.type = entry.CONTROL
    matcher = tensorflow_text.SentencepieceTokenizer(model.SerializeToString())
    settle = None if is_bpe else _ordering_ties(pieces)
    sizes = [1 if x.type == x.BYTE else len(x.piece.encode()) for x in model.pieces]

    def encode(words: tf.Tensor, with_sizes: bool) -> tuple[tf.RaggedTensor, tf.Tensor]:
        tokens, *bounds = (
            matcher.tokenize_with_offsets(words) if with_sizes else [matcher.tokenize(words)]
        )
        tokens = settle(tokens) if settle else tokens
        if not with_sizes:
            return tokens, None
        own = tf.gather(tf.constant(sizes, tf.int64), tokens.values)
        spanned = tf.cast(bounds[1].values - bounds[0].values, tf.int64)
        return tokens, tf.where(tf.equal(tokens.values, recipe.unknown_token), spanned, own)

    return encode


def _ordering_ties(pieces: list[str]) -> Callable[[tf.RaggedTensor], tf.RaggedTensor]:
    """Pieces that repeat one string, as "00" and "000" do, score the same in any order.

    SentencePiece leaves their order to rounding. Hugging Face puts the longer one last.
    """
    repeated = [piece[: (piece * 2).find(piece, 1)] for piece in pieces]
    numbers = {text: number for number, text in enumerate(repeated)}
    roots = tf.constant([numbers[text] for text in repeated], tf.int64)
    lengths, longest = tf.constant([*map(len, pieces)], tf.int64), max(map(len, pieces))

    def settled(tokens: tf.RaggedTensor) -> tf.RaggedTensor:
        rows = rows_of_values(tokens.row_limits())
        kinds = rows * len(pieces) + tf.gather(roots, tokens.values)
        runs = tf.cumsum(tf.cast(tf.not_equal(kinds, tf.roll(kinds, 1, 0)), tf.int64))
        # Equal keys are equal tokens, so that an endless run leaves only a few to sort.
        keys = runs * longest + tf.gather(lengths, tokens.values)
        keys, places, counts = tf.unique_with_counts(keys)
        order = tf.argsort(keys)
        distinct = tf.math.unsorted_segment_max(tokens.values, places, tf.size(keys))
        repeats = rows_of_values(tf.cumsum(tf.gather(counts, order)))
        return tokens.with_values(tf.gather(tf.gather(distinct, order), repeats))

    return settled
