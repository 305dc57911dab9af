"""Ways to slow `Rotary`'s frequencies, so that a model reads more tokens than it was trained on."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_attention.support import checks
from keras_attention.support.configured import Option, register


@dataclasses.dataclass(frozen=True)
class Scaling(Option):
    factor: float

    def __post_init__(self) -> None:
        for name, value in self.get_config().items():
            if value is not None or name != "attention_factor":
                checks.positive(name, value)

    def slowed_share(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        """For each frequency: 1 to divide it by `factor`, 0 to keep it, or a blend."""
        return np.ones_like(frequencies)

    def scale(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        share = self.slowed_share(frequencies, base)
        return frequencies * (1 - share + share / self.factor)

    @property
    def magnitude(self) -> float:
        """A factor on the rotated queries and keys."""
        return 1.0

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@register
class LinearScaling(Scaling):
    """Divides every position by `factor` (https://arxiv.org/abs/2306.15595).

    Example:
        >>> rotary = ka.positions.Rotary(scaling=ka.positions.LinearScaling(4.0))
        >>> rotary.frequencies(2).tolist()
        [0.25]
    """


@register
@dataclasses.dataclass(frozen=True)
class Llama3Scaling(Scaling):
    """Slows the long wavelengths by `factor` and keeps the short ones, as Llama 3.1 does.

    Args:
        factor: how much longer the context becomes.
        low_frequency_factor: a pair with fewer turns than this in `original_length` is slowed.
        high_frequency_factor: a pair with more turns than this is kept.
        original_length: the length in pre-training.

    Example:
        >>> rotary = ka.positions.Rotary(1e8, scaling=ka.positions.Llama3Scaling(8.0))
        >>> rotary.frequencies(4).tolist()
        [1.0, 1.25e-05]
    """

    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0
    original_length: int = 8192

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.high_frequency_factor <= self.low_frequency_factor:
            raise ValueError(f"high_frequency_factor must exceed low_frequency_factor in {self}.")

    def slowed_share(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        turns = self.original_length * frequencies / (2 * math.pi)
        return np.interp(turns, [self.low_frequency_factor, self.high_frequency_factor], [1, 0])


@register
@dataclasses.dataclass(frozen=True)
class YarnScaling(Scaling):
    """Slows the long wavelengths and sharpens the scores (https://arxiv.org/abs/2309.00071).

    Args:
        factor: how much longer the context becomes.
        original_length: the length in pre-training.
        beta_fast: a pair with more turns than this in `original_length` is kept.
        beta_slow: a pair with fewer turns than this is slowed fully.
        attention_factor: multiplies queries and keys; by default `0.1 ln(factor) + 1`.

    Example:
        >>> rotary = ka.positions.Rotary(scaling=ka.positions.YarnScaling(4.0, 2048))
        >>> float(rotary.frequencies(64)[0])
        1.0
    """

    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None

    def slowed_share(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        count = len(frequencies)

        def pair_with(turns: float) -> float:
            return count * math.log(self.original_length / (2 * math.pi * turns), base)

        first = max(math.floor(pair_with(self.beta_fast)), 0)
        last = min(math.ceil(pair_with(self.beta_slow)), 2 * count - 1)
        return np.clip((np.arange(count) - first) / ((last - first) or 1), 0, 1)

    @property
    def magnitude(self) -> float:
        return self.attention_factor or 0.1 * math.log(max(self.factor, 1)) + 1
