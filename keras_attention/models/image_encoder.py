"""A Transformer encoder from images to states."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.masks import grids
from keras_attention.core.masks.analysis import grid_shapes
from keras_attention.generation.inputs import Input, Patches
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.layer_scale import LayerScale
from keras_attention.layers.projection import new_projection, project
from keras_attention.layers.transformer.stacks import TransformerEncoder
from keras_attention.layers.transformer.templates import Attentions
from keras_attention.models import patches
from keras_attention.models.base import TransformerModel
from keras_attention.positions import PositionScheme, RelativeGrid
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.tensors import for_batch, with_axes

_AXES = "B, height, width, channel_count"


@register
class ImageEncoder(TransformerModel):
    """Images `[B,height,width,C]` to states `[B,L,model_size]` (https://arxiv.org/abs/2010.11929).

    The states are the class token's, then each patch's in row-major order. It is a backbone for
    `Classifier`, `TokenClassifier` and `SentenceEncoder`. Its parts are `patch_projection`,
    `class_embedding`, `position_embedding` and `encoder`.

    Args:
        image_size: one side, or `(height, width)`, for which the learned positions are held. An
            image of another size gets them interpolated.
        patch_size: the side of a patch. It must divide an image's sides.
        model_size, head_count, layer_count, head_size: as for `TransformerEncoder`.
        feed_forward_size: by default, with the default `feed_forward`, 4 times `model_size`.
        channel_count: C.
        class_token: whether a learned token comes before the patches.
        position: `"learned"`; None; or a scheme that takes two coordinates, such as
            `Rotary(axis_count=2)`. It gets each patch's row and column, and the class token stands
            on the first patch.
        layer_scale: adds a trained factor to each sublayer's output, which starts at this.
        feed_forward: a template; by default one with GELU.
        condition_size: the width of `condition`, if a template takes one; by default `model_size`.
        seed: for the initial weights and for dropout.
        final_norm, dropout, drop_path, input_dropout, norm_first, attention, norm, recompute: as
            for `TransformerEncoder`.

    Call arguments:
        inputs: the images as floats, or a dict of `images` and perhaps a `condition`. The dict of
            a Hugging Face image processor, with `pixel_values` `[B,C,height,width]`, is read too.
        training: whether dropout acts.

    Example:
        >>> model = ka.ImageEncoder(8, patch_size=4, model_size=16, head_count=2, layer_count=1)
        >>> tuple(model(np.ones((2, 8, 12, 3), "float32")).shape)
        (2, 7, 16)
    """

    optional_inputs = ("condition",)
    _parts = ("patch_projection", "class_embedding", "position_embedding", "encoder")

    def __init__(
        self,
        image_size: int | Sequence[int],
        patch_size: int,
        model_size: int,
        head_count: int,
        layer_count: int,
        head_size: int | None = None,
        feed_forward_size: int | None = None,
        *,
        channel_count: int = 3,
        class_token: bool = True,
        position: PositionScheme | str | None = "learned",
        layer_scale: float | None = None,
        final_norm: bool | keras.Layer | None = None,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        input_dropout: float | None = None,
        norm_first: bool = True,
        attention: Attentions = None,
        feed_forward: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        condition_size: int | None = None,
        recompute: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_size, None, seed, kwargs)
        sides = image_size if isinstance(image_size, list | tuple) else [image_size] * 2
        self.image_size = grids.checked_shape("image_size", sides)
        self.patch_size = checks.count("patch_size", patch_size)
        if len(self.image_size) != 2 or any(side % patch_size for side in self.image_size):
            raise ValueError(
                f"image_size must be one or two multiples of patch_size={patch_size}. "
                f"Received {image_size!r}."
            )
        self.channel_count = checks.count("channel_count", channel_count)
        self.class_token = checks.choice("class_token", class_token, True, False)
        self.max_length, self.scale_embeddings = None, False
        is_learned = isinstance(position, str) and position == "learned"
        if not (is_learned or position is None or getattr(position, "takes_coordinates", False)):
            raise ValueError(
                'position must be "learned", None, or a scheme that takes coordinates, such as '
                f"Rotary(axis_count=2). Received {position!r}."
            )
        if getattr(position, "axis_count", 2) != 2:
            raise ValueError(
                f"An image has two axes, so {type(position).__name__} needs axis_count=2."
            )
        if feed_forward is None:
            hidden_size = feed_forward_size or 4 * model_size
            feed_forward = FeedForward(model_size, hidden_size, activation="gelu")
        size, count = self.model_size, self._grid[0] * self._grid[1] + class_token
        self.patch_projection = new_projection(self, "patch_projection", size)
        self.class_embedding = self._new_embedding("class_embedding", 1) if class_token else None
        table = self._new_embedding("position_embedding", count) if is_learned else None
        self.position_embedding = table
        norm_outputs = layer_scale is not None and LayerScale(
            checks.number("layer_scale", layer_scale)
        )
        position = None if is_learned else position
        self.encoder = self._new_stack(TransformerEncoder, "encoder", locals())

        if class_token and (self._fixed_grids or isinstance(self.encoder.position, RelativeGrid)):
            raise ValueError("A grid has no cell for a class token: pass class_token=False.")

    @property
    def _fixed_grids(self) -> set[tuple[int, ...]]:
        """Those by which a pattern counts the patches."""
        return {x for block in self.encoder.blocks for x in grid_shapes(block.attention.pattern)}

    @property
    def _grid(self) -> tuple[int, int]:
        return self.image_size[0] // self.patch_size, self.image_size[1] // self.patch_size

    def build(self, input_shape: Any = None) -> None:
        """Make any weights that are missing. The model does so by itself when they are needed."""
        if not self.patch_projection.built:
            self.patch_projection.build((None, self.channel_count * self.patch_size**2))
        super().build()

    def _outputs(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        images = ops.cast(inputs["images"], self.compute_dtype)
        (_, height, width, _), size = ops.shape(images), self.patch_size
        first = int(self.class_token)
        for side in (height, width):
            backend.check(side % size == 0, f"patch_size={size} must divide the images' sides.")
        grid = height // size, width // size
        for shape in self._fixed_grids:  # Fewer rows still stand in their own cells.
            message = f"Under a Neighbourhood of {shape}, images must have that grid of patches."
            backend.check(len(shape) == 2 and grid[1] == shape[1], message)
        x = project(self.patch_projection, patches.cut(images, size))
        if self.class_embedding is not None:
            token = self.class_embedding(ops.zeros((1, 1), "int32"))
            x = ops.concatenate([for_batch(token, x), x], axis=1)
        if self.position_embedding is not None:
            table = ops.convert_to_tensor(self.position_embedding.embeddings)
            if self.position_embedding.quantization_mode:
                table = self.position_embedding(ops.arange(table.shape[0]))
            table = [table[:first], patches.resized(table[first:], self._grid, *grid)]
            x = x + ops.cast(ops.concatenate(table), x.dtype)
        placing = {"condition": self._condition(inputs, self.encoder)}
        if "coordinates" in self.encoder._extras_in_use:
            cells = ops.pad(patches.places(*grid), [[first, 0], [0, 0]])
            placing["coordinates"] = with_axes(cells, 0)
        return self.encoder(x, training=training, **placing)

    def _inputs(self) -> dict[str, Input]:
        sizes = self.image_size, self.channel_count, self.patch_size
        return {"images": Patches(*sizes, self.class_token)}

    def _named(self, inputs: Any) -> dict[str, Tensor]:
        inputs = dict(inputs) if isinstance(inputs, Mapping) else {"images": inputs}
        condition = inputs.pop("condition", None)
        if list(inputs) not in (["images"], ["pixel_values"]):
            raise ValueError(
                "ImageEncoder takes images, or a dict of either images or pixel_values, and "
                "optionally condition. "
                f"Received {list(inputs)}."
            )
        (images,) = self._inputs()["images"].with_our_names(inputs).values()
        images = checks.as_exact_tensor("images", images)
        if "float" not in (dtype := checks.dtype_of(images)):
            raise ValueError(f"images must be floats, scaled as in training. Received {dtype}.")
        self._rows(tuple(images.shape))
        return {"images": images} | (
            {} if condition is None else {"condition": checks.as_tensor(condition)}
        )

    def _rows(self, shape: Shape) -> Shape:
        """The static `(B, L)` for images of this shape."""
        checks.shape("images", keras.KerasTensor(shape), _AXES, (*[None] * 3, self.channel_count))
        height, width, size = shape[1], shape[2], self.patch_size
        if any(side is not None and (side % size or not side) for side in (height, width)):
            raise ValueError(
                f"The images' sides must be multiples of patch_size={size}. "
                f"Received images.shape={shape}."
            )
        if height is None or width is None:
            return shape[0], None
        return shape[0], height * width // size**2 + self.class_token

    def _tokens(self, inputs: dict[str, Tensor], prefix: str = "") -> tuple[Tensor, None]:
        """A stand-in of the shape `[B,L]`. No patch is padding."""
        return keras.KerasTensor(self._rows(tuple(inputs["images"].shape)), "int32"), None

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        return keras.KerasTensor((*rows, self.model_size), self.compute_dtype)
