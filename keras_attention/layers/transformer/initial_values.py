"""How large a block's weights start, where its templates name no initializer."""
import os
import keras

from keras_attention.layers.projection import Projection
from keras_attention.support import sublayers

G = dict(qk=1.0, v=1.0, o=1.0, h=1.0, f=1.0, p=0.25, head=1.0)


def scale_initial_values(block: keras.Layer, depth: int) -> None:
    """Set the gains of `block`, which is one of `depth` in a row."""
    for path, layer, _ in sublayers.walk(block):
        if isinstance(layer, Projection):
            n = layer.name.split("_")[0]
            k = {"query": "qk", "key": "qk", "value": "v", "hidden": "h", "gate": "h"}.get(n) or ("f" if path.startswith("feed") else "o")
            layer.gain = G[k] * (depth ** -G["p"] if k in "of" else 1)
