"""The work that `benchmarks.attention` measures: for each case, ours and its peers.

A contender is a function of tensors and the weights that it trains. All contenders of a case get
the same inputs and weights, so their outputs must agree when dropout is off.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

import keras_attention as ka

HEAD_COUNT, HEAD_SIZE = 8, 64
DROPOUT = 0.1


@dataclass
class Contender:
    function: Callable[..., Any]  # (*inputs, training) -> output
    weights: list[Any]


@dataclass
class Case:
    shapes: list[tuple[int, ...]]
    ours: Callable[[], Contender]
    keras: Callable[[], Contender] | None = None
    torch: Callable[[], Contender] | None = None

    def inputs(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, "float32") for shape in self.shapes]


def _values(shape: tuple[int, ...], index: int) -> np.ndarray:
    """The values of a case's matrix number `index`, as `[inputs, outputs]` in row order."""
    return np.random.default_rng(index + 1).standard_normal(shape, "float32") * 0.04


def _fill(kernels: list[Any]) -> None:
    for index, kernel in enumerate(kernels):
        kernel.assign(_values(tuple(kernel.shape), index))


def _kernels(attention: keras.Layer) -> list[Any]:
    kind = "projection" if isinstance(attention, ka.MultiHeadAttention) else "dense"
    parts = "query", "key", "value", "output"
    return [getattr(attention, f"{part}_{kind}").kernel for part in parts]


def core(length: int, window: int | None = None, document_count: int = 1) -> Case:
    """Causal attention alone, within a window or within equal packed documents if asked."""
    ids = np.arange(length, dtype="int32") * document_count // length
    plain = window is None and document_count == 1

    def allowed() -> np.ndarray:
        near = np.tri(length, dtype=bool) & ~np.tri(length, k=-(window or length), dtype=bool)
        return near & (ids[:, None] == ids)

    mask = ka.masks.Causal() if window is None else ka.masks.Window(window - 1, 0)
    if document_count > 1:
        mask = mask & ka.masks.Documents(ids[None])
    return _masked(length, mask, None if plain else allowed())


def neighbourhood(side: int, radius: int) -> Case:
    """Attention alone, among near cells of a square grid."""
    rows, columns = np.divmod(np.arange(side * side), side)
    allowed = np.maximum(abs(rows[:, None] - rows), abs(columns[:, None] - columns)) <= radius
    return _masked(side * side, ka.masks.Neighbourhood((side, side), radius), allowed)


def _masked(length: int, mask: ka.masks.Mask, allowed: np.ndarray | None) -> Case:
    """The peers get the mask as `allowed`, or if that is None their own causal flag."""
    plain = allowed is None
    allowed = None if allowed is None else allowed[None, None]

    def ours() -> Contender:
        return Contender(lambda *inputs, training: ka.attend(*inputs, mask=mask), [])

    def peer() -> Contender:
        options = {"is_causal": True} if plain else {"mask": keras.ops.convert_to_tensor(allowed)}
        attend = partial(keras.ops.dot_product_attention, **options)
        return Contender(lambda *inputs, training: attend(*inputs), [])

    def on_torch() -> Contender:
        import torch

        options = {"is_causal": True} if plain else {"attn_mask": torch.tensor(allowed)}
        attend = partial(torch.nn.functional.scaled_dot_product_attention, **options)
        return Contender(
            lambda *inputs, training: attend(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2),
            [],
        )

    return Case([(1, length, HEAD_COUNT, HEAD_SIZE)] * 3, ours, peer, on_torch)


def forced(implementation: str, length: int, causal: int) -> Case:
    """One path of `attend`, on about 2,048 tokens in all."""
    options = {"mask": ka.masks.Causal() if causal else None, "implementation": implementation}

    def ours() -> Contender:
        return Contender(lambda *inputs, training: ka.attend(*inputs, **options), [])

    return Case([(2048 // length, length, HEAD_COUNT, HEAD_SIZE)] * 3, ours)


def encoder_layer(batch: int, length: int, size: int) -> Case:
    """A post-norm layer with dropout on the attention weights and on both residual branches."""
    heads, hidden, shape = (8 if size > 256 else 4), 4 * size, (batch, length, size)

    def ours() -> Contender:
        layer = ka.TransformerEncoderLayer(size, heads, None, hidden, dropout=DROPOUT)
        layer.build(shape)
        dense = layer.feed_forward.hidden_projection, layer.feed_forward.output_projection
        _fill(_kernels(layer.attention) + [projection.kernel for projection in dense])
        return Contender(layer, layer.trainable_weights)

    def peer() -> Contender:
        layers, x = keras.layers, keras.Input(batch_shape=shape)
        attention = layers.MultiHeadAttention(heads, size // heads, dropout=DROPOUT)
        dense = layers.Dense(hidden, "relu"), layers.Dense(size)
        y = layers.LayerNormalization(epsilon=1e-6)(x + layers.Dropout(DROPOUT)(attention(x, x)))
        z = layers.Dropout(DROPOUT)(dense[1](dense[0](y)))
        model = keras.Model(x, layers.LayerNormalization(epsilon=1e-6)(y + z))
        _fill(_kernels(attention) + [projection.kernel for projection in dense])
        return Contender(model, model.trainable_weights)

    def on_torch() -> Contender:
        import torch

        layer = torch.nn.TransformerEncoderLayer(
            size, heads, hidden, DROPOUT, layer_norm_eps=1e-6, batch_first=True
        )
        layer.dropout = torch.nn.Identity()  # The others have none on the hidden units.
        attention, dense = layer.self_attn, (layer.linear1, layer.linear2)
        kernels = *attention.in_proj_weight.data.chunk(3), attention.out_proj.weight.data
        for index, kernel in enumerate([*kernels, *(linear.weight.data for linear in dense)]):
            kernel.copy_(torch.tensor(_values(tuple(kernel.T.shape), index)).T)
        for linear in dense:
            linear.bias.data.zero_()
        return Contender(lambda x, training: layer.train(training)(x), list(layer.parameters()))

    return Case([shape], ours, peer, on_torch)


def causal_layer(length: int) -> Case:
    """Causal multi-head attention with its projections and dropout."""
    size = HEAD_COUNT * HEAD_SIZE
    shape = 1, length, size

    def ours() -> Contender:
        layer = ka.MultiHeadAttention(
            HEAD_COUNT,
            HEAD_SIZE,
            output_size=size,
            pattern=ka.masks.Causal(),
            attention_dropout_probability=DROPOUT,
        )
        layer.build(shape)
        _fill(_kernels(layer))
        return Contender(layer, layer.trainable_weights)

    return Case([shape], ours, partial(_called_as_keras, keras.layers, shape))


def relative_layer(length: int, term_count: int) -> Case:
    """Attention with its projections: plain, with Shaw's term, or with DeBERTa's two."""
    size = HEAD_COUNT * HEAD_SIZE

    def ours() -> Contender:
        both = {"terms": ("query", "key"), "bucket_count": 512, "projections": "shared"}
        schemes = None, ka.positions.RelativeVectors(64), ka.positions.RelativeVectors(512, **both)
        options = {"output_size": size, "position": schemes[term_count]}
        layer = ka.MultiHeadAttention(HEAD_COUNT, HEAD_SIZE, **options)
        layer.build((1, length, size))
        return Contender(layer, layer.trainable_weights)

    return Case([(1, length, size)], ours)


def drop_in_layer(length: int) -> Case:
    """The same work, with nothing changed but the import."""
    shape = 1, length, HEAD_COUNT * HEAD_SIZE
    return Case([shape], *(partial(_called_as_keras, x, shape) for x in (ka.drop_in, keras.layers)))


def _called_as_keras(module: Any, shape: tuple[int, ...]) -> Contender:
    layer = module.MultiHeadAttention(HEAD_COUNT, HEAD_SIZE, dropout=DROPOUT)
    layer.build(shape, shape)
    _fill(_kernels(layer))
    attend = partial(layer, use_causal_mask=True)
    return Contender(lambda x, training: attend(x, x, training=training), layer.trainable_weights)


def additive(batch: int, length: int, size: int) -> Case:
    """The concat score. Keras's layer has no projections, so ours are set to the identity."""

    def ours() -> Contender:
        layer = ka.ConcatSoftAttention(size, size, axis=2, hidden_size=size)
        layer.build()
        layer.weight.assign(np.tile(np.eye(size), 2))
        _fill([layer.v])
        return Contender(lambda q, k, training: layer(q, k[:, None]), layer.trainable_weights)

    def peer() -> Contender:
        layer = keras.layers.AdditiveAttention()
        layer.build([(batch, length, size)] * 2)
        _fill([layer.scale])
        return Contender(lambda q, k, training: layer([q, k]), layer.trainable_weights)

    return Case([(batch, length, size)] * 2, ours, peer)


CASES: dict[str, Callable[..., Case]] = {
    "causal": core,
    "window": lambda length: core(length, window=256),
    "documents": lambda length: core(length, document_count=16),
    "neighbourhood": neighbourhood,
    "dense": partial(forced, "dense"),
    "tiled": partial(forced, "tiled"),
    "encoder": encoder_layer,
    "layer": causal_layer,
    "relative": relative_layer,
    "drop_in": drop_in_layer,
    "additive": additive,
}


def case_named(name: str) -> Case:
    """The case for a name such as "encoder:4x512x512"."""
    kind, sizes = name.split(":")
    return CASES[kind](*map(int, sizes.split("x")))
