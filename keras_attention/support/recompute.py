"""Keeping only the inputs of a layer's work, and doing that work again for the gradient."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support.checks import dtype_of
from keras_attention.support.keras_masks import padding_of, with_mask
from keras_attention.support.target_device import target_device, targeting


class Recomputable:
    """For a layer: under a `keras.RematScope`, recompute in the way of `recompute=True`.

    Keras's own way draws new dropout masks, and in a TensorFlow graph takes no keyword arguments.
    """

    def rematerialized_call(self, layer_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Keras gives the function back as it is if its mode leaves this layer alone.
        asked = {k: x for k, x in kwargs.items() if k not in ("training", "scope")}
        if super().rematerialized_call(layer_call, *args, **asked) is layer_call:  # type: ignore[misc]
            return layer_call
        return functools.partial(self._recomputed, layer_call)

    def _recomputed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return recomputed(self, function, *args, **kwargs)


def recomputed(layer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, which uses the variables of `layer`, with no activation kept.

    Both runs start from the same seeds and statistics, so they draw the same dropout masks, and
    only the first run changes any. Losses that sublayers add are added once, to `layer`.
    """
    given = _Nest.of((args, kwargs))
    weights = layer.trainable_variables
    # A model's metrics are those of `compile`, which a call leaves alone.
    metrics = [] if isinstance(layer, keras.Model) else layer.metrics_variables
    states = [*layer.non_trainable_variables, *metrics]
    in_layer = functools.partial(_in_a_layer, layer, kwargs.get("training"))
    values = in_layer(lambda: [x.value for x in weights])
    before = in_layer(lambda: [backend.read_variable(x) for x in states])
    device = target_device()  # The second run may come after its block has ended.
    inner_losses: list[Tensor] = []
    structures: list[Any] = []

    def pure(*inputs: Tensor) -> tuple[list[Tensor], Any]:
        count = len(given.floats)
        positional, named = given._replace(floats=inputs[:count]).joined()
        mapping = list(zip([*weights, *states], [*inputs[count:], *before], strict=True))
        with keras.StatelessScope(mapping, collect_losses=True) as run, targeting(device):
            start = [run.get_current_value(x) for x in states]
            result = _Nest.of(in_layer(lambda: function(*positional, **named)))
        if len(run.state_mapping) > len({id(variable) for variable, _ in mapping}):
            raise ValueError(
                f"{layer.name} cannot be recomputed, since it changes a variable that it does not "
                "hold. If a layer in it draws from keras.random, give that layer a SeedGenerator."
            )
        end = [run.get_current_value(x) for x in states]
        changed = {i: x for i, x in enumerate(end) if x is not start[i]}
        inner_losses.extend(run.losses)
        structures.append(result.structure)
        losses = [ops.sum(ops.cast(x, keras.config.floatx())[None]) for x in run.losses]
        return [*result.floats, *losses], (changed, result.masks, result.others)

    outputs, (changed, masks, others) = backend.recompute(pure, [*given.floats, *values])
    for index, value in changed.items():
        before[index] = ops.copy(before[index])  # torch assigns in place.
        states[index].assign(value)
    for loss in outputs[len(masks) :]:
        layer.add_loss(loss)
        # A sublayer knows its losses by id. While they live, no other loss can have their ids.
        weakref.finalize(loss, len, inner_losses)
    return _Nest(structures[0], outputs[: len(masks)], masks, others).joined()


class _Nest(NamedTuple):
    """A nest of values, taken apart into the tensors that can have a gradient and the rest."""

    structure: Any  # True at each float tensor
    floats: Sequence[Tensor]
    masks: Sequence[Tensor | None]  # The floats' Keras masks, which their copies would lack.
    others: Sequence[Any]

    @classmethod
    def of(cls, nest: Any) -> "_Nest":
        def is_float(x: Any) -> bool:
            return ops.is_tensor(x) and "float" in dtype_of(x)

        leaves = keras.tree.flatten(nest)
        floats = [x for x in leaves if is_float(x)]
        structure = keras.tree.pack_sequence_as(nest, [is_float(x) for x in leaves])
        others = [x for x in leaves if not is_float(x)]
        return cls(structure, floats, [*map(padding_of, floats)], others)

    def joined(self) -> Any:
        floats, others = map(with_mask, self.floats, self.masks), iter(self.others)
        leaves = [next(floats if x else others) for x in keras.tree.flatten(self.structure)]
        return keras.tree.pack_sequence_as(self.structure, leaves)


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
