"""Position schemes, each from its paper's formula."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tests.references.basics import dense


def sinusoids(positions, size):
    """[..., size]: sines in the even columns, cosines in the odd ones."""
    columns = np.arange(size)
    angles = np.asarray(positions)[..., None] / 10000 ** (columns // 2 * 2 / size)
    return np.where(columns % 2 == 0, np.sin(angles), np.cos(angles))


class NoPosition:
    """The three places at which a scheme can act; here it acts at none."""

    def add(self, w, x, positions):
        return x

    def rotate(self, x, positions):
        return x

    def bias(self, w, offsets, head_count, causal):
        """[N, F, T] from `offsets` [F, T], each key's position less the query's."""
        return 0

    def content_bias(self, w, offsets, query, key):
        """Likewise, before scaling, from the heads [N, ·, H]. `w` holds the layer's weights."""
        return 0


class Sinusoidal(NoPosition):
    def add(self, w, x, positions):
        return x + sinusoids(positions, x.shape[-1])


class Learned(NoPosition):
    def add(self, w, x, positions):
        return x + w["embeddings"][positions]


@dataclass
class Rotary(NoPosition):
    """Each pair of features is a complex number, turned by position times its frequency."""

    base: float = 1e4
    interleaved: bool = False
    fraction: float = 1.0
    rescale: object = None  # frequencies -> frequencies
    magnitude: float = 1.0

    def rotate(self, x, positions):  # x is [..., T, H]
        count = int(x.shape[-1] * self.fraction) // 2
        pairs = np.arange(count)
        frequencies = self.base ** (-pairs / count)
        if self.rescale:
            frequencies = self.rescale(frequencies)
        real, imaginary = (2 * pairs, 2 * pairs + 1) if self.interleaved else (pairs, pairs + count)
        turn = self.magnitude * np.exp(1j * np.outer(positions, frequencies))
        turned = (x[..., real] + 1j * x[..., imaginary]) * turn
        x = x.copy()
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x


def llama3_frequencies(frequencies, factor, low, high, original_length):
    """Slow those that turn under `low` times in the original length; keep those over `high`."""
    turns = original_length * frequencies / (2 * math.pi)
    return frequencies * np.interp(turns, [low, high], [1 / factor, 1])


def yarn_frequencies(frequencies, factor, original_length, fast=32, slow=1):
    """The same idea, with a ramp that is linear in the pair's index between whole indices."""
    step = math.log(frequencies[0] / frequencies[1])
    first, last = (math.log(original_length / (2 * math.pi * n)) / step for n in (fast, slow))
    ramp = [max(math.floor(first), 0), min(math.ceil(last), 2 * len(frequencies) - 1)]
    return frequencies * np.interp(np.arange(len(frequencies)), ramp, [1, 1 / factor])


def alibi_slopes(head_count):
    """A geometric series; past a power of two, every other slope of the next power's."""
    power = 2 ** int(math.log2(head_count))
    exponents = [8 * (i + 1) / power for i in range(power)]
    exponents += [8 * (2 * i + 1) / (2 * power) for i in range(head_count - power)]
    return 2.0 ** -np.array(exponents)


class Alibi(NoPosition):
    def bias(self, w, offsets, head_count, causal):
        return -alibi_slopes(head_count)[:, None, None] * np.abs(offsets)


@dataclass
class RelativeBuckets(NoPosition):
    bucket_count: int = 32
    max_distance: int = 128
    bidirectional: bool | None = None

    def bucket(self, offset, bidirectional):
        """T5's bucket, in exact arithmetic so that no logarithm rounds across an edge."""
        count = self.bucket_count // 2 if bidirectional else self.bucket_count
        first = count if bidirectional and offset > 0 else 0
        distance = int(abs(offset) if bidirectional else max(-offset, 0))
        exact = count // 2
        if distance < exact:
            return first + distance
        reach = Fraction(distance, exact) ** (count - exact)
        ratio = Fraction(self.max_distance, exact)
        return first + exact + sum(reach >= ratio**k for k in range(1, count - exact))

    def bias(self, w, offsets, head_count, causal):
        bidirectional = not causal if self.bidirectional is None else self.bidirectional
        buckets = [[self.bucket(offset, bidirectional) for offset in row] for row in offsets]
        return w["embeddings"][np.array(buckets)].transpose(2, 0, 1)


@dataclass
class RelativeVectors(NoPosition):
    """Shaw's clipped distances, or with `bucket_count` DeBERTa's buckets, one pair at a time."""

    max_distance: int
    terms: tuple = ("query",)
    bucket_count: int | None = None
    projections: str | None = None
    norm: object = None

    def row(self, back):
        """For a key so many positions before its query."""
        count = self.bucket_count or 2 * self.max_distance + 1
        exact, distance = count // 4, abs(int(back))
        if count < 2 * self.max_distance and distance > exact:
            reach = Fraction(distance, exact) ** (exact - 1)
            ratio = Fraction(self.max_distance - 1, exact)
            distance = exact + sum(reach > ratio**k for k in range(count))
        return min(max(count // 2 + (distance if back > 0 else -distance), 0), count - 1)

    def vectors(self, w, side, like):
        """[N, R, H]: the table as queries or as keys."""
        table, (head_count, _, size) = w["position"]["embeddings"], like.shape[-3:]
        table = self.norm(w["position"]["norm"], table) if self.norm else table
        if self.projections:
            prefix = "position_" if self.projections == "own" else ""
            table = dense(w[f"{prefix}{side}_projection"], table)
        heads = np.stack(np.split(table, table.shape[1] // size, 1))
        return heads.repeat(head_count // len(heads), 0)

    def content_bias(self, w, offsets, query, key):
        rows, total = np.array([[self.row(-x) for x in line] for line in offsets]), 0
        if "query" in self.terms:
            total += np.einsum("...nfh,nfth->...nft", query, self.vectors(w, "key", key)[:, rows])
        if "key" in self.terms:
            total += np.einsum("...nth,nfth->...nft", key, self.vectors(w, "query", key)[:, rows])
        return total
