"""`Generative`: the public methods of a model that generates."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_attention import backend
from keras_attention.decoding.plan import Rules, StopSequences, StopTokens
from keras_attention.decoding.prefix_cache import PrefixCache
from keras_attention.decoding.search import Generation, best_candidate
from keras_attention.decoding.strategy import Strategy
from keras_attention.generation.call import Call
from keras_attention.generation.decoder import Decoder
from keras_attention.generation.defaults import HasGenerationDefaults, checked_defaults
from keras_attention.generation.inputs import Input
from keras_attention.support import checks


class Generative(HasGenerationDefaults):
    """A mixin that gives a model `generate`, `stream` and a generating export.

    Put it before `keras.Model` among the bases, and write `make_decoder`.

    Example:
        >>> class Bigrams(ka.generation.Decoder):
        ...     prompt, vocabulary_size = ka.generation.Tokens(9), 9
        ...     def __init__(self, table):
        ...         self.table = table
        ...     def start(self, prompt, decoder_prompt, capacity):
        ...         return None, None, prompt
        ...     def step(self, context, cache, tokens):
        ...         return self.table(tokens), cache
        >>> class Writer(ka.Generative, keras.Model):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.table = keras.layers.Embedding(9, 9)
        ...     def call(self, tokens):
        ...         return self.table(tokens)
        ...     def make_decoder(self):
        ...         return Bigrams(self.table)
        >>> model = Writer()
        >>> _ = model(np.array([[1]]))
        >>> tuple(model.generate([[3, 4], [5]], max_new_tokens=2).tokens.shape)
        (2, 2)
    """

    built: bool

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.get_config is keras.Model.get_config:  # `generation_defaults` would not be saved.
            raise TypeError(f"{cls.__name__} must list ka.Generative before keras.Model.")

    def make_decoder(self) -> Decoder:
        """A new `ka.generation.Decoder` over this model's layers. Each call asks for one."""
        raise NotImplementedError(f"{type(self).__name__} must define make_decoder().")

    def _checked_decoder(self) -> Decoder:
        decoder, name = self.make_decoder(), type(self).__name__
        if not self.built:
            raise ValueError(f"This {name} has no weights yet: call or fit it before it generates.")
        if not (isinstance(decoder, Decoder) and isinstance(getattr(decoder, "prompt", 0), Input)):
            raise ValueError(
                f"{name}.make_decoder must return a ka.generation.Decoder whose prompt is Tokens, "
                f"Features or Images. Received {decoder!r}."
            )
        checks.count("The decoder's vocabulary_size", getattr(decoder, "vocabulary_size", None))
        if decoder.start_token is None and not decoder.prompt.is_text:
            raise ValueError(f"A decoder over {decoder.prompt.name} needs a start_token.")
        self._share_special_tokens(decoder)
        for key, x in vars(decoder).items():
            if keras.ops.is_tensor(x) and not isinstance(x, keras.Variable):
                raise ValueError(
                    f"The decoder holds the tensor {key}, which would go stale in a compiled "
                    "program. Compute it in start or step."
                )
        return decoder

    def _share_special_tokens(self, decoder: Decoder) -> None:
        """The model's `pad_token` and `end_token`, if it has them, hold for its decoder too."""
        for name in ("pad_token", "end_token"):
            if getattr(decoder, name) is None:
                setattr(decoder, name, getattr(self, name, None))
        theirs = getattr(decoder.prompt, "pad_token", None)
        if decoder.prompt.is_text and (own := getattr(self, "pad_token", theirs)) != theirs:
            raise ValueError(
                f"The model has pad_token={own}, but its decoder's prompt has pad_token={theirs}. "
                "Make that prompt as Tokens(vocabulary_size, pad_token=model.pad_token)."
            )

    def _new_call(self, arguments: dict[str, Any]) -> Call:
        given = {name: x for name, x in arguments.items() if x is not None or name == "tokens"}
        defaults = checked_defaults(self.generation_defaults)
        return Call(self, self._checked_decoder(), defaults, given)

    @backend.untransformed
    def generate(
        self,
        tokens: Any,
        *,
        max_new_tokens: int | Sequence[int] | None = None,
        max_length: int | None = None,
        padding_mask: Any = None,
        strategy: Strategy | None = None,
        stop_tokens: StopTokens = None,
        stop_sequences: StopSequences = None,
        rules: Rules = None,
        decoder_prompt: Any = None,
        prefix_cache: PrefixCache | None = None,
        jit_compile: bool = True,
    ) -> Generation:
        """Produce new tokens for a batch of prompts, in one compiled loop.

        The first call compiles. Sizes are rounded to a few, so that most later calls do not.
        An argument that is None is taken from the model's `generation_defaults`, if they hold it.

        Args:
            tokens: `[B, P]`, padded on either side, or rows of different lengths: the prompts of
                a language model, or the encoder's input of a sequence-to-sequence one.
                Other models take their features or images here. It may also be the dict that a
                tokenizer gives, ours or a Hugging Face one, which holds the padding mask. For this
                library's models, such a dict may hold a `condition`, `embeddings` in place of
                `tokens`, and the prompt's `coordinates`. A language model also takes
                `prefix_lengths`, and with `coordinates` it needs `new_coordinates`, one for each
                new token.
            max_new_tokens: The most tokens to produce for a row: one integer, or one for each row.
            max_length: In place of `max_new_tokens`, the most tokens that the longest prompt and
                its new tokens may have together. A decoder's prompt begins with `start_token`.
            padding_mask: `[B, P]`, true at real tokens. By default, those other than `pad_token`.
            strategy: `ka.decoding.Greedy()` by default, `Sample(...)` or `Beam(...)`.
            stop_tokens: The token or tokens that end a row; by default the model's `end_token`.
                `()` never stops.
            stop_sequences: Runs of new tokens that end a row, such as `[[198, 198]]`.
            rules: Objects such as `ka.decoding.MinLength(4)`, which edit each step's logits.
            decoder_prompt: For a sequence-to-sequence model, the tokens with which each answer
                begins after `start_token`, given as `tokens` are; one row may serve all. They are
                no part of the result. The first may be a `ka.decoding.OneOf`.
            prefix_cache: For a language model, a `ka.decoding.PrefixCache`.
            jit_compile: Whether to use XLA. torch has none, and runs the loop step by step.

        Returns:
            A `Generation` of the new tokens only. Under beam search, each row's best beam.

        Example:
            >>> model = ka.LanguageModel(11, model_size=8, head_count=2, layer_count=1)
            >>> result = model.generate([[3, 4, 5], [6]], max_new_tokens=4, stop_tokens=())
            >>> tuple(result.tokens.shape), keras.ops.convert_to_numpy(result.lengths).tolist()
            ((2, 4), [4, 4])
        """
        return best_candidate(self._new_call(locals()).candidates())

    @backend.untransformed
    def generate_candidates(
        self,
        tokens: Any,
        *,
        max_new_tokens: int | Sequence[int] | None = None,
        max_length: int | None = None,
        padding_mask: Any = None,
        strategy: Strategy | None = None,
        stop_tokens: StopTokens = None,
        stop_sequences: StopSequences = None,
        rules: Rules = None,
        decoder_prompt: Any = None,
        prefix_cache: PrefixCache | None = None,
        jit_compile: bool = True,
    ) -> Generation:
        """Decode as `generate` does, with the same arguments, and keep every beam.

        Returns:
            A `Generation` with the beams on axis 1, best first; `Greedy` and `Sample` have one.

        Example:
            >>> model = ka.LanguageModel(11, model_size=8, head_count=2, layer_count=1)
            >>> beam = ka.decoding.Beam(3)
            >>> result = model.generate_candidates([[3, 4]], max_new_tokens=5, strategy=beam)
            >>> tuple(result.tokens.shape), tuple(result.scores.shape)
            ((1, 3, 5), (1, 3))
        """
        return self._new_call(locals()).candidates()

    @backend.untransformed
    def stream(
        self,
        tokens: Any,
        *,
        max_new_tokens: int | Sequence[int] | None = None,
        max_length: int | None = None,
        padding_mask: Any = None,
        strategy: Strategy | None = None,
        stop_tokens: StopTokens = None,
        stop_sequences: StopSequences = None,
        rules: Rules = None,
        decoder_prompt: Any = None,
        prefix_cache: PrefixCache | None = None,
        jit_compile: bool = True,
    ) -> Iterator[np.ndarray]:
        """Decode as `generate` does, with the same arguments, and give the tokens as they come.

        The prompts are checked and read at once. The first token comes as soon as it is chosen, and
        a later one within about 0.1 s. Beam search cannot stream, as it revises its past.

        Returns:
            An iterator of int32 NumPy arrays `[B]`, one for each step until every row has ended.
            A row that has ended gets `pad_token`, or else `end_token`. You may stop early.

        Example:
            >>> model = ka.LanguageModel(11, model_size=8, head_count=2, layer_count=1)
            >>> [step.shape for step in model.stream([[3, 4], [5]], max_new_tokens=3)]
            [(2,), (2,), (2,)]
        """
        return self._new_call(locals()).stream()
