"""torch's two fused attentions: `scaled_dot_product_attention` (SDPA) and FlexAttention."""

import contextlib
import functools
import importlib.util
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from keras_attention.backend.types import Tensor


def take_tokens(x: Tensor, slots: Tensor) -> Tensor:
    """`x[b, slots[b, i]]`."""
    batch, length = x.shape[:2]
    rows = slots + torch.arange(batch, device=x.device)[:, None] * length
    return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, slots.shape)


def has_card(x: Tensor) -> bool:
    return x.is_cuda


def _device_objection(x: Tensor) -> str | None:
    """On Apple's and other GPUs, SDPA builds all scores for a gradient, and Flex has no kernel."""
    return None if x.device.type in ("cpu", "cuda", "meta") else f"no kernel for {x.device.type}"


# SDPA. Queries, keys and values are [B, heads, L, H].


def sdpa_objection(query: Tensor, key: Tensor, has_mask: bool, dropout: float) -> str | None:
    if not query.is_cuda:
        return _device_objection(query)
    if query.shape[0] >= 2**16:
        return "more rows than a CUDA grid has"
    query, key = _aligned(query), _aligned(key)
    if _fits_flash(query, key, has_mask, dropout):
        return None
    ungrouped = torch.backends.cuda.SDPAParams(query, query, query, None, dropout, False, False)
    with _settings_held():
        if torch.backends.cuda.can_use_efficient_attention(ungrouped):
            return None
    return f"no kernel for {query.dtype} heads of {query.shape[-1]}, so it would build all scores"


def _aligned(x: Tensor, unit: int = 8) -> Tensor:
    """CUDA's kernels read a row as one run of memory, which starts at a multiple of `unit`."""
    *others, last = x.stride()
    if last == 1 and not any(step % unit for step in others):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _fits_flash(query: Tensor, key: Tensor, has_mask: bool, dropout: float) -> bool:
    grouped = query.shape[1] != key.shape[1]
    call = torch.backends.cuda.SDPAParams(query, key, key, None, dropout, False, grouped)
    with _settings_held():
        return not has_mask and torch.backends.cuda.can_use_flash_attention(call)


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    dropout: float,
    seed: int | None,
) -> Tensor:
    """`mask` is added to the scores. `seed` decides which weights are dropped."""
    query, key, value = map(_aligned, (query, key, value))
    mask = None if mask is None else _aligned(mask, unit=1)  # torch pads its rows itself.
    # Left to itself torch may take cuDNN, which builds a plan for each new length, and in which a
    # mask has given NaN (pytorch 196678).
    kernel = SDPBackend.FLASH_ATTENTION if has_card(query) else None
    if kernel is not None and not _fits_flash(query, key, mask is not None, dropout):
        kernel = SDPBackend.EFFICIENT_ATTENTION
        if (copies := query.shape[1] // key.shape[1]) > 1:  # This kernel has no groups.
            key, value = (x.repeat_interleave(copies, 1) for x in (key, value))
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        *(query, key, value, mask, dropout, causal),
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    if kernel is None and seed is None:
        return attend()
    with _settings_held(), contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel):
        return attend() if seed is None else _seeded(attend, seed, query.device)


_SETTINGS_LOCK = threading.Lock()


def _settings_held() -> Any:
    """SDPA reads its kernel and its generator from the state of the whole process.

    Two threads that set and restored that at once could leave each other's settings behind.
    """
    return contextlib.nullcontext() if torch.compiler.is_compiling() else _SETTINGS_LOCK


@torch.compiler.disable
def _seeded(function: Callable[[], Tensor], seed: int, device: Any) -> Tensor:
    """SDPA takes no generator, so seed the device's own, and then put its state back."""
    is_cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed % 2**32)
    try:
        return function()
    finally:
        generator.set_state(state)


# FlexAttention. It compiles functions of (row, head, query, key) into its kernel.

# Past the number of kernels that torch keeps, FlexAttention would build all scores. It may compile
# more than once for what is one kernel to us, so we stop well before.
_KEPT_KERNEL_COUNT, TRIED_KERNEL_COUNT = 256, 128


def flex_objection(query: Tensor, *others: Tensor) -> str | None:
    if torch.__version__ < "2.9":
        return "needs torch 2.9 or later"
    if query.dtype == torch.float64:
        return "float64"
    if not query.is_cuda:
        no_gradient = "it has no backward pass on a CPU" if differentiated(query, *others) else None
        return _device_objection(query) or no_gradient
    if query.shape[-1] not in (16, 32, 64, 128):
        return f"a head size of {query.shape[-1]}; use 16, 32, 64 or 128"
    if torch.cuda.get_device_capability(query.device) < (8, 0):
        return "needs a card from Ampere on"
    return None if importlib.util.find_spec("triton") else "needs the triton package"


def differentiated(*tensors: Tensor) -> tuple[int, ...]:
    """The indices of the tensors that will get a gradient."""
    return tuple(i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled())


def pair_reader(x: Tensor) -> Callable[..., Tensor]:
    """`x`, which broadcasts to `[B,N,F,T]`, as a function of one pair's four indices."""
    axes = tuple(axis for axis in range(4) if x.shape[axis] > 1)
    squeezed = x.reshape([x.shape[axis] for axis in axes]).contiguous()
    return lambda *index: squeezed[tuple(index[axis] for axis in axes)] if axes else squeezed


@torch.compiler.disable
def pair_predicate(allows: Callable[..., Tensor], operands: Sequence[Tensor]) -> Any:
    """`allows(*operands)` as a function of one pair's four indices; None if it is not elementwise.

    It is traced to torch's own ops first, since the compiler cannot follow Keras's.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    samples = [x.new_zeros((1, 1, 1, 1)) for x in operands]
    try:
        traced = make_fx(lambda *x: allows(*x))(*samples)
    except (RuntimeError, TypeError):  # It reads a value in Python, as in `if` or NumPy.
        return None
    constants = list(_constants_to_inputs(traced))
    if not all(map(_is_elementwise, traced.graph.nodes)) or any(x.ndim for x in constants):
        return None
    predicate = _PREDICATES.setdefault(traced.code, traced)  # A new object would compile again.
    readers = [pair_reader(x) for x in operands]

    def allows_pair(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return predicate(*[read(row, head, query, key) for read in readers], *constants)

    return allows_pair


_PREDICATES: dict[str, Any] = {}


def _constants_to_inputs(traced: Any) -> Iterator[Tensor]:
    """Make inputs of the tensors that the predicate holds, so that its code identifies it."""
    graph = traced.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        if node.op == "get_attr":
            yield getattr(traced, node.target)
            with graph.inserting_before(first):
                node.replace_all_uses_with(graph.placeholder(f"given{node.name}"))
        elif node.target is torch.ops.aten.lift_fresh_copy.default:
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()
    traced.recompile()


def _is_elementwise(node: Any) -> bool:
    if node.op != "call_function":
        return True
    aten = torch.ops.aten
    if node.target is aten.full.default:
        return not node.args[0]  # A scalar.
    untagged = aten._to_copy.default, aten.floor_divide.default, aten.scalar_tensor.default
    return node.target in untagged or torch.Tag.pointwise in getattr(node.target, "tags", ())


def block_mask(kinds: Tensor, size: int, predicate: Callable[..., Tensor]) -> Any:
    """`kinds`, `[B,N,I,J]`, is 0 for a block that allows all pairs, 1 for some and 2 for none."""
    from torch.nn.attention.flex_attention import BlockMask

    def listed(kind: int) -> tuple[Tensor, Tensor]:
        is_other = (kinds != kind).int()
        order = is_other.argsort(dim=-1, stable=True)
        return (kinds == kind).sum(-1).int().contiguous(), order.int().contiguous()

    return BlockMask.from_kv_blocks(*listed(1), *listed(0), size, predicate)


@torch.compiler.disable
def flex(
    query: Tensor, key: Tensor, value: Tensor, *, blocks: Any, change_score: Any, scale: float
) -> Tensor:
    if not query.is_cuda:  # It refuses inputs that could have a gradient, even if none is wanted.
        query, key, value = (x.detach() for x in (query, key, value))
    limit = {"recompile_limit": _KEPT_KERNEL_COUNT, "fail_on_recompile_limit_hit": True}
    with torch._dynamo.config.patch(**limit):
        return _compiled_flex(query.is_cuda)(query, key, value, change_score, blocks, scale)


@functools.cache
def _compiled_flex(is_cuda: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    def attend(query: Tensor, key: Tensor, *others: Any) -> Tensor:
        return flex_attention(query, key, *others, enable_gqa=query.shape[1] != key.shape[1])

    # On a CPU it only stands in for a GPU, which is not worth a C++ compiler.
    return torch.compile(attend, dynamic=False, backend="inductor" if is_cuda else "eager")
