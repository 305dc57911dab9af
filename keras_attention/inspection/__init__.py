"""Reading a model's attention weights, and drawing them."""

from keras_attention.inspection.maps import attention_maps
from keras_attention.inspection.plot import plot_attention

__all__ = ["attention_maps", "plot_attention"]
