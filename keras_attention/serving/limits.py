"""The limits of an export, and refusing a request before it costs anything."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_attention.convert.origin import Origin
from keras_attention.decoding.progress import map_tensors
from keras_attention.generation.conditions import Condition
from keras_attention.generation.inputs import Input
from keras_attention.support import checks

MAX_ROWS, MAX_TOKENS, MAX_LENGTH = 1024, 262_144, 32_768  # What "auto" stands for.
MOST_ANSWER_BYTES = 512 * 2**20
BYTES_A_TOKEN = 100  # Far above any tokenizer's mean, since a long text is cut to its first tokens.
# A text that gives few tokens is read to its end, at some 100 bytes of memory for each of its own.
BYTES_A_TOKEN_IN_ONE_TEXT = 32
BYTES_A_TOKEN_WITH_PADDING = 16 * BYTES_A_TOKEN_IN_ONE_TEXT  # No batch of 16 rows passes it.


class Limits(NamedTuple):
    """None stands for no limit. Padding counts only in the answer's size."""

    max_rows: int | None
    max_tokens: int | None
    max_length: int | None
    answer_bytes: int | None = MOST_ANSWER_BYTES
    takes_tokens: bool = True  # False if they are made in the server, which then pads none.

    @classmethod
    def of(
        cls,
        model: keras.Layer,
        max_rows: Any,
        max_tokens: Any,
        max_length: Any,
        positions: int | None,
    ) -> "Limits":
        """From the arguments of the export. `positions` is the number of learned ones, if any."""
        length = _limit("max_length", max_length, positions or _stated_length(model) or MAX_LENGTH)
        rows = _limit("max_rows", max_rows, MAX_ROWS)
        return cls(rows, _limit("max_tokens", max_tokens, MAX_TOKENS), least(length, positions))

    def of_request(self, name: str, x: tf.Tensor | tf.RaggedTensor) -> list[Condition]:
        """For the rows of one input, and for its bytes if it holds strings."""
        conditions = []
        if self.max_rows is not None and x.shape.rank:
            count = x.nrows() if isinstance(x, tf.RaggedTensor) else tf.shape(x)[0]
            expected = f"{name} must have at most max_rows={self.max_rows} rows."
            conditions.append(Condition(count <= self.max_rows, expected, count))
        if self.max_tokens is not None and x.dtype == tf.string:
            sizes, given = tf.cast(tf.strings.length(x), tf.int64), f"max_tokens={self.max_tokens}"
            for what, size, most in (
                (name, tf.reduce_sum(sizes), BYTES_A_TOKEN * self.max_tokens),
                (
                    f"One string of {name}",
                    tf.reduce_max(sizes),
                    BYTES_A_TOKEN_IN_ONE_TEXT * max(self.max_tokens, MAX_TOKENS),
                ),
            ):
                expected = f"{what} must have at most {most} bytes, given {given}."
                conditions.append(Condition(size <= most, expected, size))
        return conditions

    def of_padding(self, name: str, x: tf.Tensor) -> list[Condition]:
        """For an input of `preprocess`, which may pad what it makes of strings to one width."""
        if self.max_tokens is None or x.dtype != tf.string:
            return []
        longest = tf.reduce_max(tf.cast(tf.strings.length(x), tf.int64))
        size = tf.size(x, tf.int64) * tf.maximum(longest, 0)
        most = BYTES_A_TOKEN_WITH_PADDING * max(self.max_tokens, MAX_TOKENS)
        expected = (
            f"The strings of {name} times the bytes of the longest must be at most {most}, given "
            f"max_tokens={self.max_tokens}."
        )
        return [Condition(size <= most, expected, size)]

    def of_input(self, name: str, kind: Input, cost: tf.Tensor) -> list[Condition]:
        if not kind.counts_towards_max_length:
            return self.of_tokens(cost, kind.cost_unit)
        conditions = self.of_lengths(name, cost, kind.cost_unit)
        return conditions + self.of_tokens(checked(conditions, cost), kind.cost_unit)

    def of_lengths(
        self, name: str, lengths: tf.Tensor, unit: str = "real tokens"
    ) -> list[Condition]:
        if self.max_length is None:
            return []
        longest, most = tf.reduce_max(tf.cast(lengths, tf.int64)), self.max_length
        expected = f"A row of {name} must have at most {most} {unit}, given max_length={most}."
        return [Condition(longest <= most, expected, longest)]

    def of_tokens(self, lengths: tf.Tensor, unit: str = "real tokens") -> list[Condition]:
        """`lengths` holds each row's count."""
        if self.max_tokens is None:
            return []
        count = tf.reduce_sum(tf.cast(lengths, tf.int64))
        expected = f"The {unit} of all rows must be at most max_tokens={self.max_tokens}."
        return [Condition(count <= self.max_tokens, expected, count)]

    def of_answer(self, outputs: Iterable[tuple[Any, Sequence[Any]]]) -> list[Condition]:
        """`outputs` holds each one's dtype and sizes, which are numbers or tensors."""
        size = tf.constant(0, tf.float64)
        for dtype, sizes in outputs:
            size += math.prod(tf.cast(x, tf.float64) for x in sizes) * _item_size(dtype)
        return self._of_size(size)

    def of_response(self, response: Iterable[tf.Tensor]) -> list[Condition]:
        """The same for tensors that have been computed."""
        sizes = (
            tf.reduce_sum(tf.cast(tf.strings.length(x), tf.int64))
            if x.dtype == tf.string
            else tf.size(x, tf.int64) * x.dtype.size
            for x in response
        )
        return self._of_size(tf.cast(sum(sizes), tf.float64))

    def _of_size(self, size: tf.Tensor) -> list[Condition]:
        if self.answer_bytes is None:
            return []
        expected = (
            f"The answer, with its padding, must be at most {self.answer_bytes >> 20} MB: send "
            "fewer or narrower rows."
        )
        return [Condition(size <= self.answer_bytes, expected, tf.saturate_cast(size, tf.int64))]


def least(*limits: int | None) -> int | None:
    return min((x for x in limits if x is not None), default=None)


def _limit(name: str, value: Any, default: int) -> int | None:
    if not isinstance(value, str):
        count = checks.optional_count(name, value)
        return count and min(count, checks.INT32_MAX)
    if value != "auto":
        raise ValueError(f'{name} must be "auto", None or an integer. Received {value!r}.')
    return default


def _stated_length(model: keras.Layer) -> int | None:
    """The most positions that the model's checkpoint was made for."""
    config = origin.config if (origin := Origin.of(model)) else {}
    stated = config.get("max_position_embeddings") or config.get("n_positions")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if stated and rope.get("rope_type", rope.get("type")) == "yarn":  # It may state the old length.
        original = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(original * (rope.get("factor") or 1)))
    return stated


def _item_size(dtype: Any) -> int:
    dtype = tf.as_dtype(dtype)
    return max(dtype.size, 4 * dtype.is_floating)  # Half precision is sent as float32.


def one_for_each_row(name: str, values: tf.Tensor, batch_size: tf.Tensor) -> Condition:
    count = tf.shape(values)[0]
    expected = f"{name} must have one value for each row."
    return Condition(tf.equal(count, batch_size), expected, count)


def has_its_shape(name: str, x: tf.Tensor) -> Condition:
    """A server feeds whatever it is sent."""
    # As a string, since TensorFlow takes a rank or a fixed size from the signature unseen.
    sent = tf.strings.reduce_join(tf.strings.as_string(tf.raw_ops.Shape(input=x)), separator=", ")
    wanted = ", ".join("any" if n is None else str(n) for n in x.shape)
    holds = tf.strings.regex_full_match(sent, wanted.replace("any", r"\d+"))
    return Condition(holds, f"{name} must have the shape [{wanted}].", "the shape [" + sent + "]")


def asserts(conditions: Sequence[Condition]) -> list[tf.Operation]:
    return [
        tf.raw_ops.Assert(condition=holds, data=[f"{expected} Received", received], summarize=16)
        for holds, expected, received in conditions
    ]


def checked(conditions: Sequence[Condition], tensors: Any) -> Any:
    """Return the tensors once the conditions hold, so that their messages come before any other."""
    with tf.control_dependencies(asserts(conditions)):
        return map_tensors(tf.identity, tensors)
