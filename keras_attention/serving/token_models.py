"""What the signatures of this library's models compute.

A server that batches pads tokens with arbitrary ones, so only `lengths` says which are real.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_attention import backend
from keras_attention.decoding.loop import Plan, best_candidate
from keras_attention.decoding.sample import Sample
from keras_attention.decoding.strategy import Settings
from keras_attention.models.base import TokenModel
from keras_attention.models.generation import Generative, decode_prompts
from keras_attention.models.prompts import (
    Rule,
    bucket_length,
    length_rule,
    prompt_rules,
    vocabulary_rule,
)
from keras_attention.models.tasks import SentenceEncoder, SpanExtractor
from keras_attention.models.tasks.base import HeadedTask
from keras_attention.models.tasks.classifiers import Classifying
from keras_attention.models.tasks.span_extractor import PADDING_LOGIT

Specs = dict[str, tf.TensorSpec]

SAMPLE_SPECS = {
    "temperature": tf.TensorSpec([None], tf.float32),
    "top_k": tf.TensorSpec([None], tf.int32),
    "top_p": tf.TensorSpec([None], tf.float32),
    "seed": tf.TensorSpec([None], tf.int32),
}


def is_token_model(model: Any) -> bool:
    return isinstance(model, TokenModel)


def name_output(model: Any, output: Any, real: tf.Tensor | None = None) -> Any:
    """Name the output of one of this library's models, and leave another's as it is."""
    if not is_token_model(model):
        return output
    if isinstance(model, SentenceEncoder):
        return {"embeddings": output}
    named = {"logits" if isinstance(model, Generative | HeadedTask) else "states": output}
    if not isinstance(model, Classifying) or (scores := model._scores(output)) is None:
        return named
    named["scores"] = scores if real is None else tf.where(real[:, :, None], scores, 0.0)
    if model.class_names is not None:
        labels = tf.gather(model.class_names, tf.argmax(output, axis=-1))
        named["labels"] = labels if real is None else tf.where(real, labels, "")
    return named


def _answer(model: Any, output: tf.Tensor, mask: tf.Tensor, width: tf.Tensor) -> Any:
    """As wide as the request, and the same at the padding whatever the rest of the batch holds."""
    if output.shape.rank == 2:
        return name_output(model, output)
    if isinstance(model, SpanExtractor):
        missing = [[0, 0], [0, 0], [0, tf.maximum(width - tf.shape(output)[2], 0)]]
        return name_output(
            model, tf.pad(output[:, :, :width], missing, constant_values=PADDING_LOGIT)
        )
    output = tf.where(mask[:, :, None], output, tf.zeros((), output.dtype))
    return name_output(model, _fit(output, width), _fit(mask, width))


def forward(
    model: Any, jit_compile: bool, with_types: bool = False
) -> tuple[Specs, Callable[..., Any]]:
    """Return the inputs and the function of `serving_default`."""
    sizes = model.input_vocabulary_sizes
    prefixes = [""] if "tokens" in sizes else ["encoder_", "decoder_"]

    def call(inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        return model(inputs, training=False)

    compiled = tf.function(call, jit_compile=True) if jit_compile else call

    @backend.untransformed
    def run(request: Any) -> Any:
        types = request.get("token_types") if isinstance(request, Mapping) else None
        if types is not None:
            request = {name: x for name, x in request.items() if name != "token_types"}
        request, rules = _as_request(request, prefixes), []
        inputs: dict[str, tf.Tensor] = {}
        for prefix in prefixes:
            name = f"{prefix}tokens"
            tokens, mask = _read(request, prefix)
            inputs |= {name: tokens, f"{prefix}padding_mask": mask}
            rules.append(vocabulary_rule(name, tokens, mask, sizes[name]))
            if model.max_length is not None:
                rules.append(length_rule(name, mask, model.max_length))
        if "encoder_tokens" in inputs:  # Unchecked, one row would be broadcast against many.
            batch_size = tf.shape(inputs["encoder_tokens"])[0]
            rules.append(_row_rule("decoder_lengths", request["decoder_lengths"], batch_size))
        if types is not None:
            inputs["token_types"] = _read_types(types, request, mask)
            count = getattr(model, "backbone", model).token_type_count
            rules.append(vocabulary_rule("token_types", inputs["token_types"], mask, count))
        output = compiled(_checked(rules, inputs))
        return _answer(model, output, mask, tf.shape(request[name])[1])

    types = {"token_types": tf.TensorSpec([None, None], tf.int32)} if with_types else {}
    return _specs(prefixes) | types, run


def _read_types(types: Any, request: Mapping[str, tf.Tensor], mask: tf.Tensor) -> tf.Tensor:
    types = tf.cast(types.to_tensor() if isinstance(types, tf.RaggedTensor) else types, tf.int32)
    is_alike = tf.reduce_all(tf.equal(tf.shape(types), tf.shape(request["tokens"])))
    rule = Rule(is_alike, "token_types must have the shape of tokens.", tf.shape(types))
    return tf.where(mask, _fit(_checked([rule], types), tf.shape(mask)[1]), 0)


def generation(model: Any, plan: Plan, jit_compile: bool) -> tuple[Specs, Callable[..., Any]]:
    """Return the inputs and the function of `generate`, which with settings is `sample`."""

    def call(tokens: tf.Tensor, mask: tf.Tensor, settings: Settings) -> dict[str, tf.Tensor]:
        return best_candidate(decode_prompts(model, tokens, mask, plan, settings))._asdict()

    compiled = tf.function(call, jit_compile=True) if jit_compile else call

    @backend.untransformed
    def run(request: Any, **asked: tf.Tensor) -> Any:
        tokens, mask = _read(_as_request(request, [""]), "")
        batch_size = tf.shape(tokens)[0]
        rules = prompt_rules(model, tokens, mask, plan.max_new_tokens)
        rules += _sample_rules(asked, batch_size) if asked else []
        settings = _settings(plan, batch_size) | asked
        tokens, mask, settings = _checked(rules, (tokens, mask, settings))
        if jit_compile:  # XLA compiles anew for each shape.
            width = bucket_length(tf.shape(mask)[1], model.max_length)
            tokens, mask = _fit(tokens, width), _fit(mask, width)
        return compiled(tokens, mask, settings)

    return _specs([""]), run


def _specs(prefixes: Sequence[str]) -> Specs:
    shapes = {"tokens": [None, None], "lengths": [None]}
    return {
        prefix + name: tf.TensorSpec(shape, tf.int32)
        for prefix in prefixes
        for name, shape in shapes.items()
    }


def _as_request(inputs: Any, prefixes: Sequence[str]) -> dict[str, tf.Tensor]:
    """Return a signature's own inputs from what `preprocess` gave, which may be ragged."""
    request = dict(inputs) if isinstance(inputs, Mapping) else {"tokens": inputs}
    for prefix in prefixes:
        tokens = request.get(f"{prefix}tokens")
        if isinstance(tokens, tf.RaggedTensor):
            request.setdefault(f"{prefix}lengths", tokens.row_lengths())
            request[f"{prefix}tokens"] = tokens.to_tensor()
    specs = _specs(prefixes)
    if set(request) != set(specs) or not all(
        tf.is_tensor(x) and x.dtype.is_integer and specs[name].shape.is_compatible_with(x.shape)
        for name, x in request.items()
    ):
        raise ValueError(
            f"preprocess must return integer tensors named {sorted(specs)}, with tokens [B, T] and "
            f"lengths [B]. Ragged tokens need no lengths, and alone no dict. Received {inputs!r}."
        )
    return {name: tf.saturate_cast(x, tf.int32) for name, x in request.items()}


def _read(request: Mapping[str, tf.Tensor], prefix: str) -> tuple[tf.Tensor, tf.Tensor]:
    """Return tokens and their mask, as wide as the longest row and at least 1."""
    tokens, lengths = request[f"{prefix}tokens"], request[f"{prefix}lengths"]
    fits = (lengths >= 0) & (lengths <= tf.shape(tokens)[1])
    expected = f"{prefix}lengths must be from 0 to the width of {prefix}tokens."
    rules = [
        _row_rule(f"{prefix}lengths", lengths, tf.shape(tokens)[0]),
        Rule(tf.reduce_all(fits), expected, lengths),
    ]
    tokens, lengths = _checked(rules, (tokens, lengths))
    width = tf.maximum(tf.reduce_max(lengths), 1)
    mask = tf.sequence_mask(lengths, width)
    return tf.where(mask, _fit(tokens, width), 0), mask


def _fit(x: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    """Cut axis 1 to `width`, or pad it with zeros."""
    missing = tf.maximum(width - tf.shape(x)[1], 0)
    fitted = tf.pad(x[:, :width], [[0, 0], [0, missing]] + [[0, 0]] * (x.shape.rank - 2))
    return tf.ensure_shape(fitted, [None, None, *x.shape[2:]])


def _row_rule(name: str, values: tf.Tensor, batch_size: tf.Tensor) -> Rule:
    count = tf.size(values)
    return Rule(tf.equal(count, batch_size), f"{name} must have one value for each row.", count)


def _sample_rules(asked: Mapping[str, tf.Tensor], batch_size: tf.Tensor) -> list[Rule]:
    temperature, top_k, top_p = asked["temperature"], asked["top_k"], asked["top_p"]
    ranges = {
        "temperature": ((temperature >= 0) & tf.math.is_finite(temperature), "0 or more"),
        "top_k": (top_k >= 0, "0, which keeps all, or more"),
        "top_p": ((top_p > 0) & (top_p <= 1), "in (0, 1]"),
    }
    return [_row_rule(name, values, batch_size) for name, values in asked.items()] + [
        Rule(tf.reduce_all(holds), f"{name} must be {expected}.", asked[name])
        for name, (holds, expected) in ranges.items()
    ]


def _settings(plan: Plan, batch_size: tf.Tensor) -> Settings:
    """Return the strategy's settings, such that a row's place in the batch does not matter."""
    strategy = plan.strategy
    if not isinstance(strategy, Sample):
        return strategy.settings()
    if isinstance(strategy.seed, list):
        raise ValueError(
            "An exported Sample must have one seed or none; the `sample` signature takes one for "
            f"each row. Received seed={strategy.seed}."
        )
    if strategy.seed is None:  # Keras's generator is a variable, which requests would race for.
        seeds = tf.random.uniform([batch_size], 0, tf.int32.max, tf.int32)
    else:
        seeds = tf.fill([batch_size], strategy.seed)
    return strategy.settings(seeds)


def _checked(rules: Sequence[Rule], tensors: Any) -> Any:
    """Return the tensors once the rules hold, so that a rule's message comes before any other."""
    asserts = [
        tf.debugging.Assert(holds, [f"{expected} Received", received], summarize=16)
        for holds, expected, received in rules
    ]
    with tf.control_dependencies(asserts):
        return tf.nest.map_structure(tf.identity, tensors)
