"""A LoRA update as arrays: in a weights file, and added into a kernel."""

import zlib
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops


class LowRank(NamedTuple):
    """The update `scale * a @ b`."""

    a: np.ndarray
    b: np.ndarray
    scale: float

    @classmethod
    def of(cls, layer: keras.layers.Dense) -> "LowRank":
        """A copy of the update of a layer that has LoRA."""
        factors = layer.lora_kernel_a, layer.lora_kernel_b
        a, b = (np.array(ops.convert_to_numpy(x)) for x in factors)
        return cls(a, b, layer.lora_alpha / layer.lora_rank)

    def stored(self) -> dict[str, np.ndarray]:
        """Its entries in a weights file, beside the numbered ones of Keras."""
        return {"lora_a": self.a, "lora_b": self.b, "lora_scale": np.array([self.scale])}

    @classmethod
    def taken_from(cls, entries: dict[str, Any]) -> "LowRank | None":
        """The update among `entries`, from which it is removed."""
        if "lora_a" not in entries:
            return None
        a, b, scale = (np.asarray(entries.pop(f"lora_{name}")) for name in ("a", "b", "scale"))
        return cls(a, b, float(scale[0]))

    def added_to(self, kernel: Any) -> np.ndarray:
        kernel = ops.convert_to_numpy(kernel)
        if kernel.shape != (shape := (len(self.a), self.b.shape[1])):
            raise ValueError(f"An update of shape {shape} does not fit a kernel of {kernel.shape}.")
        return kernel.astype("float64") + self.scale * (self.a @ self.b)

    def added_to_int8(self, codes: Any, scales: Any) -> tuple[np.ndarray, np.ndarray]:
        """The new codes and scales of the kernel `codes / scales`.

        Much of a fine-tune is less than half a step, so that the nearest code is the old one.
        Stochastic rounding keeps the update on average. It is seeded, so that a merge repeats.
        """
        scales = ops.convert_to_numpy(scales)
        old = scales.astype("float64")
        kernel = self.added_to(ops.convert_to_numpy(codes) / old)
        largest = np.maximum(np.abs(kernel).max(axis=0), 127 / old)  # A range only ever widens.
        scales = (127 / largest).astype(scales.dtype)
        noise = np.random.default_rng(zlib.crc32(self.b.tobytes())).random(kernel.shape)
        codes = np.floor(kernel * scales.astype("float64") + noise)
        return codes.clip(-127, 127).astype("int8"), scales
