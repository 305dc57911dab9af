"""When an input counts as long. `docs/performance.md` has the measurements."""

from keras_attention.core.call import AttentionCall

DENSE_PAIRS = 512 * 512  # Up to this many numbers for each head, all scores at once are faster.
DENSE_SIDE = 64  # With so few queries or keys, all scores at once take linear memory anyway.
ACCELERATOR_DENSE_PAIRS = 1024 * 1024
MASK_PAIRS = 2048 * 2048  # The largest mask tensor that is made for a kernel.
BLOCK = 128  # GPUs and TPUs multiply fastest in multiples of this.


def in_blocks(length: int) -> int:
    """`length`, rounded up to whole blocks."""
    return -(-length // BLOCK) * BLOCK


def is_long(call: AttentionCall, limit: int = DENSE_PAIRS) -> bool:
    """Whether all scores at once would be slower than tiles, or might not fit in memory."""
    width = call.score.width(call.query.shape[-1])
    lengths = (call.scope.max_width if x is None else x for x in call.static_lengths)
    known = [length for length in lengths if length is not None]
    if any(length <= max(DENSE_SIDE // width, 1) for length in known):
        return False
    return len(known) < 2 or known[0] * known[1] * width > limit


def size_objection(call: AttentionCall) -> str | None:
    """Why only the dense path can take inputs of these sizes, or None."""
    if not all(isinstance(length, int | None) for length in call.static_lengths):
        return "symbolic lengths"  # JAX's symbolic sizes cannot be compared with a limit.
    return "an empty input" if 0 in (call.query.shape[0], *call.static_lengths) else None
