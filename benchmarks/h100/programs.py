"""Each case as StableHLO. As a script, it writes those of a JSON list of cases and files."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from keras import ops

import keras_attention as ka
from benchmarks.accelerator import models
from benchmarks.accelerator.steps import Sizes
from benchmarks.h100.cases import Case
from keras_attention import backend

TOKEN_COUNT, HEAD_COUNT, HEAD_SIZE, LAYER_COUNT = 16384, 16, 64, 12
WIDTH = HEAD_COUNT * HEAD_SIZE
Program = tuple[Callable[..., Any], list[Any]]  # A function, and the specs of its arguments.


def _spec(x: Any) -> keras.KerasTensor:
    return keras.KerasTensor(tuple(x.shape), keras.backend.standardize_dtype(x.dtype))


def _stateless(layer: keras.Layer, function: Callable[..., Any], specs: list[Any]) -> Program:
    """`function`, with the weights of `layer` and its other variables as its first arguments."""
    groups = layer.trainable_variables, layer.non_trainable_variables

    def run(weights: Any, others: Any, *inputs: Any) -> Any:
        mapping = zip([*groups[0], *groups[1]], [*weights, *others], strict=True)
        with keras.StatelessScope(list(mapping), initialize_variables=False):
            return function(*inputs)

    return run, [*([*map(_spec, group)] for group in groups), *specs]


def _with_gradients(program: Program, input_count: int = 0) -> Program:
    """The gradients of its squared outputs, for the weights and for so many of its inputs."""
    function, specs = program

    def step(weights: Any, others: Any, *inputs: Any) -> Any:
        def forward(*sources: Any) -> Any:
            count = len(weights)
            return function(sources[:count], others, *sources[count:], *inputs[input_count:])

        output, pull_back = backend.vjp(forward, [*weights, *inputs[:input_count]])
        return pull_back(output)

    return step, specs


def attention(case: Case) -> Program:
    shape = TOKEN_COUNT // case.length, case.length, WIDTH
    if case.implementation == "keras":
        layer = keras.layers.MultiHeadAttention(
            HEAD_COUNT, HEAD_SIZE, dropout=case.dropout, dtype=case.dtype
        )
    else:
        layer = ka.MultiHeadAttention(
            HEAD_COUNT,
            HEAD_SIZE,
            output_size=WIDTH,
            pattern=ka.masks.Causal() if case.causal else None,
            attention_dropout_probability=case.dropout,
            implementation=case.implementation,
            dtype=case.dtype,
        )
    layer.build(shape, shape)

    def forward(x: Any, real: Any) -> Any:
        if case.implementation != "keras":
            return layer(x, source_mask=real, training=True)
        masks = {"query_mask": real, "value_mask": real, "use_causal_mask": case.causal}
        return layer(x, x, **masks, training=True)

    specs = [keras.KerasTensor(shape, layer.compute_dtype), keras.KerasTensor(shape[:2], "bool")]
    return _with_gradients(_stateless(layer, forward, specs), input_count=1)


def _model(case: Case) -> tuple[keras.Model, int]:
    batch_size = TOKEN_COUNT // case.length
    sizes = Sizes(batch_size, case.length, HEAD_COUNT, HEAD_SIZE, LAYER_COUNT, case.dtype, 0)
    if case.implementation == "keras":
        return models.from_keras_layers(sizes, case.dtype, case.length), batch_size
    model = models.our_model(sizes, case.dtype)
    model.build()
    return model, batch_size


def training(case: Case) -> Program:
    model, batch_size = _model(case)
    tokens = keras.KerasTensor((batch_size, case.length), "int32")
    return _with_gradients(_stateless(model, lambda x: model(x, training=True), [tokens]))


def decoding(case: Case) -> Program:
    """One token after a full row. Keras's layers have no cache, and read the row again."""
    model, batch_size = _model(case)
    if case.implementation == "keras":
        tokens = keras.KerasTensor((batch_size, case.length), "int32")
        return _stateless(model, lambda x: ops.argmax(model(x)[:, -1], -1), [tokens])

    def step(tokens: Any, cache: Any) -> Any:
        logits, cache = model.extend(tokens, cache)
        return ops.argmax(logits[:, -1], -1), cache

    cache = keras.tree.map_structure(_spec, model.new_cache(batch_size, case.length))
    return _stateless(model, step, [keras.KerasTensor((batch_size, 1), "int32"), cache])


def _on_tensorflow(function: Callable[..., Any], specs: list[Any]) -> str:
    import tensorflow as tf

    def flat(*leaves: Any) -> Any:  # TensorFlow compiles for specs only if they are not nested.
        return function(*keras.tree.pack_sequence_as(specs, leaves))

    step = tf.function(flat, jit_compile=True, autograph=False)
    leaves = [tf.TensorSpec(x.shape, x.dtype) for x in keras.tree.flatten(specs)]
    text = step.experimental_get_compiler_ir(*leaves)(stage="stablehlo")
    return text.replace("mhlo.copy", "stablehlo.convert")  # TensorFlow leaves that op as it is.


def _on_jax(function: Callable[..., Any], specs: list[Any]) -> str:
    import jax
    from jax._src.cudnn import fused_attention_stablehlo

    fused_attention_stablehlo.check_cudnn_version = lambda: 91200  # It need not be installed.
    specs = keras.tree.map_structure(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), specs)
    return jax.jit(function).trace(*specs).lower(lowering_platforms=("cuda",)).as_text()


def stablehlo(case: Case) -> str:
    lower = {"tensorflow": _on_tensorflow, "jax": _on_jax}[keras.backend.backend()]
    with keras.StatelessScope(initialize_variables=False):  # The weights need no values.
        program = globals()[case.kind](case)
    with ka.tuned_for("gpu"):
        return lower(*program)


if __name__ == "__main__":
    for fields, file in json.loads(sys.argv[1]):
        Path(file).write_text(stablehlo(Case(*fields)), encoding="utf-8")
