"""Softmax, projections, activations and norms."""

import math

import numpy as np


def softmax(scores, allowed=True, axis=-1):
    """Weights over the allowed scores; all zero where nothing is allowed."""
    scores = np.where(allowed, scores, -np.inf)
    peak = scores.max(axis, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - np.where(np.isfinite(peak), peak, 0))
    total = powers.sum(axis, keepdims=True)
    return powers / np.where(total == 0, 1, total)


def dense(w, x):
    return x @ w["kernel"] + w.get("bias", 0)


def identity(x):
    return x


def relu(x):
    return np.maximum(x, 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def layer_norm(w, x, epsilon=1e-6):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + epsilon) * w["gamma"] + w["beta"]


def rms_norm(w, x, epsilon=1e-6):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * w["scale"]
