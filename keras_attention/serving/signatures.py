"""Builds each signature: request -> preprocess -> model -> postprocess -> response."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_attention import backend
from keras_attention.decoding.sample import Sample
from keras_attention.layers import int8
from keras_attention.models.signature import Signature
from keras_attention.serving import forward, generating, other_models, requests, texts
from keras_attention.serving.generating import Generating
from keras_attention.serving.limits import Limits, checked, has_its_shape
from keras_attention.text import Tokenizer

Function = Callable[..., Any]
_as_floats = backend.untransformed(int8.as_floats)


class Processing(NamedTuple):
    """The arguments of an export that say how a request becomes the model's input, and back."""

    input_signature: Any
    preprocess: Function | None
    postprocess: Function | None
    tokenizer: Tokenizer | None
    pairs: bool


def trace(
    model: keras.Model,
    signature: Signature | None,
    generates: Generating | None,
    limits: Limits,
    processing: Processing,
    jit_compile: bool,
    float_weights: Function,
) -> dict[str, Any]:
    """Return a concrete function, from keyword arguments to a dict, for each signature's name."""
    input_signature, preprocess, postprocess, tokenizer, pairs = processing
    given = None if input_signature is None else _as_specs(input_signature)
    text = None
    if preprocess is not None:  # The given specs then describe its input, not the model's.
        text, given = tf.TensorSpec([None], tf.string, "text") if given is None else given, None

    request_limits, limits = limits, limits._replace(takes_tokens=not (preprocess or tokenizer))
    # Where there is generation, the processing wraps that alone.
    own_limits = limits._replace(takes_tokens=True) if generates else limits
    if postprocess is not None and limits.max_tokens is None:  # It may shrink any outputs.
        limits = limits._replace(answer_bytes=None)
        own_limits = own_limits if generates else limits

    def traced(specs: Any, run: Function, settings: Any, served: Any, is_wrapped: bool) -> Any:
        def with_weights(inputs: Any, **own: tf.Tensor) -> Any:
            with nullcontext() if jit_compile else _as_floats(model, float_weights):
                return run(inputs, **own)

        if not is_wrapped:
            return _trace(specs, settings, request_limits, None, with_weights, None)
        function: Function = with_weights
        if preprocess is not None and served is not None:
            has_types = isinstance(served, Signature) and bool(served.token_type_count)
            function = texts.taking_a_tokenizers_dict(function, has_types)
        if tokenizer is not None:
            specs, function = texts.wrapped(served, tokenizer, pairs, function, limits)
        specs = specs if preprocess is None else text
        return _trace(specs, settings, request_limits, preprocess, function, postprocess)

    functions, is_wrapped = {}, generates is None
    specs: Any = {} if signature is None else requests.specs_for(signature.inputs)
    # Given specs replace the signature, unless they only name another size for its lone tensor.
    if signature is not None and (given is None or len(specs) == len(tf.nest.flatten(given)) == 1):
        if pairs and signature.token_type_count:
            specs["token_types"] = specs["tokens"]
        run = forward.forward(signature, jit_compile, own_limits)
        specs = specs if given is None else given
        functions["serving_default"] = traced(specs, run, {}, signature, is_wrapped)
    elif generates is None or given is not None:
        specs = _model_specs(model) if given is None and preprocess is None else given
        run = other_models.forward(model, signature, jit_compile, own_limits)
        functions["serving_default"] = traced(specs, run, {}, None, is_wrapped)
    if generates is not None:
        names = {"generate": generates.request_settings}
        if isinstance(generates.plan.strategy, Sample):
            names["sample"] = (*generating.SAMPLE_SETTINGS, *generates.request_settings)
        specs, run = (
            requests.specs_for(generates.inputs),
            generating.generation(generates, jit_compile, limits),
        )
        for name, settings in names.items():
            functions[name] = traced(specs, run, generating.specs_for(settings), generates, True)
    return functions


def _trace(
    specs: Any,
    settings: Mapping[str, tf.TensorSpec],
    limits: Limits,
    preprocess: Function | None,
    run: Callable[..., Any],
    postprocess: Function | None,
) -> Any:
    names = _input_names(specs)
    if len({*names, *settings}) < len(names) + len(settings):
        raise ValueError(f"Inputs need different names. Received {[*names, *settings]}.")
    if odd := [name for name in names if not (name.isidentifier() and name.isascii())]:
        raise ValueError(
            f"An input's name must be made of letters, digits and underscores. Received {odd[0]!r}."
        )

    def serve(**request: tf.Tensor) -> dict[str, tf.Tensor]:
        request = checked([has_its_shape(name, x) for name, x in request.items()], request)
        conditions = [
            condition for name, x in request.items() for condition in limits.of_request(name, x)
        ]
        request = checked(conditions, request)
        if preprocess is not None:
            conditions = [
                condition
                for name in names
                for condition in limits.of_padded_strings(name, request[name])
            ]
            request = checked(conditions, request)
        inputs = tf.nest.pack_sequence_as(specs, [request[name] for name in names])
        inputs = inputs if preprocess is None else preprocess(inputs)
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
            "example tf.TensorSpec([None, None, 64], 'float32'). Received input_signature=None."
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


def _input_names(specs: Any) -> list[str]:
    if isinstance(specs, Mapping):
        return _names(specs, "input")
    leaves = tf.nest.flatten(specs)
    return [spec.name or name for spec, name in zip(leaves, _names(specs, "input"), strict=True)]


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
