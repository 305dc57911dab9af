"""A stand-in for XLA's cuDNN calls, in TensorFlow's ops. It knows only what a call tells cuDNN.

It does the worst that cuDNN may: it leaves NaN past each length, lets a NaN that it reads spread,
and gives NaN for a length of 0.
"""

import functools
import json

import tensorflow as tf

from keras_attention.backend import on_tensorflow_cudnn, on_tensorflow_kernels
from keras_attention.core.paths.kernels import trial

traced = []  # The target, the mask type and the query's shape of each call.


def attention(query, key, value, is_query, is_key, config):
    """The context, and the logarithm of each query's sum."""
    key, value = (tf.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = tf.matmul(query, key, transpose_b=True) * config["fmha_scale"]
    behind = tf.range(query.shape[2])[:, None] - tf.range(key.shape[2])  # Aligned at the start.
    allowed = tf.linalg.matrix_transpose(is_key)
    if "CAUSAL" in config["mask_type"]:
        allowed &= behind >= 0
    if config["sliding_window_length"]:
        allowed &= behind < config["sliding_window_length"]
    scores = tf.where(allowed | ~is_query, scores, float("-inf"))
    weights = tf.nn.softmax(scores) * tf.cast(is_query, tf.float32)
    return weights @ value, tf.reduce_logsumexp(scores, -1)


def custom_call(target, operands, results, config):
    config = json.loads(config)["cudnn_fmha_backend_config"]
    query, key = operands[:2]
    traced.append((target, config["mask_type"], tuple(query.shape)))
    assert query.shape[2] % 128 == key.shape[2] % 128 == 0
    assert config["intermediate_tensor_shape"]["dimensions"] == [*query.shape[:3], key.shape[2]]
    assert "CAUSAL" in config["mask_type"] or not config["sliding_window_length"]
    lengths = operands[-2:] if "PADDING" in config["mask_type"] else [[2**30]] * 2
    sides = [
        tf.sequence_mask(own, x.shape[2])[:, None, :, None]
        for own, x in zip(lengths, (query, key), strict=True)
    ]
    heads = [tf.cast(x, tf.float32) for x in operands[:3]]
    with tf.GradientTape() as tape:
        tape.watch(heads)
        context, statistics = attention(*heads, *sides, config)
    found, written = [context, statistics], [sides[0], sides[0][..., 0]]
    if target.endswith("Backward"):
        given, upstream, output = (tf.cast(x, tf.float32) for x in operands[3:6])
        gap = tf.abs(given - statistics)[..., None] + tf.abs(output - context)
        is_right = tf.reduce_all((gap < 0.05 * (1 + tf.abs(context))) | ~sides[0])
        found = tape.gradient(context, heads, upstream)
        written = [x & is_right for x in (*sides, sides[1])]
    return [
        tf.ensure_shape(tf.cast(tf.where(where, x, float("nan")), spec.dtype), spec.shape)
        for x, where, spec in zip(found, written, results, strict=True)
    ]


def install(set_attribute=setattr):
    """As on a machine with an Ampere card."""
    kernels = on_tensorflow_kernels
    set_attribute(on_tensorflow_cudnn, "custom_call", custom_call)
    set_attribute(kernels, "has_card", lambda x: True)
    set_attribute(kernels, "compute_capability", lambda: 8)
    set_attribute(kernels, "TOKENS_IN_A_CALL", 256)
    set_attribute(kernels, "WIDTHS", kernels.WIDTHS[:3])
    # No trace may outlive the stand-in.
    set_attribute(kernels, "_traces", functools.cache(kernels._traces.__wrapped__))
    set_attribute(trial, "verdicts", {})
    traced.clear()
