"""Each option of a modern Transformer, as arguments of a stack or model and as a reference."""

import math
from dataclasses import dataclass, field
from functools import partial

import keras
import numpy as np

import keras_attention as ka
from tests.references import positions
from tests.references.basics import rms_norm, silu
from tests.references.multi_head import MultiHead, additive_score, dot_score
from tests.references.transformer import Block, Stack, feed_forward

N, H, D = 6, 8, 13  # Grouping needs a composite N, and rotation an even H.

# Rows with no padding, padding on the right, on the left and in between, and with one real token.
REAL = np.array(
    [
        [1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 1, 0, 0, 0],
        [0, 0, 1, 1, 1, 1, 1],
        [0, 1, 0, 0, 1, 1, 1],
        [0, 0, 0, 1, 0, 0, 0],
    ],
    bool,
)
DOCUMENT_IDS = np.array(
    [
        [0, 0, 1, 1, 1, 1, 2],
        [7, 3, 3, 3, 0, 0, 0],
        [1, 1, 1, 1, 2, 2, 2],
        [0, 4, 0, 0, 4, 4, 5],
        [0, 0, 0, 0, 0, 0, 0],
    ],
    "int32",
)
B, F = REAL.shape
T = 11
MEMORY_REAL = np.stack([np.roll(np.arange(T) < T - 2 * row, 3 * (row % 2)) for row in range(B)])


@dataclass
class Variant:
    options: object  # () -> fresh arguments for a stack or a model
    position: positions.NoPosition = field(default_factory=positions.Sinusoidal)
    attention: dict = field(default_factory=dict)
    block: dict = field(default_factory=dict)
    stack: dict = field(default_factory=dict)

    def reference(self, causal=False, cross=False):
        left, right = self.attention.get("window", (math.inf, math.inf))
        attention = MultiHead(N, **self.attention | {"window": (left, 0 if causal else right)})
        block = Block(attention, MultiHead(N) if cross else None, **self.block)
        return Stack(block, self.position, **self.stack)


def attention(**options):
    return ka.MultiHeadAttention(N, H, **options)


VARIANTS = {
    "sinusoidal": Variant(dict),
    "no position": Variant(lambda: {"position": None}, positions.NoPosition()),
    "learned": Variant(
        lambda: {"position": ka.positions.Learned(T), "input_norm": True},
        positions.Learned(),
        stack={"input_norm": True},
    ),
    "rotary": Variant(lambda: {"position": ka.positions.Rotary(50.0)}, positions.Rotary(50.0)),
    "alibi": Variant(lambda: {"position": ka.positions.Alibi()}, positions.Alibi()),
    "relative buckets": Variant(
        lambda: {"position": ka.positions.RelativeBuckets(8, 7)}, positions.RelativeBuckets(8, 7)
    ),
    "relative vectors": Variant(
        lambda: {"position": ka.positions.RelativeVectors(3, terms=("query", "key"))},
        positions.RelativeVectors(3, ("query", "key")),
    ),
    "window": Variant(
        lambda: {"attention": attention(pattern=ka.masks.Window(2, 1))},
        attention={"window": (2, 1)},
    ),
    "soft cap, with the template's own position": Variant(
        lambda: {
            "attention": attention(score=ka.scores.Dot(0.7, 1.5), position=ka.positions.Alibi())
        },
        positions.Alibi(),
        {"score": partial(dot_score, scale=0.7, soft_cap=1.5)},
    ),
    "additive": Variant(
        lambda: {"attention": attention(score=ka.scores.Additive())},
        attention={"score": additive_score},
    ),
    "grouped, normed and gated": Variant(
        lambda: {
            "attention": attention(
                key_value_head_count=2,
                use_bias=False,
                query_key_norm=keras.layers.RMSNormalization(),
            ),
            "feed_forward": ka.FeedForward(D, 17, activation="silu", gated=True, use_bias=False),
            "norm": keras.layers.RMSNormalization(),
            "norm_first": True,
            "position": ka.positions.Rotary(50.0, "interleaved", fraction=0.5),
        },
        positions.Rotary(50.0, interleaved=True, fraction=0.5),
        {"key_value_head_count": 2, "query_key_norm": rms_norm},
        {
            "feed_forward": partial(feed_forward, activation=silu, gated=True),
            "norm": rms_norm,
            "norm_first": True,
        },
        {"final_norm": True},
    ),
}
MODERN = "grouped, normed and gated"
