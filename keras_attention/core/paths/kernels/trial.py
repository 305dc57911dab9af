"""A vendor's kernel proves itself before its first use, on the card that is to run it.

Each variant runs once on a sample, and its output and gradients are compared with those of a path
of our own. An error or a difference is its objection from then on.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.call import AttentionCall
from keras_attention.core.masks import Causal, Padding, Window
from keras_attention.core.paths import dense, sizes, tiled
from keras_attention.core.scope import Scope
from keras_attention.support.checks import dtype_of
from keras_attention.support.tensors import both

TOLERANCE = 0.03  # Of the error's norm over the result's. bfloat16 rounds to 0.004.

Context = Callable[[AttentionCall], Tensor]

verdicts: dict[tuple[str, Hashable], str | None] = {}
_NEEDS_PROOF = ContextVar("needs_proof", default=False)


class Variant(NamedTuple):
    """What makes a vendor's library choose another kernel, apart from the lengths."""

    dtype: str
    query_heads: tuple[int, ...]  # N and H
    key_heads: tuple[int, ...]
    is_padded: bool
    is_causal: bool
    has_window: bool

    @classmethod
    def of(cls, call: AttentionCall, *features: bool) -> "Variant":
        heads = tuple(call.query.shape[2:]), tuple(call.key.shape[2:])
        return cls(dtype_of(call.query), *heads, *features)

    def sample(self) -> AttentionCall:
        """Three rows of more than one block. If padded: whole, with holes, and all padding."""
        length = 200 if self.is_padded else 256
        columns = np.arange(length)
        real = np.stack([columns >= 0, columns % 3 > 0, columns < 0])
        real = ops.convert_to_tensor(real)
        mask = both(Causal() if self.is_causal else None, Window(9, 9) if self.has_window else None)
        mask = both(mask, Padding(real, real) if self.is_padded else None)
        shapes = [(3, length, *x) for x in (self.query_heads, self.key_heads, self.key_heads)]
        query, key, value = noise(shapes, self.dtype)
        return AttentionCall(query, key, value, Scope(length, length, mask, same=True))


@contextmanager
def only_proven() -> Iterator[None]:
    """For a program that is saved: it may not hold a kernel that this machine could not try."""
    token = _NEEDS_PROOF.set(True)
    try:
        yield
    finally:
        _NEEDS_PROOF.reset(token)


def objection(name: str, context: Context, call: AttentionCall, variant: Variant) -> str | None:
    """Why the path `name` failed on a sample of `variant`. Without a card there is no trial."""
    if backend.kernels.has_card(call.query):
        return failure(name, variant, context, variant.sample)
    return "no GPU is present to try it on before it is exported" if _NEEDS_PROOF.get() else None


def failure(
    name: str,
    key: Hashable,
    context: Context,
    sample: Callable[[], AttentionCall],
    differentiated: Sequence[int] = (0, 1, 2),
) -> str | None:
    """How `context` fails on `sample()`, in its output or a gradient. It is tried once for `key`.

    `differentiated` has the indices among the query, the key and the value that get a gradient.
    """
    if (name, key) not in verdicts:
        try:
            found = backend.run_apart(lambda: _compared(context, sample(), differentiated))
        except Exception as error:  # Each compiler and each vendor's library has its own kinds.
            found = f"its kernel failed with {str(error)[:200]!r}"
        if found:
            warnings.warn(f"The {name} path is passed over: {found}.", stacklevel=2)
        verdicts[name, key] = found
    return verdicts[name, key]


def noise(shapes: Sequence[Sequence[int]], dtype: str, seed: int = 0) -> list[Tensor]:
    random = np.random.default_rng(seed)
    arrays = (random.standard_normal(tuple(shape), "float32") for shape in shapes)
    return [ops.cast(ops.convert_to_tensor(x), dtype) for x in arrays]


def _compared(context: Context, call: AttentionCall, differentiated: Sequence[int]) -> str | None:
    reference = tiled if sizes.is_long(call, sizes.ACCELERATOR_DENSE_PAIRS) else dense
    found = _results(context, call, dtype_of(call.query), differentiated)
    expected = _results(reference.context, call, call.dtype, differentiated)
    for name, wanted in expected.items():
        is_number = np.isfinite(wanted)  # A user's bias may hold NaN.
        error, size = (np.linalg.norm(x[is_number]) for x in (found[name] - wanted, wanted))
        if not error <= TOLERANCE * size + 1e-3:
            return f"on a sample, its {name} was off by {error / size:.2g} of its size"
    return None


def _results(
    context: Context, call: AttentionCall, dtype: str, differentiated: Sequence[int]
) -> dict[str, np.ndarray]:
    heads = [ops.cast(x, dtype) for x in (call.query, call.key, call.value)]

    def run(*watched: Tensor) -> Tensor:
        given = dict(zip(differentiated, watched, strict=True))
        query, key, value = (given.get(index, x) for index, x in enumerate(heads))
        return context(replace(call, query=query, key=key, value=value, scope=call.scope.replace()))

    if differentiated:
        output, pull_back = backend.vjp(run, [heads[index] for index in differentiated])
        (upstream,) = noise([output.shape], dtype_of(call.query), seed=1)
        results = [output, *pull_back(ops.cast(upstream, dtype))]
    else:
        results = [run()]
    gradients = (f"gradient for the {('query', 'key', 'value')[index]}" for index in differentiated)
    arrays = (ops.convert_to_numpy(ops.cast(x, "float32")) for x in results)
    return dict(zip(("output", *gradients), arrays, strict=True))
