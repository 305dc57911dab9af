"""What `serving_default` computes for this library's models."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_attention import backend
from keras_attention.models.base import TokenModel
from keras_attention.models.generation import Generative
from keras_attention.models.prompts import Rule, vocabulary_rule
from keras_attention.models.tasks import SentenceEncoder, SpanExtractor
from keras_attention.models.tasks.base import HeadedTask
from keras_attention.models.tasks.classifiers import Classifying
from keras_attention.models.tasks.span_extractor import PADDING_LOGIT
from keras_attention.serving import requests
from keras_attention.serving.limits import Limits, checked, row_rule
from keras_attention.serving.pieces import PieceSize, in_pieces
from keras_attention.serving.requests import Specs, fit
from keras_attention.support.inference import inferring
from keras_attention.support.subclasses import keeps_our
from keras_attention.support.target_device import target_device
from keras_attention.support.tensors import zero_rows

# On a CPU, small pieces cost no more for each token, and stay in its caches.
CPU_PIECE = PieceSize(tokens=1024, rows=1024, padding=64)
LARGE_PIECE = PieceSize(tokens=32768, rows=32768)


def piece_size(jit_compile: bool) -> PieceSize:
    """XLA compiles for each shape, and an accelerator needs much work at once."""
    return LARGE_PIECE if target_device() != "cpu" or jit_compile else CPU_PIECE


def is_token_model(model: Any) -> bool:
    return isinstance(model, TokenModel)


@backend.untransformed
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
    if model.class_names is not None and model.problem == "multi_label":
        named["labels"] = tf.where(output > 0, model.class_names, "")
    elif model.class_names is not None:
        labels = tf.gather(model.class_names, tf.argmax(output, axis=-1))
        named["labels"] = labels if real is None else tf.where(real, labels, "")
    return named


def _answer(model: Any, output: tf.Tensor, mask: tf.Tensor, width: tf.Tensor) -> Any:
    """As wide as the request, and the same at the padding whatever the rest of the batch holds."""
    if output.shape.rank == 2:  # A subclass may give one number for each token.
        return name_output(
            model, output if output.shape[1] else fit(zero_rows(output, mask), width)
        )
    if isinstance(model, SpanExtractor):
        missing = [[0, 0], [0, 0], [0, tf.maximum(width - tf.shape(output)[2], 0)]]
        return name_output(
            model, tf.pad(output[:, :, :width], missing, constant_values=PADDING_LOGIT)
        )
    output = tf.where(mask[:, :, None], output, tf.zeros((), output.dtype))
    return name_output(model, fit(output, width), fit(mask, width))


def forward(
    model: Any, jit_compile: bool, limits: Limits, with_types: bool = False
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
        request, rules = requests.as_request(request, prefixes, limits), []
        texts = [requests.read(request, f"{x}tokens", f"{x}lengths", limits) for x in prefixes]
        for prefix, (tokens, mask) in zip(prefixes, texts, strict=True):
            name = f"{prefix}tokens"
            rules.append(vocabulary_rule(name, tokens, mask, sizes[name]))
        if len(texts) > 1:  # Unchecked, one row would be broadcast against many.
            rules.append(row_rule("decoder_lengths", mask, tf.shape(texts[0].tokens)[0]))
        extras = {}
        if types is not None:
            extras["token_types"] = _read_types(types, request, mask)
            count = getattr(model, "backbone", model).token_type_count
            rules.append(vocabulary_rule("token_types", extras["token_types"], mask, count))
        width = tf.shape(request[name])[1]

        def on_piece(piece: Any) -> dict[str, tf.Tensor]:
            inputs: dict[str, tf.Tensor] = {}
            for prefix, (tokens, mask) in zip(
                prefixes, map(requests.narrowed, piece[0]), strict=True
            ):
                inputs |= {f"{prefix}tokens": tokens, f"{prefix}padding_mask": mask}
            inputs |= {name: x[:, : tf.shape(mask)[1]] for name, x in piece[1].items()}
            return _answer(model, compiled(inputs), mask, width)

        rows = checked(rules, (texts, extras))
        lengths = tf.add_n([*map(requests.lengths_of, rows[0])])
        lengths = checked(limits.token_rules(lengths), lengths)
        most = piece_size(jit_compile)
        # A subclass may make its sequences longer than its tokens.
        is_bounded = most is CPU_PIECE and keeps_our(model, "call")
        with inferring(longest=model.max_length if is_bounded else None):
            return in_pieces(on_piece, rows, lengths, most, limits, width)

    types = {"token_types": tf.TensorSpec([None, None], tf.int32)} if with_types else {}
    return requests.specs_for(prefixes) | types, run


def _read_types(types: Any, request: Mapping[str, tf.Tensor], mask: tf.Tensor) -> tf.Tensor:
    types = tf.cast(types.to_tensor() if isinstance(types, tf.RaggedTensor) else types, tf.int32)
    is_alike = tf.reduce_all(tf.equal(tf.shape(types), tf.shape(request["tokens"])))
    rule = Rule(is_alike, "token_types must have the shape of tokens.", tf.shape(types))
    return tf.where(mask, fit(checked([rule], types), tf.shape(mask)[1]), 0)
