"""The backend functions on JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from keras_attention.core.types import Tensor

HASH_DTYPE = "uint32"

loop = jax.lax.fori_loop
softmax = jax.nn.softmax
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


def _fused_implementation(query: Tensor) -> str | None:
    """cuDNN's flash attention takes half precision and heads of 8, 16 … 128, from Ampere on."""
    device = jax.local_devices()[0]
    on_ampere = "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
    fits = query.dtype.itemsize == 2 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 128
    return "cudnn" if on_ampere and fits else None


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool,
    allowed: Callable[[], Tensor] | None,
    long: bool,
) -> Tensor | None:
    implementation = _fused_implementation(query)
    # cuDNN turns a mask tensor into a finite bias, through which a large score would leak.
    if implementation is None or allowed is not None:
        return None
    try:
        return jax.nn.dot_product_attention(
            query, key, value, scale=scale, is_causal=causal, implementation=implementation
        )
    except (NotImplementedError, RuntimeError):  # This cuDNN is too old for these shapes.
        return None


def replica_id() -> int:
    return 0  # JAX runs one program over the global batch, whose rows already differ.


def replica_count() -> int:
    return 1


def replica_sum(x: Tensor) -> Tensor:
    return x


def strategy_for_keras(strategy: Any) -> Any:
    return strategy
