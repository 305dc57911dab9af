"""What `serving_default` computes for a model that reads images."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_attention import backend
from keras_attention.models.image_encoder import ImageEncoder
from keras_attention.models.prompts import Rule
from keras_attention.serving.limits import Limits, checked
from keras_attention.serving.pieces import in_pieces
from keras_attention.serving.requests import Specs
from keras_attention.serving.token_models import name_output, piece_size


def encoder_of(model: Any) -> ImageEncoder | None:
    encoder = getattr(model, "backbone", model)
    return encoder if isinstance(encoder, ImageEncoder) and hasattr(model, "_named") else None


def forward(model: Any, jit_compile: bool, limits: Limits) -> tuple[Specs, Callable[..., Any]]:
    """Return the inputs of `serving_default`, and its function, which takes other sizes too."""
    encoder: Any = encoder_of(model)
    size = encoder.patch_size

    @tf.function(jit_compile=jit_compile, autograph=False)
    def call(images: tf.Tensor) -> tf.Tensor:
        return model(images, training=False)

    @backend.untransformed
    def run(request: Any) -> Any:
        images = encoder._named(dict(request) if isinstance(request, Mapping) else request)[
            "images"
        ]
        sides = tf.shape(images)[1:3]
        fits = tf.reduce_all((sides > 0) & tf.equal(sides % size, 0))
        rules = [Rule(fits, f"The images' sides must be multiples of {size}.", sides)]
        length = tf.reduce_prod(sides // size) + int(encoder.class_token)
        lengths = tf.fill(tf.shape(images)[:1], length)
        rules += limits.length_rules("images", length, "states")
        rules += limits.token_rules(lengths, "states")
        images, lengths = checked(rules, (images, lengths))
        most = piece_size(jit_compile)
        return in_pieces(
            lambda x: name_output(model, call(x)), images, lengths, most, limits, length
        )

    # One size, since a server that batches would pad an image to its neighbour's unseen.
    shape = None, *encoder.image_size, encoder.channel_count
    return {"images": tf.TensorSpec(shape, tf.float32)}, run
