"""`Decoder`: all that generation knows of a model."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import keras
from keras import ops

from keras_attention.backend.compilation import loop_while
from keras_attention.backend.types import Shape, Tensor
from keras_attention.decoding.progress import for_each_beam, map_tensors
from keras_attention.generation.inputs import Input
from keras_attention.generation.rows import Rows, array_library
from keras_attention.generation.runtime import Runtime
from keras_attention.support import checks
from keras_attention.support.tensors import fill, with_axes


class Resizing(Protocol):
    """How to resize a decoder's cache. A decoder that has this also takes rows of padding alone."""

    def grow(self, cache: Any, capacity: Tensor) -> Any:
        """`cache` with a capacity that is no smaller."""

    def trim_range(self, cache: Any) -> tuple[Tensor, Tensor]:
        """The fewest and the most tokens to which each row can be trimmed, both `[B]`."""

    def trim(self, cache: Any, rows: Tensor, lengths: Tensor, capacity: int) -> Any:
        """A new cache that holds the first `lengths` tokens of the `rows` of `cache`."""


@runtime_checkable
class Decoder(Protocol):
    """How a model decodes. Subclass it, set the attributes, and write `start` and `step`.

    Generation calls `start` once, `prefill` for all of the text but each row's last token, and
    `step` from that token on. Write them with `keras.ops`, since they are compiled and exported.

    The cache and the context are each any nest of tensors with the batch on axis 0, or None. A
    step keeps the cache's shapes and dtypes, and beam search reorders its rows. The context is
    what no step changes, such as an encoder's output. The decoder itself may hold layers and
    variables, but no tensor, which a compiled program would keep after the weights had changed.

    Attributes:
        prompt: what a prompt is: `Tokens`, `Features` or `Images`.
        vocabulary_size: the number of logits.
        start_token: the token with which every answer begins. None, the default, if the new
            tokens continue the prompt.
        end_token: the token, or tokens, at which a row stops; by default the model's, if any.
        pad_token: fills a row after its end; by default the model's, or else the end token.
        max_length: the most tokens that the cache can hold, if positions are learned.

    Example:
        >>> class Counting(ka.generation.Decoder):  # Favours the token after the last one.
        ...     prompt, vocabulary_size = ka.generation.Tokens(9), 9
        ...     def start(self, prompt, decoder_prompt, capacity):
        ...         return None, None, prompt
        ...     def step(self, context, cache, tokens):
        ...         return keras.ops.one_hot(tokens + 1, 9), cache
    """

    prompt: Input
    vocabulary_size: int
    start_token: int | None = None
    end_token: int | Sequence[int] | None = None
    pad_token: int | None = None
    max_length: int | None = None

    @abstractmethod
    def start(self, prompt: Rows, decoder_prompt: Any, capacity: Tensor) -> tuple[Any, Any, Rows]:
        """Give the context, an empty cache, and the text that is to be read first.

        Args:
            prompt: the prompts and their mask.
            decoder_prompt: `Rows` of the start token and of `generate`'s `decoder_prompt`; None
                without a `start_token`. The text is this, or else `prompt`.
            capacity: the most tokens that a row of the cache will have to hold.
        """

    def prefill(self, context: Any, cache: Any, chunk: Rows) -> Any:
        """The cache with the real tokens of `chunk` added. By default it takes a step for each."""

        def read_column(carried: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
            column, before = carried
            tokens, is_real = (ops.take(x, column, axis=1) for x in chunk)

            def choose(new: Tensor, old: Tensor) -> Tensor:
                axes = [] if old is None else range(1, len(old.shape))
                return old if old is None else ops.where(with_axes(is_real, *axes), new, old)

            copy = map_tensors(lambda x: x, before)  # A step may change a dict in place.
            after = checked_step(self, context, copy, fill(is_real, tokens, 0))[1]
            return column + 1, keras.tree.map_structure(choose, after, before)

        check_batch_axes(cache, chunk.values.shape[0])
        width, first = ops.shape(chunk.values)[1], ops.zeros((), "int32")
        return loop_while(lambda carried: carried[0] < width, read_column, (first, cache))[1]

    @abstractmethod
    def step(self, context: Any, cache: Any, tokens: Tensor) -> tuple[Tensor, Any]:
        """From one real token in each row, `[B]`, to the next logits `[B,V]` and the new cache."""

    # The rest lets this package's own decoders go faster. The defaults suit any other.

    _resizing: Resizing | None = None
    _prefill_empty: Callable[[Any, Any, Rows], Any] | None = None  # For a cache without tokens.
    _compiles_itself: bool = False  # `start` and `prefill` go through `Runtime.run` themselves.
    _max_default_length: int | None = None  # If a default length must stop short of `max_length`.
    _row_inputs: Mapping[str, Shape] = {}  # Floats that every request must send, by name.
    # From a dict of prompts and a padding mask, to a decoder that has taken what else the dict
    # holds, and the prompts alone. It gives None if the dict holds nothing else.
    _with_extras: Callable[[Mapping[str, Any], Any], "tuple[Decoder, Rows] | None"] | None = None

    def _use(self, runtime: Runtime) -> None:
        """Called before `start`, with what will run this generation."""

    def _for_beams(self, context: Any, beam_size: int) -> Any:
        """The context as `step` takes it when each prompt has `beam_size` rows."""
        return for_each_beam(context, beam_size)


def checked_step(decoder: Decoder, context: Any, cache: Any, tokens: Tensor) -> tuple[Tensor, Any]:
    """`decoder.step`, with a clear error where a backend's loop would give an obscure one."""
    before, name = _paths(cache), f"{type(decoder).__name__}.step"
    result = decoder.step(context, cache, tokens)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(f"{name} must return the pair (logits, cache). Received {result!r}.")
    sizes = None, decoder.vocabulary_size
    checks.shape(f"{name}'s logits", ops.convert_to_tensor(result[0]), "B, vocabulary_size", sizes)
    if (after := _paths(result[1])) != before:
        raise ValueError(
            f"{name} must return a cache that is nested like the one from start, whose tensors are "
            f"at {before}. Received tensors at {after}."
        )
    return result[0], result[1]


def _paths(cache: Any) -> list[str]:
    leaves = keras.tree.flatten_with_path(cache)
    return ["cache" + "".join(f"[{key!r}]" for key in path) for path, _ in leaves]


def check_batch_axes(nest: Any, row_count: int | None) -> None:
    for x in keras.tree.flatten(nest):
        if x is not None and not checks.fits(x.shape[:1], (row_count,)):
            raise ValueError(
                "Each tensor of the context and of the cache needs the batch on axis 0. Received "
                f"one of shape {tuple(x.shape)} for {row_count} rows."
            )


def text_of(decoder: Decoder, prompt: Rows, decoder_prompt: Rows | None) -> Rows:
    """The tokens that the new ones follow. `decoder_prompt` begins with the start token."""
    if decoder.start_token is None or decoder_prompt is not None:
        return decoder_prompt or prompt
    library = array_library(prompt.values)
    ones = library.ones((library.shape(prompt.values)[0], 1), "int32")
    return Rows(ones * decoder.start_token, ones > 0)
