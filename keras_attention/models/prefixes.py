"""Starting a call from the keys that a `PrefixCache` has kept, where they still hold."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.models.programs import Programs
from keras_attention.models.stepping import Rows, empty_caches
from keras_attention.support import sublayers
from keras_attention.support.tensors import fill, indices


class Weights:
    """Equal for one model at two moments, if its weights and dtypes are the same at both."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._policies = [layer.dtype_policy.name for layer in sublayers.all_layers(model)]
        programs = Programs(model, jit_compile=keras.backend.backend() == "jax")
        self._sums = ops.convert_to_numpy(programs.run(_weighted_sums, programs.state()))

    def __eq__(self, other: Any) -> bool:
        is_same = self._model is other._model and self._policies == other._policies
        return is_same and np.array_equal(self._sums, other._sums)


def _weighted_sums(model: Any, nothing: Any) -> tuple[Any, Tensor]:
    """One number for each row of each weight, since a variable does not tell that it has changed.

    It costs one reading of the weights, as a step does. A change that it misses is below rounding.
    """
    sums = []
    for weight in model.weights:
        width = weight.shape[-1] if len(weight.shape) > 1 else 1
        factors = np.random.default_rng(0).uniform(1, 2, (width, 1)).astype("float32")
        sums.append(ops.matmul(ops.reshape(ops.cast(weight, "float32"), (-1, width)), factors))
    return nothing, ops.concatenate(sums)


def resumed(
    model: Any, last: Any, text: Rows, batch: int, room: int, programs: Programs
) -> tuple[list[Any] | None, np.ndarray]:
    """Caches that hold a prefix of each text, if there is any, and the prefixes' lengths.

    `last` has the caches of the last call, the texts that they hold, and the stride of their rows.
    """
    (caches, texts, stride), (sources, lengths) = last, np.zeros((2, batch), "int32")
    held = ops.convert_to_numpy(caches[0]["length"])[::stride][: len(texts)]
    can_wind_back = held <= min(cache["key"].shape[2] for cache in caches)  # A ring may not.
    for row, (tokens, real) in enumerate(zip(*text, strict=True)):
        # The last token is always read again, since it gives the first logits.
        common = np.minimum([_common_length(tokens[real][:-1], x) for x in texts], held)
        common *= can_wind_back | (common == held)
        sources[row], lengths[row] = common.argmax() * stride, common.max()
    found = None
    if lengths.any():
        arguments = caches, ops.convert_to_tensor(sources), ops.convert_to_tensor(lengths)
        found = programs.run(_cut, programs.state(), *arguments, room=room)
    return found, lengths[: len(text.tokens)]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    count = min(len(first), len(second))
    return int(np.argmin(np.append(first[:count] == second[:count], False)))


def _cut(
    model: Any, nothing: Any, caches: Any, rows: Tensor, lengths: Tensor, room: int
) -> tuple[Any, list[Any]]:
    def cut(x: Tensor, like: Tensor) -> Tensor:
        size = like.shape[2]
        x = ops.take(x[:, :, :size], rows, axis=0)
        x = ops.pad(x, [[0, 0], [0, 0], [0, size - x.shape[2]], [0, 0]])
        return fill(indices(size)[:, None] < lengths[:, None, None, None], x)

    return nothing, [
        {**new, "length": lengths} | {name: cut(old[name], new[name]) for name in ("key", "value")}
        for old, new in zip(caches, empty_caches(model, rows.shape[0], room), strict=True)
    ]
