"""From rows of tokens back to texts."""

import tensorflow as tf

from keras_attention.support import checks
from keras_attention.text.pieces import BYTE
from keras_attention.text.recipes import SPACE, Recipe, Step
from keras_attention.text.steps import prepend_scheme
from keras_attention.text.strings import literal, replace, valid_utf8

# English that is written without the spaces which splitting put in.
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_KINDS = ("WordPiece", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip")


def _written(step: Step, piece: bytes, is_first: bool) -> bytes:
    """`piece` after one of the decoders of `tokenizer.json`."""
    kind = step["type"]
    if kind == "WordPiece":
        prefix = step.get("prefix", "##").encode()
        if not is_first:
            piece = piece.removeprefix(prefix) if piece.startswith(prefix) else b" " + piece
        is_joined = step.get("cleanup", True) and piece.decode().startswith(_JOINED)
        return piece[1:] if is_joined else piece
    if kind == "Metaspace":
        is_added = is_first and prepend_scheme(step) != "never"
        return piece.replace(SPACE.encode(), b"" if is_added else b" ")
    if kind == "Replace":
        return piece.replace(step["pattern"]["String"].encode(), step["content"].encode())
    if kind == "ByteFallback" and (match := BYTE.fullmatch(piece.decode())):
        return bytes.fromhex(match[1])
    if kind == "Strip" and is_first and step["start"]:
        return piece.removeprefix(step["content"].encode())
    return piece


class Decoder:
    """What a token adds to a text depends only on whether it is the first, so it is looked up."""

    def __init__(self, recipe: Recipe) -> None:
        for step in recipe.decoders:
            checks.choice("A decoder", step["type"], *_KINDS)
        pieces = {token: piece for piece, token in recipe.vocabulary.ids.items()}
        pieces |= {token: x.content for token, x in recipe.added.items()}
        self.token_count = max(pieces) + 1
        skipped = {token for token, x in recipe.added.items() if x.special}

        def written(token: int, is_first: bool) -> bytes:
            piece = pieces.get(token, "").encode()
            for step in recipe.decoders:
                piece = _written(step, piece, is_first)
            return piece if recipe.decoders or is_first else b" " + piece

        tokens = range(self.token_count)
        self._is_written = tf.constant([x in pieces and x not in skipped for x in tokens])
        self._first, self._later = (
            tf.constant([written(token, is_first) for token in tokens])
            for is_first in (True, False)
        )
        is_bpe = recipe.vocabulary.kind == "BPE"
        self._cleans_up = recipe.settings.get("clean_up_tokenization_spaces") and not is_bpe

    def __call__(self, tokens: tf.Tensor, lengths: tf.Tensor | None) -> tf.Tensor:
        # A model may have more tokens than its tokenizer, and labels may be negative.
        kept = (tokens >= 0) & (tokens < self.token_count)
        tokens = tf.where(kept, tokens, 0)
        kept &= tf.gather(self._is_written, tokens)
        if lengths is not None:
            kept &= tf.sequence_mask(lengths, tf.shape(tokens)[1])
        is_first = tf.equal(tf.cumsum(tf.cast(kept, tf.int32), axis=1), 1)
        pieces = tf.where(is_first, tf.gather(self._first, tokens), tf.gather(self._later, tokens))
        texts = valid_utf8(tf.strings.reduce_join(tf.where(kept, pieces, ""), axis=1))
        for spaced in _JOINED if self._cleans_up else ():
            texts = replace(texts, literal(spaced), spaced.strip())
        return texts
