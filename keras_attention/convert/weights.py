"""Between a layer's variables and tensors that are named and laid out as torch's are."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_attention.layers import lora
from keras_attention.layers.low_rank import LowRank
from keras_attention.support import sublayers

_BIASES = ("bias", "beta")


@dataclass(frozen=True)
class Source:
    """Where a sublayer's tensors are: `weight` and `bias` are their names."""

    weight: str
    bias: str
    part: int | None = None  # Which part of the outputs, where several projections are joined.
    inputs_first: bool = False  # A kernel is `[in, out]`, as Keras's is, not `[out, in]`.
    is_joined: bool = True  # False where `part` is for the bias alone.
    scale: float = 1.0
    offset: float = 0.0  # Ours is `stored * scale + offset`.
    part_count: int = 3
    unused_rows: int = 0  # at the start of a table
    shape: tuple[int, ...] | None = None  # of the weight, where it is stored with more axes
    has_bias: bool = True  # False where ours has one that changes no output.

    @property
    def module(self) -> str:
        return self.weight.removesuffix(".weight")


Table: TypeAlias = dict[str, Source]
"""By the attribute path of a sublayer, such as `encoder.blocks.0.attention.key_projection`."""
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]  # of the stored tensors, by their names
Read: TypeAlias = Callable[[str], np.ndarray]  # gives the stored tensor of a name


def module(name: str, **layout: Any) -> Source:
    return Source(f"{name}.weight", f"{name}.bias", **layout)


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


def check_convertible(argument: str, layer: keras.Layer) -> None:
    lora.check_built(layer, argument)
    if any(part.quantization_mode for part in sublayers.all_layers(layer)):
        raise ValueError(f"{argument} must not be quantized: convert it first, and then quantize.")


@dataclass(frozen=True)
class _Transfer:
    variable: keras.Variable
    name: str
    source: Source
    layer: keras.Layer

    @property
    def is_transposed(self) -> bool:
        return self.variable.name == "kernel" and not self.source.inputs_first

    @property
    def part_count(self) -> int:
        is_joined = self.source.is_joined or self.variable.ndim == 1
        return self.source.part_count if is_joined and self.source.part is not None else 1

    @property
    def stored_shape(self) -> tuple[int, ...]:
        is_reshaped = self.name == self.source.weight and self.source.shape
        return is_reshaped or self._plain_shape

    @property
    def _plain_shape(self) -> tuple[int, ...]:
        shape = [*self.variable.shape]
        shape[0] += self.source.unused_rows
        shape[-1] *= self.part_count
        return tuple(shape[::-1] if self.is_transposed else shape)

    def own_part(self, stored: np.ndarray) -> np.ndarray:
        """A view of `stored` in the shape of the variable."""
        stored = stored.reshape(self._plain_shape)
        value = (stored.T if self.is_transposed else stored)[self.source.unused_rows :]
        return np.split(value, self.part_count, -1)[(self.source.part or 0) % self.part_count]

    def value(self, stored: np.ndarray) -> np.ndarray:
        """What `stored` gives the variable."""
        value, source = self.own_part(stored), self.source
        if (source.scale, source.offset) != (1, 0):
            value = value.astype("float64") * source.scale + source.offset
        return np.ascontiguousarray(value, self.variable.dtype)


def sublayers_in(layer: keras.Layer, sources: Table) -> Iterator[tuple[keras.Layer, Source]]:
    for path, source in sources.items():
        child = layer
        for step in path.split("."):
            child = child[int(step)] if child and step.isdigit() else getattr(child, step, None)
        if child:  # A table also lists optional sublayers.
            yield child, source


def _own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Without those of its sublayers, for which a table has entries of their own."""
    others = {id(x) for _, child in sublayers.children(layer) for x in child.weights}
    return [x for x in layer.weights if id(x) not in others]


def _transfers(layer: keras.Layer, sources: Table) -> Iterator[_Transfer]:
    for child, source in sublayers_in(layer, sources):
        for variable in _own_weights(child):
            name = source.bias if variable.name in _BIASES else source.weight
            is_unused = name == source.bias and not source.has_bias
            if not (is_unused or variable.name.startswith("lora_")):
                yield _Transfer(variable, name, source, child)


def _build(model: keras.Model, sources: Table, shapes: Shapes, read: Read) -> set[str]:
    """Build `model` with its embeddings already filled, and give their tensors' names.

    An embedding can be half of the weights, and to assign one takes a second copy of it.
    """
    filled = [
        (child, child.embeddings_initializer, source.weight)
        for child, source in sublayers_in(model, sources)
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
    layer: keras.Layer, sources: Table, shapes: Shapes, read: Read, origin: str, whole: bool = True
) -> None:
    """Give the table's weights their values, and use every tensor in `shapes`, or say why not.

    `whole` says that these are all the weights of `layer`.
    """
    done = set() if layer.weights else _build(layer, sources, shapes, read)
    transfers = list(_transfers(layer, sources))
    count = len(transfers) + sum(not x.has_bias for _, x in sublayers_in(layer, sources))
    assert not whole or count == len(layer.weights), "The table of names leaves a weight out."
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
            transfer.variable.assign(transfer.value(read(transfer.name)))


def are_stored(layer: keras.Layer, sources: Table, shapes: Shapes, read: Read) -> bool:
    """Whether `fill` would leave the table's weights as they are, apart from any LoRA update."""
    return all(
        shapes.get(x.name) == x.stored_shape
        and np.allclose(
            x.value(read(x.name)).astype("float32"),
            keras.ops.convert_to_numpy(keras.ops.cast(x.variable, "float32")),
            rtol=1e-6,  # A scale or an offset rounds a weight on its way out and back.
            atol=1e-7,
        )
        for x in _transfers(layer, sources)
    )


def stored_tensors(layer: keras.Layer, sources: Table) -> dict[str, np.ndarray]:
    """The inverse of `fill`, with any LoRA update added in."""
    stored: dict[str, np.ndarray] = {}
    for transfer in _transfers(layer, sources):
        variable, source = transfer.variable, transfer.source
        value = keras.ops.convert_to_numpy(variable)
        if variable.name == "kernel" and transfer.layer.lora_enabled:
            # Keras's own `layer.kernel` rounds the sum to the compute dtype.
            value = LowRank.of(transfer.layer).added_to(value)
        if (source.scale, source.offset) != (1, 0):
            value = (value.astype("float64") - source.offset) / source.scale
        # In 16 bits, taking an offset off would round the weight again.
        dtype = "float32" if source.offset else variable.dtype
        whole = stored.setdefault(transfer.name, np.zeros(transfer.stored_shape, dtype))
        transfer.own_part(whole)[...] = value
    return stored
