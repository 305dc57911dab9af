"""When an input counts as long. `docs/performance.md` and `docs/devices.md` have the figures."""

from typing import NamedTuple

from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks.analysis import reads_positions

DENSE_PAIRS = 512 * 512  # Up to this many numbers for each head, all scores at once are faster.
DENSE_SIDE = 64  # With so few queries or keys, all scores at once take linear memory anyway.
ACCELERATOR_DENSE_PAIRS = 1024 * 1024
MASK_PAIRS = 2048 * 2048  # The largest mask tensor that is made for a kernel.
BLOCK = 128  # GPUs and TPUs multiply fastest in multiples of this.


def in_blocks(length: int) -> int:
    """`length`, rounded up to whole blocks."""
    return -(-length // BLOCK) * BLOCK


class DenseLimit(NamedTuple):
    """All scores at once suit up to so many `pairs`, and any number if one side is up to `side`."""

    pairs: int
    side: int

    @classmethod
    def of(cls, call: AttentionCall, numbers: int | None = None) -> "DenseLimit":
        """For so many `numbers` in each head's scores; by default as many as suit the device."""
        if numbers is None:
            # Under a pattern or documents, tiles and strips skip scores, and so win sooner. But
            # on an accelerator an unknown length gets no strips.
            can_skip = not call.on_accelerator or None not in call.static_lengths
            numbers = ACCELERATOR_DENSE_PAIRS if call.on_accelerator else DENSE_PAIRS
            numbers //= 2 if can_skip and reads_positions(call.scope.mask) else 1
        width = call.score.width(call.query.shape[-1])
        return cls(numbers // width, max(DENSE_SIDE // width, 1))

    def admits_at_run_time(self, source_length: Tensor, target_length: Tensor) -> Tensor:
        height, width = (ops.cast(x, "float32") for x in (source_length, target_length))
        return (ops.minimum(height, width) <= self.side) | (height * width <= self.pairs)


def is_long(call: AttentionCall, numbers: int | None = None) -> bool:
    """Whether all scores at once may be slower than tiles, or may not fit in memory."""
    limit = DenseLimit.of(call, numbers)
    lengths = (call.scope.max_width if x is None else x for x in call.static_lengths)
    known = [length for length in lengths if length is not None]
    if any(length <= limit.side for length in known):
        return False
    return len(known) < 2 or known[0] * known[1] > limit.pairs


def size_objection(call: AttentionCall) -> str | None:
    """Why only the dense path can take inputs of these sizes, or None."""
    if not all(isinstance(length, int | None) for length in call.static_lengths):
        return "symbolic lengths"  # JAX's symbolic sizes cannot be compared with a limit.
    return "an empty input" if 0 in (call.query.shape[0], *call.static_lengths) else None
