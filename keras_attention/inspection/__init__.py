"""Reading a model's attention weights and paths, and drawing the weights."""

from keras_attention.inspection.maps import attention_maps
from keras_attention.inspection.paths import attention_paths
from keras_attention.inspection.plot import plot_attention

__all__ = ["attention_maps", "attention_paths", "plot_attention"]
