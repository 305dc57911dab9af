"""What the three models share: their inputs, and keeping padding out of loss and metrics."""

import numbers
from typing import Any, ClassVar

import keras
from keras import ops

from keras_attention.core import backend, checks, sublayers
from keras_attention.core.configured import Configured, checked_seed, derive_seed
from keras_attention.core.keras_masks import padding_of, with_mask
from keras_attention.core.tensors import zero_rows
from keras_attention.core.types import Tensor
from keras_attention.layers.stacks import Stack
from keras_attention.models.embedding import embed
from keras_attention.positions import Sinusoidal

_STACK_OPTIONS = (
    "position",
    "input_norm",
    "final_norm",
    "dropout",
    "norm_first",
    "attention",
    "feed_forward",
    "norm",
)


class TokenModel(Configured, keras.Model):
    """A model whose input is tokens `[B,L]`, or a dict that holds them."""

    prefixes: ClassVar[tuple[str, ...]] = ("",)  # Of each token input; the last gives the output.
    optional_inputs: ClassVar[tuple[str, ...]] = ("document_ids", "positions")

    def __init__(
        self, model_size: int, pad_token: int | None, seed: int | None, kwargs: dict[str, Any]
    ) -> None:
        """Takes Keras's own arguments out of `kwargs`, and leaves those for the stacks."""
        super().__init__(**{k: kwargs.pop(k) for k in list(kwargs) if k not in _STACK_OPTIONS})
        self.model_size = checks.count("model_size", model_size)
        self.seed = checked_seed(seed)
        if isinstance(pad_token, bool) or not isinstance(pad_token, numbers.Integral | None):
            raise ValueError(f"pad_token must be an integer or None. Received {pad_token!r}.")
        self.pad_token = pad_token

    def _new_stack(self, kind: Any, name: str, *sizes: Any, **options: Any) -> Any:
        own = {"name": name, "dtype": self.dtype_policy, "trainable": self.trainable}
        return kind(self.model_size, *sizes, seed=derive_seed(name, self.seed), **own, **options)

    def _choose_scale(self, scale_embeddings: bool | None, stack: Stack) -> None:
        checks.choice("scale_embeddings", scale_embeddings, None, True, False)
        swamped = isinstance(stack.position, Sinusoidal)
        self.scale_embeddings = swamped if scale_embeddings is None else scale_embeddings
        self.max_length = None if stack.position is None else stack.position.max_length

    def _embed(self, embedding: keras.Layer, name: str, tokens: Tensor, real: Tensor) -> Tensor:
        x = embed(embedding, name, tokens, real)
        return x * self.model_size**0.5 if self.scale_embeddings else x

    def build(self, input_shape: Any = None) -> None:
        """Make all weights. The constructor's sizes are enough, so no shape is needed."""
        for _, child in sublayers.children(self):
            if not child.built:
                child.build((None, None, self.model_size))

    def get_build_config(self) -> dict[str, Any] | None:
        frozen = sublayers.frozen_weights(self)
        return {"input_shape": None, "frozen": frozen} if self.built else None

    # Inputs.

    @backend.untransformed
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self._named(inputs), *args, **kwargs)

    def _named(self, inputs: Any) -> dict[str, Tensor]:
        """`inputs` as a dict of dense tensors. `call` repeats this, as JAX skips `__call__`."""
        required = [f"{prefix}tokens" for prefix in self.prefixes]
        known = [*required, *(f"{p}padding_mask" for p in self.prefixes), *self.optional_inputs]
        if not isinstance(inputs, dict) and len(required) == 1:
            inputs = {"tokens": inputs}
        if not (isinstance(inputs, dict) and set(required) <= set(inputs) <= set(known)):
            raise ValueError(
                f"{type(self).__name__} takes a dict with {required}, and optionally "
                f"{known[len(required) :]}. Received "
                f"{list(inputs) if isinstance(inputs, dict) else type(inputs).__name__}."
            )
        named = {}
        for name, x in inputs.items():
            if x is not None:
                x, real = backend.densify(x)
                named[name] = x if ops.is_tensor(x) else checks.as_tensor(x)
                mask_name = name.replace("tokens", "padding_mask")
                if real is not None and name in required and inputs.get(mask_name) is None:
                    named[mask_name] = real
        return named

    def _tokens(self, inputs: dict[str, Tensor], prefix: str = "") -> tuple[Tensor, Tensor | None]:
        """The checked tokens, and which are real: by the padding mask, or else by `pad_token`."""
        name, mask_name = f"{prefix}tokens", f"{prefix}padding_mask"
        checks.shape(name, inputs[name], "B, L", (None, None))
        real = padding_of(inputs[name], inputs.get(mask_name), mask_name)
        tokens = checks.integers(name, inputs[name])
        if real is not None:
            checks.shape(mask_name, real, "B, L", tuple(tokens.shape))
        elif self.pad_token is not None:
            real = self._unpadded(tokens, prefix, inputs)
        return tokens, real

    def _unpadded(self, tokens: Tensor, prefix: str, inputs: dict[str, Tensor]) -> Tensor:
        return ops.not_equal(tokens, self.pad_token)

    def _new_tokens(self, tokens: Any, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The checked arguments of `extend`."""
        tokens, real = backend.densify(tokens)
        tokens = checks.integers("tokens", tokens)
        checks.shape("tokens", tokens, "B, F", (None, None))
        real = real if mask is None else checks.boolean("mask", mask)
        if real is not None:
            checks.shape("mask", real, "B, F", tuple(tokens.shape))
        return tokens, real

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        return self._tokens(self._named(inputs), self.prefixes[-1])[1]

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        raise NotImplementedError

    def compute_output_spec(self, inputs: Any, *_: Any, **__: Any) -> keras.KerasTensor:
        inputs = self._named(inputs)
        tokens = [self._tokens(inputs, prefix)[0] for prefix in self.prefixes]
        return self._output_spec(tuple(tokens[-1].shape))

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's `export`; by default for int32 tokens of any batch size and length."""
        if len(args) < 3 and kwargs.get("input_signature") is None:
            names = [f"{prefix}tokens" for prefix in self.prefixes]
            specs = {n: keras.InputSpec(shape=(None, None), dtype="int32", name=n) for n in names}
            kwargs["input_signature"] = [specs.get("tokens", specs)]
        return super().export(filepath, *args, **kwargs)

    # Loss and metrics.

    @property
    def distribute_strategy(self) -> Any:
        return backend.strategy_for_keras(super().distribute_strategy)

    def _counted(self, inputs: dict[str, Tensor], y: Tensor) -> Tensor | None:
        """`[B,L]`: the positions that count in the loss and the metrics."""
        return self.compute_mask(inputs)

    def _labels(self, x: Any, y: Any, y_pred: Tensor, weight: Tensor | None) -> tuple[Any, ...]:
        """The dense labels, the weight of each token, and which of them count."""
        y, weight = (None if z is None else backend.densify(z)[0] for z in (y, weight))
        y = None if y is None else ops.convert_to_tensor(y)
        counted = self._counted(self._named(x), y)
        if counted is not None and y is not None:
            checks.shape("y", y, "B, L, ...", (*counted.shape, *y.shape[2:]))
            y = zero_rows(y, counted)  # A label that does not count may be anything, such as -100.
        if weight is not None and len(weight.shape) == 1:
            weight = ops.convert_to_tensor(weight)[:, None] * ops.ones_like(
                y_pred[..., 0], weight.dtype
            )
        return y, weight, counted

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        """The compiled loss, averaged over the tokens that count in the global batch."""
        if x is None:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        y, weight, counted = self._labels(x, y, y_pred, sample_weight)
        y_pred = with_mask(y_pred, counted)  # On JAX a model's own mask does not reach the loss.
        loss = super().compute_loss(x, y, y_pred, weight, training)
        reduction, replicas = getattr(self.loss, "reduction", "mean"), backend.replica_count()
        if reduction in ("sum", "none", None) or (counted is None and replicas == 1):
            return loss
        # Keras averages each replica, then the replicas, as if all held equally many tokens.
        sizes = ops.ones_like(y_pred[..., 0], "bool") if counted is None else counted
        sizes = ops.cast(sizes, loss.dtype)  # [B, L]: what each token adds to the mean's divisor
        if reduction == "mean_with_sample_weight" and weight is not None:
            sizes = sizes * ops.cast(ops.reshape(weight, ops.shape(weight)[:2]), loss.dtype)
        own = ops.sum(sizes)
        average = backend.replica_sum(own) / replicas
        if replicas > 1:
            penalty = sum(ops.sum(ops.cast(z, loss.dtype)) for z in self.losses) / replicas
            loss = (loss - penalty) * ops.divide_no_nan(own, average) + penalty
        # Keras goes on to weigh this batch's reported loss by its rows. Make that its tokens.
        for tracker in self.metrics:
            if tracker.name == "loss":
                rows = ops.cast(ops.shape(sizes)[0], loss.dtype)
                tracker.update_state(ops.stop_gradient(loss) * replicas, average - rows)
        return loss

    def compute_metrics(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Tensor | None = None
    ) -> dict[str, Tensor]:
        y, weight, counted = self._labels(x, y, y_pred, sample_weight)
        if counted is not None:
            # A metric weighs by the mask and averages each row, so that a token would count for
            # less in a batch that is padded longer. The length as its weight undoes that.
            counted = ops.cast(counted, "float32") * ops.cast(ops.shape(counted)[1], "float32")
        return super().compute_metrics(x, y, with_mask(y_pred, counted), weight)
