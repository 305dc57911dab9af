"""Finding the lookup tables that traced signatures use."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf


def used_by(functions: Iterable[Any], sources: Iterable[Any]) -> list[Any]:
    """The tables, and other resources, that `functions` use. They were traced from `sources`."""
    missing = set()
    for function in functions:
        captured = {id(each) for each in function.captured_inputs if each.dtype == tf.resource}
        missing |= captured - {id(variable.handle) for variable in function.variables}
    found = []
    # A graph knows only a table's handle, which does not lead back to the table. But the Python
    # code that was traced reached the table, so its references do.
    for each in _reachable_from(sources):
        if not missing:
            break
        is_resource = issubclass(type(each), tf.saved_model.experimental.TrackableResource)
        if is_resource and id(each.resource_handle) in missing:
            missing.remove(id(each.resource_handle))
            found.append(each)
    if missing:
        raise ValueError(
            "A lookup table must be made outside preprocess, postprocess and the model's call, so "
            "that it can be saved. Received a function that uses one which no longer exists."
        )
    return found


def _reachable_from(sources: Iterable[Any]) -> Iterator[Any]:
    """The nearest objects first: closures, attributes and globals, then theirs."""
    seen = {id(each): each for each in sources}
    queue = deque(seen.values())
    while queue:
        yield queue[0]
        for each in gc.get_referents(queue.popleft()):
            if id(each) not in seen:
                seen[id(each)] = each
                queue.append(each)
