"""The kinds of input that a model may read. Each reads, checks, buckets and costs itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.generation import conditions
from keras_attention.generation.buckets import width_bucket
from keras_attention.generation.conditions import Condition
from keras_attention.generation.rows import Rows, array_library, on_host, stacked
from keras_attention.support import checks
from keras_attention.support.keras_masks import padding_of
from keras_attention.support.tensors import fill

_UNREAD = "offsets", "text_index", "word_index"  # A tokenizer gives these, and no model reads them.


class Input:
    """What generation and serving know of one input of a model."""

    name: ClassVar[str]  # In the dict that the model is called with.
    mask_name: ClassVar[str | None] = None  # None if it has no padding, and so no lengths.
    dtype: ClassVar[str] = "float32"
    is_text: ClassVar[bool] = False  # Whether a tokenizer can make it.
    cost_unit: ClassVar[str] = "real tokens"
    counts_towards_max_length: ClassVar[bool] = True  # Whether an export's limit applies.

    request_shapes: dict[str, Shape]  # The names that it may be served under, the usual one first.
    max_length: int | None = None
    example_size = 1  # The size of each free axis in a made-up request.

    def with_our_names(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A dict of inputs, which may come from a Hugging Face tokenizer or processor."""
        return dict(inputs)

    def read(self, name: str, values: Any, mask: Any) -> Rows:
        """What a caller gave, as NumPy arrays unless it is symbolic. Its shape is checked."""
        raise NotImplementedError

    def conditions(self, name: str, rows: Rows) -> list[Condition]:
        """The checks of its values."""
        return []

    def cost(self, values: Tensor, lengths: Tensor | None) -> Tensor:
        """`[B]`: what each row of a request counts towards `max_tokens`."""
        return lengths

    def prepared(self, rows: Rows) -> Rows:
        """Rows that were padded with zeros, or that a request sent, as the model reads them."""
        return rows

    def bucket(self, width: Any, least: int) -> Any:
        """The width to which rows are padded for a compiled program."""
        found, library = width_bucket(width, least), array_library(width)
        most = self.max_length
        return found if most is None else library.maximum(width, library.minimum(found, most))

    def as_tokens(self, rows: Rows) -> Rows:
        """Integers `[B,P]` by which a strategy tells prompts apart."""
        return rows


class Tokens(Input):
    """Prompts of tokens `[B,P]`, padded on either side, or rows of different lengths.

    Args:
        vocabulary_size: a token outside the vocabulary is refused.
        pad_token: marks the padding where no mask is given; None if there is none.
        max_length: a row with more real tokens is refused.

    Example:
        >>> prompt = ka.generation.Tokens(vocabulary_size=30, pad_token=0)
    """

    name, mask_name, dtype = "tokens", "padding_mask", "int32"
    is_text = True

    def __init__(
        self, vocabulary_size: int, *, pad_token: int | None = 0, max_length: int | None = None
    ) -> None:
        self.vocabulary_size = checks.count("vocabulary_size", vocabulary_size)
        self.pad_token, self.max_length = pad_token, checks.optional_count("max_length", max_length)
        self.request_shapes = {"tokens": (None, None)}

    def with_our_names(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        named = with_our_token_names(inputs, "", has_types=False)
        return {key.removeprefix("encoder_"): x for key, x in named.items() if key != "token_types"}

    def read(self, name: str, values: Any, mask: Any) -> Rows:
        checks.known_rank(name, values)
        if _is_rows(name, values):
            tokens, extent = stacked(values)
        elif isinstance(values, list | tuple) or hasattr(values, "shape"):
            tokens, extent = backend.densify(values)
        else:
            raise ValueError(f"{name} must be integers [B, P]. Received a {type(values).__name__}.")
        tokens = on_host(tokens)
        if isinstance(tokens, np.ndarray) and tokens.dtype.kind in "SU":
            raise ValueError(f"{name} must be integers [B, P]. Received text: tokenize it first.")
        if len(tokens.shape) != 2 or "int" not in str(tokens.dtype) or tokens.shape[0] == 0:
            raise ValueError(
                f"{name} must be integers [B, P], with at least one row; give one prompt as "
                f"[prompt]. Received shape {tuple(tokens.shape)} and dtype {tokens.dtype}."
            )
        if mask is not None:
            mask = _read_mask(mask, tokens)
        else:
            mask = tokens == tokens if self.pad_token is None else tokens != self.pad_token
        return Rows(tokens, mask if extent is None else mask & on_host(extent))

    def prepared(self, rows: Rows) -> Rows:
        """A model of a user's own may look for its `pad_token`, and not at the mask."""
        if not 0 < (self.pad_token or 0) < self.vocabulary_size:
            return rows
        return Rows(ops.where(rows.mask, rows.values, self.pad_token), rows.mask)

    def conditions(self, name: str, rows: Rows) -> list[Condition]:
        found = [conditions.in_vocabulary(name, rows, self.vocabulary_size)]
        if self.max_length is not None:
            found.append(conditions.fits_positions(name, rows.mask, self.max_length))
        return found


class Features(Input):
    """Prompts of vectors `[B,P,feature_size]`, such as frames of sound or regions of an image.

    Rows may differ in length, and the mask then marks the real vectors.

    Args:
        feature_size: the numbers in a vector.
        max_length: a row with more real vectors is refused. With it, rows are padded to a few
            widths, so that few programs are compiled; without it, only to the longest row.

    Example:
        >>> prompt = ka.generation.Features(feature_size=64)
    """

    name, mask_name, cost_unit = "features", "feature_mask", "real vectors"

    def __init__(self, feature_size: int, *, max_length: int | None = None) -> None:
        self.feature_size = checks.count("feature_size", feature_size)
        self.max_length = checks.optional_count("max_length", max_length)
        self.request_shapes = {self.name: (None, None, self.feature_size)}

    def read(self, name: str, values: Any, mask: Any) -> Rows:
        if isinstance(values, list | tuple) and values and all(np.ndim(x) == 2 for x in values):
            features, extent = stacked(values)
        else:
            features, extent = backend.densify(values)
            extent = padding_of(features) if extent is None and ops.is_tensor(features) else extent
        features = _read_floats(name, features, "B, P, feature_size", self.request_shapes[name])
        mask, first = extent if mask is None else mask, features[:, :, 0]
        everywhere = array_library(first).ones_like(first) > 0
        return Rows(features, everywhere if mask is None else _read_mask(mask, first))

    def conditions(self, name: str, rows: Rows) -> list[Condition]:
        most = self.max_length
        expected = f"A row of {name} must have at most {most} real vectors."
        return [] if most is None else [conditions.no_longer_than(most, rows.mask, expected)]

    def bucket(self, width: Any, least: int) -> Any:
        return width if self.max_length is None else super().bucket(width, least)

    def as_tokens(self, rows: Rows) -> Rows:
        return Rows(_rounded(fill(rows.mask, rows.values[:, :, 0])), rows.mask)


class Embeddings(Features):
    """Vectors that take the place of a prompt's tokens."""

    name, mask_name = "embeddings", "padding_mask"


class Embedded(Tokens):
    """The tokens that such vectors embed, and a negative hash of any other vector."""

    def conditions(self, name: str, rows: Rows) -> list[Condition]:
        return super().conditions("embeddings", rows)[1:]


class Audio(Features):
    """Frames of features, which a request sends as samples for `to_features` to turn into them."""

    cost_unit, counts_towards_max_length = "encoder's states", False

    def __init__(
        self, feature_size: int, frame_count: int, hop: int, to_features: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(feature_size, max_length=frame_count)
        self._frame_count, self._hop, self._to_features = frame_count, hop, to_features
        self.request_shapes = {"samples": (None, None), **self.request_shapes}

    def with_our_names(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(inputs)
        if "input_features" in named and "features" not in named:
            features = checks.as_exact_tensor("input_features", named.pop("input_features"))
            checks.shape("input_features", features, "B, feature_size, frames", (None,) * 3)
            named["features"] = ops.swapaxes(features, 1, 2)
            named.pop("attention_mask", None)  # Whisper also reads the silence that it marks.
        return named

    def conditions(self, name: str, rows: Rows) -> list[Condition]:
        most = self._frame_count
        expected = f"A row of features must have at most max_frame_count={most} real frames."
        if len(rows.values.shape) == 2:
            most *= self._hop
            expected = f"lengths must be at most {most} samples."
        return [conditions.no_longer_than(most, rows.mask, expected)]

    def cost(self, values: Tensor, lengths: Tensor | None) -> Tensor:
        return ops.full_like(lengths, (self._frame_count + 1) // 2)  # However short the sound is.

    def prepared(self, rows: Rows) -> Rows:
        if len(rows.values.shape) == 3:
            return rows
        features = self._to_features(rows.values)
        return Rows(features, ops.ones(ops.shape(features)[:2], "bool"))


class Images(Input):
    """Prompts of images `[B,height,width,C]`, as floats of one size.

    Args:
        image_size: one side, or `(height, width)`.
        channel_count: C.

    Example:
        >>> prompt = ka.generation.Images(image_size=224)
    """

    name, cost_unit = "images", "images"

    def __init__(self, image_size: int | Sequence[int], *, channel_count: int = 3) -> None:
        sides = image_size if isinstance(image_size, Sequence) else [image_size] * 2
        height, width = (checks.count("image_size", side) for side in sides)
        # One size, since a server that batches would pad an image to its neighbour's unnoticed.
        shape = None, height, width, checks.count("channel_count", channel_count)
        self.request_shapes = {"images": shape}
        self._accepted_shape: Shape = shape

    def with_our_names(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if list(inputs) != ["pixel_values"]:
            return dict(inputs)
        images = checks.as_exact_tensor("pixel_values", inputs["pixel_values"])
        shape = None, self._accepted_shape[3], None, None
        checks.shape("pixel_values", images, "B, C, height, width", shape)
        return {"images": ops.transpose(images, (0, 2, 3, 1))}

    def read(self, name: str, values: Any, mask: Any) -> Rows:
        if mask is not None:
            raise ValueError("Images have no padding, so padding_mask must be None.")
        return Rows(_read_floats(name, values, "B, height, width, C", self._accepted_shape), None)

    def cost(self, values: Tensor, lengths: Tensor | None) -> Tensor:
        return ops.ones(ops.shape(values)[:1], "int32")

    def bucket(self, width: Any, least: int) -> Any:
        return width

    def as_tokens(self, rows: Rows) -> Rows:
        column = _rounded(rows.values[:, :, ops.shape(rows.values)[2] // 2, 0])
        return Rows(column, ops.ones_like(column, "bool"))


class Patches(Images):
    """Images of any size that patches divide. Each costs as many tokens as it gives states."""

    cost_unit = "states"

    def __init__(
        self, image_size: Sequence[int], channel_count: int, patch_size: int, class_token: bool
    ) -> None:
        super().__init__(image_size, channel_count=channel_count)
        self._accepted_shape = None, None, None, channel_count
        self.example_size, self._class_token = patch_size, class_token

    def conditions(self, name: str, rows: Rows) -> list[Condition]:
        sides, size = ops.stack(ops.shape(rows.values)[1:3]), self.example_size
        fits = ops.all((sides > 0) & ops.equal(sides % size, 0))
        return [Condition(fits, f"The images' sides must be multiples of {size}.", sides)]

    def cost(self, values: Tensor, lengths: Tensor | None) -> Tensor:
        (_, height, width, _), size = ops.shape(values), self.example_size
        state_count = (height // size) * (width // size) + int(self._class_token)
        return super().cost(values, lengths) * state_count


def with_our_token_names(inputs: Mapping[str, Any], prefix: str, has_types: bool) -> dict[str, Any]:
    """A Hugging Face tokenizer's dict. `prefix` is that of the tokens which are read first."""
    ours = {
        "input_ids": f"{prefix}tokens",
        "inputs_embeds": f"{prefix}embeddings",
        "attention_mask": f"{prefix}padding_mask",
        "token_type_ids": "token_types",
        "decoder_input_ids": "decoder_tokens",
        "decoder_attention_mask": "decoder_padding_mask",
    }
    inputs = {name: x for name, x in inputs.items() if name not in _UNREAD}
    # An `attention_mask` beside our names may be meant for pairs.
    if {"input_ids", "inputs_embeds"}.isdisjoint(inputs):
        return dict(inputs)
    if twice := [theirs for theirs, name in ours.items() if theirs in inputs and name in inputs]:
        raise ValueError(f"{twice[0]} and {ours[twice[0]]} mean the same. Received both: pass one.")
    # Some tokenizers give types although their model has none, and transformers drops them too.
    kept = (name for name in inputs if has_types or name != "token_type_ids")
    return {ours.get(name, name): inputs[name] for name in kept}


def _rounded(x: Tensor) -> Tensor:
    return ops.cast(ops.round(x * 1024), "int32")


def _is_rows(name: str, x: Any) -> bool:
    try:
        return isinstance(x, list | tuple) and all(np.ndim(row) == 1 for row in x)
    except ValueError as error:
        raise ValueError(f"{name} must be [B, P], but its rows hold further lists.") from error


def _read_floats(name: str, x: Any, axes: str, shape: Shape) -> Tensor:
    if not (isinstance(x, list | tuple) or hasattr(x, "shape")):
        raise ValueError(f"{name} must be [{axes}]. Received a {type(x).__name__}.")
    x = on_host(x)
    checks.shape(name, x, axes, shape)
    if "float" not in str(x.dtype) or 0 in x.shape[1:] or x.shape[0] == 0:
        raise ValueError(
            f"{name} must be floats, and not empty. Received shape {tuple(x.shape)} and dtype "
            f"{x.dtype}."
        )
    return x.astype("float32") if isinstance(x, np.ndarray) else x


def _read_mask(given: Any, tokens: Any) -> Any:
    mask = stacked(given).values if _is_rows("padding_mask", given) else on_host(given)
    if isinstance(mask, np.ndarray) and not np.isin(mask, (0, 1)).all():
        raise ValueError(
            "padding_mask must be 1 or True at real tokens, and 0 or False at padding. "
            f"Received the values {np.unique(mask)[:5].tolist()}."
        )
    checks.shape("padding_mask", mask, "B, P", tuple(tokens.shape))
    return mask.astype(bool) if isinstance(mask, np.ndarray) else ops.cast(mask, "bool")
