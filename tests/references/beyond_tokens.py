"""Masks, sinks and position schemes over times and grids, for one bare sequence."""

import numpy as np

from tests.references.basics import dense, softmax


def first(length, count):
    return np.broadcast_to(np.arange(length) < count, (length, length))


def blocks(length, size):
    return np.kron(np.eye(length), np.ones((size, size)))[:length, :length] > 0


def cells(shape, length):
    return np.array([*np.ndindex(*shape)])[:length]


def neighbourhood(length, shape, radius):
    places = cells(shape, length)
    return (np.abs(places[:, None] - places) <= radius).all(-1)


def with_prefix(allowed, length):
    allowed = allowed.copy()
    allowed[:length, :length] = True
    return allowed


def rotated(heads, places, base):
    """`[N,T,H]`. Feature i and feature i + H/2 are one complex number."""
    real, imaginary = np.split(heads, 2, axis=-1)
    count = real.shape[-1] // places.shape[1]
    angles = np.hstack([np.outer(x, base ** (-np.arange(count) / count)) for x in places.T])
    turned = (real + 1j * imaginary) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def sinusoids(places, size, base):
    run = size // places.shape[1]
    waves = [
        (np.cos if i % 2 else np.sin)(x / base ** ((i - i % 2) / run))
        for x in places.T
        for i in range(run)
    ]
    return np.stack(waves, axis=-1)


def alibi(places, head_count):
    """For a power of two of heads."""
    slopes = 2 ** (-8 * np.arange(1, head_count + 1) / head_count)
    return -slopes[:, None, None] * np.linalg.norm(places[:, None] - places, axis=-1)


def grid_bias(table, places):
    middle = np.array(table.shape[:-1]) // 2
    rows = [[table[tuple(middle + key - query)] for key in places] for query in places]
    return np.transpose(rows, (2, 0, 1))


def attention(w, x, head_count, *, source=None, allowed=True, bias=0, rotate=lambda heads: heads):
    inputs = {"query": x if source is None else source, "key": x, "value": x}
    query, key, value = (
        np.stack(np.split(dense(w[f"{name}_projection"], y), head_count, axis=-1))
        for name, y in inputs.items()
    )
    scores = rotate(query) @ rotate(key).swapaxes(1, 2) / np.sqrt(key.shape[-1]) + bias
    weights = softmax(scores, allowed)
    if "sink" in w:
        total = np.where(allowed, np.exp(scores), 0).sum(-1, keepdims=True)
        weights = weights * total / (total + np.exp(w["sink"])[:, None, None])
    return np.hstack(list(weights @ value))
