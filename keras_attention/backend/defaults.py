"""The backend functions that have nothing to do unless a backend defines its own."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras

from keras_attention.backend.types import Tensor

GPU_INTEGER = "int32"

fresh_zeros = zero_tiles = keras.ops.zeros
without_gradients: Callable[[], AbstractContextManager[Any]] = nullcontext


def _unchanged(x: Any) -> Any:
    return x


untransformed = traced_once = true_select = replica_sum = strategy_for_keras = _unchanged


def has_dynamic_shapes(x: Tensor) -> bool:
    return False  # JAX compiles even an eager operation for each shape.


def run_apart(function: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as pool:  # Tracing and recording hold for one thread alone.
        return pool.submit(function).result()


def densify(x: Tensor) -> tuple[Tensor, None]:
    return x, None


def assert_in_graph(condition: Tensor, message: str) -> None:
    """On JAX a host callback would stall an accelerator. On torch it would split a graph."""


def read_tiles(buffer: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return buffer


def read_variable(variable: keras.Variable) -> Tensor:
    return variable.value


def traces_apart(key: Hashable) -> AbstractContextManager[Any]:
    return nullcontext()


def variable_scope_of(model: keras.Model) -> AbstractContextManager[Any]:
    return nullcontext()


def keeping_variables(model: keras.Model) -> AbstractContextManager[Any]:
    return nullcontext()


def may_be_replica_thread() -> bool:
    return False


def replica_count() -> int:
    return 1  # JAX runs one program for all devices, and Keras does not scale a loss on torch.
