"""cuDNN's attention on TensorFlow, for any shapes, with or without XLA around it.

The kernel needs static shapes. So an unknown length branches to the next power of two, and an
unknown batch runs in a loop over a fixed number of rows. The kernel skips what lies past each row's
length. Under XLA the shapes are known when compiling, and only one branch remains.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_attention.backend import on_tensorflow as backend
from keras_attention.backend.on_tensorflow_cudnn import Kernel
from keras_attention.backend.types import Tensor

WIDTHS = [2**power for power in range(7, 21)]
TOKENS_IN_A_CALL = 2**14

Pass = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]  # A method of `Kernel`.


def take_tokens(x: Tensor, slots: Tensor) -> Tensor:
    """`x[b, slots[b, i]]`."""
    return tf.gather(x, slots, batch_dims=1)


def has_card(x: Tensor) -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def compute_capability() -> float:
    """The lowest of the GPUs; 0 for one that is not NVIDIA's."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return min(x.get("compute_capability", (0,))[0] for x in details)


def cudnn_objection(query: Tensor, *others: Tensor | None) -> str | None:
    if backend.is_under_xla():
        return None
    if not has_card(query):
        return "no GPU is present, and this call is not traced for XLA"
    if tf.executing_eagerly() or backend.may_be_replica_thread():
        return None
    return "a graph without XLA, which a server may have to run; pass jit_compile=True"


def cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: tuple[Tensor, ...], **options: Any
) -> Tensor:
    """`lengths` is empty, or `[B]` for the queries and the keys. Rows past them are garbage."""
    heads = [tf.transpose(x, (0, 2, 1, 3)) for x in (query, key, value)]
    context = backend.with_gradient(*_traces(Kernel(**options)), heads, list(lengths))
    return tf.transpose(context, (0, 2, 1, 3))


@functools.lru_cache(maxsize=64)
def _traces(kernel: Kernel) -> tuple[Callable[..., Any], Callable[..., Any]]:
    first, second = map(backend.needing_xla, (kernel.forward, kernel.backward))

    def forward(heads: list[Tensor], lengths: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        saved = _at_any_shape(first, heads, lengths, like=[heads[0]] * 2)
        return saved[0], saved

    def backward(heads: list[Tensor], lengths: Any, saved: Any, upstream: Tensor) -> list[Tensor]:
        return _at_any_shape(second, [*heads, saved[1], upstream, saved[0]], lengths, like=heads)

    return backend.traced_once(forward), backend.traced_once(backward)


def _at_any_shape(
    run: Pass, tensors: list[Tensor], lengths: list[Tensor], like: list[Tensor]
) -> list[Tensor]:
    """`run` on tensors `[B,heads,L,...]`. Each result gets the length of its entry in `like`."""
    if all(x.shape[2] is not None for x in tensors[:2]):
        return _at_any_batch(run, tensors, lengths)
    longest = tf.maximum(*(tf.shape(x)[2] for x in tensors[:2]))
    fits = longest <= WIDTHS[-1]
    backend.assert_in_graph(fits, f"cuDNN takes up to {WIDTHS[-1]:,} tokens in a row.")

    def at_width(width: int) -> list[Tensor]:
        results = _at_any_batch(run, [_resized(x, width) for x in tensors], lengths)
        return [_resized(x, tf.shape(y)[2]) for x, y in zip(results, like, strict=True)]

    index = tf.reduce_sum(tf.cast(longest > WIDTHS[:-1], tf.int32))
    results = backend.switch(index, [functools.partial(at_width, width) for width in WIDTHS])
    # XLA drops the assertion.
    return [x * tf.cast(tf.where(fits, 1.0, float("nan")), x.dtype) for x in results]


def _resized(x: Tensor, length: Tensor) -> Tensor:
    """`x`, cut or padded on axis 2. XLA checks the shapes even in a branch that is not taken."""
    cut = x[:, :, :length]
    padding = [[0, length - tf.shape(cut)[2] if axis == 2 else 0] for axis in range(len(x.shape))]
    known = length if isinstance(length, int) else None
    return tf.ensure_shape(tf.pad(cut, padding), [*x.shape[:2], known, *x.shape[3:]])


def _at_any_batch(run: Pass, tensors: list[Tensor], lengths: list[Tensor]) -> list[Tensor]:
    if all(x.shape[0] is not None for x in (*tensors, *lengths)):
        return run(tensors, lengths)
    batch = tf.shape(tensors[0])[0]
    size = max(TOKENS_IN_A_CALL // max(x.shape[2] for x in tensors), 1)
    count = tf.maximum((batch + size - 1) // size, 1)

    def in_chunks(x: Tensor, filler: int) -> Tensor:
        padding = [[0, count * size - batch], *[[0, 0]] * (len(x.shape) - 1)]
        return tf.reshape(tf.pad(x, padding, constant_values=filler), [count, size, *x.shape[1:]])

    chunks = [in_chunks(x, 0) for x in tensors], [in_chunks(x, 1) for x in lengths]
    # The forward pass gives the context and the statistics, and the backward pass three gradients.
    dtypes = [tensors[0].dtype, tf.float32] if len(tensors) == 3 else [tensors[0].dtype] * 3
    body = backend.untransformed(lambda chunk: run(*chunk))
    results = tf.map_fn(body, chunks, parallel_iterations=1, fn_output_signature=dtypes)
    return [tf.reshape(x, [-1, *x.shape[2:]])[:batch] for x in results]
