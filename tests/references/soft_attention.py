"""pydrobert's global soft attention, by plain broadcasting.

A score takes the query with an axis of 1 inserted where the key has its sequence axis.
"""

import numpy as np

from tests.references.basics import dense, softmax


def dot_score(w, query, key, scale_factor=1.0):
    return scale_factor * (query * key).sum(-1)


def general_score(w, query, key):
    return (query * (key @ w["weight"].T + w.get("bias", 0))).sum(-1)


def concat_score(w, query, key):
    shape = np.broadcast_shapes(query.shape[:-1], key.shape[:-1])
    joined = np.concatenate([np.broadcast_to(x, shape + x.shape[-1:]) for x in (query, key)], -1)
    return np.tanh(joined @ w["weight"].T + w.get("bias", 0)) @ w["v"]


def weights(score, w, query, key, allowed=True, axis=1):
    axis %= key.ndim
    return softmax(score(w, np.expand_dims(query, axis), key), allowed, axis)


def attend(score, w, query, key, value, allowed=True, axis=1):
    return (weights(score, w, query, key, allowed, axis)[..., None] * value).sum(axis % key.ndim)


def multi_headed(score, head_count, w, query, key, value, allowed=True, axis=1):
    """One head after another, each with the same mask and the same scoring weights."""
    inputs = {"query": query, "key": key, "value": value}
    split = [np.split(dense(w[f"{n}_projection"], x), head_count, -1) for n, x in inputs.items()]
    heads = [
        attend(score, w["single_head_attention"], *head, allowed, axis)
        for head in zip(*split, strict=True)
    ]
    return dense(w["output_projection"], np.concatenate(heads, -1))
