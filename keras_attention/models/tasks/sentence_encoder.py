"""A model that gives one vector for each text."""

from typing import Any

import keras

from keras_attention.backend.types import Tensor
from keras_attention.models.base import TokenModel
from keras_attention.models.losses import NeighbourAccuracy, contrastive_loss, directions
from keras_attention.models.tasks.base import TaskModel
from keras_attention.models.tasks.pooling import pool
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.tensors import wide_dtype


@register
class SentenceEncoder(TaskModel):
    """A `backbone` and pooling: tokens `[B,L]` to embeddings `[B,model_size]`.

    The labels are `[B]`, equal for texts that belong together, such as a question and its answer.
    The default loss teaches each text to find those among the others of its batch, by their
    cosines, so keep a group in one batch. A text with no fellow there serves as a wrong choice.

    Args:
        backbone, pooling: as for `Classifier`.
        normalize: scale each embedding to length 1.

    Call arguments:
        As for `Classifier`.

    Example:
        >>> model = ka.SentenceEncoder(ka.TokenEncoder(20, 8, 2, 1))
        >>> embedding = model(np.array([[3, 4, 5, 0]]))
        >>> tuple(embedding.shape), round(float(keras.ops.sum(embedding**2)), 3)
        ((1, 8), 1.0)
    """

    _has_a_label_per_token = False

    def __init__(
        self, backbone: TokenModel, *, pooling: str = "mean", normalize: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(backbone, None, kwargs)
        self.pooling = self._checked_pooling(pooling)
        self.normalize = checks.choice("normalize", normalize, True, False)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        pooled = pool(*self._read(inputs, training), self.pooling)
        return directions(pooled) if self.normalize else pooled

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        return keras.KerasTensor((rows[0], self.model_size), wide_dtype(self.compute_dtype))

    def _default_objective(self) -> tuple[Any, Any]:
        return contrastive_loss, NeighbourAccuracy()
