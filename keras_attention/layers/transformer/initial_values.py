"""How large a block's weights start, where its templates name no initializer."""

import keras

from keras_attention.layers.projection import Projection
from keras_attention.support import sublayers


def scale_initial_values(block: keras.Layer, depth: int) -> None:
    """Set the gains of the projections in `block`, which is one of `depth` in a row.

    A gain of 1 keeps the variance of the input. The projections that end a residual branch get
    less, so that all branches together start small beside the input, however many there are.
    """
    for _, layer, _ in sublayers.walk(block):
        if isinstance(layer, Projection):
            layer.gain = (4 * depth) ** -0.5 if layer.name == "output_projection" else 1.0
