"""A model that gives one vector for each text."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.models.base import TransformerModel
from keras_attention.models.signature import Output
from keras_attention.models.tasks.base import TaskModel
from keras_attention.models.tasks.pooling import pool
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.tensors import both, wide_dtype
from keras_attention.training import losses
from keras_attention.training.objective import Batch

_EXACT = 2**24  # Below this, float32 holds every integer.


@register
class SentenceEncoder(TaskModel):
    """A `backbone` and pooling: tokens `[B,L]` to embeddings `[B,model_size]`.

    The labels are `[B]`, equal for texts that belong together, such as a question and its answer.
    The default loss teaches each text to find those among the others of its batch, by their
    cosines, so keep a group in one batch. A text with no partner there serves as a wrong choice.

    Args:
        backbone, pooling: as for `Classifier`.
        normalize: scale each embedding to length 1.
        embedding_size: keep only so many of its first features, after that scaling, as
            sentence-transformers' `truncate_dim` does. By default all.

    Call arguments:
        As for `Classifier`.

    Example:
        >>> model = ka.SentenceEncoder(ka.TokenEncoder(20, 8, 2, 1))
        >>> embedding = model(np.array([[3, 4, 5, 0]]))
        >>> tuple(embedding.shape), round(float(keras.ops.sum(embedding**2)), 3)
        ((1, 8), 1.0)
    """

    _has_a_label_per_token = False
    _settable = ("pooling", "normalize", "embedding_size")

    def __init__(
        self,
        backbone: TransformerModel,
        *,
        pooling: str = "mean",
        normalize: bool = True,
        embedding_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, None, kwargs)
        self.pooling = self._checked_pooling(pooling)
        self.normalize = self._checked_attribute("normalize", normalize)
        self.embedding_size = self._checked_attribute("embedding_size", embedding_size)

    def _checked_attribute(self, name: str, value: Any) -> Any:
        if name == "normalize":
            return checks.choice(name, value, True, False)
        if name == "embedding_size":
            if (checks.optional_count(name, value) or 0) > self.model_size:
                raise ValueError(f"{name} must be at most {self.model_size}. Received {value}.")
            return value and int(value)
        return super()._checked_attribute(name, value)

    def _outputs(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        pooled = pool(*self._read(inputs, training, **bound), self.pooling)
        pooled = losses.directions(pooled) if self.normalize else pooled
        return pooled if self.embedding_size is None else pooled[:, : self.embedding_size]

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        size = self.embedding_size or self.model_size
        return keras.KerasTensor((rows[0], size), wide_dtype(self.compute_dtype))

    def _named_outputs(self) -> dict[str, Output]:
        return {"embeddings": Output()}

    def _default_objective(self) -> tuple[Any, Any]:
        return losses.contrastive_loss, losses.NeighbourAccuracy()

    @property
    def _is_contrastive(self) -> bool:
        return self.loss is losses.contrastive_loss

    def _labels_for_batching(self, y: Any) -> Any:
        """Keras may cut an array to 32 bits, so large ids are replaced by their ranks."""
        if not hasattr(y, "__array__") or tuple(np.shape(y)[1:]) not in ((), (1,)):
            return y
        groups = ops.convert_to_numpy(y) if ops.is_tensor(y) else np.asarray(y)
        is_id = groups.dtype.kind in "iu" or (self._is_contrastive and groups.dtype == "float64")
        if not (is_id and np.all(groups % 1 == 0) and np.any(np.abs(groups) >= _EXACT)):
            return y
        return np.unique(groups, return_inverse=True)[1].reshape(groups.shape).astype("int32")

    def _batch(self, x: Any, y: Any, y_pred: Tensor, weight: Tensor | None) -> Batch:
        y = self._labels_for_batching(y) if isinstance(y, np.ndarray) else y
        batch = super()._batch(x, y, y_pred, weight)
        if batch.y is None or not checks.is_tensor(batch.y):
            return batch
        groups, dtype = batch.y, checks.dtype_of(batch.y)
        if self._is_contrastive:
            groups = groups[:, 0] if tuple(groups.shape[1:]) == (1,) else groups
            checks.shape("y", groups, "B", (y_pred.shape[0],))
            if "float" in dtype:
                is_valid = _checked_floats(groups)
                return batch._replace(y=groups, is_valid=both(batch.is_valid, is_valid))
        if "int" not in dtype or len(groups.shape) != 1:
            return batch
        # A loss gets its labels as float32. The first row of a group can name it instead.
        first = backend.argmax(ops.cast(ops.equal(groups[:, None], groups), "float32"))
        is_large = ops.any(ops.abs(ops.cast(groups, "float32")) >= _EXACT)
        return batch._replace(y=ops.where(is_large, ops.cast(first, dtype), groups))

    def _divisor(self, y_pred: Tensor, batch: Batch, dtype: Any) -> Tensor:
        if not self._is_contrastive:
            return super()._divisor(y_pred, batch, dtype)
        return ops.sum(ops.cast(ops.any(losses.partners(batch.y), axis=1), dtype))


def _checked_floats(groups: Tensor) -> Tensor:
    holds = ops.all(ops.equal(groups, ops.floor(groups)) & (ops.abs(groups) < _EXACT))
    backend.check(
        holds,
        "The labels must be the integer ids of groups, but some are fractions, or floats of 2**24 "
        "or more, which may have been rounded. For similarity scores, pass a loss of your own.",
    )
    return holds
