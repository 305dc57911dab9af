"""Which path takes a call. Nothing else in the package chooses by device.

A path is a module with two functions of an `AttentionCall`: `objection`, which says why it cannot
take the call or gives None, and `context`. The dense path takes every call, and never objects.
"""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from keras_attention import backend
from keras_attention.core.call import AttentionCall
from keras_attention.core.paths import dense, dense_or_tiled, sizes, strips, tiled
from keras_attention.core.paths.kernels import cudnn, flex, sdpa
from keras_attention.core.paths.tiled import filled
from keras_attention.support.target_device import device_for

IMPLEMENTATIONS = ("auto", "dense", "tiled", "strips")

Row = tuple[ModuleType, Callable[[AttentionCall], str | None]]


class ChosenPath(NamedTuple):
    path: ModuleType
    reason: str  # why the paths before it were passed over

    @property
    def name(self) -> str:
        return _name_of(self.path)


# Why a path that could take a call would be slower than a later one, or None.


def _never(call: AttentionCall) -> None:
    return None


def _if_short(call: AttentionCall, limit: int | None = None) -> str | None:
    return None if sizes.is_long(call, limit) else "short enough for all scores at once"


def _if_one_query(call: AttentionCall) -> str | None:
    queries, keys = call.static_lengths
    return "one query, which would be padded to 128" if queries == 1 and keys != 1 else None


def _if_within_a_block(call: AttentionCall) -> str | None:
    is_small = any(length is not None and length < sizes.BLOCK for length in call.static_lengths)
    return "too short to be worth compiling a kernel" if is_small else None


def _if_pairs_are_masked(call: AttentionCall) -> str | None:
    return "a mask over all pairs" if sdpa.needs_pair_mask(call.scope) else None


def _if_many_pairs_are_masked(call: AttentionCall) -> str | None:
    return _if_pairs_are_masked(call) if sizes.is_long(call, sizes.MASK_PAIRS) else None


def _unless_sdpa_pays_on_a_cpu(call: AttentionCall) -> str | None:
    if call.dropout:
        return "dropout, for which it builds all scores on a CPU"
    # On short inputs the dense path keeps up with the kernel, and has second derivatives.
    return _if_short(call, sizes.DENSE_PAIRS) or _if_pairs_are_masked(call)


_HAS_SDPA = "sdpa" in backend.KERNEL_NAMES
_CPU_KERNELS: list[Row] = [(sdpa, _unless_sdpa_pays_on_a_cpu)] if _HAS_SDPA else []
_GPU_KERNELS: list[Row] = (
    [(sdpa, _if_pairs_are_masked), (flex, _if_within_a_block), (sdpa, _if_many_pairs_are_masked)]
    if _HAS_SDPA
    else [(cudnn, _if_one_query)]
)
_PLAIN: list[Row] = [(strips, _if_short), (tiled, _if_short)]

# For each kind of device, the paths in order. The dense path gets what they all leave.
TABLE: dict[str, list[Row]] = {
    "cpu": [*_CPU_KERNELS, (tiled, _if_short)],
    "gpu": [*_GPU_KERNELS, *_PLAIN],
    "tpu": _PLAIN,
}
_ASKED_FOR: dict[str, list[Row]] = {
    "dense": [],
    "tiled": [(tiled, _never)],
    "strips": [(strips, _never), (tiled, _never)],
}


def tuned(call: AttentionCall) -> AttentionCall:
    """`call`, marked for the kind of device that will run it."""
    device = device_for(call.query)
    # An accelerator reads a whole cache in less time than it takes to tell the host its length.
    call = filled.trim(call) if device == "cpu" else call
    return dataclasses.replace(call, on_accelerator=device in ("gpu", "tpu"))


def choose(call: AttentionCall, implementation: str = "auto") -> ChosenPath:
    """The path for `call`. `implementation` is one of `IMPLEMENTATIONS`."""
    device = device_for(call.query)
    if device == "portable":
        return ChosenPath(dense, 'tuned_for("portable") allows no other path')
    if reason := sizes.size_objection(call):
        return ChosenPath(dense, f"no other path takes {reason}")

    is_free = implementation == "auto"
    if is_free and device == "cpu" and filled.objection(call) is None:
        return ChosenPath(filled, "a cache with spare capacity")
    asked = [] if is_free else [f'implementation="{implementation}"']
    passed_over: dict[ModuleType, str] = {}
    for path, why_slower in TABLE[device] if is_free else _ASKED_FOR[implementation]:
        passed_over.pop(path, None)
        # The cheap test comes first, since an objection may have to trace the mask.
        if (reason := why_slower(call) or path.objection(call)) is None:
            break
        passed_over[path] = reason
    else:
        path = dense
    if is_free and path is tiled and dense_or_tiled.objection(call) is None:
        path = dense_or_tiled
    reasons = [*asked, *(f"{_name_of(other)}: {why}" for other, why in passed_over.items())]
    return ChosenPath(path, ". ".join(reasons) or f"the first choice on a {device.upper()}")


def _name_of(path: ModuleType) -> str:
    return path.__name__.rpartition(".")[2]
