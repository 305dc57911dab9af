"""Filling a layer's variables from tensors that are named and laid out as torch's are."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import keras
import numpy as np

_BIASES = ("bias", "beta")


@dataclass(frozen=True)
class Source:
    """Where a sublayer's tensors are: `weight` and `bias` are their names."""

    weight: str
    bias: str
    third: int | None = None  # Which third of the outputs, where query, key and value are joined.
    inputs_first: bool = False  # A kernel is `[in, out]`, as Keras's is, not `[out, in]`.
    is_joined: bool = True  # False where `third` is for the bias alone.
    scale: float = 1.0


Table: TypeAlias = dict[str, Source]
"""By the attribute path of a sublayer, such as `encoder.blocks.0.attention.key_projection`."""


def module(name: str, third: int | None = None, inputs_first: bool = False) -> Source:
    return Source(f"{name}.weight", f"{name}.bias", third, inputs_first)


def table(entries: Mapping[str, Source | str], ours: str = "", theirs: str = "") -> Table:
    """`entries` below the given prefixes. A string is the name of a module."""
    sources = {path: module(x) if isinstance(x, str) else x for path, x in entries.items()}
    return {
        ours + path: replace(x, weight=theirs + x.weight, bias=theirs + x.bias)
        for path, x in sources.items()
    }


def blocks(entries: Mapping[str, Source | str], count: int, ours: str, theirs: str) -> Table:
    """`entries` for each of `count` blocks, in the lists that are called `ours` and `theirs`."""
    each = (table(entries, f"{ours}.{index}.", f"{theirs}.{index}.") for index in range(count))
    return {path: source for block in each for path, source in block.items()}


def listed(names: list[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def check_dtype(dtype: Any) -> None:
    """Stored floats cannot be assigned to integer codes."""
    policy = keras.dtype_policies.get(dtype)
    if dtype is not None and (policy.quantization_mode or "float" not in policy.variable_dtype):
        raise ValueError(
            "dtype must be a float policy; for int8, call the model's quantize afterwards. "
            f"Received {dtype!r}."
        )


@dataclass(frozen=True)
class _Transfer:
    variable: keras.Variable
    name: str
    source: Source

    @property
    def is_transposed(self) -> bool:
        return self.variable.name == "kernel" and not self.source.inputs_first

    @property
    def third(self) -> int | None:
        return self.source.third if self.source.is_joined or self.variable.ndim == 1 else None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        *inputs, outputs = self.variable.shape
        shape = *inputs, outputs * (1 if self.third is None else 3)
        return shape[::-1] if self.is_transposed else shape

    def run(self, stored: np.ndarray) -> None:
        value = stored.T if self.is_transposed else stored
        if self.third is not None:
            value = np.split(value, 3, axis=-1)[self.third]
        value = np.ascontiguousarray(value, self.variable.dtype)
        self.variable.assign(value if self.source.scale == 1 else value * self.source.scale)


def _sublayers(layer: keras.Layer, sources: Table) -> Iterator[tuple[keras.Layer, Source]]:
    for path, source in sources.items():
        child = layer
        for step in path.split("."):
            child = child[int(step)] if step.isdigit() else getattr(child, step, None)
        if child:  # A table also lists optional sublayers.
            yield child, source


def _transfers(layer: keras.Layer, sources: Table) -> Iterator[_Transfer]:
    for child, source in _sublayers(layer, sources):
        for variable in child.weights:
            name = source.bias if variable.name in _BIASES else source.weight
            yield _Transfer(variable, name, source)


def _build(
    model: keras.Model,
    sources: Table,
    shapes: Mapping[str, tuple[int, ...]],
    read: Callable[[str], np.ndarray],
) -> set[str]:
    """Build `model` with its embeddings already filled, and give their tensors' names.

    An embedding can be half of the weights, and to assign one takes a second copy of it.
    """
    filled = [
        (child, child.embeddings_initializer, source.weight)
        for child, source in _sublayers(model, sources)
        if isinstance(child, keras.layers.Embedding)
        and shapes.get(source.weight) == (child.input_dim, child.output_dim)
    ]
    for child, _, name in filled:
        child.embeddings_initializer = lambda shape, dtype, name=name: keras.ops.convert_to_tensor(
            np.asarray(read(name), dtype)
        )
    model.build()
    for child, initializer, _ in filled:
        child.embeddings_initializer = initializer
    return {name for _, _, name in filled}


def fill(
    layer: keras.Layer,
    sources: Table,
    shapes: Mapping[str, tuple[int, ...]],
    read: Callable[[str], np.ndarray],
    origin: str,
) -> None:
    """Give every weight of `layer` its value, and use every tensor in `shapes`, or say why not."""
    done = set() if layer.built else _build(layer, sources, shapes, read)
    transfers = list(_transfers(layer, sources))
    assert len(transfers) == len(layer.weights), "The table of names leaves a weight out."
    needed = {transfer.name: transfer.stored_shape for transfer in transfers}
    if missing := [name for name in needed if name not in shapes]:
        raise ValueError(f"The config of {origin} calls for missing tensors: {listed(missing)}.")
    if unused := [name for name in shapes if name not in needed]:
        raise ValueError(f"The config of {origin} has no use for the tensors {listed(unused)}.")
    for name, shape in needed.items():
        if shapes[name] != shape:
            raise ValueError(
                f"By its config, the tensor {name} of {origin} must have shape {shape}. "
                f"Received {shapes[name]}."
            )
    # One tensor is in memory at a time. The largest goes first, before freed ones pile up.
    for transfer in sorted(transfers, key=lambda transfer: -math.prod(transfer.stored_shape)):
        if transfer.name not in done:
            transfer.run(read(transfer.name))
