"""Lets JAX's own cuDNN wrapper run on a CPU, by giving its two primitives a CPU lowering.

The wrapper's checks, layouts, partitioning and custom gradient are the real ones. The kernel does
the worst that cuDNN may: it leaves NaN past each length, and lets a NaN that it reads spread. This
reaches into a private module of JAX, which only a test may do.
"""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as wrapper
from jax.interpreters import mlir

lowered = []  # The mask type and the query's shape of each forward kernel.


def _within(x, lengths, mask_type):
    """`[B,L]`: the tokens of `x` that the kernel works on."""
    if "PADDING" not in mask_type.name:
        return jnp.ones(x.shape[:2], bool)
    return jnp.arange(x.shape[1]) < lengths[:, None]


def _attention(query, key, value, is_query, is_key, scale, mask_type, sliding_window_length, **_):
    repeats = query.shape[2] // key.shape[2]
    key, value = (jnp.repeat(x.astype("float32"), repeats, axis=2) for x in (key, value))
    scores = jnp.einsum("bfnh,btnh->bnft", query.astype("float32"), key) * scale
    behind = jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])  # Aligned at the start.
    allowed = is_key[:, None, None, :]
    if "CAUSAL" in mask_type.name:
        allowed &= behind >= 0
    if sliding_window_length:
        allowed &= behind < sliding_window_length
    is_row = is_query[:, None, :, None]
    weights = jax.nn.softmax(jnp.where(allowed | ~is_row, scores, -jnp.inf)) * is_row
    return jnp.einsum("bnft,btnh->bfnh", weights, value).astype(query.dtype)


def _unwritten_past(x, is_token):
    return jnp.where(is_token[:, :, None, None], x, jnp.nan)


def _forward(query, key, value, bias, query_lengths, key_lengths, *_, is_training, **options):
    kind = options["mask_type"]
    assert bias.size == 0 and not options["dropout_rate"]
    assert query.shape[1] % 128 == key.shape[1] % 128 == 0
    assert "CAUSAL" in kind.name or not options["sliding_window_length"]
    lowered.append((kind.name, query.shape))
    is_query, is_key = _within(query, query_lengths, kind), _within(key, key_lengths, kind)
    context = _unwritten_past(_attention(query, key, value, is_query, is_key, **options), is_query)
    statistics = jnp.zeros((query.shape[0], query.shape[2], query.shape[1]), "float32")
    return (context, statistics)[: 1 + is_training]


def _backward(query, key, value, bias, query_lengths, key_lengths, *others, **options):
    kind = options["mask_type"]
    sides = _within(query, query_lengths, kind), _within(key, key_lengths, kind)
    _, pull_back = jax.vjp(lambda *x: _attention(*x, *sides, **options), query, key, value)
    return [*map(_unwritten_past, pull_back(others[-1]), (*sides, sides[1]))]


def install(set_attribute=setattr):
    set_attribute(wrapper, "check_cudnn_version", lambda: 91000)
    mlir.register_lowering(wrapper._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
    mlir.register_lowering(wrapper._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")
    lowered.clear()
