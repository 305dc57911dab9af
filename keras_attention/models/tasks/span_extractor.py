"""A model that finds where an answer starts and ends in its input."""

from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.token_positions import take_columns
from keras_attention.models.base import TransformerModel
from keras_attention.models.signature import Output
from keras_attention.models.tasks.base import HeadedTask
from keras_attention.support import checks
from keras_attention.support.configured import register
from keras_attention.support.tensors import fill, wide_dtype, with_axes
from keras_attention.training.losses import exact_match

PADDING_LOGIT = -1e9  # Finite, so that JSON can carry it.


@register
class SpanExtractor(HeadedTask):
    """A `backbone` and a `head`: tokens `[B,L]` to start and end logits `[B,2,L]`.

    Padding's logits are -1e9. The labels are `[B,2]`: the indices in the row of a span's first and
    last token. A span with an end that is negative, past the row or on padding counts in neither
    loss nor metrics.

    Args:
        backbone, hidden, norm, dropout, seed: as for `Classifier`.

    Call arguments:
        As for `Classifier`.

    Example:
        >>> model = ka.SpanExtractor(ka.TokenEncoder(20, 8, 2, 1))
        >>> tuple(model(np.array([[3, 4, 5, 0]])).shape)
        (1, 2, 4)
    """

    _answers = "span"

    def __init__(
        self,
        backbone: TransformerModel,
        *,
        hidden: keras.Layer | None = None,
        norm: keras.Layer | None = None,
        dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, seed, kwargs)
        self._add_head(2, hidden, norm, dropout)

    def _outputs(self, inputs: dict[str, Tensor], training: bool | None, **bound: int) -> Tensor:
        states, real = self._read(inputs, training, **bound)
        logits = ops.transpose(self._logits(states, training), (0, 2, 1))
        return logits if real is None else fill(with_axes(real, 1), logits, PADDING_LOGIT)

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        return keras.KerasTensor((rows[0], 2, rows[1]), wide_dtype(self.compute_dtype))

    def _named_outputs(self) -> dict[str, Output]:
        return {"logits": Output(padding=PADDING_LOGIT)}

    def _default_objective(self) -> tuple[Any, Any]:
        metric = keras.metrics.MeanMetricWrapper(exact_match, "exact_match")
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True), metric

    def _classes(self, y: Tensor, y_pred: Tensor) -> Tensor:
        return y

    def _counted(self, x: Any, y: Tensor | None) -> Tensor | None:
        if y is None:
            return None
        tokens, real = self._tokens(self._named(x))
        checks.shape("y", y, "B, 2", (tokens.shape[0], 2))
        y = ops.cast(y, "int32")
        is_token = (y >= 0) & (y < ops.shape(tokens)[1])
        if real is not None:
            is_token = is_token & take_columns(real, fill(is_token, y, 0))
        return is_token & ops.flip(is_token, axis=1)
