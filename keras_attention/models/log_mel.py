"""Whisper's features: a log-mel spectrogram of sound at 16 kHz."""

import numpy as np
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.support.tensors import with_axes

SAMPLE_RATE = 16_000
WINDOW, HOP = 400, 160  # in samples


def log_mel(samples: Tensor, mel_count: int) -> Tensor:
    """`[B,S]` to `[B, S // HOP, mel_count]`. On TensorFlow the transform is `tf.signal`'s."""
    real, imaginary = ops.stft(samples, WINDOW, HOP, WINDOW, window="hann", center=True)
    power = (real * real + imaginary * imaginary)[:, :-1]
    filters = ops.convert_to_tensor(_filters(mel_count), "float32")
    levels = ops.log10(ops.maximum(ops.matmul(power, filters), 1e-10))
    floor = with_axes(ops.max(levels, axis=(1, 2)), 1, 2) - 8  # 80 dB below each row's loudest
    return (ops.maximum(levels, floor) + 4) / 4


def _filters(count: int) -> np.ndarray:
    """`[bins,count]`: triangles of equal area on Slaney's scale. `tf.signal` has only HTK's."""
    knee, step = 15.0, np.log(6.4) / 27  # It is linear up to 1 kHz, which is 15 mels.
    mels = np.linspace(0, knee + np.log(SAMPLE_RATE / 2 / 1000) / step, count + 2)
    edges = np.where(mels < knee, mels / knee, np.exp((mels - knee) * step)) * 1000
    bins = np.linspace(0, SAMPLE_RATE / 2, WINDOW // 2 + 1)[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    sides = np.minimum((bins - low) / (middle - low), (high - bins) / (high - middle))
    return np.maximum(sides, 0) * 2 / (high - low)
