"""cuDNN's attention, through JAX."""

import math
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import PartitionSpec

from keras_attention.backend.on_jax_transforms import transformable
from keras_attention.backend.types import Tensor


def take_tokens(x: Tensor, slots: Tensor) -> Tensor:
    """`x[b, slots[b, i]]`, in a form that stays on its device when the batch is split."""
    return jnp.take_along_axis(x, slots[:, :, None, None], axis=1, mode="promise_in_bounds")


def cudnn_objection(
    query: Tensor, key: Tensor, *others: Tensor | None, causal: bool, left: int | None
) -> str | None:
    """Why cuDNN cannot take these tensors here. Most of its own errors would come too late."""
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"{query.dtype}; use mixed_bfloat16"
    generation, head_size = _compute_capability(), query.shape[-1]
    if generation < 8:
        return "needs an NVIDIA card from Ampere on"
    if head_size % 8 or (head_size > 128 and (head_size, generation) != (256, 9)):
        return f"a head size of {head_size}; use a multiple of 8 up to 128"
    if not isinstance(query.shape[0], int):
        return "a symbolic batch size"  # It marks an export, which may run on any device.
    if any(map(_is_transformed, (query, key, *others))):
        return "vmap, or a derivative other than the first in reverse mode"
    failure = _remembered_failure if _has_gpu() else _sample_failure
    return failure(query.dtype, head_size, key.shape[2] < query.shape[2], causal, left is not None)


def _sample_failure(
    dtype: Any, head_size: int, has_groups: bool, causal: bool, has_window: bool
) -> str | None:
    """Only JAX knows whether cuDNN is installed, and only cuDNN what its version can compile."""

    def total(*inputs: Tensor) -> Tensor:
        return _kernel(*inputs, scale=1.0, causal=causal, left=100 if has_window else None).sum()

    query, key = (jax.ShapeDtypeStruct((1, 256, n, head_size), dtype) for n in (1 + has_groups, 1))
    lengths = jax.ShapeDtypeStruct((1,), "int32")
    try:
        traced = jax.jit(jax.grad(total, (0, 1, 2))).trace(query, key, key, lengths, lengths)
        if _has_gpu():
            traced.lower().compile()
    except (NotImplementedError, RuntimeError) as error:
        return str(error)[:200].rstrip(".")
    return None


_remembered_failure = cache(_sample_failure)


def _has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _compute_capability() -> float:
    """That of the GPU; Ampere's if there is none, so that a step can be traced anywhere."""
    if not _has_gpu():
        return 8.0
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0


def _is_transformed(x: Tensor, is_differentiated: bool = False) -> bool:
    """Whether `x` shows a transformation that another path does better. A `jit` may hide one."""
    kind = type(x).__name__  # JAX does not export these classes.
    if kind not in ("JVPTracer", "LinearizeTracer"):
        return kind == "BatchTracer"
    is_forward_mode = kind == "JVPTracer" and type(x.tangent).__name__ != "JaxprTracer"
    return is_differentiated or is_forward_mode or _is_transformed(x.primal, True)


def cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: tuple[Tensor, ...], **options: Any
) -> Tensor:
    """`lengths` is empty, or `[B]` for the queries and the keys. Rows past them are garbage."""
    kernel = transformable(partial(_kernel, **options), partial(_without_cudnn, **options))
    distribution = keras.distribution.distribution()
    if distribution is None or jax.sharding.get_abstract_mesh().manual_axes:
        return kernel(query, key, value, *lengths)

    # The kernel fails to compile unless all its inputs are split alike, by rows and whole heads.
    mesh = distribution.device_mesh.backend_mesh
    row_axes = [name for name in mesh.shape if name == distribution.batch_dim_name]
    head_axes = [name for name in mesh.shape if name not in row_axes]
    row_ways, head_ways = (math.prod(mesh.shape[x] for x in axes) for axes in (row_axes, head_axes))
    rows = tuple(row_axes) if query.shape[0] % row_ways == 0 else None
    heads = tuple(head_axes) if query.shape[2] % head_ways == 0 else None
    if heads and (copies := head_ways // math.gcd(head_ways, key.shape[2])) > 1:
        key, value = (jnp.repeat(x, copies, axis=2) for x in (key, value))
    split = PartitionSpec(rows or None, None, heads or None, None)
    specs = (split,) * 3 + (PartitionSpec(rows or None),) * len(lengths)
    kernel = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    return jax.jit(kernel)(query, key, value, *lengths)


def _without_cudnn(*tensors: Tensor, **options: Any) -> Tensor:
    inputs, lengths = [x.astype("float32") for x in tensors[:3]], tensors[3:]
    return _kernel(*inputs, *lengths, **options, implementation="xla").astype(tensors[0].dtype)


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    scale: float,
    causal: bool,
    left: int | None,
    implementation: Any = "cudnn",
) -> Tensor:
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        scale=scale,
        is_causal=causal,
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
        local_window_size=None if left is None else (left, 0),
        implementation=implementation,
    )
