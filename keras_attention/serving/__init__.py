"""SavedModel export for TF Serving. Only `export` can be imported without TensorFlow."""

from keras_attention.serving.export import export_saved_model

__all__ = ["export_saved_model"]
