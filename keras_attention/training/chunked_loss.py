"""Cross-entropy and accuracy from a model's last states, a chunk of tokens at a time.

Only one chunk's logits exist at once. The gradients are computed in the same loop, since a backward
pass would have to compute the logits again.
"""

from typing import Any, NamedTuple

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.paths.tiling import Axis
from keras_attention.support.checks import dtype_of
from keras_attention.support.target_device import device_for, device_integer, on_device
from keras_attention.support.tensors import device_indices, widen, zero_rows

# The logits in a chunk, and its fewest and most tokens. On an accelerator each turn waits for the
# host.
CPU_CHUNK = 2**21, 1, 512
ACCELERATOR_CHUNK = 2**27, 1024, 8192


class Head(NamedTuple):
    """The product that makes logits of states."""

    kernel: Tensor  # [D, V], or [V, D] if `is_table`
    is_table: bool
    compute_dtype: str

    @property
    def size(self) -> int:
        return self.kernel.shape[0 if self.is_table else 1]


class Sums(NamedTuple):
    loss: Tensor  # of each token's loss times its weight
    right: Tensor  # how many tokens have the label as their likeliest
    weighted_right: Tensor  # the sum of those tokens' weights


def chunked_sums(
    states: Tensor,
    head: Head,
    labels: Tensor,
    counted: Tensor,
    weights: Tensor,
    smoothing: float,
    needs_gradient: tuple[bool, bool],
) -> Sums:
    """For `states` `[B,L,D]`, over the tokens that are `counted`. The other tensors are `[B,L]`.

    `needs_gradient` says whether the loss gets a gradient for the states, and for the kernel.
    """
    counted, width = ops.reshape(counted, (1, -1)), states.shape[-1]
    length = ops.shape(counted)[1]
    numbers, fewest, most = CPU_CHUNK if device_for(states) == "cpu" else ACCELERATOR_CHUNK
    # Each turn reads the whole kernel, so a chunk's logits may as well be half as large.
    chunks = Axis.cut(length, min(max(numbers // head.size, width // 2, fewest), most))
    flags = ops.cast(counted[0], device_integer())
    places, count = ops.maximum(ops.cumsum(flags) - 1, 0), ops.sum(flags)
    empty, grid = ops.zeros((chunks.width,), device_integer()), (chunks.count, chunks.size)
    order = ops.reshape(backend.add_rows(empty, places, flags * device_indices(length)), grid)
    is_used = ops.reshape(device_indices(chunks.width) < count, grid)

    def in_chunks(x: Tensor) -> Tensor:
        flat = ops.reshape(ops.stop_gradient(on_device(x)), (-1, *x.shape[2:]))
        return zero_rows(ops.take(flat, order, axis=0), is_used)

    rows, labels, weights = map(in_chunks, (ops.cast(states, head.compute_dtype), labels, weights))
    used, wide = ops.cast(is_used, dtype_of(weights)), dtype_of(weights)
    kernel = ops.cast(ops.stop_gradient(head.kernel), head.compute_dtype)
    shape = chunks.count, chunks.size, width

    def add_chunk(index: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        x, weight = rows[index], weights[index]
        logits = widen(backend.matmul(x, kernel, transpose_b=head.is_table))
        each, is_right, d_logits = _crossentropy(logits, labels[index], smoothing)
        is_right, each = ops.cast(is_right, wide), ops.cast(each, wide)
        found = ops.stack([each * weight, is_right * used[index], is_right * weight])
        state = {**state, "sums": state["sums"] + ops.sum(found, axis=1)}
        d_logits, weight = ops.cast(d_logits, head.compute_dtype), weight[:, None]
        if "states" in state:
            d_x = backend.matmul(d_logits, kernel, transpose_b=not head.is_table)
            state["states"] = backend.add_tile(state["states"], index, ops.cast(d_x, wide) * weight)
        if "kernel" in state:  # XLA's fast CPU kernel does not take a transposed left factor.
            x = ops.transpose(ops.cast(ops.cast(x, wide) * weight, head.compute_dtype))
            state["kernel"] = state["kernel"] + ops.cast(backend.matmul(x, d_logits), wide)
        return state

    state = {"sums": ops.zeros((3,), wide)}
    if needs_gradient[0]:
        state["states"] = backend.zero_tiles(shape, wide)
    if needs_gradient[1]:
        state["kernel"] = ops.zeros((width, head.size), wide)
    used_count = (ops.cast(count, "int32") + chunks.size - 1) // chunks.size
    state = backend.loop(0, used_count, add_chunk, state)

    inputs, gradients = [], []
    if "states" in state:
        found = ops.reshape(backend.read_tiles(state["states"], shape, wide), (-1, width))
        found = ops.take(found, places[None], axis=0)
        inputs.append(states)
        gradients.append(ops.reshape(zero_rows(found, counted), ops.shape(states)))
    if "kernel" in state:
        inputs.append(head.kernel)
        gradients.append(ops.transpose(state["kernel"]) if head.is_table else state["kernel"])
    loss, *right = ops.unstack(state["sums"])
    return Sums(_with_gradients(loss, inputs, gradients) if inputs else loss, *right)


def _crossentropy(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, ...]:
    """For `[C,V]` and `[C]`: each loss, whether the likeliest is right, and the loss's gradient."""
    count, size = ops.shape(logits)
    starts = device_indices(count) * size
    own, best = (starts + ops.cast(x, device_integer()) for x in (labels, backend.argmax(logits)))
    flat, shares = ops.reshape(logits, (-1,)), ops.reshape(backend.softmax(logits), (-1,))
    # Only the likeliest token's share is sure not to be rounded to 0.
    log_total = ops.take(flat, best) - ops.log(ops.take(shares, best))
    expected = ops.take(flat, own)
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * ops.mean(logits, axis=1)
        shares = shares - smoothing / size
    gradient = backend.add_rows(shares, own, ops.full_like(log_total, smoothing - 1))
    return log_total - expected, ops.equal(own, best), ops.reshape(gradient, (count, size))


def _with_gradients(value: Tensor, inputs: list[Tensor], gradients: list[Tensor]) -> Tensor:
    """The scalar `value`, whose gradients for `inputs` are known."""

    def backward(inputs: list[Tensor], constants: Any, _: Any, upstream: Tensor) -> list[Tensor]:
        pairs = zip(inputs, constants[1], strict=True)
        return [ops.cast(gradient * upstream, dtype_of(x)) for x, gradient in pairs]

    constants = value, gradients
    return backend.with_gradient(lambda _, x: (ops.copy(x[0]), ()), backward, inputs, constants)
