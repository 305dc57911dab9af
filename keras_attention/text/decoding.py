"""From rows of tokens back to texts."""

import re

import tensorflow as tf

from keras_attention.support import checks
from keras_attention.text.alphabet import bytes_of
from keras_attention.text.pieces import BYTE
from keras_attention.text.recipes import SPACE, Recipe, Step
from keras_attention.text.steps import prepend_scheme
from keras_attention.text.strings import joined, literal, replace, valid_utf8

# English that is written without the spaces which splitting put in.
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_KINDS = ("WordPiece", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip", "ByteLevel")
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")  # Whisper's tokenizer leaves these out of a text.
_EVEN_FOR_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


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
    if kind == "ByteLevel":
        return bytes_of(piece.decode()) or piece
    if kind == "Strip" and is_first and step["start"]:
        return piece.removeprefix(step["content"].encode())
    return piece


class Detokenizer:
    """What a token adds to a text depends only on whether it is the first, so it is looked up."""

    def __init__(self, recipe: Recipe) -> None:
        for step in recipe.decoders:
            checks.choice("A decoder", step["type"], *_KINDS)
        pieces = recipe.pieces
        self.token_count = max(pieces) + 1
        skipped = {token for token, x in recipe.added.items() if x.special}
        if recipe.class_name == "whisper":
            skipped |= {token for token, piece in pieces.items() if _TIMESTAMP.fullmatch(piece)}

        def written(token: int, is_first: bool) -> bytes:
            piece = pieces.get(token, "").encode()
            for step in recipe.decoders:
                piece = _written(step, piece, is_first)
            return piece if recipe.decoders or is_first else b" " + piece

        tokens = range(self.token_count)
        self._is_written = tf.constant([x in pieces and x not in skipped for x in tokens])
        self.later = tf.constant([written(token, is_first=False) for token in tokens])
        firsts = (
            None if recipe.is_byte_level else [written(token, is_first=True) for token in tokens]
        )
        self.first = self.later if firsts is None else tf.constant(firsts)
        is_cleanable = recipe.vocabulary.kind != "BPE" or recipe.settings.get(_EVEN_FOR_BPE)
        self._cleans_up = recipe.settings.get("clean_up_tokenization_spaces") and is_cleanable

    def __call__(self, tokens: tf.Tensor, lengths: tf.Tensor | None) -> tf.Tensor:
        return self._texts(self._kept(tokens, lengths))

    def continuation(
        self, earlier: tuple[tf.Tensor, tf.Tensor], new: tuple[tf.Tensor, tf.Tensor]
    ) -> tf.Tensor:
        """What the `new` tokens add to the text of the `earlier` ones. Each comes with lengths."""
        before = self._kept(*earlier)
        head, whole = self._texts(before), self._texts(tf.concat([before, self._kept(*new)], 1))
        size = tf.strings.length(head)
        # Cleaning up may take a space out of the earlier text's end, as in "it '" before "s".
        size -= tf.cast(tf.not_equal(tf.strings.substr(whole, size * 0, size), head), tf.int32)
        return valid_utf8(tf.strings.substr(whole, size, tf.strings.length(whole)))

    def _kept(self, tokens: tf.Tensor, lengths: tf.Tensor | None) -> tf.RaggedTensor:
        # A model may have more tokens than its tokenizer, and labels may be negative.
        kept = (tokens >= 0) & (tokens < self.token_count)
        kept &= tf.gather(self._is_written, tf.where(kept, tokens, 0))
        if lengths is not None:
            kept &= tf.sequence_mask(lengths, tf.shape(tokens)[1])
        counts = tf.math.count_nonzero(kept, axis=1)
        return tf.RaggedTensor.from_row_lengths(tokens[kept], counts, validate=False)

    def _texts(self, tokens: tf.RaggedTensor) -> tf.Tensor:
        is_first = tf.equal(tf.ragged.range(tokens.row_lengths()).values, 0)
        first, later = (tf.gather(x, tokens.values) for x in (self.first, self.later))
        texts = valid_utf8(joined(tokens.with_values(tf.where(is_first, first, later))))
        for spaced in _JOINED if self._cleans_up else ():
            texts = replace(texts, literal(spaced), spaced.strip())
        return texts
