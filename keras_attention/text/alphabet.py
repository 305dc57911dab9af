"""The letters in which the files of a byte-level BPE write bytes."""

# A byte that is a visible letter in Latin-1 is that letter. The others follow U+00FF, in order.
_VISIBLE = [x for x in range(256) if chr(x).isprintable() and x != 0x20]
_OTHERS = [x for x in range(256) if x not in _VISIBLE]
_BYTES = {chr(x): x for x in _VISIBLE} | {chr(0x100 + n): x for n, x in enumerate(_OTHERS)}


def bytes_of(piece: str) -> bytes | None:
    """None if `piece` is empty, or is not written in that alphabet."""
    try:
        return bytes(map(_BYTES.__getitem__, piece)) or None
    except KeyError:
        return None
