"""Reading sound from a request, and what `serving_default` computes for a `SpeechToText`."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_attention import backend
from keras_attention.models.prompts import Rule, vocabulary_rule
from keras_attention.models.stepping import Rows
from keras_attention.serving import requests
from keras_attention.serving.limits import Limits, checked, row_rule
from keras_attention.serving.pieces import in_pieces
from keras_attention.serving.requests import Specs, fit
from keras_attention.serving.token_models import piece_size
from keras_attention.support.tensors import zero_rows

SPECS = {
    "samples": tf.TensorSpec([None, None], tf.float32),
    "lengths": tf.TensorSpec([None], tf.int32),
}


def read(model: Any, request: Any, limits: Limits) -> Rows:
    """Return the samples and their mask; or the features and theirs, if `preprocess` made them."""
    given: Any = dict(request) if isinstance(request, Mapping) else {"samples": request}
    name, rank = ("features", 3) if "features" in given else ("samples", 2)
    sound = given.get(name)
    if isinstance(sound, tf.RaggedTensor):
        given, sound = {"lengths": sound.row_lengths()} | given, sound.to_tensor()
    is_sound = tf.is_tensor(sound) and sound.dtype.is_floating and sound.shape.rank == rank
    if not (is_sound and "lengths" in given):
        raise ValueError(
            "preprocess must return, by name, float samples [B, S] or features [B, frames, "
            f"feature_size], and lengths [B] unless they are ragged. Received {request!r}."
        )
    lengths = tf.saturate_cast(given["lengths"], tf.int32)
    given, most = (
        {name: sound, "lengths": lengths},
        model._sample_count if rank == 2 else model.max_frame_count,
    )
    rules = [Rule(tf.reduce_all(lengths <= most), f"lengths must be at most {most}.", lengths)]
    states = tf.fill(tf.shape(lengths), state_count(model))
    rules += limits.token_rules(states, f"encoder's states ({state_count(model)} a row)")
    return requests.read(checked(rules, given), name, "lengths", None)


def state_count(model: Any) -> int:
    """The encoder's length, which is the same however short the sound is."""
    return (model.max_frame_count + 1) // 2


def as_features(model: Any, sound: Rows) -> Rows:
    if sound.tokens.shape.rank == 3:
        return requests.narrowed(sound)
    features = model.log_mel(sound.tokens)
    return Rows(features, tf.ones(tf.shape(features)[:2], tf.bool))


def forward(model: Any, jit_compile: bool, limits: Limits) -> tuple[Specs, Callable[..., Any]]:
    """Return the inputs and the function of `serving_default`."""
    specs = requests.specs_for(["decoder_"])

    @tf.function(jit_compile=jit_compile, autograph=False)
    def call(heard: Rows, tokens: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        inputs = {
            "features": heard.tokens,
            "feature_mask": heard.real,
            "decoder_tokens": tokens,
            "decoder_padding_mask": real,
        }
        return model(inputs, training=False)

    @backend.untransformed
    def run(request: Any) -> Any:
        sound = read(model, request, limits)
        given = {name: x for name, x in dict(request).items() if name not in (*SPECS, "features")}
        given = requests.as_request(given, ["decoder_"], limits)
        text = requests.read(given, "decoder_tokens", "decoder_lengths", limits)
        rules = [
            row_rule("decoder_lengths", text.real, tf.shape(sound.real)[0]),
            vocabulary_rule("decoder_tokens", *text, model.vocabulary_size),
        ]
        rows, width = checked(rules, (sound, text)), tf.shape(given["decoder_tokens"])[1]

        def on_piece(piece: Any) -> dict[str, tf.Tensor]:
            tokens, real = requests.narrowed(piece[1])
            logits = call(as_features(model, piece[0]), tokens, real)
            return {"logits": fit(zero_rows(logits, real), width)}

        lengths = requests.lengths_of(rows[1]) + state_count(model)
        lengths = checked(limits.token_rules(lengths, "states and real tokens"), lengths)
        return in_pieces(on_piece, rows, lengths, piece_size(jit_compile), limits, width)

    return SPECS | specs, run
