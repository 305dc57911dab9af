"""One architecture from our layers, from Keras's and from torch's.

It has an embedding, sinusoids, and four post-norm encoder layers with four heads, a feed-forward
four times as wide, and dropout on the input, the attention weights and both residual branches.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_attention as ka
from benchmarks.fit.workloads import VOCABULARY_SIZE, Workload

HEAD_COUNT, LAYER_COUNT, DROPOUT, INPUT_SCALE = 4, 4, 0.1, 30.0


def sinusoids(length: int, size: int) -> np.ndarray:
    angles = np.arange(length)[:, None] / 10_000 ** (np.arange(0, size, 2) / size)
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(length, size).astype("float32")


class KerasEncoder(keras.Layer):
    """It passes the padding on by hand, since Keras's attention drops the mask of its inputs."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        size, self.supports_masking = workload.size, True
        self.table, self.dropout = sinusoids(workload.longest, size), layers.Dropout(DROPOUT)
        self.blocks = [
            [
                layers.MultiHeadAttention(HEAD_COUNT, size // HEAD_COUNT, dropout=DROPOUT),
                layers.Dense(4 * size, "relu"),
                layers.Dense(size),
                *(layers.LayerNormalization(epsilon=1e-6) for _ in range(2)),
            ]
            for _ in range(LAYER_COUNT)
        ]

    def build(self, shape: Any) -> None:
        for attention, hidden, output, *norms in self.blocks:
            attention.build(shape, shape)
            output.build((*shape[:-1], hidden.units))
            for layer in (hidden, *norms):
                layer.build(shape)

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def call(self, x: Any, mask: Any = None, training: bool | None = None) -> Any:
        table = ops.convert_to_tensor(self.table, x.dtype)[: ops.shape(x)[1]]
        x = self.dropout(x * INPUT_SCALE + table, training=training)
        for attention, hidden, output, first_norm, second_norm in self.blocks:
            context = attention(x, x, attention_mask=mask[:, None], training=training)
            x = first_norm(x + self.dropout(context, training=training))
            x = second_norm(x + self.dropout(output(hidden(x)), training=training))
        return x


def our_encoder(workload: Workload) -> ka.TransformerEncoder:
    sizes = workload.size, HEAD_COUNT, LAYER_COUNT, None, 4 * workload.size
    return ka.TransformerEncoder(*sizes, dropout=DROPOUT, input_scale=INPUT_SCALE)


ENCODERS = {"ours": our_encoder, "keras": KerasEncoder}


def classifier(library: str, workload: Workload) -> keras.Model:
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY_SIZE, workload.size, mask_zero=True)(tokens)
    x = layers.GlobalAveragePooling1D()(ENCODERS[library](workload)(x))
    model = keras.Model(tokens, layers.Dense(2)(x))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def check_agreement(workload: Workload) -> None:
    """Given the same weights, ours and Keras's must be one function."""
    ours, peer = (classifier(library, workload) for library in ENCODERS)
    for index in (1, -1):
        peer.layers[index].set_weights(ours.layers[index].get_weights())
    mine, theirs = (next(x for x in m.layers if hasattr(x, "blocks")) for m in (ours, peer))
    for block, parts in zip(mine.blocks, theirs.blocks, strict=True):
        dense = block.feed_forward.hidden_projection, block.feed_forward.output_projection
        own = block.attention, *dense, block.attention_norm, block.feed_forward_norm
        for layer, part in zip(own, parts, strict=True):
            pairs = zip(layer.get_weights(), part.weights, strict=True)
            part.set_weights([x.reshape(like.shape) for x, like in pairs])
    tokens, _ = next(iter(workload.batches()))
    np.testing.assert_allclose(ours(tokens), peer(tokens), atol=1e-4)


def tagger(library: str, workload: Workload, class_count: int) -> keras.Model:
    """With a label for each token, under XLA. Ours takes packed rows."""
    inputs = {"tokens": keras.Input((None,), dtype="int32")}
    x = layers.Embedding(VOCABULARY_SIZE, workload.size, mask_zero=True)(inputs["tokens"])
    if library == "ours":
        inputs["document_ids"] = keras.Input((None,), dtype="int32")
        x = our_encoder(workload)(x, document_ids=inputs["document_ids"])
        loss = ka.losses.TokenCrossentropy()
    else:
        x = KerasEncoder(workload)(x)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = keras.Model(inputs, layers.Dense(class_count)(x))
    model.compile("adam", loss, jit_compile=True)
    return model


def torch_step(workload: Workload) -> Callable[[np.ndarray, np.ndarray], float]:
    """One training step of the classifier, on `nn.TransformerEncoder`."""
    import torch
    from torch import nn

    size = workload.size
    layer = nn.TransformerEncoderLayer(
        size, HEAD_COUNT, 4 * size, DROPOUT, layer_norm_eps=1e-6, batch_first=True
    )
    layer.dropout = nn.Identity()  # The others have none on the hidden units.
    encoder = nn.TransformerEncoder(layer, LAYER_COUNT)
    embedding, head = nn.Embedding(VOCABULARY_SIZE, size), nn.Linear(size, 2)
    optimizer = torch.optim.Adam(nn.ModuleList([embedding, encoder, head]).parameters())
    table = torch.tensor(sinusoids(workload.longest, size))

    def step(tokens: np.ndarray, labels: np.ndarray) -> float:
        real = torch.tensor(tokens != 0)
        x = embedding(torch.tensor(tokens)) + table[: tokens.shape[1]]
        x = encoder(nn.functional.dropout(x, DROPOUT), src_key_padding_mask=~real)
        pooled = (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        loss = nn.functional.cross_entropy(head(pooled), torch.tensor(labels).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
