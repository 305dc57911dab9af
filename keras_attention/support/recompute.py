"""Keeping only the inputs of a layer's work, and doing that work again for the gradient."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support.checks import dtype_of
from keras_attention.support.keras_masks import padding_of, with_mask


def recomputed(
    layer: keras.Layer, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    """`function(*args, **kwargs)`, which uses the variables of `layer`, with no activation kept.

    Both runs start from the same seeds and statistics, so they draw the same dropout masks, and
    only the first run changes any. Losses that sublayers add are added once, to `layer`.
    """
    leaves = keras.tree.flatten((args, kwargs))
    floats = [i for i, x in enumerate(leaves) if ops.is_tensor(x) and "float" in dtype_of(x)]
    masks = [padding_of(leaves[i]) for i in floats]
    weights = layer.trainable_variables
    states = [*layer.non_trainable_variables, *layer.metrics_variables]
    in_layer = functools.partial(_in_a_layer, layer, kwargs.get("training"))
    values = in_layer(lambda: [x.value for x in weights])
    before = in_layer(lambda: [backend.read_variable(x) for x in states])
    inner_losses: list[Tensor] = []

    def pure(*inputs: Tensor) -> tuple[list[Tensor], Any]:
        given = list(leaves)
        for index, x, mask in zip(floats, inputs, masks, strict=False):
            given[index] = with_mask(x, mask)
        positional, named = keras.tree.pack_sequence_as((args, kwargs), given)
        mapping = zip([*weights, *states], [*inputs[len(floats) :], *before], strict=True)
        with keras.StatelessScope(list(mapping), collect_losses=True) as run:
            start = [run.get_current_value(x) for x in states]
            output = in_layer(lambda: function(*positional, **named))
        end = [run.get_current_value(x) for x in states]
        changed = {i: x for i, x in enumerate(end) if x is not start[i]}
        inner_losses.extend(run.losses)
        losses = [ops.sum(ops.cast(x, keras.config.floatx())[None]) for x in run.losses]
        return [output, *losses], (changed, padding_of(output))

    inputs = [*(leaves[i] for i in floats), *values]
    (output, *losses), (changed, mask) = backend.recompute(pure, inputs)
    for index, value in changed.items():
        before[index] = ops.copy(before[index])  # torch assigns in place.
        states[index].assign(value)
    for loss in losses:
        layer.add_loss(loss)
        # A sublayer knows its losses by id. While they live, no other loss can have their ids.
        weakref.finalize(loss, len, inner_losses)
    return with_mask(output, mask)


class _Runner(keras.Layer):
    def build(self) -> None:
        """It has no weights. Without this, Keras would trace a call to look for some."""

    def call(self, run: Callable[[], None], training: bool | None = None) -> list[Tensor]:
        run()
        return []


@functools.cache
def _runner(policy: str) -> _Runner:
    with keras.RematScope(None):
        runner = _Runner(name="recompute", autocast=False, dtype=policy)
    runner.build()
    return runner


def _in_a_layer(layer: keras.Layer, training: bool | None, function: Callable[[], Any]) -> Any:
    """`function()` inside the call of a layer like `layer`, whose own has ended by the second run.

    Keras hands `training` to the sublayers of a call, and rounds variables only in the outermost.
    """
    is_mixed = layer.compute_dtype != layer.variable_dtype
    results = []
    runner = _runner(f"mixed_{layer.compute_dtype}" if is_mixed else layer.compute_dtype)
    runner(run=lambda: results.append(function()), training=training)
    return results[0]
