"""Random draws that repeat when a user's `keras.remat` runs a function for the second time.

On TensorFlow and torch, `keras.remat` calls its function again to take the gradient. A second draw
would give the gradient of another dropout mask, with no error. Neither backend has a public way to
ask whether code is being recomputed, so this looks for their frames on Python's stack, and nothing
else in the package does. `recompute=True` does not depend on it.
"""

import inspect
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from keras_attention import backend
from keras_attention.backend.types import Tensor

KEPT_CALL_COUNT = 4096

# By the id of the object that stands for a call of `keras.remat`: that object, and the draws.
_draws: OrderedDict[int, tuple[Any, deque[Tensor]]] = OrderedDict()
_lock = threading.Lock()  # Replicas are threads.


def same_when_recomputed(draw: Callable[[], Tensor]) -> Tensor:
    """`draw()`, or in a second run what it gave at this point of the first."""
    first_runs, second_run = _enclosing_calls()
    value = draw() if second_run is None else _next_draw(second_run)
    with _lock:
        for call in first_runs:
            _draws.setdefault(id(call), (call, deque()))[1].append(value)
        while len(_draws) > KEPT_CALL_COUNT:
            _draws.popitem(last=False)
    return value


def _enclosing_calls() -> tuple[list[Any], Any]:
    """From the inside out: the calls in their first run, up to one that is in its second."""
    first_runs: list[Any] = []
    frame = inspect.currentframe()
    while frame is not None:
        if (found := backend.recomputation_of(frame)) is not None:
            call, is_second_run = found
            if is_second_run:
                return first_runs, call
            first_runs.append(call)
        frame = frame.f_back
    return first_runs, None


def _next_draw(call: Any) -> Tensor:
    if id(call) not in _draws:
        raise ValueError(
            f"keras.remat is recomputing dropout whose mask is gone: the last {KEPT_CALL_COUNT} "
            "calls are kept. Use recompute=True on the block, stack or model instead."
        )
    draws = _draws[id(call)][1]
    draws.rotate(-1)  # A gradient may be taken more than once.
    return draws[-1]
