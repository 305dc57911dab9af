"""Builds each signature: request -> preprocess -> model -> postprocess -> response."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_attention import backend
from keras_attention.layers import int8
from keras_attention.models.signature import Signature
from keras_attention.serving import forward, generating, other_models, requests, texts
from keras_attention.serving.generating import Generating
from keras_attention.serving.limits import Limits, checked, has_its_shape
from keras_attention.serving.requests import Specs
from keras_attention.text import Tokenizer

Function = Callable[..., Any]
Served = Signature | Generating | None  # What an entry point computes; None for any other model.
_as_floats = backend.untransformed(int8.as_floats)


@dataclass
class Tracer:
    """An export's checked arguments. `signature` is None for a model that is not one of ours."""

    model: keras.Model
    signature: Signature | None
    generates: Generating | None
    limits: Limits
    input_signature: Any
    preprocess: Function | None
    postprocess: Function | None
    tokenizer: Tokenizer | None
    pairs: bool
    chat: bool
    max_answers: int | None
    jit_compile: bool

    def trace(self, float_weights: Function) -> dict[str, Any]:
        """A concrete function, from keyword arguments to a dict, for each signature's name."""
        signature, generates, functions = self.signature, self.generates, {}
        self._float_weights = float_weights
        given = None if self.input_signature is None else _as_specs(self.input_signature)
        if self.preprocess is not None:  # The given specs then describe its input.
            self._raw_specs = tf.TensorSpec([None], tf.string, "text") if given is None else given
            given = None
        # Where there is generation, the processing wraps that alone.
        limits = self.limits if generates else self._between_processing(self.limits)

        specs: Any = {} if signature is None else requests.specs_for(signature.inputs)
        # Given specs replace ours, unless they only name another size for a lone tensor.
        if signature and (given is None or len(specs) == len(tf.nest.flatten(given)) == 1):
            if self.pairs and signature.token_type_count:
                specs["token_types"] = specs["tokens"]
            if self.tokenizer is not None and not generates:
                from keras_attention.serving.answers.kinds import answers_for  # The text extra.

                self._answers = answers_for(signature, self.tokenizer)
                signature = self._answers.signature
            run = forward.forward(signature, self.jit_compile, limits)
            own = requests.float_specs(signature.row_inputs)
            served, specs = signature, specs if given is None else given
            functions["serving_default"] = self._trace(specs, run, own, served, not generates)
        elif generates is None or given is not None:
            specs = _model_specs(self.model) if given is None and not self.preprocess else given
            run = other_models.forward(self.model, signature, self.jit_compile, limits)
            functions["serving_default"] = self._trace(specs, run, {}, None, not generates)
        if generates is not None:
            limits = self._between_processing(generates.limits)
            run = generating.generation(generates, self.jit_compile, limits)
            specs = requests.specs_for(generates.inputs)
            for name, settings in generates.setting_specs().items():
                functions[name] = self._trace(specs, run, settings, generates, is_processed=True)
        return functions

    def _between_processing(self, limits: Limits) -> Limits:
        """No server pads the tokens that are made here, and a `postprocess` may shrink anything."""
        limits = limits._replace(takes_tokens=not (self.preprocess or self.tokenizer))
        is_lifted = self.postprocess is not None and limits.max_tokens is None
        return limits._replace(answer_bytes=None) if is_lifted else limits

    def _on_text(
        self, served: Signature | Generating, tokenizer: Tokenizer, run: Function
    ) -> tuple[Specs, Function]:
        from keras_attention.serving import on_text  # It needs the text extra.

        if isinstance(served, Generating):
            return on_text.generating(served, tokenizer, self.pairs, self.chat, run)
        options = tokenizer, self.pairs, self.max_answers
        return on_text.answering(self._answers, *options, run, self.limits)

    def _trace(
        self, specs: Any, run: Function, settings: Specs, served: Served, is_processed: bool
    ) -> Any:
        limits, preprocess = self.limits, self.preprocess if is_processed else None
        postprocess = self.postprocess if is_processed else None
        if is_processed and self.tokenizer is not None and served is not None:
            specs, run = self._on_text(served, self.tokenizer, run)
        if preprocess is not None:
            specs = self._raw_specs
            run = run if served is None else texts.taking_a_tokenizers_dict(served, run)
        names = _input_names(specs, settings)

        def serve(**request: tf.Tensor) -> dict[str, tf.Tensor]:
            request = checked([has_its_shape(name, x) for name, x in request.items()], request)
            request = checked([c for x in request.items() for c in limits.of_request(*x)], request)
            if preprocess is not None:
                strings = [c for name in names for c in limits.of_padding(name, request[name])]
                request = checked(strings, request)
            inputs = tf.nest.pack_sequence_as(specs, [request[name] for name in names])
            inputs = inputs if preprocess is None else preprocess(inputs)
            with nullcontext() if self.jit_compile else _as_floats(self.model, self._float_weights):
                outputs = _widen(run(inputs, **{name: request[name] for name in settings}))
            response = _response(outputs if postprocess is None else _widen(postprocess(outputs)))
            return checked(limits.of_response(response.values()), response)

        named = {**dict(zip(names, tf.nest.flatten(specs), strict=True)), **settings}
        named = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in named.items()}
        return tf.function(serve).get_concrete_function(**named)


def _as_specs(signature: Any) -> Any:
    """Return the nest of `tf.TensorSpec`s of one input. As in Keras, it may come in a list."""
    if isinstance(signature, list | tuple) and len(signature) == 1:
        signature = signature[0]

    def convert(spec: Any) -> tf.TensorSpec:
        if isinstance(spec, keras.KerasTensor | keras.InputSpec) and spec.shape is not None:
            dtype = tf.as_dtype(spec.dtype or "float32")
            dtype = tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype
            return tf.TensorSpec(spec.shape, dtype, spec.name)
        if not isinstance(spec, tf.TensorSpec) or spec.shape.rank is None:
            raise ValueError(
                "input_signature must be made of tf.TensorSpec or keras.InputSpec of known rank. "
                f"Received {spec!r}."
            )
        return spec

    return tf.nest.map_structure(convert, signature)


def _model_specs(model: keras.Model) -> Any:
    inputs = getattr(model, "inputs", None)
    if not inputs:
        raise ValueError(
            f"A subclassed model such as this {type(model).__name__} needs input_signature, for "
            "example tf.TensorSpec([None, None, 64], 'float32'). One that generates may take "
            "max_new_tokens instead. Received input_signature=None."
        )
    specs = _as_specs(inputs if isinstance(model, keras.Sequential) else model.input)

    def generalize(spec: tf.TensorSpec) -> tf.TensorSpec:
        # The names that Keras makes up would change from one version to the next.
        is_made_up = spec.name.startswith(("keras_tensor", "input_layer"))
        # A Sequential with no Input keeps the size of the first batch that it saw.
        return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype, None if is_made_up else spec.name)

    return tf.nest.map_structure(generalize, specs)


def _names(nest: Any, stem: str) -> list[str]:
    """Name each leaf after its keys, or failing that after `stem` and its place."""
    paths = [path for path, _ in keras.tree.flatten_with_path(nest)]
    paths = [path if path and isinstance(path[0], str) else (stem, *path) for path in paths]
    return ["_".join(map(str, path)) for path in paths]


def _input_names(specs: Any, settings: Specs) -> list[str]:
    names = _names(specs, "input")
    if not isinstance(specs, Mapping):
        names = [x.name or name for x, name in zip(tf.nest.flatten(specs), names, strict=True)]
    if len({*names, *settings}) < len(names) + len(settings):
        raise ValueError(f"Inputs need different names. Received {[*names, *settings]}.")
    if odd := [name for name in names if not (name.isidentifier() and name.isascii())]:
        raise ValueError(
            f"An input's name must be made of letters, digits and underscores. Received {odd[0]!r}."
        )
    return names


def _widen(outputs: Any) -> Any:
    """REST cannot carry half precision."""

    def widen(x: Any) -> Any:
        is_half = getattr(x, "dtype", None) in (tf.float16, tf.bfloat16)
        return tf.cast(x, tf.float32) if is_half else x

    return keras.tree.map_structure(widen, outputs)


def _response(outputs: Any) -> dict[str, tf.Tensor]:
    outputs = outputs._asdict() if hasattr(outputs, "_asdict") else outputs
    response = dict(zip(_names(outputs, "output"), keras.tree.flatten(outputs), strict=True))
    for name, output in response.items():
        if not isinstance(output, tf.Tensor) or output.shape.rank == 0:
            raise ValueError(
                "Each output of the model or postprocess must be a dense tensor with the batch on "
                f"axis 0. Received {name}={output!r}."
            )
    return response
