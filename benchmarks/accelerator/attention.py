"""The time of `ka.attend`, beside Keras's op and the vendor's kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

import keras_attention as ka
from benchmarks.accelerator.steps import BACKEND, Sizes, compared, milliseconds, normal, step_of
from benchmarks.tables import header, row

masks = ka.masks


class Case(NamedTuple):
    name: str
    mask: Callable[[Any, Any], Any]  # ours, from the padding and the documents
    allows: Callable[..., Any] | None  # from (behind, is_real, is_same_document); None if causal
    implementation: str = "auto"


CASES = [
    Case("Causal", lambda real, ids: masks.Causal(), None),
    Case(
        "Causal, padded",
        lambda real, ids: masks.Causal() & masks.Padding(real, real),
        lambda behind, is_real, is_same: (behind >= 0) & is_real,
    ),
    Case(
        "Window of 256",
        lambda real, ids: masks.Window(255, 0),
        lambda behind, is_real, is_same: (behind >= 0) & (behind < 256),
    ),
    Case(
        "16 documents",
        lambda real, ids: masks.Causal() & masks.Documents(ids),
        lambda behind, is_real, is_same: (behind >= 0) & is_same,
    ),
    Case("Causal, as strips", lambda real, ids: masks.Causal(), None, "strips"),
]


def _ours(case: Case, query: Any, key: Any, value: Any, real: Any, ids: Any, _: Any) -> Any:
    mask = case.mask(real, ids)
    return ka.attend(query, key, value, mask=mask, implementation=case.implementation)


def _keras(case: Case, query: Any, key: Any, value: Any, real: Any, ids: Any, _: Any) -> Any:
    # Strips are for XLA without a kernel, so that is what they are held against.
    options = {"flash_attention": False} if case.implementation == "strips" else {}
    if case.allows is None:
        return keras.ops.dot_product_attention(query, key, value, is_causal=True, **options)
    slots = ops.arange(query.shape[1])
    is_same = ops.equal(ids[:, None, :, None], ids[:, None, None])
    mask = case.allows((slots[:, None] - slots)[None, None], real[:, None, None], is_same)
    return keras.ops.dot_product_attention(query, key, value, mask=mask)


def _cudnn(case: Case, real: Any, ids: Any) -> Any:
    import jax

    if jax.default_backend() != "gpu" or "documents" in case.name:
        return None

    def attend(query: Any, key: Any, value: Any, real: Any, ids: Any, lengths: Any) -> Any:
        lengths = lengths if "padded" in case.name else None
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            is_causal=True,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            local_window_size=(255, 0) if "Window" in case.name else None,
            implementation="cudnn",
        )

    return attend


def _torch_kernel(case: Case, real: Any, ids: Any) -> Any:
    """SDPA if the mask is causal, and else FlexAttention with its block mask made beforehand."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not torch.cuda.is_available():
        return None
    kernel = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    if (allows := case.allows) is not None:
        real, ids = (torch.as_tensor(x, device="cuda") for x in (real, ids))
        blocks = create_block_mask(
            lambda b, h, i, j: allows(i - j, real[b, j] & real[b, i], ids[b, i] == ids[b, j]),
            *(len(real), None, real.shape[1], real.shape[1]),
        )
        kernel = functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)
    return lambda *inputs: kernel(*(x.transpose(1, 2) for x in inputs[:3])).transpose(1, 2)


def run(sizes: Sizes) -> None:
    *inputs, upstream = (normal(seed, sizes[:4], sizes.dtype) for seed in range(4))
    shares = np.resize([1, 0.75, 0.5, 0.975], sizes.batch_size)
    lengths, slots = (shares * sizes.length).astype("int32"), np.arange(sizes.length, dtype="int32")
    real, ids = slots < lengths[:, None], np.tile(slots * 16 // sizes.length, (len(shares), 1))
    vendor = {"jax": _cudnn, "torch": _torch_kernel}.get(BACKEND, lambda *_: None)

    rows = []
    for case in CASES:
        if case.implementation == "strips" and BACKEND == "torch":
            continue  # torch has no XLA.
        contenders = {
            "ours": functools.partial(_ours, case),
            "Keras": functools.partial(_keras, case),
            "kernel": vendor(case, real, ids),
        }
        data = real, ids, lengths
        steps = {name: step_of(x, inputs, upstream, data) for name, x in contenders.items() if x}
        rows.append((case, steps))

    header("Forward and backward, ms", "Path", "Ours", "Keras's op", "Vendor's kernel")
    for case, steps in rows:
        times = milliseconds({name: step.run for name, step in steps.items()}, sizes.seconds)
        row([case.name, steps["ours"].path, *compared(times, "Keras", "kernel")])
