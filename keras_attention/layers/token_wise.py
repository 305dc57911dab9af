"""Whether a layer treats each token alone, which decoding and the removal of padding rely on."""

import math
import weakref
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.layers.adaptive_norm import AdaptiveNorm
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.layer_scale import LayerScale
from keras_attention.layers.projection import Projection
from keras_attention.support import sublayers

_KNOWN = (
    AdaptiveNorm,
    FeedForward,
    LayerScale,
    Projection,
    keras.Sequential,
    keras.layers.Activation,
    keras.layers.Dense,
    keras.layers.Dropout,
    keras.layers.Identity,
    keras.layers.InputLayer,
    keras.layers.LayerNormalization,
    keras.layers.LeakyReLU,
    keras.layers.ReLU,
    keras.layers.RMSNormalization,
)
_passed: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def is_known_token_wise(layer: keras.Layer | None) -> bool:
    """Whether the class and the settings of `layer` show that no token affects another."""
    if layer is None:
        return True
    if type(layer) not in _KNOWN or "call" in vars(layer) or layer.activity_regularizer:
        return False
    activation = getattr(layer, "activation", None)
    is_layer = activation is None or isinstance(activation, keras.Layer)
    parts = [x for _, x in sublayers.children(layer)]
    return (
        (is_layer or getattr(activation, "__module__", "").startswith("keras."))
        and keras.tree.flatten(getattr(layer, "axis", -1)) in ([-1], [2], [3])
        and getattr(layer, "noise_shape", None) is None
        and all(
            map(is_known_token_wise, layer.layers if type(layer) is keras.Sequential else parts)
        )
    )


def check_token_wise(layer: keras.Layer, function: Callable[[Tensor], Tensor], width: int) -> None:
    """Raise if `function`, a part of `layer` that maps `[B,L,width]` to `[B,L,·]`, mixes tokens."""
    if layer in _passed:
        return
    if backend.run_apart(lambda: _mixes_tokens(layer, function, width)):
        raise ValueError(
            f"{type(layer).__name__} {layer.name!r} mixes tokens outside attention, or reads "
            "their places, so decoding from a cache would differ from call. Call the model on "
            "the whole text, or write a block whose new_cache and extend keep that state."
        )
    _passed.add(layer)


def _mixes_tokens(layer: keras.Layer, function: Callable[[Tensor], Tensor], width: int) -> bool:
    """Whether a token's output changes with its place and its neighbours."""
    x = np.random.default_rng(0).normal(size=(2, 1, 16, width))
    x[1, 0, 0] = x[0, 0, -1]
    # Weights that are still zero would hide the mixing, so the answer is found with other weights.
    weights = [(w, w + _noise(w)) for w in layer.weights if "float" in w.dtype]
    with keras.StatelessScope(weights):
        rows = [function(ops.convert_to_tensor(row, layer.compute_dtype)) for row in x]
    last, first = (ops.cast(y, "float32") for y in (rows[0][0, -1], rows[1][0, 0]))
    tolerance = 2e-2 if layer.compute_dtype.endswith("16") else 1e-3
    return bool(ops.max(ops.abs(last - first)) > tolerance * ops.max(ops.abs(last)))


def _noise(weight: keras.Variable) -> Tensor:
    noise = keras.random.uniform(weight.shape, seed=0) / math.sqrt(math.prod(weight.shape[:-1]))
    return ops.cast(noise, weight.dtype)
