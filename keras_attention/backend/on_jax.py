"""The backend functions on JAX."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_attention.backend.types import Tensor

HASH_DTYPE = "uint32"

argmax = partial(jnp.argmax, axis=-1)
loop = jax.lax.fori_loop
softmax = jax.nn.softmax
switch = jax.lax.switch
traced_once = jax.jit
fresh_zeros = zero_tiles = jnp.zeros


def is_concrete(x: Tensor) -> bool:
    return not isinstance(x, jax.core.Tracer)


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    left, right = "ki" if transpose_a else "ik", "jk" if transpose_b else "kj"
    return jnp.einsum(f"...{left},...{right}->...ij", a, b)


def wide_matmul(a: Tensor, b: Tensor, dtype: str, transpose_b: bool = False) -> Tensor:
    return _wide_matmul(a.astype(dtype), (b.mT if transpose_b else b).astype(dtype))


@jax.custom_jvp
def _wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


@_wide_matmul.defjvp
def _narrow_derivative(factors: Any, tangents: Any) -> tuple[Tensor, Tensor]:
    """JAX's own rule would give the gradient's products a factor in float32."""
    (a, b), (d_a, d_b) = factors, tangents
    return _wide_matmul(a, b), (d_a @ b + a @ d_b).astype(jnp.float32)


def add_rows(x: Tensor, rows: Tensor, updates: Tensor, overwrite: bool = False) -> Tensor:
    return x.at[rows].add(updates)


def add_tile(buffer: Tensor, index: Tensor, update: Tensor) -> Tensor:
    return jax.lax.dynamic_update_index_in_dim(buffer, buffer[index] + update, index, 0)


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


def after(previous: Sequence[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    # Some of XLA's back ends drop a barrier before they schedule, so add a term as well. No
    # compiler knows that it is 0. It comes from the same row and head, and so from the same device.
    def tied(x: Tensor) -> Tensor:
        for other in previous:
            if other.shape[0] in (1, x.shape[0]) and x.shape[1] % other.shape[1] == 0:
                never = other[:, :, :1, :1] > jnp.inf
                x = x + jnp.repeat(never, x.shape[1] // other.shape[1], axis=1).astype(x.dtype)
        return x

    return jax.lax.optimization_barrier((previous, [*map(tied, tensors)]))[1]


def traces_apart(key: Hashable) -> AbstractContextManager[Any]:
    return nullcontext() if key is None else _trace_context()(key)


@cache
def _trace_context() -> Any:
    return jax.make_user_context(None)


def trace(function: Callable[[], None], training: bool, on_accelerator: bool) -> None:
    jax.eval_shape(function)


def device_of(x: Tensor) -> str:
    is_placed = isinstance(x, jax.Array) and is_concrete(x)
    device = next(iter(x.devices())) if is_placed else jax.config.jax_default_device
    platform = getattr(device, "platform", device) or jax.default_backend()
    return {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu"}.get(platform, "tpu")


@contextmanager
def keeping_variables(model: keras.Model) -> Iterator[None]:
    """Keras empties the variables for its steps, and fills them again only if one has succeeded.

    A compiled step is donated these arrays, so holding them costs no memory.
    """
    others = getattr(getattr(model, "optimizer", None), "variables", [])
    held = [(x, x.value) for x in (*model.variables, *model.metrics_variables, *others)]
    try:
        yield
    except BaseException:
        for variable, value in held:
            if _is_empty(variable) and not value.is_deleted():
                variable.assign(value)
        raise


def _is_empty(variable: keras.Variable) -> bool:
    try:
        return variable.value is None
    except TypeError:  # Keras looks for the initializer, which it dropped after the first use.
        return True


def replica_id() -> int:
    return 0  # JAX runs one program over the global batch, whose rows already differ.
