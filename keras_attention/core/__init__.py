"""`attend()`, its paths, and the masks and scores that it takes."""

import os

import keras

# The package imports this first, so that Keras 2 fails here and not on some missing attribute.
if int(keras.__version__.split(".")[0]) < 3:
    raise ImportError(f"keras_attention needs Keras 3. Found Keras {keras.__version__}.")
if os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
    raise ImportError(
        "keras_attention needs Keras 3, but TF_USE_LEGACY_KERAS makes tf.keras the legacy Keras 2, "
        "whose models cannot hold its layers. Unset TF_USE_LEGACY_KERAS."
    )
