"""A layout for `keras.distribution.ModelParallel` that splits heads and feed-forward units."""

import keras

_INTO_SPLIT = "query|key|value|hidden|gate"  # Their columns are heads, or hidden units.


def layout_map(
    mesh: keras.distribution.DeviceMesh, *, model_axis: str = "model"
) -> keras.distribution.LayoutMap:
    """A `LayoutMap` that gives each device some of the heads and of the feed-forward units.

    Projections into heads or hidden units are split by column, and every `output_projection` by
    row, so that a sublayer needs one sum over devices (https://arxiv.org/abs/1909.08053). LoRA's
    factors follow their projection. Every other weight is copied to each device, unless you add
    an entry for it. Set the distribution before building the model.

    Args:
        mesh: a `keras.distribution.DeviceMesh`.
        model_axis: the mesh's axis to split along. Its size must divide `model_size` and
            `feed_forward_size`, and should divide the numbers of heads, so that none is cut.

    Example:
        >>> mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], ["gpu:0", "gpu:1"])
        >>> layouts = ka.layout_map(mesh)
        >>> layouts["decoder/block_0/attention/query_projection/kernel"].axes
        (None, 'model')
        >>> layouts[".*/embedding/embeddings"] = ("model", None)  # Split the vocabulary too.
    """
    if not isinstance(mesh, keras.distribution.DeviceMesh):
        raise ValueError(f"mesh must be a keras.distribution.DeviceMesh. Received {mesh!r}.")
    if model_axis not in mesh.axis_names:
        raise ValueError(
            f"model_axis must be one of the mesh's axes, {list(mesh.axis_names)}. "
            f"Received {model_axis!r}."
        )
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[f"^(.*/)?({_INTO_SPLIT})_projection/(kernel|lora_kernel_b)$"] = (None, model_axis)
    layouts[f"^(.*/)?({_INTO_SPLIT})_projection/bias$"] = (model_axis,)
    layouts["^(.*/)?output_projection/(kernel|lora_kernel_a)$"] = (model_axis, None)
    return layouts
