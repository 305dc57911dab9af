"""Writes traced signatures, with exactly the state that they read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

PYTHON_OPERATIONS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def check_operations(functions: Mapping[str, Any], allow_xla: bool) -> None:
    """Refuse a graph that a server would load, and then fail to run."""
    for name, function in functions.items():
        graph = function.graph.as_graph_def()
        inner = [node for part in graph.library.function for node in part.node_def]
        for node in [*graph.node, *inner]:
            if node.op in PYTHON_OPERATIONS:
                raise ValueError(
                    f"The signature {name!r} must be made of TensorFlow operations, since a server "
                    f"runs no Python. Received a {node.op}, from tf.py_function or the like."
                )
            is_compiled = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
            if not allow_xla and (is_compiled or node.op.startswith("Xla")):
                raise ValueError(
                    f"The signature {name!r} needs XLA, which TF Serving disables by default, for "
                    f"the {node.op} at {node.name!r}. Remove it (keras.ops.slice_update and a "
                    "jit-compiled tf.function are the usual causes), or pass jit_compile=True."
                )


def write(functions: Mapping[str, Any], resources: list[Any], path: Path) -> None:
    """Save the functions. The model is not tracked: that would bring its optimizer along."""
    root = tf.Module()
    variables = {id(each): each for function in functions.values() for each in function.variables}
    root.weights = list(variables.values())
    root.resources = resources
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(path), signatures=dict(functions), options=options)
