"""Which labels a loss takes, and the checks that they are of that shape and kind."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support import checks
from keras_attention.support.tensors import fill
from keras_attention.training.losses import TokenCrossentropy

_NO_CLASS = 2**30  # Stands for a label that is neither padding nor one to ignore.
# By a part of the name of one of Keras's losses. The first that fits holds.
_FORMS = {
    "ctc": None,
    "circle": None,
    "sparse": "classes",
    "generalized": "classes",
    "binary": "binary",
    "categorical": "distributions",
    "kld": "distributions",
    "": "values",
}


@dataclass(frozen=True)
class LossKind:
    """What is known of a compiled loss. A user's own has no `form`: it may take any labels."""

    form: str | None = None  # "classes", "distributions", "binary" or "values"
    from_logits: bool = False
    ignore_class: int | None = None
    reduction: str | None = "mean"

    @classmethod
    def of(cls, compiled: Any) -> "LossKind":
        loss = next(iter(keras.tree.flatten(compiled)), None)
        if isinstance(loss, str) and loss.lower() not in ("crossentropy", "ce"):
            loss = keras.losses.get(loss)
        reduction = getattr(loss, "reduction", "mean")
        if type(loss) is TokenCrossentropy:
            return cls("classes", from_logits=True, reduction=reduction)
        is_keras = getattr(loss, "__module__", "").startswith("keras.")
        config = loss.get_config() if is_keras and isinstance(loss, keras.Loss) else {}
        if not is_keras or config.get("axis", -1) != -1:
            return cls(reduction=reduction)
        name = getattr(loss, "__name__", type(loss).__name__).lower().replace("_", "")
        form = next(form for part, form in _FORMS.items() if part in name)
        return cls(form, config.get("from_logits", False), config.get("ignore_class"), reduction)

    @property
    def is_a_mean(self) -> bool:
        return self.reduction not in ("sum", "none", None)


def shaped(y: Tensor, y_pred: Tensor, loss: LossKind) -> Tensor:
    """`y` in the shape that `loss` takes. Keras would broadcast others against the outputs."""
    if loss.form is None:
        return y
    wanted = tuple(y_pred.shape[:-1] if loss.form == "classes" else y_pred.shape)
    given = tuple(y.shape)
    if len(given) == len(wanted) + 1 and given[-1] == 1:
        y = ops.squeeze(y, -1)
    elif len(given) == len(wanted) - 1 and wanted[-1] == 1:
        y = ops.expand_dims(y, -1)
    if not checks.fits(y.shape, wanted):
        meaning = "classes as integers" if loss.form == "classes" else "a label for each output"
        raise ValueError(
            f"y must have shape {wanted}, since the loss takes {meaning}, and the outputs have "
            f"shape {tuple(y_pred.shape)}. Received y.shape={given}."
        )
    return y


def classes_of(y: Tensor, y_pred: Tensor, loss: LossKind, pad_token: int | None) -> Tensor:
    """The labels as classes, from which a model tells the positions that count.

    A distribution stands for a class that has more than half of it, and a row of zeros for none.
    """
    if len(y.shape) != 3 or y.shape[-1] == 1:
        is_float = loss.form == "classes" and "float" in checks.dtype_of(y)
        return fill(_is_whole(y), y, _NO_CLASS) if is_float else y
    if loss.form == "binary" or y.shape[-1] != y_pred.shape[-1]:
        return y
    y = ops.cast(y, "float32")
    total, classes = ops.sum(y, axis=-1), ops.full(ops.shape(y)[:2], _NO_CLASS, "int32")
    if pad_token is not None and 0 <= pad_token < (y.shape[-1] or 0):
        is_distribution = (ops.abs(total - 1) < 0.01) & (ops.min(y, axis=-1) >= 0)
        classes = fill(~(is_distribution & (y[..., pad_token] > 0.5)), classes, pad_token)
    return fill(ops.not_equal(total, 0), classes, -1) if loss.form == "distributions" else classes


def _is_whole(y: Tensor) -> Tensor:
    return ops.equal(y, ops.floor(y))


def checked_integers(y: Tensor, real: Tensor | None) -> Tensor:
    """Whether the floats `y` are integers at the `real` tokens."""
    holds = ops.all(_is_whole(y) if real is None else _is_whole(y) | ~real)
    backend.check(
        holds,
        "The labels must be classes, but some are not integers. For soft labels, compile with "
        "keras.losses.CategoricalCrossentropy(from_logits=True).",
    )
    return holds


def checked_range(y: Tensor, y_pred: Tensor, loss: LossKind) -> Tensor | None:
    """Whether the labels are in the loss's range, if it has one. JAX gives others a loss of 0."""
    size = y_pred.shape[-1]
    if loss.form == "binary":
        most = 1
    elif loss.form == "classes" and size is not None:
        most = size - 1
    else:
        return None
    y = ops.cast(y, "float32")
    holds = ops.all((y >= 0) & (y <= most))
    advice = ' For other numbers, give a Classifier problem="regression".' * (loss.form == "binary")
    backend.check(holds, f"The labels must be from 0 to {most}, but some are not.{advice}")
    return holds
