"""Which weights a decoupled weight decay should leave alone."""

import keras

from keras_attention.layers.layer_scale import LayerScale
from keras_attention.support import sublayers


def unregularized_weights(model: keras.Layer) -> list[keras.Variable]:
    """The biases, sinks and norm parameters of a built model or layer, which should not decay.

    Keras does not save an optimizer's exclusions, so repeat the call after loading a model.

    Example:
        >>> model = keras.Sequential([keras.Input((5, 8)), ka.TransformerEncoderLayer(8, 2)])
        >>> adamw = keras.optimizers.AdamW(weight_decay=0.01)
        >>> adamw.exclude_from_weight_decay(var_list=ka.unregularized_weights(model))
        >>> sorted({weight.name for weight in ka.unregularized_weights(model)})
        ['beta', 'bias', 'gamma']
    """
    if not model.built:
        raise ValueError(
            f"unregularized_weights needs a built model, but {model.name!r} has no weights yet: "
            "call or build it first."
        )
    in_norms = {
        id(weight)
        for layer in sublayers.all_layers(model)
        if "Norm" in type(layer).__name__
        or isinstance(layer, LayerScale)
        or layer.name.endswith("_norm")
        if next(sublayers.children(layer), None) is None
        for weight in layer.weights
    }
    weights = model.trainable_weights
    return [w for w in weights if id(w) in in_norms or w.name.endswith(("bias", "sink"))]
