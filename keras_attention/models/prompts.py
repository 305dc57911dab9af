"""Turns what a caller gives as tokens into a model's input, and says what makes it valid."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention.backend import densify, is_concrete
from keras_attention.backend.types import Tensor
from keras_attention.models.stepping import Rows
from keras_attention.support import checks
from keras_attention.support.checks import INT32_MAX
from keras_attention.support.keras_masks import padding_of

STRIDE = 256
SHORT_BUCKETS = (128, 64, 32, 16)


class Rule(NamedTuple):
    """A condition on a request. Python raises if it fails, and an export asserts it."""

    holds: Tensor
    expected: str
    received: Tensor


def bucket_length(length: Any, max_length: int | None) -> Any:
    """Round a length, an `int` or a tensor, up to 16, 32, 64, 128 or a multiple of 256."""
    library = _library(length)
    bucket = (length + STRIDE - 1) // STRIDE * STRIDE
    for short in SHORT_BUCKETS:
        bucket = library.where(length <= short, short, bucket)
    if max_length is None:
        return bucket
    return library.maximum(length, library.minimum(bucket, max_length))


def read_prompts(
    tokens: Any, padding_mask: Any, pad_token: int | None, name: str = "tokens"
) -> Rows:
    """Return tokens and their mask, both `[B, P]`, as NumPy arrays unless they are symbolic."""
    checks.known_rank(name, tokens)
    if _is_rows(name, tokens):
        tokens, extent = _stack_rows(tokens)
    elif isinstance(tokens, list | tuple | np.ndarray):
        tokens, extent = np.asarray(tokens), None
    elif hasattr(tokens, "shape"):
        tokens, extent = densify(tokens)
    else:
        raise ValueError(f"{name} must be integers [B, P]. Received a {type(tokens).__name__}.")
    tokens = _on_host(tokens)
    if isinstance(tokens, np.ndarray) and tokens.dtype.kind in "SU":
        raise ValueError(f"{name} must be integers [B, P]. Received text: tokenize it first.")
    if len(tokens.shape) != 2 or "int" not in str(tokens.dtype) or tokens.shape[0] == 0:
        raise ValueError(
            f"{name} must be integers [B, P], with at least one row; give one prompt as [prompt]. "
            f"Received shape {tuple(tokens.shape)} and dtype {tokens.dtype}."
        )
    if padding_mask is not None:
        mask = _read_mask(padding_mask, tokens)
    else:
        mask = tokens == tokens if pad_token is None else tokens != pad_token
    if extent is not None:
        mask = mask & _on_host(extent)
    return Rows(tokens, mask)


def read_features(model: Any, features: Any, padding_mask: Any) -> Rows:
    """Likewise for features `[B, frames, ·]`."""
    extent: Any
    if isinstance(features, list | tuple) and features and all(np.ndim(x) == 2 for x in features):
        features, extent = _stack_rows(features)
    elif isinstance(features, list | tuple) or hasattr(features, "shape"):
        features, extent = densify(features)
        extent = padding_of(features) if extent is None and ops.is_tensor(features) else extent
    else:
        raise ValueError(
            f"features must be [B, frames, feature_size]. Received a {type(features).__name__}."
        )
    features = _on_host(features if checks.is_tensor(features) else np.asarray(features))
    model._check_features(features)
    if "float" not in str(features.dtype) or 0 in features.shape[:2]:
        raise ValueError(
            "features must be floats, with at least one row and one frame. "
            f"Received shape {tuple(features.shape)} and dtype {features.dtype}."
        )
    features = features.astype("float32") if isinstance(features, np.ndarray) else features
    mask, first = extent if padding_mask is None else padding_mask, features[:, :, 0]
    return Rows(
        features, _library(first).ones_like(first) > 0 if mask is None else _read_mask(mask, first)
    )


def hears(model: Any) -> bool:
    """Whether its prompts are features, and not tokens."""
    return not getattr(model, "_reads_tokens", True)


def packed(tokens: np.ndarray, mask: np.ndarray) -> Rows:
    """Each row's real tokens at the start of an int32 row, as wide as the longest."""
    lengths = mask.sum(axis=1, keepdims=True)
    real = np.arange(max(1, lengths.max())) < lengths
    if tokens.ndim == 3:
        features = np.zeros((*real.shape, tokens.shape[2]), tokens.dtype)
        features[real] = tokens[mask]
        return Rows(features, real)
    moved = np.zeros(real.shape, "int32")
    # Clipped, or a huge token would wrap around into the vocabulary.
    moved[real] = np.clip(tokens[mask].astype("int64"), -(2**31), INT32_MAX)
    return Rows(moved, real)


def fitted(rows: Rows, row_count: int, width: int) -> Rows:
    """NumPy's rows as tensors, filled up with padding."""
    missing = [(0, row_count - len(rows.tokens)), (0, width - rows.tokens.shape[1])]
    return Rows(*(ops.convert_to_tensor(np.pad(x, [*missing, (0, 0)][: x.ndim])) for x in rows))


def after_start_token(prompt: Rows, start_token: int) -> Rows:
    """A decoder's text. As in transformers, a prompt may begin with the start token itself."""
    (tokens, real), library = prompt, _library(prompt.tokens)
    is_first = real & (library.cumsum(library.where(real, 1, 0), axis=1) == 1)
    real = real & ~(is_first & (tokens == start_token))
    before = [[0, 0], [1, 0]]
    tokens = library.pad(tokens, before, constant_values=start_token)
    return Rows(tokens, library.pad(library.where(real, 1, 0), before, constant_values=1) > 0)


def _library(x: Any) -> Any:
    """NumPy for its own arrays, since JAX would compile each operation for each shape."""
    return np if isinstance(x, np.ndarray | int) else ops


def vocabulary_rule(name: str, tokens: Tensor, mask: Tensor, vocabulary_size: int) -> Rule:
    """Every real token is in the vocabulary."""
    library = _library(tokens)
    is_outside = mask & ((tokens < 0) | (tokens >= vocabulary_size))
    outside = library.where(is_outside, tokens, 0)
    lowest, highest = library.min(outside, initial=0), library.max(outside, initial=0)
    return Rule(
        ~library.any(is_outside),
        f"{name} must be in the vocabulary, from 0 to {vocabulary_size - 1}.",
        library.where(lowest < 0, lowest, highest),
    )


def length_rule(name: str, mask: Tensor, max_length: int, reserved: int = 0) -> Rule:
    """Every row fits the model's learned positions, with `reserved` of them left over."""
    library = _library(mask)
    longest = library.max(library.sum(library.where(mask, 1, 0), axis=1), initial=0)
    room = f" and max_new_tokens={reserved}" if reserved else ""
    return Rule(
        longest <= max_length - reserved,
        f"A row of {name} must have at most {max_length - reserved} real tokens, given the "
        f"model's max_length={max_length}{room}.",
        longest,
    )


def _frame_rule(mask: Tensor, most: int) -> Rule:
    expected = f"A row of features must have at most max_frame_count={most} real frames."
    return length_rule("features", mask, most)._replace(expected=expected)


def prompt_rules(
    model: Any, prompts: Rows, decoder_text: Rows | None, max_new_tokens: int
) -> list[Rule]:
    """What a generative model needs of its prompts."""
    sizes, (tokens, mask) = model.input_vocabulary_sizes, prompts
    if hears(model):
        rules = [_frame_rule(mask, model.max_frame_count)] if len(tokens.shape) == 3 else []
    else:
        size = sizes["tokens" if model.continues_prompt else "encoder_tokens"]
        rules = [vocabulary_rule("tokens", tokens, mask, size)]
    if model.max_length is not None and not hears(model):
        reserved = max_new_tokens if model.continues_prompt else 0
        rules.append(length_rule("tokens", mask, model.max_length, reserved))
    if model.continues_prompt:
        library = _library(mask)
        empty_count = library.sum(library.where(library.any(mask, axis=1), 0, 1))
        expected = "A prompt needs a real token, so the number of empty rows of tokens must be 0."
        rules.append(Rule(empty_count == 0, expected, empty_count))
    if decoder_text is not None:
        rules.append(vocabulary_rule("decoder_prompt", *decoder_text, sizes["decoder_tokens"]))
        if model.max_length is not None:
            own = decoder_text.real[:, 1:]
            rules.append(length_rule("decoder_prompt", own, model.max_length, max_new_tokens))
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
    tokens = np.zeros((*extent.shape, *values.shape[1:]), values.dtype)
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
