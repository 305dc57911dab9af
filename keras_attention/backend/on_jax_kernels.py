"""cuDNN's attention, through JAX."""

import math
from functools import partial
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


def has_card(x: Tensor) -> bool:
    return jax.default_backend() == "gpu"


def compute_capability() -> float:
    """That of the GPU; 0 if it is not NVIDIA's."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0


def cudnn_objection(query: Tensor, *others: Tensor | None) -> str | None:
    if not isinstance(query.shape[0], int):
        return "a symbolic batch size"  # It marks an export, which may run on any device.
    if any(map(_is_transformed, (query, *others))):
        return "vmap, or a derivative other than the first in reverse mode"
    if has_card(query):
        return None
    x = jax.ShapeDtypeStruct((1, 128, 1, query.shape[-1]), query.dtype)
    try:  # No trial can be run, and only JAX knows whether cuDNN is installed.
        jax.eval_shape(partial(_kernel, scale=1.0, causal=False, left=None), x, x, x)
    except (NotImplementedError, RuntimeError) as error:
        return str(error)[:200].rstrip(".")
    return None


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
