"""Each path against the dense one, in outputs and gradients, on the device itself."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

import keras_attention as ka
from benchmarks.accelerator.steps import Step, normal, step_of
from benchmarks.tables import header, row

TOLERANCE = 0.02  # Of the error's norm over the result's. bfloat16 rounds to 0.004.
WIDTH = 64


class EveryOther(ka.masks.Mask):
    def allows(self, query: Any, key: Any) -> Any:
        return ops.equal((query - key) % 2, 0)


class Check(NamedTuple):
    name: str
    options: dict[str, Any]  # of the layer
    length: int = 300
    given: str = "padding"  # what the call gets: nothing, padding, documents, a bias or a target


CAUSAL = {"pattern": ka.masks.Causal()}
WINDOW = {"pattern": ka.masks.Window(100, 0)}
BUCKETS = {"position": ka.positions.RelativeBuckets(initializer="random_normal", seed=0)}
DROPOUT = {"attention_dropout_probability": 0.2}
# Every score is near -120, where cuDNN has given NaN under a mask tensor.
LOW = {"query_bias_initializer": keras.initializers.Constant(3.875)} | {
    "key_bias_initializer": keras.initializers.Constant(-3.875)
}
STRIPS, TILED = ({"implementation": name} for name in ("strips", "tiled"))
CHECKS = [
    Check("Padding", {}),
    Check("Causal, unpadded", CAUSAL, 256, "nothing"),
    Check("Causal, unpadded, odd length", CAUSAL, 77, "nothing"),
    Check(
        "Rotary, grouped", CAUSAL | {"position": ka.positions.Rotary(), "key_value_head_count": 2}
    ),
    Check("Window", WINDOW),
    Check("Window of one", {"pattern": ka.masks.Window(0, 0)}, 64),
    Check("Cross-attention, grouped", {"key_value_head_count": 1}, given="target"),
    Check("Documents, as strips", CAUSAL | STRIPS, 1100, "documents"),
    Check("One token", CAUSAL, 1),
    Check("Heads of 24", CAUSAL | {"head_size": 24}),
    Check("Heads of 256", CAUSAL | {"head_size": 256}),
    Check("Very low scores", LOW | {"use_bias": True}, 192),
    Check("Documents, grouped", CAUSAL | {"key_value_head_count": 2}, given="documents"),
    Check(
        "Soft cap, ALiBi", {"score": ka.scores.Dot(soft_cap=2.0), "position": ka.positions.Alibi()}
    ),
    Check("Dropout", CAUSAL | DROPOUT),
    Check("Relative buckets, a user's mask", BUCKETS | {"pattern": EveryOther()}),
    Check("A bias", {}, given="bias"),
    Check("Dropout and buckets, as strips", WINDOW | BUCKETS | DROPOUT | STRIPS, 600),
    Check("Dropout, as tiles", CAUSAL | DROPOUT | TILED, 2100),
]
SAMPLE = [check._replace(length=140) for check in CHECKS[::7]]


def _step(check: Check, dtype: str, **changes: Any) -> Step:
    options = {"head_count": 4, "head_size": 64, "use_bias": False, "seed": 0}
    options |= {f"{x}_weight_initializer": "lecun_normal" for x in ("query", "key", "value")}
    layer = ka.MultiHeadAttention(**options | check.options | changes, dtype=f"mixed_{dtype}")
    layer.build((None, None, WIDTH))

    # Padding on the right, on the left, in holes, everywhere and nowhere. It holds NaN.
    slots = np.arange(check.length)
    real = np.stack([slots < len(slots) / 2, slots >= 99, slots % 3 != 1, slots < 0, slots >= 0])
    x, data = normal(0, (*real.shape, WIDTH), dtype), {}
    if check.given != "nothing":
        x, data = ops.where(real[:, :, None], x, ops.cast(np.nan, dtype)), {"mask": real}
    inputs = {"source": x}
    if check.given == "documents":
        data["document_ids"] = (slots // np.array([[40], [90], [7], [5], [200]])).astype("int32")
    if check.given == "bias":
        inputs["attention_bias"] = normal(1, (1, 4, check.length, check.length), "float32")
    if check.given == "target":
        inputs["target"], data["target_mask"] = normal(1, (5, 150, WIDTH), dtype), real[::-1, ::2]
    names = [*inputs, *data]

    def call(*tensors: Any) -> Any:
        return layer(**dict(zip(names, tensors, strict=True)), training=True)

    upstream = normal(2, (*real.shape, layer.context_size), dtype)
    masks = [np.ascontiguousarray(x) for x in data.values()]
    weights = [x for x in layer.trainable_weights if x.name != "bias"]  # A key's gets only noise.
    return step_of(call, list(inputs.values()), upstream, masks, weights)


def _errors(step: Step, dense: Step, has_own_dropout: bool) -> list[float]:
    found, expected = (
        [ops.convert_to_numpy(ops.cast(x, "float32")) for x in each.run()] for each in (step, dense)
    )
    if has_own_dropout:  # It drops other weights, so only the sizes can agree.
        found, expected = ([np.linalg.norm(x) for x in each] for each in (found, expected))
    # With one key the query's gradient is 0, so no error is measured against less than this.
    floor = 0.1 * max(np.sqrt(np.mean(np.square(x))) for x in expected)
    return [
        np.sqrt(np.mean(np.square(a - b))) / max(np.sqrt(np.mean(np.square(b))), floor)
        for a, b in zip(found, expected, strict=True)
    ]


def run(dtype: str, checks: list[Check]) -> list[str]:
    """Gives the names of the checks that fail."""
    pairs = []
    for check in checks:
        step = _step(check, dtype)
        with ka.tuned_for("cpu"):  # whose scores come from factors in float32
            pairs.append((check, step, _step(check, dtype, implementation="dense")))

    header("Check", "Path", "Error of the output", "Largest error of a gradient")
    wrong = []
    for check, step, dense in pairs:
        has_own_dropout = step.path == "sdpa" and DROPOUT.items() <= check.options.items()
        output, *gradients = errors = _errors(step, dense, has_own_dropout)
        row([check.name, step.path, f"{output:.4f}", f"{np.max(gradients):.4f}"])
        if not np.max(errors) <= TOLERANCE * (3 if has_own_dropout else 1):  # NaN fails too.
            wrong.append(check.name)
    return wrong
