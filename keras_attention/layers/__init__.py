"""The layers. `keras_attention` exports the public ones."""
