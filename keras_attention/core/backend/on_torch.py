"""The backend functions on torch."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from keras_attention.core.types import Tensor

HASH_DTYPE = "int32"  # torch has few kernels for uint32.

zero_tiles = keras.ops.zeros


def untransformed(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def is_concrete(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or (isinstance(x, torch.Tensor) and x.is_meta))


def densify(x: Tensor) -> tuple[Tensor, None]:
    return x, None


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Reading the condition would split a compiled graph."""


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def loop(start: Tensor, stop: Tensor, body: Callable[[int, Any], Any], state: Any) -> Any:
    for index in range(int(start), int(stop)):
        state = body(index, state)
    return state


def add_rows(x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    return x.index_add(0, rows.flatten(), updates.flatten(0, rows.ndim - 1))


def add_tile(buffer: Tensor, index: Tensor, update: Tensor) -> Tensor:
    buffer[int(index)].add_(update)
    return buffer


def read_tiles(buffer: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return buffer


def vjp(
    function: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = function(*leaves)
    return output.detach(), lambda upstream: torch.autograd.grad(
        output, leaves, upstream, materialize_grads=True
    )


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rules: Any, *inputs: Tensor) -> Tensor:
        forward, _, constants = context.rules = rules
        output, saved = forward(list(inputs), constants)
        context.input_count = len(inputs)
        context.save_for_backward(*inputs, *saved)
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():  # create_graph=True
            raise RuntimeError('Second derivatives of attention need implementation="dense".')
        _, backward, constants = context.rules
        kept, count = context.saved_tensors, context.input_count
        return None, *backward(list(kept[:count]), constants, kept[count:], upstream)


@torch.compiler.disable  # The loops' bounds are data, which would split the graph at every tile.
def with_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any], inputs: list[Tensor], constants: Any
) -> Tensor:
    return _WithGradient.apply((forward, backward, constants), *inputs)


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
    # On a CPU the dense path keeps up at short lengths, and has second derivatives.
    if not (query.is_cuda or (query.is_cpu and long)):
        return None
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    grouped = query.shape[1] != key.shape[1]
    mask = None
    if allowed is not None:
        mask = allowed()
        has_keys = mask.any(-1, keepdim=True)
        mask = mask | ~has_keys  # A kernel may give NaN for a row without keys.
    if query.is_cuda:  # Else torch would quietly build the whole score matrix.
        cuda = torch.backends.cuda
        call = cuda.SDPAParams(query, key, value, mask, 0.0, causal, grouped)
        if not (cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)):
            return None
    context = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
    )
    if mask is not None:
        context = torch.where(has_keys, context, 0)
    return context.transpose(1, 2)


def replica_id() -> int:
    distributed = torch.distributed
    return (
        distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
    )


def replica_count() -> int:
    return 1  # Keras does not scale a loss for torch's replicas.


def replica_sum(x: Tensor) -> Tensor:
    return x


def strategy_for_keras(strategy: Any) -> Any:
    return strategy
