"""The tiled path without its loops, for an input of unknown length that turns out to be short.

That is the usual request to a server, and on an accelerator each iteration waits for the host.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.paths.tiled.loops import TilePasses


class _OneTile(TilePasses):
    loops = SimpleNamespace(
        loop=lambda start, stop, body, state: body(0, state),
        zero_tiles=ops.zeros,
        add_tile=lambda buffer, index, update: buffer + update,
        read_tiles=lambda buffer, shape, dtype: buffer,
    )

    def _visitor(self, by_keys: bool) -> Callable[..., Any]:
        return lambda line, visit, state: visit(0, state, True)


class LoopingIfNeeded:
    """`TilePasses` beside a branch with no loop. XLA knows the length, and keeps only one."""

    def __init__(self, *arguments: Any) -> None:
        self.short, self.long = _OneTile(*arguments), TilePasses(*arguments)
        self.is_short = ops.equal(ops.shape(self.long.query)[0] * ops.shape(self.long.key)[0], 1)

    def forward(self) -> Any:
        return ops.cond(self.is_short, self.short.forward, self.long.forward)

    def backward(self, saved: Any, upstream: Tensor) -> Any:
        return ops.cond(
            self.is_short,
            lambda: self.short.backward(saved, upstream),
            lambda: self.long.backward(saved, upstream),
        )
