"""Byte-level BPE, as in GPT-2: its patterns for splitting, and its merges by SentencePiece."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import tensorflow as tf

from keras_attention.support import checks
from keras_attention.text import strings
from keras_attention.text.alphabet import bytes_of
from keras_attention.text.recipes import Recipe
from keras_attention.text.strings import CUT, WHITESPACE, Lookup, checked, tensorflow_text

LONGEST = 2**21  # bytes in a word. SentencePiece takes some 200 bytes of memory for each.
_ENDING = r"|\s+(?!\S)|\s+"  # A run of whitespace leaves its last letter to the next word.
_LINE_ENDS = r"\s*[\r\n]+", r"\s*[\r\n]"
# Beside these, `splitter` is known to do just what that look-ahead does.
_ALTERNATIVES = {
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "(?i:'s", "'d)"),
    *(r" ?\p{L}+", r"[^\r\n\p{L}\p{N}]?\p{L}+", r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"),
    *(r" ?\p{N}+", r"\p{N}", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+", *_LINE_ENDS),
    *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
}
_SPARE = 0x100  # The letters from here on stand for no byte.
_NEVER = 2**31  # The rank of a pair that is not merged.


def splitter(pattern: str) -> Callable[[tf.Tensor], tf.RaggedTensor]:
    """From texts to words. RE2 has no look-ahead, so a cut is first put where it would act."""
    parts = pattern.removesuffix(_ENDING).split("|")
    has_line_ends = any(x in parts for x in _LINE_ENDS)
    is_known = pattern.endswith(_ENDING) and set(parts) <= _ALTERNATIVES
    if not is_known or (not has_line_ends and any(x.endswith(r"[\r\n]*") for x in parts)):
        raise ValueError(f"The tokenizer's pattern for splitting is not supported: {pattern}")
    last = r"\t\v\f\x{85}\pZ" if has_line_ends else WHITESPACE
    ahead = f"([{WHITESPACE}])([{last}][^{WHITESPACE}])"
    words = "|".join([*parts, r"\s+"]).replace(r"[^\s", f"[^{WHITESPACE}")
    words = words.replace(r"\s", f"[{WHITESPACE}]")
    return lambda x: strings.isolate(
        tf.strings.regex_replace(x, ahead, b"\\1" + CUT + b"\\2"), words
    )


class ByteEncoder:
    """From words `[n]` to their tokens `[n, None]`, and to each token's size in bytes.

    Hugging Face ranks a merge by its pair, and SentencePiece by the piece that it makes. They agree
    if a piece has the rank of the merge that ends its own encoding, and if pieces that do not
    encode to themselves are left out: inside a piece's span, merges go as they do for it alone.
    """

    def __init__(self, recipe: Recipe) -> None:
        ids, options = recipe.vocabulary.ids, recipe.model_options
        for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout", "byte_fallback"):
            checks.choice(f"The tokenizer's {key}", options.get(key) or None, None)
        ranks = {pair: rank for rank, pair in enumerate(recipe.vocabulary.merges)}
        model = strings.new_sentencepiece_model()
        model.trainer_spec.model_type = model.trainer_spec.BPE
        model.pieces.add(piece=chr(_SPARE + 1), type=model.SentencePiece.UNKNOWN)
        tokens, sizes, whole_words = [0], [0], dict[bytes, int]()
        for piece, token in ids.items():
            if (raw := bytes_of(piece)) is None:
                continue
            if (rank := _rank_of_last_merge(piece, ranks)) is not None:
                text = raw.decode("latin-1").replace("\0", chr(_SPARE))  # It refuses NUL.
                model.pieces.add(piece=text, score=-rank)
            elif options.get(
                "ignore_merges"
            ):  # A word that is this piece gets a letter of its own.
                whole_words[raw] = 0x10000 + len(whole_words)
                model.pieces.add(piece=chr(whole_words[raw]))
            else:
                continue
            tokens.append(token)
            sizes.append(len(raw))
        known = {bytes_of(piece) for piece in ids if len(piece) == 1}
        missing = bytes(x for x in range(256) if bytes([x]) not in known).decode("latin-1")
        if missing:  # Without an unknown token, Hugging Face drops these bytes.
            checks.choice("The tokenizer's unk_token", options.get("unk_token"), None)
        self._missing = missing and f"[{strings.literal(missing)}]+"
        self._whole_words = Lookup(whole_words, tf.string) if whole_words else None
        self._tokens, self._sizes = tf.constant(tokens), tf.constant(sizes, tf.int64)
        self._encode = tensorflow_text.SentencepieceTokenizer(model.SerializeToString()).tokenize

    def __call__(self, words: tf.Tensor, with_sizes: bool) -> tuple[tf.RaggedTensor, tf.Tensor]:
        distinct, places = tf.unique(words)
        message = f"A text holds a word of over {LONGEST} bytes: shorten it, or put spaces in."
        distinct = checked(distinct, tf.strings.length(distinct) <= LONGEST, message)
        letters = tf.strings.unicode_transcode(
            distinct, "ISO-8859-1", "UTF-8"
        )  # One for each byte.
        letters = strings.replace(letters, self._missing, "") if self._missing else letters
        letters = strings.replace(letters, r"\x00", chr(_SPARE))
        if self._whole_words is not None:
            own = self._whole_words(distinct)
            spelled = strings.texts_of(tf.maximum(own, 0), tf.range(tf.size(own, tf.int64) + 1))
            letters = tf.where(own < 0, letters, spelled)
        found = self._encode(letters)
        starts, lengths = (tf.gather(x, places) for x in (found.row_starts(), found.row_lengths()))
        pieces = strings.spans(found.values, starts, lengths)
        sizes = tf.gather(self._sizes, pieces.values) if with_sizes else None
        return pieces.with_values(tf.gather(self._tokens, pieces.values)), sizes


def _rank_of_last_merge(piece: str, ranks: Mapping[tuple[str, str], int]) -> int | None:
    """None if the merges leave the letters of `piece` in several parts."""
    parts: list[str] = [*piece]
    rank = 0
    while len(parts) > 1:
        found = [ranks.get(pair, _NEVER) for pair in pairwise(parts)]
        if (rank := min(found)) == _NEVER:
            return None
        at = found.index(rank)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return rank
