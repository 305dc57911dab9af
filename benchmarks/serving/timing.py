"""What the parts of this benchmark share."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

import keras_attention as ka

Figures = Iterator[tuple[str, float, float]]
"""A title with its unit, and the two figures whose ratio counts."""


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def in_turns(*functions: Callable[[], Any], rounds: int = 5) -> list[float]:
    """Each one's median in milliseconds, after a round that compiles and is not counted."""
    times = [[seconds(function) for function in functions] for _ in range(rounds + 1)]
    return [1000 * statistics.median(column) for column in zip(*times[1:], strict=True)]


def served(model: Any, signature: str, **options: Any) -> Callable[..., dict[str, Any]]:
    """An export in a session, as the server runs it."""
    session = tf.compat.v1.Session(graph=tf.Graph())
    with tempfile.TemporaryDirectory() as folder:
        path = ka.export_saved_model(model, folder, warmup_requests={}, **options)
        with session.graph.as_default():
            found = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def[signature]
    outputs = {name: x.name for name, x in found.outputs.items()}
    return lambda **inputs: session.run(
        outputs, {found.inputs[k].name: x for k, x in inputs.items()}
    )
