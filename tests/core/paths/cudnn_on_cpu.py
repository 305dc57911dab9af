"""Lets JAX's own cuDNN wrapper run on a CPU, by giving its two primitives a CPU lowering.

The wrapper's checks, layouts and custom gradient are the real ones. This reaches into a private
module of JAX, which only a test may do.
"""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as wrapper
from jax.interpreters import mlir

lowered = []  # The mask type of each forward kernel.


def _attention(query, key, value, scale, mask_type):
    repeats = query.shape[2] // key.shape[2]
    key, value = (jnp.repeat(x.astype("float32"), repeats, axis=2) for x in (key, value))
    scores = jnp.einsum("bfnh,btnh->bnft", query.astype("float32"), key) * scale
    assert mask_type.name in ("NO_MASK", "CAUSAL")
    if mask_type.name == "CAUSAL":  # cuDNN aligns the first query to the first key.
        scores = jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -jnp.inf)
    context = jnp.einsum("bnft,btnh->bfnh", jax.nn.softmax(scores), value)
    return context.astype(query.dtype), jax.nn.logsumexp(scores, axis=-1)


def _forward(query, key, value, bias, *_, scale, mask_type, is_training, **options):
    assert bias.size == 0 and not options["sliding_window_length"] and not options["dropout_rate"]
    lowered.append(mask_type.name)
    return _attention(query, key, value, scale, mask_type)[: 1 + is_training]


def _backward(query, key, value, *others, scale, mask_type, **_):
    _, pull_back = jax.vjp(lambda *x: _attention(*x, scale, mask_type)[0], query, key, value)
    return pull_back(others[-1])


def install(monkeypatch):
    monkeypatch.setattr(wrapper, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(wrapper, "is_cuda_compute_capability_equal", lambda _: False)
    mlir.register_lowering(wrapper._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
    mlir.register_lowering(wrapper._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")
    lowered.clear()
