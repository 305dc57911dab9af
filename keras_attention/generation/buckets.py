"""The one table of sizes to which generation rounds up, so that few programs are compiled."""

from typing import Any

import numpy as np

from keras_attention.generation.rows import array_library

# 1, 2, 4, 8, 12, 16, 24, 32, 48, …
BUCKETS = np.array(sorted([1 << i for i in range(31)] + [12 << i for i in range(27)]), "int32")
FIRST_CHUNK_TOKENS = 32768  # over all rows


def bucket(size: Any, least: int = 1, powers_of_two_up_to: int = 0) -> Any:
    """The first bucket that holds `size`, which is an `int` or a tensor."""
    table = BUCKETS[(least <= BUCKETS) & ((BUCKETS % 3 > 0) | (powers_of_two_up_to < BUCKETS))]
    library = array_library(size)
    found = library.min(library.where(size <= table, table, table[-1]))
    return int(found) if library is np else found


def width_bucket(width: Any, least: int) -> Any:
    return bucket(width, least, powers_of_two_up_to=256)


def capacity_bucket(capacity: int, row_count: int) -> int:
    """Spare capacity costs memory but no time. One row needs little, and a chat will grow."""
    least = 1024 if row_count == 1 and capacity > 128 else 128
    return bucket(capacity, least, powers_of_two_up_to=4096)


def chunk_width(remaining: int, row_count: int) -> int:
    """How many tokens of each row one call of `prefill` reads."""
    return 256 if remaining > 128 else 32 if row_count < 4 else 16


def first_chunk_width(length: int, row_count: int) -> int:
    """The same for an empty cache on an accelerator: the whole text, if memory allows."""
    wanted, most = max(length - 1, 16), max(FIRST_CHUNK_TOKENS // row_count, 16)
    return min(2 ** wanted.bit_length(), 2 ** (most.bit_length() - 1))
