"""What `serving_default` computes for any model that has a `Signature`."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_attention import backend
from keras_attention.generation.conditions import Condition, in_vocabulary
from keras_attention.generation.rows import Rows
from keras_attention.models.signature import Signature
from keras_attention.serving import requests
from keras_attention.serving.limits import Limits, checked, one_for_each_row
from keras_attention.serving.microbatches import MicrobatchSize, in_microbatches
from keras_attention.serving.requests import Received, to_width
from keras_attention.support.target_device import target_device
from keras_attention.support.tensors import with_axes

# On a CPU, small microbatches cost no more for each token, and stay in its caches. XLA compiles
# for each shape, and an accelerator needs much work at once.
SMALL = MicrobatchSize(tokens=1024, rows=1024, padding=64)
LARGE = MicrobatchSize(tokens=32768, rows=32768)


def forward(signature: Signature, jit_compile: bool, limits: Limits) -> Callable[[Any], Any]:
    is_small = target_device() == "cpu" and not jit_compile

    def call(inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        return signature.call(inputs, is_small)

    compiled = tf.function(call, jit_compile=True, autograph=False) if jit_compile else call

    @backend.untransformed
    def run(request: Any, **own: tf.Tensor) -> Any:
        types = request.get("token_types") if isinstance(request, Mapping) else None
        if types is not None:
            request = {name: x for name, x in request.items() if name != "token_types"}
        received = requests.read(signature.inputs, request, limits)
        first, last, conditions = [*received.values()][0], [*received.values()][-1], []
        for name, kind in signature.inputs.items():
            conditions += kind.conditions(name, received[name].rows)
        if last is not first:  # Unchecked, one row would be broadcast against many.
            lengths_name = name.removesuffix(kind.name) + "lengths"
            conditions.append(one_for_each_row(lengths_name, last.cost, tf.size(first.cost)))
        conditions += [one_for_each_row(name, x, tf.size(first.cost)) for name, x in own.items()]
        if types is not None:
            types = _read_types(types, last)
            count = signature.token_type_count or 0
            conditions.append(in_vocabulary("token_types", Rows(types, last.rows.mask), count))

        def answer(microbatch: Any) -> dict[str, tf.Tensor]:
            rows, types, given = microbatch
            inputs = dict(given)
            for name, kind in signature.inputs.items():
                inputs[name], mask = kind.prepared(requests.narrowed(rows[name]))
                if mask is not None:
                    inputs[f"{name.removesuffix(kind.name)}{kind.mask_name}"] = mask
            if types is not None:
                inputs["token_types"] = types[:, : tf.shape(mask)[1]]
            return named_outputs(signature, compiled(inputs), mask, last.width)

        rows = {name: x.rows for name, x in received.items()}
        inputs, costs = checked(
            conditions, ((rows, types, own), [x.cost for x in received.values()])
        )
        cost = tf.add_n(costs)
        cost = checked(limits.of_tokens(cost), cost)
        size = SMALL if is_small else LARGE
        return in_microbatches(answer, inputs, cost, size, limits, last.width)

    return run


@backend.untransformed
def named_outputs(
    signature: Signature, result: Any, mask: tf.Tensor | None = None, width: tf.Tensor | None = None
) -> dict[str, tf.Tensor]:
    """With a `mask`, an output for each token gets this `width`, and a fixed value at padding."""
    named = {}
    for name, (compute, padding, names) in signature.outputs.items():
        x = compute(result)
        if mask is not None and None in (sizes := x.shape.as_list()[1:]):
            axis = sizes.index(None) + 1
            is_real = with_axes(mask, *(i for i in range(1, x.shape.rank) if i != axis))
            x = to_width(tf.where(is_real, x, tf.cast(padding, x.dtype)), width, axis, padding)
        named[name] = x if names is None else tf.gather(["", *names], x + 1)
    return named


def _read_types(types: Any, tokens: Received) -> tf.Tensor:
    types = tf.cast(types.to_tensor() if isinstance(types, tf.RaggedTensor) else types, tf.int32)
    is_alike = tf.reduce_all(tf.equal(tf.shape(types), [tf.size(tokens.cost), tokens.width]))
    condition = Condition(is_alike, "token_types must have the shape of tokens.", tf.shape(types))
    mask = tokens.rows.mask
    return tf.where(mask, to_width(checked([condition], types), tf.shape(mask)[1]), 0)
