"""From tokens to vectors, and from states back to logits."""

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.dropout import mix
from keras_attention.layers import int8
from keras_attention.layers.projection import Projection
from keras_attention.support.target_device import on_device
from keras_attention.support.templates import as_child, fresh_initializer
from keras_attention.support.tensors import fill, indices, widen, with_axes


def new_embedding(
    model: keras.Model, name: str, count: int, scaled: bool, tied: bool = False
) -> keras.layers.Embedding:
    """A table whose vectors start near length √size once scaled, and else as the projections do."""
    stddev = model.model_size**-0.5 if scaled else 0.02
    initializer = keras.initializers.TruncatedNormal(stddev=stddev)
    kind = keras.layers.ReversibleEmbedding if tied else keras.layers.Embedding
    options = {"embeddings_initializer": fresh_initializer(initializer, name, model.seed)}
    return kind(count, model.model_size, **options, **as_child(model, name))


def embed(
    embedding: keras.layers.Embedding, name: str, tokens: Tensor, real: Tensor | None
) -> Tensor:
    """The vectors of `tokens`. Padding may hold any number; a real token must be in the table."""
    tokens = on_device(tokens)
    tokens = tokens if real is None else fill(real, tokens, 0)
    count = embedding.input_dim
    known = (tokens >= 0) & (tokens < count)
    backend.check(known, f"{name} must be in the vocabulary, 0 … {count - 1}, but some are not.")
    # Compiled code cannot raise, so there an unknown token turns to NaN, not to some other token.
    return fill(with_axes(known, -1), embedding(fill(known, tokens, 0)), float("nan"))


def table_of(embedding: keras.layers.Embedding) -> Tensor:
    """`[V,D]` as floats, also if it is quantized."""
    if embedding.quantization_mode:
        return embedding(ops.arange(embedding.input_dim))
    return ops.convert_to_tensor(embedding.embeddings)


def tokens_of(embedding: keras.layers.Embedding, vectors: Tensor) -> Tensor:
    """For each of the `vectors` `[B,P,D]`, the token that it embeds, or else a hash below -1."""
    table, vectors = table_of(embedding), ops.cast(vectors, embedding.compute_dtype)
    # So many features nearly tell the tokens apart, and spare a pass over the whole table.
    keys = _hashed(ops.cast(table[:, :16], embedding.compute_dtype))
    order, wanted = ops.argsort(keys), ops.reshape(_hashed(vectors[..., :16]), (-1,))
    slots = ops.reshape(ops.searchsorted(ops.take(keys, order), wanted), ops.shape(vectors)[:2])
    found = -2 - _hashed(vectors) % 2**30
    for slot in (slots + 1, slots):  # Two tokens may have one key.
        tokens = ops.cast(ops.take(order, ops.minimum(slot, embedding.input_dim - 1)), "int32")
        own = ops.cast(ops.take(table, tokens, axis=0), embedding.compute_dtype)
        found = ops.where(ops.all(ops.equal(own, vectors), axis=-1), tokens, found)
    return found


def _hashed(x: Tensor) -> Tensor:
    """An int32 for each vector on the last axis."""
    digits = ops.cast(ops.clip(ops.nan_to_num(widen(x)), -1000, 1000) * 2**20, "int32")
    words = ops.cast(digits + indices(x.shape[-1]) * 7919, backend.HASH_DTYPE)
    return ops.cast(ops.sum(ops.cast(mix(words), "int32"), axis=-1), "int32")


def logits(head: keras.Layer, states: Tensor) -> Tensor:
    """`[B,L,V]` in at least float32, through a `Dense` or back through a tied embedding."""
    rows = ops.reshape(states, (-1, states.shape[-1]))
    if isinstance(head, keras.layers.Dense):
        rows = head(rows)
    elif int8.is_faster(head) and not head.lora_enabled:
        rows = int8.product(head, rows, head.embeddings_scale, is_table=True)
    elif head.quantization_mode:
        rows = head(rows, reverse=True) if len(states.shape) == 2 else _quantized_logits(head, rows)
    elif len(states.shape) == 2:
        # A decoding step has few rows. CPU kernels repack the right operand, so the table goes on
        # the left; the leading axis keeps XLA from swapping them back.
        table = ops.cast(head.embeddings, rows.dtype)
        columns = backend.matmul(ops.expand_dims(table, 0), rows[None], transpose_b=True)
        rows = ops.squeeze(ops.transpose(columns, (2, 0, 1)), 1)
    else:  # The layer's own reverse call would copy the whole table to transpose it.
        rows = backend.matmul(rows, ops.cast(head.embeddings, rows.dtype), transpose_b=True)
    return widen(ops.reshape(rows, (*ops.shape(states)[:-1], rows.shape[-1])))


def is_plain_product(head: keras.Layer) -> bool:
    """Whether the `logits` of `head` are no more than a product with its kernel or its table."""
    if type(head) is not Projection:
        return type(head) is keras.layers.ReversibleEmbedding and not head.quantization_mode
    extras = head.quantization_mode, head.use_bias, head.activity_regularizer
    return head.activation is keras.activations.linear and not any(extras)


def _quantized_logits(head: keras.Layer, rows: Tensor) -> Tensor:
    """Keras's reverse call rounds `rows`, which stops their gradient: take it through the table."""
    constants = head(ops.stop_gradient(rows), reverse=True), table_of(head)
    return backend.with_gradient(
        lambda inputs, constants: (constants[0], ()),
        lambda inputs, constants, saved, upstream: [ops.matmul(upstream, constants[1])],
        [rows],
        constants,
    )
