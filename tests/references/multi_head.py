"""Swift for TensorFlow's multi-head attention, with exact masking and the modern options."""

import math
from dataclasses import dataclass, field

import numpy as np

from tests.references.basics import dense, identity, softmax
from tests.references.positions import NoPosition

CAUSAL = (math.inf, 0)


def dot_score(w, query, key, scale=None, soft_cap=None):
    scores = query @ key.swapaxes(-1, -2) * (scale or query.shape[-1] ** -0.5)
    return soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores


def additive_score(w, query, key):
    hidden = np.tanh(query[..., :, None, :] + key[..., None, :, :])  # [..., N, F, T, H]
    return hidden @ w["score"]["v"]


@dataclass
class MultiHead:
    head_count: int
    key_value_head_count: int | None = None
    activations: tuple = (identity, identity, identity)
    score: object = dot_score
    position: NoPosition = field(default_factory=NoPosition)
    window: tuple = (math.inf, math.inf)
    query_key_norm: object = None

    def _heads(self, w, name, x):
        """[..., T, D] -> [..., N, T, H]; neighbouring query heads share a key/value head."""
        x = self.activations[("query", "key", "value").index(name)](
            dense(w[f"{name}_projection"], x)
        )
        count = self.head_count if name == "query" else self.key_value_head_count or self.head_count
        heads = np.stack(np.split(x, count, -1), -3).repeat(self.head_count // count, -3)
        if self.query_key_norm and name != "value":
            heads = self.query_key_norm(w[f"{name}_norm"], heads)
        return heads

    def weights(self, w, source, target=None, *, allowed=True, bias=0, positions=None):
        """[..., N, F, T]. A source shorter than the target stands at its end."""
        target = source if target is None else target
        length = target.shape[-2]
        key_at = np.arange(length) if positions is None else positions
        query_at = np.arange(length - source.shape[-2], length)
        query_at = query_at if positions is None else positions[query_at]
        query = self.position.rotate(self._heads(w, "query", source), query_at)
        key = self.position.rotate(self._heads(w, "key", target), key_at)
        offsets = key_at[None, :] - query_at[:, None]
        left, right = self.window
        scale = getattr(self.score, "keywords", {}).get("scale") or query.shape[-1] ** -0.5
        scores = self.score(w, query, key) + bias
        scores = scores + scale * self.position.content_bias(w, offsets, query, key)
        scores = scores + self.position.bias(w.get("position"), offsets, self.head_count, not right)
        return softmax(scores, allowed & (-left <= offsets) & (offsets <= right))

    def __call__(self, w, source, target=None, value=None, **options):
        target = source if target is None else target
        value = self._heads(w, "value", target if value is None else value)
        context = self.weights(w, source, target, **options) @ value
        merged = np.concatenate(list(np.moveaxis(context, -3, 0)), -1)
        return dense(w["output_projection"], merged) if "output_projection" in w else merged
