"""Tokenizing the texts of a request or of a `Pipeline`: what is cut, and what is refused."""

from typing import NamedTuple

import tensorflow as tf

from keras_attention.generation.conditions import Condition
from keras_attention.generation.decoder import Decoder
from keras_attention.models.signature import Signature
from keras_attention.serving.limits import MAX_TOKENS, Limits, checked, least
from keras_attention.text import Tokenizer
from keras_attention.text.encoding import Encoder
from keras_attention.text.rows import Encoded

_UNCOUNTED = "more than that; tokenizing stopped at the limit"


class Reader(NamedTuple):
    encoder: Encoder
    kept: int | None  # The length to which a text is cut, or that of a window.
    allowed: dict[str, int]  # By their names, the lengths above which a row is refused.
    limits: Limits
    in_windows: bool = False
    limits_bytes: bool = False  # As the tokenizer does on its own.

    @classmethod
    def of(
        cls, served: Signature | Decoder, tokenizer: Tokenizer, limits: Limits, **options: bool
    ) -> "Reader":
        own, stated = tokenizer.max_length, tokenizer._stated_length
        allowed = {"max_length": limits.max_length, "max_tokens": limits.max_tokens}
        kept = None
        if isinstance(served, Signature) and not served.is_of_prompts:
            kept = least(own or stated, served.max_length)
            if options.get("in_windows"):
                kept = least(kept, limits.max_length) if kept else None
        elif isinstance(served, Signature) or served.start_token is None:  # It needs its end.
            allowed["the tokenizer's max_length"] = None if own == stated else own
        elif own not in (None, stated):  # A text to translate is cut only if asked.
            kept = least(own, served.prompt.max_length)
        given = {name: x for name, x in allowed.items() if x is not None}
        return cls(tokenizer._encoder, kept, given, limits, **options)

    def __call__(self, columns: list[tf.Tensor]) -> Encoded:
        """Tokenizing stops as soon as a limit is passed."""
        limits, in_windows = self.limits, self.in_windows and self.kept is not None
        if len(columns) == 2 and limits.max_tokens is not None and not in_windows:
            # It may be read to its end, since the text with more tokens keeps an odd one.
            size = tf.reduce_max(tf.pad(tf.minimum(*map(tf.strings.length, columns)), [[0, 1]]))
            cap = max(limits.max_tokens, MAX_TOKENS)
            expected = (
                f"The shorter text of a pair must have at most {cap} bytes, given "
                f"max_tokens={limits.max_tokens}."
            )
            columns = checked([Condition(tf.cast(size, tf.int64) <= cap, expected, size)], columns)
        name = min(self.allowed, key=self.allowed.__getitem__, default=None)
        most = None if name is None else self.allowed[name]
        encoded = self.encoder(
            columns,
            least(self.kept, most and most + 1),
            with_offsets=self.in_windows,
            in_windows=in_windows,
            most=limits.max_tokens,
            limits_bytes=self.limits_bytes,
        )
        lengths, conditions = encoded.tokens.row_lengths(), []
        if most is not None:
            expected = f"A row of text must have at most {most} tokens, given {name}={most}."
            conditions.append(Condition(tf.reduce_all(lengths <= most), expected, _UNCOUNTED))
        lengths = checked(conditions, lengths)
        conditions += [x._replace(received=_UNCOUNTED) for x in limits.of_tokens(lengths)]
        return encoded._replace(tokens=checked(conditions, encoded.tokens))


def new_texts(
    tokenizer: Tokenizer,
    earlier: tuple[tf.Tensor, tf.Tensor | None] | None,
    new: tuple[tf.Tensor, tf.Tensor],
) -> tf.Tensor:
    """What generation has added to the `earlier` tokens, if they are text. Each has its lengths."""
    decoder = tokenizer._decoder
    return decoder(*new) if earlier is None else decoder.continuation(earlier, new)
