"""Which path takes a call. Nothing else in the package chooses by device.

A path is a module with two functions of an `AttentionCall`: `objection`, which says why it cannot
take the call or gives None, and `context`.
"""

from collections.abc import Callable
from types import ModuleType

from keras_attention import backend
from keras_attention.core.call import AttentionCall
from keras_attention.core.mask_analysis import reads_positions
from keras_attention.core.paths import cudnn, dense, sdpa, sizes, tiled

IMPLEMENTATIONS = ("auto", "dense", "tiled")


def _always(call: AttentionCall) -> bool:
    return True


def _tiles_pay(call: AttentionCall) -> bool:
    # Under a pattern or documents some tiles are skipped, so that tiles win sooner.
    skips = reads_positions(call.scope.mask)
    return sizes.is_long(call, sizes.DENSE_PAIRS // 2 if skips else sizes.DENSE_PAIRS)


# For each kind of device: the paths in order, each with when it is worth taking. The first that
# has no objection and is worth it gets the call, and the dense path gets what is left.
TABLE: dict[str, list[tuple[ModuleType, Callable[[AttentionCall], bool]]]] = {
    # On short inputs the dense path keeps up with torch's kernel, and has second derivatives.
    "cpu": [(sdpa, sizes.is_long), (tiled, _tiles_pay)],
    "gpu": [(cudnn, _always), (sdpa, _always), (tiled, _tiles_pay)],
    "other": [(tiled, _tiles_pay)],
}


def choose(call: AttentionCall, implementation: str = "auto") -> ModuleType:
    """The path for `call`. `implementation` is one of `IMPLEMENTATIONS`."""
    if implementation == "dense":
        return dense
    rows = [(tiled, _always)] if implementation == "tiled" else TABLE[backend.device_of(call.query)]
    for path, is_worth_it in rows:
        if path.objection(call) is None and is_worth_it(call):
            return path
    return dense
