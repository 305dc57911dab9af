"""The one public class of text. It imports TensorFlow only when it is used."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.files.hub import Folder, Location
from keras_attention.support import checks
from keras_attention.text.recipes import Recipe, recipe_of

_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Tokenizer:
    """A checkpoint's WordPiece, SentencePiece or byte-level BPE tokenizer, with the `text` extra.

    Make one with `from_huggingface`. Calling it, as `tokenizer(texts, pairs=None)`, turns strings
    `[B]` into a model's inputs: a dict of `tokens` and `padding_mask`, and of `token_types` if the
    model has them, each `[B,L]` and padded on the right. Bytes that are no UTF-8 read as U+FFFD.
    With `pad_to_multiple_of=`, L is rounded up to a multiple of that, so that XLA meets few shapes.

    With `offsets=True` it adds `offsets` `[B,L,2]`: the characters of its text at which each token
    starts and ends, and zeros for a special token. With `stride=`, a long text, or the second of a
    pair, is not cut. It becomes several rows that overlap by so many tokens, and `text_index`
    `[B]` says which text a row is of. The models pass over these keys.

    Attributes:
        max_length: the most tokens in a row, special ones included; None for no limit. A text is
            read only as far as these tokens need, and refused if that is megabytes too far.
        mask_token: the checkpoint's, or None if it has none.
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
        from keras_attention.text.labels import Seeds

        self._encoder, self._decoder = Encoder(recipe), Detokenizer(recipe)
        self._seeds = Seeds()
        self.max_length, self.pad_token = max_length, recipe.pad_token
        self.vocabulary_size, self.mask_token = self._decoder.token_count, recipe.roles.get("mask")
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
        self,
        texts: Any,
        pairs: Any = None,
        *,
        offsets: bool = False,
        stride: int | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> dict[str, Tensor]:
        from keras_attention.text import arguments

        columns, stride = (
            arguments.text_columns(texts, pairs),
            checks.optional_count("stride", stride, 0),
        )
        if stride is not None and self.max_length is None:
            raise ValueError(
                "stride needs the size of a window: give from_huggingface a max_length."
            )
        with_offsets = checks.choice("offsets", offsets, False, True)
        options = {"with_offsets": with_offsets, "in_windows": stride is not None, "stride": stride}
        encoded = self._encoder(columns, self.max_length, **options)
        inputs = self._encoder.inputs(encoded, _unit(pad_to_multiple_of))
        if offsets:
            inputs["offsets"] = encoded.dense(encoded.offsets, like=inputs["tokens"])
        if stride is not None:
            inputs["text_index"] = encoded.text_numbers
        return arguments.for_the_backend(inputs)

    @backend.untransformed
    def words(
        self,
        words: Any,
        labels: Any = None,
        *,
        class_names: Sequence[str] | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> Any:
        """Tokenize texts that are split into words, as they are when joined by spaces.

        A text of over `max_length` tokens becomes several rows, which overlap by a quarter.

        Args:
            words: a list of strings for each text, or a `tf.RaggedTensor`.
            labels: an integer for each word, in the same form.
            class_names: those of the labels. With them, a word's later tokens get its label too,
                with `I-` in place of `B-`. A pipeline splits "O'Brien" at its punctuation, and
                only so does the model learn to keep it whole.
            pad_to_multiple_of: as in a call.

        Returns:
            The inputs, with `text_index` `[B]`, and `word_index` `[B,L]`, which is -1 at special
            tokens and padding. With labels, the pair of those and labels `[B,L]`. Each word's label
            stands once, at its first token. Without `class_names`, all others are -100.

        Example:
            >>> inputs, labels = tokenizer.words([["Ada", "flew"]], [[1, 0]])  # doctest: +SKIP
        """
        from keras_attention.text import arguments
        from keras_attention.text.labels import of_words

        rows = arguments.word_rows(words, labels)
        found = of_words(
            self._encoder, *rows, self.max_length, _unit(pad_to_multiple_of), class_names
        )
        return arguments.for_the_backend(found[0] if labels is None else found)

    @backend.untransformed
    def mask(
        self, inputs: Mapping[str, Any], rate: float = 0.15, seed: int | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Choose tokens for a `MaskedLanguageModel` to predict, as for BERT.

        Of those chosen, 80% become `mask_token`, 10% a random token, and 10% stay. No special
        token is chosen. In `Dataset.map`, each epoch gets new choices unless there is a seed.

        Args:
            inputs: what a call of this tokenizer gave.
            rate: the chance that a token is chosen.
            seed: with it, the same inputs always get the same choices.

        Returns:
            The changed inputs, and labels `[B,L]`: the chosen tokens, and -100 elsewhere.

        Example:
            >>> inputs, labels = tokenizer.mask(tokenizer(["A fine film."]))  # doctest: +SKIP
        """
        from keras_attention.text import arguments
        from keras_attention.text.labels import masked

        if self.mask_token is None:
            raise ValueError("mask needs a tokenizer with a mask token, and this one has none.")
        if not (isinstance(inputs, Mapping) and {"tokens", "padding_mask"} <= set(inputs)):
            raise ValueError(
                "inputs must be what the tokenizer gave, with tokens and padding_mask."
            )
        if not 0 <= checks.number("rate", rate) <= 1:
            raise ValueError(f"rate must be from 0 to 1. Received {rate!r}.")
        given = arguments.token_rows(inputs["tokens"], None)[0], inputs["padding_mask"]
        own = self._seeds() if seed is None else checks.count("seed", seed, 0)
        found = masked(self._encoder.recipe, *given, rate, own)
        tokens, labels = arguments.for_the_backend(found)
        return {**inputs, "tokens": tokens}, labels

    @backend.untransformed
    def chat(
        self, conversations: Any, *, pad_to_multiple_of: int | None = None
    ) -> dict[str, Tensor]:
        """Conversations as inputs that end where the assistant's answer begins.

        They are those of the checkpoint's chat template, but a special token that is typed in a
        message stays text. A conversation is never cut: it is refused above `max_length`.

        Args:
            conversations: for each, a list of `{"role": …, "content": …}` that ends with the
                user's. A role is `"system"`, `"user"` or `"assistant"`. In a graph, pass a dict of
                `roles` and `contents`, strings `[B,M]`, with the role "" after a row's end.
            pad_to_multiple_of: as in a call.

        Example:
            >>> inputs = tokenizer.chat([[{"role": "user", "content": "Hi!"}]])  # doctest: +SKIP
        """
        from keras_attention.text import arguments, strings

        chat, most = self._chat, self.max_length
        encoded = chat.encoder([chat.texts(*arguments.messages(conversations))], most and most + 1)
        inputs = chat.encoder.inputs(encoded, _unit(pad_to_multiple_of))
        if most is not None:
            message = f"A conversation must have at most the tokenizer's max_length={most} tokens."
            fits = encoded.tokens.row_lengths() <= most
            inputs["tokens"] = strings.checked(inputs["tokens"], fits, message)
        return arguments.for_the_backend(inputs)

    @cached_property
    def _chat(self) -> Any:
        from keras_attention.text.chat import chat_of

        return chat_of(self._encoder)

    @backend.untransformed
    def decode(self, tokens: Any, lengths: Any = None) -> Tensor:
        """Tokens `[B,L]` as UTF-8 strings `[B]`, without the special tokens.

        `lengths` `[B]` says how many tokens of each row to read; by default all.
        """
        from keras_attention.text import arguments

        return arguments.for_the_backend(self._decoder(*arguments.token_rows(tokens, lengths)))


def _unit(pad_to_multiple_of: int | None) -> int:
    return checks.optional_count("pad_to_multiple_of", pad_to_multiple_of) or 1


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
    is_usual = recipe.class_name == "t5" or (
        recipe.vocabulary.kind == "BPE" and "cls" not in recipe.roles
    )
    return is_usual or bool(config.get("is_encoder_decoder"))
