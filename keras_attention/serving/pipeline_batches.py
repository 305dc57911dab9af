"""How a `Pipeline` cuts its work into batches of rows that are alike in length."""

from collections.abc import Iterator

import numpy as np

from keras_attention.serving.microbatches import MicrobatchSize


def by_length(lengths: np.ndarray, most: MicrobatchSize) -> Iterator[np.ndarray]:
    """The indices of each batch's rows. The longest go first, so a lack of memory shows soon."""
    order, start = np.argsort(-lengths, kind="stable"), 0
    while start < len(order):
        longest = max(lengths[order[start]], 1)
        rows = order[start : start + np.clip(most.tokens // longest, 1, most.rows)]
        if most.padding is not None:
            rows = rows[np.cumsum(longest - lengths[rows]) <= max(most.padding, longest)]
        yield rows
        start += len(rows)


def joined(parts: list[np.ndarray]) -> np.ndarray:
    """Along the first axis, each padded with zeros on the others."""
    shape = np.max([x.shape for x in parts], axis=0)
    ends = ((shape - x.shape)[1:] for x in parts)
    return np.concatenate(
        [np.pad(x, [(0, 0), *((0, n) for n in end)]) for x, end in zip(parts, ends, strict=True)]
    )
