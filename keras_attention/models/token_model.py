"""`TokenModel`: reading a model's token inputs, and telling training and serving about them."""

import numbers
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.generation.generative import Generative
from keras_attention.generation.inputs import Input, Tokens, with_our_token_names
from keras_attention.models.signature import Output, Signature
from keras_attention.support import checks, sublayers
from keras_attention.support.keras_masks import padding_of
from keras_attention.support.target_device import on_device
from keras_attention.training.objective import TokenObjective


class TokenModel(TokenObjective):
    """The base of a model of your own over tokens. Write `build` and `call`.

    `call` gets a dict of dense tensors: each input, and its padding mask if one was given or its
    rows were ragged, such as `encoder_tokens` and `encoder_padding_mask`. The loss and the metrics
    skip the positions at which the last input is padding. The config is the constructor's
    arguments. An export takes each input's tokens and lengths.

    Args:
        vocabulary_sizes: for each input, by a name that ends in `tokens`, the number of tokens.
        pad_token: the token that is padding; None if there is none.

    Example:
        >>> class Tagger(ka.TokenModel):
        ...     def __init__(self, **kwargs):
        ...         super().__init__({"tokens": 20}, **kwargs)
        ...         self.table = keras.layers.Embedding(20, 3)
        ...     def build(self, input_shape=None):
        ...         self.table.build()
        ...     def call(self, inputs, training=None):
        ...         return self.table(inputs["tokens"])
        >>> tuple(Tagger()(np.array([[3, 4, 0]])).shape)
        (1, 3, 3)
    """

    optional_inputs: ClassVar[tuple[str, ...]] = ()
    _settable: ClassVar[tuple[str, ...]] = ("pad_token",)
    _token_type_count: int | None = None

    def __init__(
        self, vocabulary_sizes: Mapping[str, int], *, pad_token: int | None = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not all(name.endswith("tokens") for name in vocabulary_sizes):
            raise ValueError(
                f"Each input's name must end in tokens. Received {list(vocabulary_sizes)}."
            )
        self.input_vocabulary_sizes = {k: checks.count(k, x) for k, x in vocabulary_sizes.items()}
        self.pad_token = self._checked_attribute("pad_token", pad_token)

    def _checked_attribute(self, name: str, value: Any) -> Any:
        if name == "pad_token":
            if isinstance(value, bool) or not isinstance(value, numbers.Integral | None):
                raise ValueError(f"pad_token must be an integer or None. Received {value!r}.")
            return None if value is None else int(value)
        return value

    def _attribute_changed(self) -> None:
        for name in ("train", "test", "predict"):  # Not set to None, since a callback may do this.
            if getattr(self, f"{name}_function", None) is not None:
                getattr(self, f"make_{name}_function")(force=True)

    @property
    def _prefixes(self) -> tuple[str, ...]:
        """Of the token inputs' names. The outputs are for the last one's tokens."""
        return tuple(name.removesuffix("tokens") for name in self.input_vocabulary_sizes) or ("",)

    def get_build_config(self) -> dict[str, Any] | None:
        frozen = sublayers.frozen_weights(self)
        return {"input_shape": None, "frozen": frozen} if self.built else None

    # Inputs.

    @backend.untransformed
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = self._named(inputs)
        output = super().__call__(inputs, *args, **kwargs)
        self._note_inputs(output, inputs)
        return output

    def _named(self, inputs: Any) -> dict[str, Tensor]:
        """`inputs` as a dict of dense tensors. `call` repeats this, as JAX skips `__call__`."""
        required = [f"{prefix}tokens" for prefix in self._prefixes]
        known = [*required, *(f"{p}padding_mask" for p in self._prefixes), *self.optional_inputs]
        if isinstance(inputs, Mapping):
            inputs = with_our_token_names(inputs, self._prefixes[0], bool(self._token_type_count))
        elif len(required) == 1:
            inputs = {required[0]: inputs}
        if isinstance(inputs, dict):
            required = [self._sequence_name(prefix, inputs) for prefix in self._prefixes]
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
                mask_name = re.sub("(tokens|embeddings)$", "padding_mask", name)
                if real is None and name in required and name.endswith("embeddings"):
                    real = padding_of(named[name])
                if real is not None and name in required and inputs.get(mask_name) is None:
                    named[mask_name] = real
        return named

    def _sequence_name(self, prefix: str, inputs: Mapping[str, Any]) -> str:
        """That of the tokens, or of the embeddings that `inputs` has in their place."""
        tokens, embeddings = f"{prefix}tokens", f"{prefix}embeddings"
        if embeddings not in self.optional_inputs or inputs.get(embeddings) is None:
            return tokens
        if inputs.get(tokens) is not None:
            raise ValueError(f"{embeddings} take the place of {tokens}. Received both: pass one.")
        return embeddings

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

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        return self._tokens(self._named(inputs), self._prefixes[-1])[1]

    # Serving.

    def _inputs(self) -> dict[str, Input]:
        sizes = self.input_vocabulary_sizes.items()
        return {name: Tokens(size, pad_token=self.pad_token) for name, size in sizes}

    def _named_outputs(self) -> dict[str, Output]:
        return {"logits" if self._predicts_tokens else "states": Output()}

    def _signature(self) -> Signature:
        def call(inputs: dict[str, Tensor], is_bounded: bool) -> Tensor:
            return self(inputs, training=False)

        return Signature(self._inputs(), self._named_outputs(), call, self._predicts_tokens)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's `export`; by default for int32 tokens of any batch size and length."""
        if len(args) < 3 and kwargs.get("input_signature") is None:
            specs = {
                name: keras.InputSpec(x.dtype, x.request_shapes[x.name], name=name)
                for name, x in self._inputs().items()
            }
            for name, shape in self._signature().row_inputs.items():
                specs[name] = keras.InputSpec("float32", shape, name=name)
            kwargs["input_signature"] = [specs] if len(specs) > 1 else [*specs.values()]
        return super().export(filepath, *args, **kwargs)

    # Training.

    def _counted(self, x: Any, y: Tensor | None) -> Tensor | None:
        return self.compute_mask(x)

    @property
    def _predicts_tokens(self) -> bool:
        return isinstance(self, Generative)

    @property
    def _problem(self) -> str | None:
        return "single_label" if self._predicts_tokens else None

    @property
    def _has_a_label_per_token(self) -> bool:
        return self.pad_token is not None
