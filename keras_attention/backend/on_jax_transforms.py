"""Lets `vmap` and second derivatives pass through a kernel that has only a first gradient.

A `jit`, a loop or a recomputed block hides the transformations around it until after its body has
been traced, when it is too late to choose another path.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import zero_from_primal

from keras_attention.backend.types import Tensor

Attention = Callable[..., Tensor]  # of the query, the key, the value, and then any integer tensors


def transformable(kernel: Attention, plain: Attention) -> Attention:
    """`kernel`, run in a loop under `vmap`. Its gradient has the derivatives of that of `plain`."""
    structure: Any = None  # of the kernel's pull-back, whose tensors go from one pass to the other

    def forward(inputs: Any, integers: Any) -> Any:
        nonlocal structure
        output, pull_back = jax.vjp(lambda *x: kernel(*x, *integers), *inputs)
        saved, structure = jax.tree.flatten(pull_back)
        return output, saved

    def plain_forward(inputs: Any, integers: Any) -> Any:
        return plain(*inputs, *integers)

    def backward(inputs: Any, integers: Any, saved: Any, upstream: Tensor) -> Any:
        return jax.tree.unflatten(structure, saved)(upstream)

    def plain_backward(inputs: Any, integers: Any, saved: Any, upstream: Tensor) -> Any:
        return jax.vjp(lambda x: plain_forward(x, integers), inputs)[1](upstream)[0]

    first, second = (jax.custom_jvp(sequential_vmap(x)) for x in (forward, backward))

    @first.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        output, saved = first(*primals)
        tangent = jax.jvp(plain_forward, primals, tangents)[1]
        return (output, saved), (tangent, zero_from_primal(saved))

    @second.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        return second(*primals), jax.jvp(plain_backward, primals, tangents)[1]

    def saving(inputs: Any, integers: Any) -> Any:
        output, saved = first(inputs, integers)
        return output, (inputs, integers, saved)

    attend = jax.custom_vjp(sequential_vmap(lambda inputs, integers: kernel(*inputs, *integers)))
    attend.defvjp(saving, lambda kept, upstream: (second(*kept, upstream), None))
    return lambda *tensors: attend(tensors[:3], tensors[3:])
