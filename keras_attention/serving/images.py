"""What `serving_default` computes for a model that reads images."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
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


def made_up_request(encoder: ImageEncoder) -> dict[str, np.ndarray]:
    return {"images": np.zeros((1, *encoder.image_size, encoder.channel_count), "float32")}


def forward(model: Any, jit_compile: bool, limits: Limits) -> tuple[Specs, Callable[..., Any]]:
    """Return the inputs and the function of `serving_default`."""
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
        if limits.max_tokens is not None:
            count = tf.shape(images, tf.int64)[0] * tf.cast(length, tf.int64)
            expected = f"The images must have at most max_tokens={limits.max_tokens} states in all."
            rules.append(Rule(count <= limits.max_tokens, expected, count))
        images, lengths = checked(rules, (images, tf.fill(tf.shape(images)[:1], length)))
        most = piece_size(jit_compile)
        return in_pieces(
            lambda x: name_output(model, call(x)), images, lengths, most, limits, length
        )

    return {"images": tf.TensorSpec([None, None, None, encoder.channel_count], tf.float32)}, run
