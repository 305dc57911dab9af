"""The backend functions on JAX."""

from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp

from keras_attention.backend.types import Tensor

HASH_DTYPE = "uint32"

loop = jax.lax.fori_loop
softmax = jax.nn.softmax
traced_once = jax.jit
zero_tiles = jnp.zeros


def untransformed(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def is_concrete(x: Tensor) -> bool:
    return not isinstance(x, jax.core.Tracer)


def densify(x: Tensor) -> tuple[Tensor, None]:
    return x, None


def assert_in_graph(condition: Tensor, message: str) -> None:
    """A host callback would stall an accelerator and could not be exported."""


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    left, right = "ki" if transpose_a else "ik", "jk" if transpose_b else "kj"
    return jnp.einsum(f"...{left},...{right}->...ij", a, b)


def add_rows(x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    return x.at[rows].add(updates)


def add_tile(buffer: Tensor, index: Tensor, update: Tensor) -> Tensor:
    return jax.lax.dynamic_update_index_in_dim(buffer, buffer[index] + update, index, 0)


def read_tiles(buffer: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return buffer


def vjp(
    function: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
    return jax.vjp(function, *inputs)


def with_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any], inputs: list[Tensor], constants: Any
) -> Tensor:
    def forward_rule(inputs: list[Tensor], constants: Any) -> tuple[Tensor, Any]:
        output, saved = forward(inputs, constants)
        return output, (inputs, constants, saved)

    function = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    function.defvjp(forward_rule, lambda kept, upstream: (backward(*kept, upstream), None))
    return function(inputs, constants)


def recompute(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Any, Any]:
    return jax.checkpoint(function)(*inputs)


def recomputation_of(frame: FrameType) -> None:
    """JAX traces the function once, and runs that trace twice."""


def read_variable(variable: Any) -> Tensor:
    return variable.value


def device_of(x: Tensor) -> str:
    platform = jax.default_backend()
    return platform if platform in ("cpu", "gpu") else "other"


def _has_ampere() -> bool:
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def cudnn_objection(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> str | None:
    if query.dtype.itemsize != 2:
        return f"{query.dtype}; use mixed_bfloat16"
    if query.shape[-1] % 8 or query.shape[-1] > 128:
        return "a head size other than 8, 16 … 128"
    if not _has_ampere():
        return "needs an NVIDIA card from Ampere on"
    try:  # Which shapes it takes depends on cuDNN's version, and only JAX knows the rules.
        jax.eval_shape(partial(cudnn_attention, **options), query, key, value)
    except (NotImplementedError, RuntimeError) as error:
        return str(error)
    return None


def cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, *, scale: float, causal: bool
) -> Tensor:
    return jax.nn.dot_product_attention(
        query, key, value, scale=scale, is_causal=causal, implementation="cudnn"
    )


def replica_id() -> int:
    return 0  # JAX runs one program over the global batch, whose rows already differ.


def replica_count() -> int:
    return 1


def replica_sum(x: Tensor) -> Tensor:
    return x


def strategy_for_keras(strategy: Any) -> Any:
    return strategy
