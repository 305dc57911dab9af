"""The backend functions on torch."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import keras
import torch
import torch.utils.checkpoint
from keras import ops

from keras_attention.backend import defaults
from keras_attention.backend.types import Tensor

HASH_DTYPE = "int32"  # torch has few kernels for uint32.

argmax = partial(torch.argmax, dim=-1)
softmax = partial(torch.softmax, dim=-1)


def is_concrete(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or (isinstance(x, torch.Tensor) and x.is_meta))


def has_dynamic_shapes(x: Tensor) -> bool:
    return is_concrete(x) and torch.func.debug_unwrap(x) is x  # `vmap` wraps its tensors.


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def wide_matmul(a: Tensor, b: Tensor, dtype: str, transpose_b: bool = False) -> Tensor:
    if not has_wide_product(a):
        return matmul(a.float(), b.float(), transpose_b=transpose_b)
    a, b = (x.to(getattr(torch, dtype)) for x in (a, b.mT if transpose_b else b))
    return _WideProduct.apply(a, b)


def has_wide_product(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 0)


class _WideProduct(torch.autograd.Function):
    """From 16 bits into float32. Factors in float32 would miss the tensor cores, without TF32."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        product = torch.bmm(a.flatten(0, -3), b.flatten(0, -3), out_dtype=torch.float32)
        return product.unflatten(0, a.shape[:-2])

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        a, b = context.saved_tensors
        upstream = upstream.to(a.dtype)
        return upstream @ b.mT, a.mT @ upstream


def loop(start: Tensor, stop: Tensor, body: Callable[[int, Any], Any], state: Any) -> Any:
    for index in range(int(start), int(stop)):
        state = body(index, state)
    return state


def switch(index: Tensor, branches: Sequence[Callable[[], Any]]) -> Any:
    return branches[int(index)]()


def true_indices(flags: Tensor) -> Tensor:
    return flags.nonzero()[:, 0]


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows)


def spread_rows(x: Tensor, rows: Tensor, count: int) -> Tensor:
    return x.new_zeros((count, *x.shape[1:])).index_put_((rows,), x)


def split_rows(x: Tensor, sizes: Sequence[Tensor]) -> Sequence[Tensor]:
    return x.split([*map(int, sizes)])


def add_rows(x: Tensor, rows: Tensor, updates: Tensor, overwrite: bool = False) -> Tensor:
    add = x.index_add_ if overwrite else x.index_add
    return add(0, rows.flatten(), updates.flatten(0, rows.ndim - 1))


def add_tile(buffer: Tensor, index: Tensor, update: Tensor) -> Tensor:
    buffer[int(index)].add_(update)
    return buffer


def vjp(
    function: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = function(*leaves)
    pull_back = functools.partial(torch.autograd.grad, output, leaves, materialize_grads=True)
    return output.detach(), pull_back


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passes: Any, *inputs: Tensor) -> Tensor:
        forward, _, constants = context.passes = passes
        output, saved = forward(list(inputs), constants)
        context.input_count = len(inputs)
        context.save_for_backward(*inputs, *saved)
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():  # create_graph=True
            raise RuntimeError('Second derivatives of attention need implementation="dense".')
        _, backward, constants = context.passes
        kept, count = context.saved_tensors, context.input_count
        return None, *backward(list(kept[:count]), constants, kept[count:], upstream)


@torch.compiler.disable  # The loops' bounds are data, which would split the graph at every tile.
def with_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any], inputs: list[Tensor], constants: Any
) -> Tensor:
    return _WithGradient.apply((forward, backward, constants), *inputs)


def recompute(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Any, Any]:
    return keras.remat(function)(*inputs)


def recomputation_of(frame: FrameType) -> tuple[Any, bool] | None:
    if frame.f_globals is not vars(torch.utils.checkpoint):
        return None
    if frame.f_code.co_name == "recompute_fn":
        return frame.f_locals["kwargs"], True
    forward = frame.f_locals.get("gen") if frame.f_code.co_name == "checkpoint" else None
    return None if forward is None else (forward.gi_frame.f_locals["kwargs"], False)


def after(previous: Sequence[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    return tensors


@torch.compiler.disable
def run_apart(function: Callable[[], Any]) -> Any:
    needs_gradient = torch.is_grad_enabled()
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def as_here() -> Any:
        if card is not None:
            torch.cuda.set_device(card)
        with torch.set_grad_enabled(needs_gradient):
            return function()

    return defaults.run_apart(as_here)


def trace(function: Callable[[], None], training: bool, on_accelerator: bool) -> None:
    with torch.set_grad_enabled(bool(training)):  # The choice of a kernel depends on it.
        function()


def device_of(x: Tensor) -> str:
    kind = x.device.type if x is not None else ops.zeros(()).device.type
    return {"cpu": "cpu", "meta": "cpu", "xla": "tpu"}.get(kind, "gpu")


def replica_id() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_distributed else 0


without_gradients = torch.no_grad
