"""SavedModel export for TF Serving. Only `export` can be imported without TensorFlow."""
