"""Training batches in a few fixed shapes: XLA compiles once for each, and padding costs time."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from .lexicon import Lexicon
from .vocabulary import END, PAD, START, Vocabulary, pad

Batch: TypeAlias = tuple[dict[str, np.ndarray], np.ndarray]


def choose_bucket_limits(lengths: Sequence[int], bucket_count: int) -> tuple[int, ...]:
    """At most `bucket_count` rising lengths, such that padding up to the next one adds least."""
    counts = sorted(collections.Counter(lengths).items())

    @functools.cache
    def best(stop: int, bucket_count: int) -> tuple[float, tuple[int, ...]]:
        """The least total padded length of `counts[:stop]`, and the limits that give it."""
        if not stop or not bucket_count:
            return math.inf if stop else 0, ()
        limit = counts[stop - 1][0]
        choices = []
        for start in range(stop):
            total, limits = best(start, bucket_count - 1)
            row_count = sum(count for _, count in counts[start:stop])
            choices.append((total + row_count * limit, (*limits, limit)))
        return min(choices)

    return best(len(counts), bucket_count)[1]


class Batches:
    """Every pronunciation of a lexicon once per pass, in a new order each time.

    A batch of long words has fewer rows, so that all batches hold about `batch_tokens` letters,
    padding included.
    """

    def __init__(
        self,
        lexicon: Lexicon,
        vocabulary: Vocabulary,
        *,
        batch_tokens: int,
        bucket_count: int,
        seed: int,
    ) -> None:
        pairs = [
            (vocabulary.encode_word(word), [*vocabulary.encode_phonemes(phonemes), END])
            for word, pronunciations in lexicon.items()
            for phonemes in pronunciations
        ]
        lengths = [max(map(len, pair)) for pair in pairs]
        limits = choose_bucket_limits(lengths, bucket_count)
        bucket_of_pair = np.searchsorted(limits, lengths)
        self._random = np.random.default_rng(seed)
        self._buckets = []
        for bucket, limit in enumerate(limits):
            members = [pairs[index] for index in np.flatnonzero(bucket_of_pair == bucket)]
            letters, labels = (
                pad(rows, max(map(len, rows))) for rows in zip(*members, strict=True)
            )
            batch_count = min(math.ceil(len(members) * limit / batch_tokens), len(members))
            self._buckets.append((letters, labels, batch_count))

    def __len__(self) -> int:
        return sum(batch_count for _, _, batch_count in self._buckets)

    def __iter__(self) -> Iterator[Batch]:
        batches = []
        for letters, labels, batch_count in self._buckets:
            # `resize` repeats a few rows to fill the last batch, which would be a shape of its own.
            shape = batch_count, math.ceil(len(letters) / batch_count)
            for rows in np.resize(self._random.permutation(len(letters)), shape):
                batches.append((letters[rows], labels[rows]))
        for index in self._random.permutation(len(batches)):
            letters, labels = batches[index]
            yield {"encoder_tokens": letters, "decoder_tokens": decoder_tokens(labels)}, labels


def decoder_tokens(labels: np.ndarray) -> np.ndarray:
    """What the decoder reads while it predicts `labels`: the start token, then the last label."""
    shifted = np.pad(labels[:, :-1], [(0, 0), (1, 0)], constant_values=START)
    return np.where(labels == PAD, PAD, shifted)
