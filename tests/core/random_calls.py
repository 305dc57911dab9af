"""Seeded random uses of `attend`, each with its answer from plain float64 loops."""

from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

import keras_attention as ka
from tests.helpers import gradients


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype("float32") for shape in shapes]


def compiled(function):
    """On JAX, one compiled program costs far less than compiling each operation alone."""
    if keras.backend.backend() != "jax":
        return function
    import jax

    return jax.jit(function)


def reference(query, key, value, allowed=True, bias=0.0, score=None):
    """`allowed` and `bias` broadcast to [B, N, F, T]."""
    query, key, value = (np.asarray(x, "float64") for x in (query, key, value))
    batch, source_length, heads, size = query.shape
    shape = batch, heads, source_length, key.shape[1]
    allowed, bias = np.broadcast_to(allowed, shape), np.broadcast_to(bias, shape)
    score = score or (lambda q, keys: keys @ q / np.sqrt(size))
    context = np.zeros((batch, source_length, heads, value.shape[-1]))
    for b, n, f in np.ndindex(*shape[:3]):
        seen, group = allowed[b, n, f] & np.isfinite(bias[b, n, f]), n * key.shape[2] // heads
        if seen.any():
            scores = score(query[b, f, n], key[b, seen, group]) + bias[b, n, f, seen]
            weights = np.exp(scores - scores.max())
            context[b, f, n] = weights @ value[b, seen, group] / weights.sum()
    return context


def places(real, ids, source_length):
    """Each key's position, and the key that each query stands on (-1 for none)."""
    length = len(real)
    positions = np.array([np.sum((real & (ids == ids[t]))[: t + 1]) - 1 for t in range(length)])
    if source_length == length:
        return positions, np.arange(length)
    return positions, np.concatenate([np.full(length, -1), np.flatnonzero(real)])[-source_length:]


@dataclass
class Drawn:
    inputs: list  # query, key, value, and perhaps a bias
    mask: object
    score: object
    expected: np.ndarray

    def attend(self, query, key, value, bias=None, **options):
        def run(query, key, value, bias):
            return ka.attend(
                query, key, value, mask=self.mask, bias=bias, score=self.score, **options
            )

        return compiled(run)(query, key, value, bias)


def _draw_mask(rng, shape):
    batch, _, source_length, length = shape
    parts, allowed = [], np.ones(shape, bool)
    real, ids = np.ones((batch, length), bool), np.zeros((batch, length), int)
    if rng.random() < 0.5:
        real = rng.random((batch, length)) < rng.choice([0.3, 0.8])
        real = np.sort(real, axis=1)[:, :: rng.choice([1, -1])] if rng.random() < 0.6 else real
        parts.append(ka.masks.Padding(real.copy()))
        allowed &= real[:, None, None]
    if rng.random() < 0.3:
        given = rng.random([size if rng.random() < 0.6 else 1 for size in shape]) < 0.7
        parts.append(ka.masks.as_mask(given))
        allowed &= given
    if source_length <= length:
        documents = rng.random() < 0.4
        if documents:
            ids = rng.integers(-1, 2, (batch, length))
            ids = np.sort(ids, axis=1) if rng.random() < 0.7 else ids
            parts.append(ka.masks.Documents(ids))
        left, right = rng.integers(0, 6, 2)
        patterns = [
            (None, None),
            (ka.masks.Causal(), lambda d: d <= 0),
            (ka.masks.Window(left, right), lambda d: (-left <= d) & (d <= right)),
            (ka.masks.Causal() | ka.masks.Window(0, right), lambda d: d <= right),
        ]
        pattern, rule = patterns[rng.integers(4)]
        parts += [pattern] * (pattern is not None)
        for b in range(batch):
            positions, slots = places(real[b], ids[b], source_length)
            if (documents or pattern) and (slots < 0).any():  # More queries than real keys.
                return _draw_mask(rng, shape)
            if documents:
                allowed[b] &= ids[b, slots][:, None] == ids[b]
            if pattern:
                allowed[b] &= rule(positions - positions[slots][:, None])
    mask = None
    for index in rng.permutation(len(parts)):
        mask = parts[index] if mask is None else mask & parts[index]
    return mask, allowed


def draw(seed, dot_product=False):
    """With `dot_product`, the score is one, and the values are as wide as the keys."""
    rng = np.random.default_rng(seed)
    batch, groups, group_size = rng.integers(1, 3, 3)
    length, size, value_size = rng.integers(1, 14), rng.integers(2, 6), rng.integers(1, 6)
    value_size = size if dot_product else value_size
    source_length = length if rng.random() < 0.6 else rng.integers(1, 14)
    shape = batch, groups * group_size, source_length, length
    inputs = normal(
        seed,
        (batch, source_length, shape[1], size),
        (batch, length, groups, size),
        (batch, length, groups, value_size),
    )
    if rng.random() < 0.5:
        bias = rng.normal(size=[n if rng.random() < 0.6 else 1 for n in shape]).astype("float32")
        inputs.append(np.where(rng.random(bias.shape) < 0.1, -np.inf, bias).astype("float32"))
    v = rng.normal(size=size).astype("float32")
    additive = ka.scores.Additive()
    additive.build((int(size),))
    additive.v.assign(v)
    score, rule = [
        (None, None),
        (ka.scores.Dot(0.7, soft_cap=1.5), lambda q, keys: 1.5 * np.tanh(keys @ q * 0.7 / 1.5)),
        (additive, lambda q, keys: np.tanh(keys + q) @ v),
    ][rng.integers(3 - dot_product)]
    mask, allowed = _draw_mask(rng, shape)
    return Drawn(inputs, mask, score, reference(*inputs[:3], allowed, *inputs[3:], score=rule))


def _draw_padding(rng, length):
    """On the right, on the left, in holes, everywhere and nowhere; or one row for all five."""
    holes = rng.random(length) < 0.6
    rows = np.array([np.sort(holes)[::-1], np.sort(holes), holes, holes & False, holes | True])
    return rng.permutation(rows) if rng.random() < 0.8 else holes[None]


def draw_padded(seed):
    """What a vendor's kernel should take, with NaN in the padding."""
    rng = np.random.default_rng(seed)
    length, groups, group_size = rng.choice([1, 7, 13, 128, 131]), *rng.integers(1, 3, 2)
    kind, left = ["plain", "causal", "window", "cross"][seed % 4], rng.integers(6)
    source_length = rng.integers(2, 14) if kind == "cross" else length
    keys = _draw_padding(rng, length) if rng.random() < 0.8 else None
    queries = keys
    if kind == "cross":
        queries = _draw_padding(rng, source_length) if rng.random() < 0.6 else None
    mask = None if keys is None and queries is None else ka.masks.Padding(keys, queries)

    keys = np.ones((1, length), bool) if keys is None else keys
    queries = np.ones((1, source_length), bool) if queries is None else queries
    allowed = queries[:, :, None] & keys[:, None, :]
    if kind in ("causal", "window"):
        pattern = ka.masks.Causal() if kind == "causal" else ka.masks.Window(left, 0)
        mask = pattern if mask is None else mask & pattern
        behind = keys.cumsum(1)[:, :, None] - keys.cumsum(1)[:, None, :]
        allowed = allowed & (behind >= 0) & (behind <= (left if kind == "window" else length))
    inputs = normal(seed, (5, source_length, groups * group_size, 8), *[(5, length, groups, 8)] * 2)
    expected = reference(*inputs, allowed[:, None], score=lambda q, keys: keys @ q * 0.3)
    pairs = zip(inputs, (queries, keys, keys), strict=True)
    inputs = [np.where(real[:, :, None, None], x, np.nan).astype("float32") for x, real in pairs]
    return Drawn(inputs, mask, ka.scores.Dot(0.3), expected)


def assert_like_dense(drawn, implementation, options):
    """In the context and in every gradient; and without `options`, like the reference."""
    variables = getattr(drawn.score, "weights", [])

    def results(implementation):
        def loss(upstream, *inputs):  # Its gradient in `upstream` is the context itself.
            return ops.sum(
                upstream * drawn.attend(*inputs, implementation=implementation, **options)
            )

        return gradients(
            loss, [*normal(0, drawn.expected.shape), *drawn.inputs], variables, jit=True
        )

    found = results(implementation)
    for actual, expected in zip(found, results("dense"), strict=True):
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    if not options:
        np.testing.assert_allclose(found[0], drawn.expected, atol=1e-5)
