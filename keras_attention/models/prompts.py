"""Turns what a caller gives as tokens into a model's input, and says what makes it valid."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention.backend import densify, is_concrete
from keras_attention.backend.types import Tensor
from keras_attention.support import checks

STRIDE = 256
SHORT_BUCKETS = (128, 64, 32, 16)


class Rule(NamedTuple):
    """A condition on a request. Python raises if it fails, and an export asserts it."""

    holds: Tensor
    expected: str
    received: Tensor


def bucket_length(length: Any, max_length: int | None) -> Any:
    """Round a length, an `int` or a tensor, up to 16, 32, 64, 128 or a multiple of 256."""
    library = np if isinstance(length, int) else ops
    bucket = (length + STRIDE - 1) // STRIDE * STRIDE
    for short in SHORT_BUCKETS:
        bucket = library.where(length <= short, short, bucket)
    if max_length is None:
        return bucket
    return library.maximum(length, library.minimum(bucket, max_length))


def read_prompts(tokens: Any, padding_mask: Any, pad_token: int | None) -> tuple[Any, Any]:
    """Return tokens and their mask, both `[B, P]`, as NumPy arrays unless they are symbolic."""
    checks.known_rank("tokens", tokens)
    if _is_rows("tokens", tokens):
        tokens, extent = _stack_rows(tokens)
    elif isinstance(tokens, list | tuple | np.ndarray):
        tokens, extent = np.asarray(tokens), None
    elif hasattr(tokens, "shape"):
        tokens, extent = densify(tokens)
    else:
        raise ValueError(f"tokens must be integers [B, P]. Received a {type(tokens).__name__}.")
    tokens = _on_host(tokens)
    if len(tokens.shape) != 2 or "int" not in str(tokens.dtype) or tokens.shape[0] == 0:
        raise ValueError(
            "tokens must be integers [B, P], with at least one row; give one prompt as [prompt]. "
            f"Received shape {tuple(tokens.shape)} and dtype {tokens.dtype}."
        )
    if padding_mask is not None:
        mask = _read_mask(padding_mask, tokens)
    else:
        mask = tokens == tokens if pad_token is None else tokens != pad_token
    if extent is not None:
        mask = mask & _on_host(extent)
    return tokens, mask


def repack(tokens: np.ndarray, mask: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Move each row's real tokens to the start of an int32 row of `width`."""
    packed_mask = np.arange(width) < mask.sum(axis=1, keepdims=True)
    packed = np.zeros(packed_mask.shape, "int32")
    # Clipped, or a huge token would wrap around into the vocabulary.
    packed[packed_mask] = np.clip(tokens[mask].astype("int64"), -(2**31), 2**31 - 1)
    return packed, packed_mask


def vocabulary_rule(name: str, tokens: Tensor, mask: Tensor, vocabulary_size: int) -> Rule:
    """Every real token is in the vocabulary."""
    is_outside = ops.logical_and(mask, ops.logical_or(tokens < 0, tokens >= vocabulary_size))
    outside = ops.where(is_outside, tokens, 0)
    lowest, highest = ops.min(outside, initial=0), ops.max(outside, initial=0)
    return Rule(
        ops.logical_not(ops.any(is_outside)),
        f"{name} must be in the vocabulary, from 0 to {vocabulary_size - 1}.",
        ops.where(lowest < 0, lowest, highest),
    )


def length_rule(name: str, mask: Tensor, max_length: int, reserved: int = 0) -> Rule:
    """Every row fits the model's learned positions, with `reserved` of them left over."""
    longest = ops.max(ops.sum(ops.cast(mask, "int32"), axis=1), initial=0)
    room = f" and max_new_tokens={reserved}" if reserved else ""
    return Rule(
        longest <= max_length - reserved,
        f"A row of {name} must have at most {max_length - reserved} real tokens, given the "
        f"model's max_length={max_length}{room}.",
        longest,
    )


def prompt_rules(model: Any, tokens: Tensor, mask: Tensor, max_new_tokens: int) -> list[Rule]:
    """What a generative model needs of its prompts."""
    sizes = model.input_vocabulary_sizes
    size = sizes["tokens" if model.continues_prompt else "encoder_tokens"]
    rules = [vocabulary_rule("tokens", tokens, mask, size)]
    if model.max_length is not None:
        reserved = max_new_tokens if model.continues_prompt else 0
        rules.append(length_rule("tokens", mask, model.max_length, reserved))
    if model.continues_prompt:
        empty_count = ops.sum(ops.cast(ops.logical_not(ops.any(mask, axis=1)), "int32"))
        expected = "A prompt needs a real token, so the number of empty rows of tokens must be 0."
        rules.append(Rule(empty_count == 0, expected, empty_count))
    return rules


def _is_rows(name: str, x: Any) -> bool:
    try:
        return isinstance(x, list | tuple) and all(np.ndim(row) == 1 for row in x)
    except ValueError as error:
        raise ValueError(f"{name} must be [B, P], but its rows hold further lists.") from error


def _stack_rows(rows: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of any lengths as a matrix, padded with zeros, and which cells they fill."""
    rows = [ops.convert_to_numpy(row) for row in rows]
    lengths = np.array([len(row) for row in rows], "int64")
    extent = np.arange(lengths.max(initial=0)) < lengths[:, None]
    values = np.concatenate([row for row in rows if len(row)] or [np.zeros(0, "int32")])
    tokens = np.zeros(extent.shape, values.dtype)
    tokens[extent] = values
    return tokens, extent


def _on_host(x: Any) -> Any:
    if isinstance(x, list | tuple | np.ndarray):
        return np.asarray(x)
    return ops.convert_to_numpy(x) if is_concrete(x) else x


def _read_mask(padding_mask: Any, tokens: Any) -> Any:
    mask = (
        _stack_rows(padding_mask)[0]
        if _is_rows("padding_mask", padding_mask)
        else _on_host(padding_mask)
    )
    if isinstance(mask, np.ndarray) and not np.isin(mask, (0, 1)).all():
        raise ValueError(
            "padding_mask must be 1 or True at real tokens, and 0 or False at padding. "
            f"Received the values {np.unique(mask)[:5].tolist()}."
        )
    shapes = tuple(mask.shape), tuple(tokens.shape)
    if len(mask.shape) != 2 or (None not in shapes[0] + shapes[1] and shapes[0] != shapes[1]):
        raise ValueError(
            f"padding_mask must have the shape of tokens, {shapes[1]}. Received {shapes[0]}."
        )
    return mask.astype(bool) if isinstance(mask, np.ndarray) else ops.cast(mask, "bool")
