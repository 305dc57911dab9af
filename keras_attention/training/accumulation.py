"""Gradient accumulation that gives the step of one large batch.

Keras gives each batch the same weight. The mean loss of one large batch weighs each by its labels,
whose total is known only after the last. So the optimizer's sum is kept a running mean: before a
batch is added, the sum shrinks by that batch's share of the labels so far.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support import checks

_TOTAL, _LATEST = "accumulated_label_count", "latest_label_count"
_ACCUMULATOR = "_gradient_accumulator"  # how the names of Keras's sums end
_UNKNOWN = -1.0


class Accumulation:
    """Takes over the `apply` of one optimizer, through which every way to write a step goes."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self.optimizer, self.apply_unweighted = optimizer, optimizer.apply
        self.iteration = next(x for x in optimizer.variables if x.name == "iteration")
        self.total, self.latest = (
            optimizer.add_variable((), keras.initializers.Constant(x), "float32", name=name)
            for name, x in ((_TOTAL, _UNKNOWN), (_LATEST, 1.0))
        )
        self.noted: Tensor | None = None
        self.model_variables: Callable[[], Sequence[keras.Variable]] = list
        optimizer.apply = self.apply

    def note_batch(self, label_count: Tensor) -> None:
        """Say how many labels the next gradient is the mean of."""
        if backend.TRAINS_STATELESSLY:  # The loss cannot write to the optimizer's variables.
            self.noted = label_count
        else:
            self.latest.assign(label_count)

    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[keras.Variable] | None = None
    ) -> None:
        optimizer, steps = self.optimizer, self.optimizer.gradient_accumulation_steps
        count = ops.cast(self.latest if self.noted is None else self.noted, "float32")
        self.noted = None
        earlier = ops.cast(ops.mod(self.iteration, steps), "float32")
        # Batches that were added with no count weigh as much as this one.
        total = backend.read_variable(self.total)
        before = ops.where((earlier > 0) & (total >= 0), total, earlier * count)
        share = ops.where(before > 0, ops.divide_no_nan(count, before + count), 1.0)
        self.total.assign(before + count)

        sums = [x for x in optimizer.variables if x.name.endswith(_ACCUMULATOR)]
        if optimizer.built and not sums:
            raise ValueError(
                f"gradient_accumulation_steps cannot weigh batches in {type(optimizer).__name__}, "
                "which lacks Keras's gradient accumulators."
            )
        # The "gradient" of a float8 scale is its next value.
        variables = self.model_variables() if trainable_variables is None else trainable_variables
        is_scale = [getattr(x, "overwrite_with_gradient", False) for x in variables]
        scales = {i: x.path for i, x in enumerate(variables) if is_scale[i]}
        of_scales = {path.replace("/", "_") + _ACCUMULATOR for path in scales.values()}
        for x in sums:
            if x.name not in of_scales:
                x.assign(_times(x, 1 - share))
        weighted = [
            x if x is None or i in scales else _times(x, steps * share) for i, x in enumerate(grads)
        ]
        self.apply_unweighted(weighted, trainable_variables)


def _times(x: Tensor, factor: Tensor) -> Tensor:
    return ops.multiply(x, ops.cast(factor, checks.dtype_of(x)))


def weigh_by_labels(optimizer: keras.Optimizer | None) -> list[Accumulation]:
    """Take over `optimizer`, or those inside it, where they accumulate."""
    if optimizer is None:
        return []
    inner = getattr(optimizer, "inner_optimizer", None)
    parts = getattr(optimizer, "optimizers", []) if inner is None else [inner]
    found = [x for part in parts for x in weigh_by_labels(part)]
    if not parts and optimizer.gradient_accumulation_steps:
        owner = getattr(optimizer.apply, "__self__", None)  # It may have been compiled before.
        found = [owner if isinstance(owner, Accumulation) else Accumulation(optimizer)]
    if found:
        optimizer.save_own_variables = partial(_save, optimizer)
        optimizer.load_own_variables = partial(_load, optimizer)
    return found


def _by_key(optimizer: keras.Optimizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keras's variables under its own keys, so that a file without counts fits, and the counts."""
    theirs = [x for x in optimizer.variables if x.name not in (_TOTAL, _LATEST)]
    totals = [x for x in optimizer.variables if x.name == _TOTAL]
    by_index = {str(index): x for index, x in enumerate(theirs)}
    return by_index, {f"{_TOTAL}_{index}": x for index, x in enumerate(totals)}


def _save(optimizer: keras.Optimizer, store: Any) -> None:
    theirs, totals = _by_key(optimizer)
    for key, variable in (theirs | totals).items():
        store[key] = variable.numpy()


def _load(optimizer: keras.Optimizer, store: Any) -> None:
    (theirs, totals), keys = _by_key(optimizer), set(store.keys())
    if keys - set(totals) != set(theirs):  # Another optimizer's state, which Keras skips.
        type(optimizer).load_own_variables(optimizer, store)
        return
    for key, variable in (theirs | totals).items():
        variable.assign(store[key] if key in keys else _UNKNOWN)
