"""The one public class of text. It imports TensorFlow only when it is used."""

from typing import Any

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.files.hub import Folder, Location
from keras_attention.support import checks
from keras_attention.text.recipes import Recipe, recipe_of

_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Tokenizer:
    """A checkpoint's WordPiece or SentencePiece tokenizer, with the `text` extra.

    Make one with `from_huggingface`. Calling it, as `tokenizer(texts, pairs=None)`, turns strings
    `[B]` into a model's inputs: a dict of `tokens` and `padding_mask`, and of `token_types` if the
    model has them, each `[B,L]` and padded on the right. Bytes that are no UTF-8 read as U+FFFD.
    With `pad_to_multiple_of=`, L is rounded up to a multiple of that, so that XLA meets few shapes.

    Attributes:
        max_length: the most tokens in a row, special ones included; None for no limit. A text is
            read only as far as these tokens need, and refused if that is megabytes too far.
        pad_token: the checkpoint's, or None if it has none. Rows are then padded with 0.
        vocabulary_size: the number of tokens.

    Example:
        >>> tokenizer = ka.text.Tokenizer.from_huggingface("google-t5/t5-small")  # doctest: +SKIP
        >>> tokenizer.decode(tokenizer(["Hello there."])["tokens"]).numpy()  # doctest: +SKIP
        array([b'Hello there.'], dtype=object)
    """

    def __init__(self, recipe: Recipe, max_length: int | None) -> None:
        if not isinstance(recipe, Recipe):
            raise ValueError("Make a Tokenizer with Tokenizer.from_huggingface(name_or_directory).")
        from keras_attention.text.decoding import Detokenizer
        from keras_attention.text.encoding import Encoder

        self._encoder, self._decoder = Encoder(recipe), Detokenizer(recipe)
        self.max_length, self.pad_token = max_length, recipe.pad_token
        self.vocabulary_size = self._decoder.token_count
        self._stated_length: int | None = None  # The checkpoint's, unless a user chose another.

    @classmethod
    def from_huggingface(
        cls,
        name_or_directory: Location,
        *,
        max_length: int | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: Location | None = None,
    ) -> "Tokenizer":
        """Read a checkpoint's tokenizer files. What is not supported is named in a `ValueError`.

        Args:
            name_or_directory, revision, subfolder, token, cache_dir: as in `ka.from_huggingface`.
            max_length: longer rows are cut to this, the longer text of a pair first. By default it
                is the length at which the checkpoint's library cuts: sentence-transformers'
                `max_seq_length`, or else `model_max_length`. The tokenizer of a language model or
                an encoder-decoder cuts nothing by default, since a prompt needs its end.
        """
        max_length = checks.optional_count("max_length", max_length)
        folder = Folder(name_or_directory, revision, subfolder, token, cache_dir)
        try:
            recipe = recipe_of(folder)
        except (KeyError, TypeError, UnicodeError) as error:
            raise ValueError(
                f"The tokenizer files of {folder.name} are damaged: {error!r}"
            ) from error
        limit = recipe.settings.get("model_max_length", recipe.settings.get("max_len"))
        # transformers writes a huge number for no limit.
        if max_length is not None or not limit or limit >= 2**31:
            return cls(recipe, max_length)
        tokenizer = cls(recipe, None if _reads_prompts(folder, recipe) else int(limit))
        tokenizer._stated_length = int(limit)
        return tokenizer

    @backend.untransformed
    def __call__(
        self, texts: Any, pairs: Any = None, *, pad_to_multiple_of: int | None = None
    ) -> dict[str, Tensor]:
        from keras_attention.text import arguments

        columns = arguments.text_columns(texts, pairs)
        unit = checks.optional_count("pad_to_multiple_of", pad_to_multiple_of) or 1
        return arguments.for_the_backend(self._encoder(columns, self.max_length, unit))

    @backend.untransformed
    def decode(self, tokens: Any, lengths: Any = None) -> Tensor:
        """Tokens `[B,L]` as UTF-8 strings `[B]`, without the special tokens.

        `lengths` `[B]` says how many tokens of each row to read; by default all.
        """
        from keras_attention.text import arguments

        return arguments.for_the_backend(self._decoder(*arguments.token_rows(tokens, lengths)))


def _reads_prompts(folder: Folder, recipe: Recipe) -> bool:
    """Whether the checkpoint's model generates from a text, and does not embed or classify it."""
    if folder.find("modules.json"):  # sentence-transformers wrote it.
        return False
    config = folder.json("config.json")
    names = config.get("architectures") or ()
    if any(name.endswith(_GENERATING) for name in names):
        return True
    if any("For" in name or name.endswith("EncoderModel") for name in names):
        return False
    # A model without a head, such as T5Model, may generate too. Encoders seldom have these kinds.
    is_usual = recipe.class_name == "t5" or recipe.vocabulary.kind == "BPE"
    return is_usual or bool(config.get("is_encoder_decoder"))
