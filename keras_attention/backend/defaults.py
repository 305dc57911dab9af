"""The backend functions that have nothing to do unless a backend defines its own."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras

from keras_attention.backend.types import Tensor

GPU_INTEGER = "int32"

fresh_zeros = zero_tiles = keras.ops.zeros


def untransformed(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


traced_once = untransformed


def densify(x: Tensor) -> tuple[Tensor, None]:
    return x, None


def assert_in_graph(condition: Tensor, message: str) -> None:
    """On JAX a host callback would stall an accelerator. On torch it would split a graph."""


def true_select(condition: Tensor) -> Tensor:
    return condition


def read_tiles(buffer: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return buffer


def read_variable(variable: keras.Variable) -> Tensor:
    return variable.value


def traces_apart(key: Hashable) -> AbstractContextManager[Any]:
    return nullcontext()


def may_be_replica_thread() -> bool:
    return False


def replica_count() -> int:
    return 1  # JAX runs one program for all devices, and Keras does not scale a loss on torch.


def replica_sum(x: Tensor) -> Tensor:
    return x


def strategy_for_keras(strategy: Any) -> Any:
    return strategy
