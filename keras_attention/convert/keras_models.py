"""A copy of a Keras model in which the attention layers are those of `ka.drop_in`."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import drop_in
from keras_attention.convert.weights import check_convertible, listed
from keras_attention.support import sublayers
from keras_attention.support.keras_masks import padding_of

SWAPS: dict[Any, Any] = {
    keras.layers.MultiHeadAttention: drop_in.MultiHeadAttention,
    keras.layers.GroupQueryAttention: drop_in.GroupQueryAttention,
}
_GRAPHS: Any = keras.Sequential | keras.Function  # What Keras can clone layer by layer.
_CONSTRUCTORS = ("__new__", "__init__", "get_config", "from_config")  # A copy needs none of these.
_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2}  # as shares of the largest output
_USUAL_TOLERANCE = 2e-3  # A GPU multiplies float32 with 10 bits of precision.


def swapped_copy(model: keras.Model, example: Any) -> keras.Model:
    check_convertible("The model", model)
    found = dict(_attentions(model, model.name))
    left = [f"{path} ({why})" for path, why in found.items() if why]
    advice = "Change the class in its source to that of ka.drop_in; its weight files will load."
    if len(left) == len(found):
        raise ValueError(
            f"{model.name!r} has no attention layer of Keras that can be swapped."
            + f" It has {listed(left)}. {advice}" * bool(left)
        )
    if overrides := sorted(set(_overrides(model))):
        raise ValueError(
            f"Keras copies a functional or sequential model as a plain one, which would lose "
            f"{listed(overrides)}. {advice} Or convert keras.Model(model.input, model.output)."
        )
    copy = keras.models.clone_model(model, clone_function=_clone, recursive=True)
    if not copy.built:
        copy.build(model.input_shape)
    if copy.count_params() != model.count_params():
        raise ValueError(
            f"Keras's copy of {model.name!r} has other weights, as when a layer of your own holds "
            f"another layer of the model. {advice}"
        )
    # Unlike `set_weights`, a file lets a layer finish its state, as `Normalization` must.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        model.save_weights(Path(folder) / "model.weights.h5")
        copy.load_weights(Path(folder) / "model.weights.h5")
    _copy_freezing(model, copy)
    if left:
        warnings.warn(f"These layers stay Keras's: {listed(left, 12)}. {advice}", stacklevel=3)
    if example is not None:
        _compare(model, copy, example)
    return copy


def _overrides(layer: keras.Layer) -> Iterator[str]:
    """The methods of Keras that a user's class replaces, in the models that are cloned."""
    if not isinstance(layer, _GRAPHS):
        return
    for kind in type(layer).__mro__:
        if kind.__module__.startswith("keras."):
            break
        for name, value in vars(kind).items():
            is_method = callable(value) or isinstance(value, property)
            if is_method and name not in _CONSTRUCTORS and hasattr(keras.Model, name):
                yield f"{kind.__name__}.{name}"
    for child in layer.layers:
        yield from _overrides(child)


def _attentions(layer: keras.Layer, path: str) -> Iterator[tuple[str, str | None]]:
    """The path of each of Keras's attention layers, and why it cannot be swapped, or None."""
    if isinstance(layer, _GRAPHS):
        for child in layer.layers:
            yield from _attentions(child, f"{path}/{child.name}")
        return
    for inner in sublayers.all_layers(layer):
        kinds = set(type(inner).__mro__)
        if kinds.isdisjoint(SWAPS) or not kinds.isdisjoint(SWAPS.values()):
            continue
        if inner is not layer:
            yield f"{path}/{inner.name}", f"made by the code of {type(layer).__name__}"
        else:
            yield path, None if type(layer) in SWAPS else f"of the subclass {type(layer).__name__}"


def _clone(layer: keras.Layer) -> keras.Layer:
    # An operator or a layer without weights can serve both models, and a config may lack its code.
    if not getattr(layer, "weights", None):
        return layer
    try:
        return SWAPS.get(type(layer), type(layer)).from_config(layer.get_config())
    except (NotImplementedError, TypeError) as error:
        raise ValueError(
            f"The layer {layer.name!r} cannot be copied from its config. Register the functions "
            "and classes of your own that it holds, with keras.saving.register_keras_serializable."
        ) from error


def _copy_freezing(model: keras.Model, copy: keras.Model) -> None:
    originals = {path: layer for path, layer, _ in sublayers.walk(model)}
    for path, layer, _ in sublayers.walk(copy):
        if path in originals and originals[path].trainable != layer.trainable:
            layer.trainable = originals[path].trainable
    for theirs, ours in zip(model.weights, copy.weights, strict=True):
        ours.trainable = theirs.trainable


def _compare(model: keras.Model, copy: keras.Model, example: Any) -> None:
    dtypes = {layer.compute_dtype for layer in sublayers.all_layers(model)}
    tolerance = max(_TOLERANCES.get(dtype, _USUAL_TOLERANCE) for dtype in dtypes)
    outputs = (keras.tree.flatten(x(example, training=False)) for x in (model, copy))
    for index, (theirs, ours) in enumerate(zip(*outputs, strict=True)):
        real = padding_of(ours)
        rows = ... if real is None else ops.convert_to_numpy(real)
        expected = ops.convert_to_numpy(ops.cast(theirs, "float32"))[rows]
        found = ops.convert_to_numpy(ops.cast(ours, "float32"))[rows]
        known = np.isfinite(expected)  # Keras gives NaN in some places where we have a number.
        error = np.abs(found - expected)[known].max(initial=0)
        if not error <= tolerance * np.abs(expected[known]).max(initial=0):
            raise ValueError(
                f"Output {index} of the copy differs by up to {error:.3g} on the example. The "
                "usual cause is a model that reads padding: Keras's layer takes the mask off its "
                "input and fills padded rows with a mean, and ours does neither. To swap all the "
                "same, leave example out, and evaluate or fine-tune the copy."
            )
