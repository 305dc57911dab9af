"""A model that gives one vector for each text."""

from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.generation.rows import on_host
from keras_attention.models.base import TransformerModel
from keras_attention.models.signature import Output
from keras_attention.models.tasks.base import TaskModel
from keras_attention.models.tasks.pooling import pool
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.tensors import both, wide_dtype
from keras_attention.training import losses
from keras_attention.training.groups import NO_PAIRS, AfterTraining, check_pairs, with_whole_groups
from keras_attention.training.objective import Batch

_EXACT = 2**24  # Below this, float32 holds every integer.
_SIDES = "anchor", "positive", "negative"


def _is_paired(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and any(side in inputs for side in _SIDES)


@register
class SentenceEncoder(TaskModel):
    """A `backbone` and pooling: tokens `[B,L]` to embeddings `[B,model_size]`.

    It trains on a dict of `"anchor"`, `"positive"` and perhaps `"negative"`, each of which holds
    the backbone's inputs, without labels. The default loss then teaches each anchor to find its
    positive among all positives and negatives of the batch, as sentence-transformers'
    `MultipleNegativesRankingLoss` does. A call on such a dict gives `[B, 2 or 3, model_size]`.

    Or it trains on texts with labels `[B]`, equal for those that belong together. Each text then
    learns to find those among the others of its batch. `fit` shuffles arrays by whole groups, and
    refuses data in which no batch holds a pair.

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

    _answers = "embedding"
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

    def _named(self, inputs: Any) -> dict[str, Any]:
        if not _is_paired(inputs):
            return super()._named(inputs)
        sides = [side for side in _SIDES if inputs.get(side) is not None]
        if sides[:2] != [*_SIDES[:2]] or not set(inputs) <= set(_SIDES):
            raise ValueError(
                'Pairs are a dict of "anchor", "positive" and optionally "negative". '
                f"Received {list(inputs)}."
            )
        return {side: TaskModel._named(self, inputs[side]) for side in sides}

    def compute_output_spec(self, inputs: Any, *_: Any, **__: Any) -> keras.KerasTensor:
        if not _is_paired(inputs := self._named(inputs)):
            return super().compute_output_spec(inputs)
        found = super().compute_output_spec(inputs["anchor"])
        return keras.KerasTensor((found.shape[0], len(inputs), found.shape[1]), found.dtype)

    def _outputs(self, inputs: dict[str, Any], training: bool | None, **bound: int) -> Tensor:
        if _is_paired(inputs):
            found = [self._outputs(x, training, **bound) for x in inputs.values()]
            for side, x in zip(inputs, found, strict=True):
                checks.shape(f"The embeddings of {side}", x, "B, D", tuple(found[0].shape))
            return ops.stack(found, axis=1)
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

    def _prepared(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = super()._prepared(method, args, kwargs)
        if method is not keras.Model.fit or not self._compiled or not self._is_contrastive:
            return given
        if _is_paired(given.get("x")):
            check_pairs(given["x"], given.get("batch_size"))
        elif given.get("y") is not None:
            given = with_whole_groups(given, self._named)
        if isinstance(callbacks := given.get("callbacks") or [], list | tuple):
            given["callbacks"] = [AfterTraining(self._check_saw_a_pair), *callbacks]
        return given

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `evaluate`."""
        results = super().evaluate(*args, **kwargs)
        self._check_saw_a_pair()
        return results

    def _check_saw_a_pair(self) -> None:
        if self._compiled is not None and self._is_contrastive:
            loss = self._compiled.loss
            rows, pairs = (ops.convert_to_numpy(x.count) for x in (loss.by_rows, loss.by_tokens))
            if rows and not pairs:
                raise ValueError(NO_PAIRS)

    def _labels_for_batching(self, y: Any) -> Any:
        """Names are replaced by numbers. So are large ids, which Keras may cut to 32 bits."""
        if self._is_contrastive and isinstance(y, list | tuple):
            # Among strings, NumPy would turn a missing label into the name "nan".
            y = np.array(y, object if np.array(y).dtype.kind in "SU" else None)
        if not hasattr(y, "__array__") or tuple(np.shape(y)[1:]) not in ((), (1,)):
            return y
        groups = on_host(y)
        if self._is_contrastive and groups.dtype.kind in "OSU":
            return _numbered(groups)
        is_id = groups.dtype.kind in "iu" or (self._is_contrastive and groups.dtype == "float64")
        if not (is_id and np.all(groups % 1 == 0) and np.any(np.abs(groups) >= _EXACT)):
            return y
        return np.unique(groups, return_inverse=True)[1].reshape(groups.shape).astype("int32")

    def _check_class_weight(self, given: dict[str, Any]) -> None:
        if given.get("class_weight") is None or (y := given.get("y")) is None:
            return
        if not np.array_equal(on_host(self._labels_for_batching(y)), on_host(y)):
            raise ValueError(
                "class_weight cannot weigh names or ids of 2**24 or more. Number the groups from "
                "0, or pass sample_weight."
            )

    def _batch(self, x: Any, y: Any, y_pred: Tensor, weight: Tensor | None) -> Batch:
        if len(y_pred.shape) == 3:  # Of pairs, whose weights and labels are for each row.
            if y is not None and self._is_contrastive:
                raise ValueError("Pairs take no labels: an anchor's positive is that of its row.")
            y = ops.zeros(ops.shape(y_pred)[:1], "int32") if y is None else y
            return super()._batch(x, None, y_pred[:, 0], weight)._replace(y=y)
        if (y is None or isinstance(y, Mapping)) and self._is_contrastive:
            raise ValueError('Texts need labels, unless they come as "anchor" and "positive".')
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
        if len(y_pred.shape) == 3:
            return super()._divisor(y_pred[:, 0], batch, dtype)
        if not self._is_contrastive:
            return super()._divisor(y_pred, batch, dtype)
        return ops.sum(ops.cast(ops.any(losses.partners(batch.y), axis=1), dtype))


def _numbered(names: np.ndarray) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    for row, x in enumerate(names.flat):
        # NaN and NaT do not equal themselves, and the comparison of pandas' NA is no bool.
        is_missing = x is None or not (isinstance(same := x == x, bool | np.bool_) and same)
        if is_missing or not isinstance(x, Hashable) or (isinstance(x, Real) and x % 1 != 0):
            raise ValueError(
                f"Each text needs a name or an integer as its label, and row {row} has none. "
                f"Received {x!r}."
            )
        numbers.setdefault(x, len(numbers))
    return np.array([numbers[x] for x in names.flat], "int32").reshape(names.shape)


def _checked_floats(groups: Tensor) -> Tensor:
    holds = ops.all(ops.equal(groups, ops.floor(groups)) & (ops.abs(groups) < _EXACT))
    backend.check(
        holds,
        "The labels must be the integer ids of groups, but some are fractions, or floats of 2**24 "
        "or more, which may have been rounded. For similarity scores, pass a loss of your own.",
    )
    return holds
