"""What the models over tokens share: their parts, and reading their inputs."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.recording import is_recording
from keras_attention.generation.names import with_our_names
from keras_attention.layers.transformer.stacks import Stack
from keras_attention.models.embedding import embed
from keras_attention.positions import Sinusoidal
from keras_attention.support import checks, sublayers
from keras_attention.support.keras_masks import padding_of
from keras_attention.support.subclasses import keeps_our
from keras_attention.support.target_device import on_device
from keras_attention.support.templates import checked_seed, derive_seed
from keras_attention.training.inputs import for_batching
from keras_attention.training.objective import TokenObjective


def checked_token(name: str, token: Any, vocabulary_size: int) -> int:
    if checks.count(name, token, minimum=0) >= vocabulary_size:
        raise ValueError(
            f"{name} must be in the vocabulary of {vocabulary_size}. Received {token}."
        )
    return int(token)


class TokenModel(TokenObjective):
    """A model whose input is tokens `[B,L]`, or a dict that holds them."""

    prefixes: ClassVar[tuple[str, ...]] = ("",)  # Of the token inputs' names, the output's last.
    optional_inputs: ClassVar[tuple[str, ...]] = ("document_ids", "positions")
    _settable: ClassVar[tuple[str, ...]] = ("pad_token", "start_token", "end_token", "logit_scale")
    _reads_tokens = True  # False if the first input is images or sound.
    _origin: str | None = None  # JSON from `from_huggingface`, by which the model is written back.

    def __init__(
        self, model_size: int, pad_token: int | None, seed: int | None, kwargs: dict[str, Any]
    ) -> None:
        super().__init__(**kwargs)
        self.model_size = checks.count("model_size", model_size)
        self.seed = checked_seed(seed)
        self.pad_token = self._checked_attribute("pad_token", pad_token)

    def _checked_attribute(self, name: str, value: Any) -> Any:
        if name == "pad_token":
            if isinstance(value, bool) or not isinstance(value, numbers.Integral | None):
                raise ValueError(f"pad_token must be an integer or None. Received {value!r}.")
            return None if value is None else int(value)
        if name == "logit_scale":
            return checks.positive(name, value)
        if name == "end_token" and np.ndim(value) == 1:
            return tuple(self._checked_output_token(name, token) for token in value)
        if name == "start_token" or (name == "end_token" and value is not None):
            return self._checked_output_token(name, value)
        return value

    def _checked_output_token(self, name: str, token: Any) -> int:
        return checked_token(name, token, self._output_spec((None, None)).shape[-1])

    def _attribute_changed(self) -> None:
        self.train_function = self.test_function = self.predict_function = None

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
                takes_tokens = isinstance(child, keras.layers.Embedding)
                child.build((None, None) if takes_tokens else (None, None, self.model_size))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"origin": self._origin} if self._origin else {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        model = super().from_config({name: x for name, x in config.items() if name != "origin"})
        model._origin = config.get("origin")
        return model

    def _states(self, inputs: dict[str, Tensor], training: bool | None) -> Tensor:
        """`[B,L,model_size]`, which a task's head reads."""
        raise NotImplementedError

    @property
    def _has_token_types(self) -> bool:
        return False

    def get_build_config(self) -> dict[str, Any] | None:
        frozen = sublayers.frozen_weights(self)
        return {"input_shape": None, "frozen": frozen} if self.built else None

    def _recomputed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_recording():  # Recorded weights have to outlive the call.
            return function(*args, **kwargs)
        return super()._recomputed(function, *args, **kwargs)

    # Inputs.

    @backend.untransformed
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = self._named(inputs)
        output = super().__call__(inputs, *args, **kwargs)
        self._note_inputs(output, inputs)
        return output

    def _named(self, inputs: Any) -> dict[str, Tensor]:
        """`inputs` as a dict of dense tensors. `call` repeats this, as JAX skips `__call__`."""
        required = [f"{prefix}tokens" for prefix in self.prefixes]
        known = [*required, *(f"{p}padding_mask" for p in self.prefixes), *self.optional_inputs]
        if isinstance(inputs, Mapping):
            inputs = with_our_names(inputs, self.prefixes[0], self._has_token_types)
        elif len(required) == 1:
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
                checks.known_rank(name, x)
                x, real = backend.densify(x)
                named[name] = checks.as_exact_tensor(name, x)
                mask_name = name.replace("tokens", "padding_mask")
                if real is not None and name in required and inputs.get(mask_name) is None:
                    named[mask_name] = real
        return named

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(for_batching(x), *args, **kwargs)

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
        return ops.not_equal(on_device(tokens), self.pad_token)

    def _new_tokens(self, tokens: Any, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The checked arguments of `extend`."""
        tokens, real = backend.densify(tokens)
        tokens = checks.integers("tokens", checks.as_exact_tensor("tokens", tokens))
        checks.shape("tokens", tokens, "B, F", (None, None))
        real = real if mask is None else checks.boolean("mask", mask)
        if real is not None:
            checks.shape("mask", real, "B, F", tuple(tokens.shape))
        return tokens, real

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        return self._tokens(self._named(inputs), self.prefixes[-1])[1]

    def _output_spec(self, rows: tuple[int | None, ...]) -> keras.KerasTensor:
        raise NotImplementedError

    def _token_shape(self, input_shape: Any) -> Shape:
        """`(B, L)` of the tokens that have outputs."""
        name = f"{self.prefixes[-1]}tokens"
        rows = input_shape[name] if isinstance(input_shape, dict) else input_shape
        checks.shape(name, keras.KerasTensor(rows), "B, L", (None, None))
        return tuple(rows)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return tuple(self._output_spec(self._token_shape(input_shape)).shape)

    def compute_output_spec(self, inputs: Any, *_: Any, **__: Any) -> keras.KerasTensor:
        inputs = self._named(inputs)
        tokens = [self._tokens(inputs, prefix)[0] for prefix in self.prefixes]
        return self._output_spec(tuple(tokens[-1].shape))

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's `export`; by default for int32 tokens of any batch size and length."""
        if len(args) < 3 and kwargs.get("input_signature") is None:
            kwargs["input_signature"] = [self._input_specs()]
        return super().export(filepath, *args, **kwargs)

    def _input_specs(self) -> Any:
        names = [f"{prefix}tokens" for prefix in self.prefixes]
        specs = {n: keras.InputSpec(shape=(None, None), dtype="int32", name=n) for n in names}
        return specs.get("tokens", specs)

    def _counted(self, x: Any, y: Tensor | None) -> Tensor | None:
        return self.compute_mask(x)

    @property
    def _predicts_tokens(self) -> bool:
        return hasattr(self, "end_token")

    @property
    def _problem(self) -> str | None:
        return "single_label" if self._predicts_tokens else None

    @property
    def _has_a_label_per_token(self) -> bool:
        return self.pad_token is not None or keeps_our(self, "call")  # A subclass may pool.
