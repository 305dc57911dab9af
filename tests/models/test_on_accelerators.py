"""What whole models become on a GPU or a TPU, as far as that shows without one."""

import math
import re

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.core.paths.conftest import on_gpu, paths_run  # noqa: F401
from tests.helpers import gradients, to_numpy
from tests.models.tiny import shaken

TOKENS = np.array([[3, 4, 5, 6, 0, 0, 0], [0, 0, 7, 8, 9, 3, 4], [5, 0, 6, 0, 7, 8, 0], [0] * 7])
DEFAULT_MODELS = {
    "language": lambda **o: (ka.LanguageModel(11, 16, 2, 2, **o), TOKENS, 2),
    "translator": lambda **o: (
        ka.Seq2SeqTransformer(11, 11, 16, 2, 1, **o),
        {"encoder_tokens": TOKENS[::-1], "decoder_tokens": TOKENS[:, :5]},
        3,
    ),
}


@pytest.mark.jax
@pytest.mark.parametrize("name", DEFAULT_MODELS)
def test_a_default_model_reaches_cudnn_in_every_layer(name, on_gpu, paths_run):  # noqa: F811
    model, inputs, layer_count = DEFAULT_MODELS[name](dtype="mixed_bfloat16", seed=0)
    model.build()
    for weight in model.weights:  # As they start, attention is nearly uniform.
        weight.assign(weight * (10 if "projection/kernel" in weight.path else 1))

    def results():
        def loss():
            return ops.sum(ops.sin(ops.cast(model(inputs, training=True), "float32")))

        found = gradients(loss, [], model.trainable_variables, jit=True)
        return np.concatenate([x.ravel() for x in found])

    found = results()
    with ka.tuned_for("cpu"):
        expected = results()
    assert paths_run == ["cudnn"] * layer_count + ["dense"] * layer_count
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def hard_model(**options):
    """With all that no vendor's kernel takes."""
    position = ka.positions.RelativeBuckets()
    model = ka.LanguageModel(300, 16, 2, 1, dropout=0.1, position=position, **options)
    model.build()
    return model


def assert_no_tensor_over_all_pairs(program, shape_pattern, length):
    shapes = [[*map(int, re.findall(r"\d+", x))] for x in set(re.findall(shape_pattern, program))]
    assert max(sorted(shape)[-2] for shape in shapes) < length
    assert length * 128 < max(map(math.prod, shapes)) < 2 * 2 * length**2 / 3  # Two rows and heads.


@pytest.mark.jax
@pytest.mark.parametrize(
    ("device", "platform", "length", "is_default"),
    [("gpu", "cuda", 8192, True), ("tpu", "tpu", 8192, False)],
)
def test_a_training_step_lowers_without_a_loop(device, platform, length, is_default, on_gpu):  # noqa: F811
    import jax

    options = {"dtype": "mixed_bfloat16"}
    model = ka.LanguageModel(300, 16, 2, 1, **options) if is_default else hard_model(**options)
    model.build()

    def loss(weights, others, tokens):
        inputs = tokens if is_default else {"tokens": tokens, "document_ids": tokens}
        return model.stateless_call(weights, others, inputs, training=True)[0].sum()

    groups = model.trainable_variables, model.non_trainable_variables
    state = [[variable.value for variable in group] for group in groups]
    with ka.tuned_for(device):
        traced = jax.jit(jax.grad(loss)).trace(*state, jax.ShapeDtypeStruct((2, length), "int32"))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" not in program
    assert_no_tensor_over_all_pairs(program, r"tensor<((?:\d+x){2,})", length)
    assert ("CustomSPMDPartitioning" in program or "cudnn" in program) == is_default
    assert set(re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>", program)) == {
        ("bf16", "bf16")
    }


@pytest.mark.slow
@pytest.mark.tensorflow
def test_a_step_under_xla_has_no_loop_and_multiplies_in_the_compute_dtype():
    import tensorflow as tf

    model, length = hard_model(dtype="mixed_bfloat16"), 2049

    @tf.function(jit_compile=True, autograph=False)
    def step(tokens):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tokens, training=True))
        return tape.gradient(loss, model.trainable_variables)

    with ka.tuned_for("gpu"):
        program = step.experimental_get_compiler_ir(tf.ones((2, length), tf.int32))("hlo")
    assert " while(" not in program
    assert_no_tensor_over_all_pairs(program, r"\w\[(\d+,[\d,]+)\]", length)
    factors = re.findall(r" dot\((\w+)\[2,2,.*?, (\w+)\[", program)
    assert set(factors) == {("bf16", "bf16")}


@pytest.mark.jax
def test_strips_are_held_one_at_a_time():
    import jax

    def loss(x):
        return ka.attend(x, x, x, implementation="strips").sum()

    x = jax.ShapeDtypeStruct((1, 4096, 2, 8), "float32")
    memory = jax.jit(jax.grad(loss)).lower(x).compile().memory_analysis().temp_size_in_bytes
    assert memory < 0.75 * (2 * 4096**2 * 4)  # Less than all scores alone would take.


def large_host_ops(function):
    """The ops with 30,000 results or more that TensorFlow has no true GPU kernel for."""
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    def stays_on_gpu(op):
        for kernel in get_registered_kernels_for_op(op.type).kernel:
            wanted = [(op.get_attr(x.name), x.allowed_values.list.type) for x in kernel.constraint]
            fits = all(getattr(own, "as_datatype_enum", None) in types for own, types in wanted)
            if kernel.device_type in ("GPU", "DEFAULT") and fits:
                return op.op_def.output_arg[0].name not in kernel.host_memory_arg
        return False

    def may_be_large(x):  # Small integers of unknown size are shapes.
        count = x.shape.num_elements()
        return x.dtype.is_floating if count is None else count >= 30_000

    found, graphs = [], [function.graph]
    for graph in graphs:
        graphs += [x.graph for x in graph._functions.values() if x.graph not in graphs]
        for op in graph.get_operations():
            is_work = op.outputs and op.type not in ("Const", "Identity", "Placeholder")
            if is_work and may_be_large(op.outputs[0]):
                is_call = "PartitionedCall" in op.type or op.type.endswith(("While", "Case", "If"))
                found += [] if is_call or stays_on_gpu(op) else [f"{op.type} {op.outputs[0].shape}"]
    return found


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("shape", [(64, 512), (2, 1100)])
def test_training_without_xla_leaves_nothing_large_to_the_host(shape):
    import tensorflow as tf

    model = hard_model(dtype="mixed_bfloat16")
    model.compile("sgd")
    model.optimizer.build(model.trainable_variables)

    def step(tokens):
        return model.train_step(({"tokens": tokens, "document_ids": tokens}, tokens))

    with ka.tuned_for("gpu"):
        traced = tf.function(step).get_concrete_function(tf.TensorSpec(shape, tf.int32))
    assert large_host_ops(traced) == []


@pytest.mark.slow
@pytest.mark.tensorflow
def test_sampling_without_xla_leaves_nothing_large_to_the_host_and_draws_the_same():
    import tensorflow as tf

    model = ka.LanguageModel(40_000, 64, 2, 1, dtype="mixed_float16")
    model.build()
    strategy = ka.decoding.Sample(top_p=0.9, repetition_penalty=1.2, seed=1)
    prompts, traced = tf.ones((4, 200), tf.int32), {}
    for device in ("cpu", "gpu"):
        with ka.tuned_for(device):
            traced[device] = tf.function(
                lambda x: model.generate(x, max_new_tokens=3, strategy=strategy).tokens
            ).get_concrete_function(prompts)
    assert large_host_ops(traced["cpu"]) and large_host_ops(traced["gpu"]) == []
    np.testing.assert_array_equal(traced["gpu"](prompts), traced["cpu"](prompts))


@pytest.mark.tensorflow
def test_a_users_mask_gets_int32_on_every_device():
    dtypes = []

    class Watched(ka.masks.Causal):
        def allows(self, query, key):
            dtypes.append(keras.backend.standardize_dtype(query.dtype))
            return key <= query

    x = np.ones((1, 3, 1, 2), "float32")
    with ka.tuned_for("gpu"):
        ka.attend(x, x, x, mask=Watched() & ka.masks.Window(1, 0))
    assert dtypes == ["int32"]


@pytest.mark.slow
@pytest.mark.every_backend
def test_prefill_reaches_a_kernel_and_fills_the_same_cache(on_gpu, paths_run):  # noqa: F811
    is_torch = keras.backend.backend() == "torch"
    model = shaken(ka.LanguageModel(13, 16, 2, 2, dtype="float32" if is_torch else "mixed_float16"))
    prompts = [[3 + x % 9 for x in range(150)], [5], [7, 8, 9]]
    found = model.generate(prompts, max_new_tokens=2)
    assert paths_run[0] == ("sdpa" if is_torch else "cudnn")
    with ka.tuned_for("cpu"):
        expected = model.generate(prompts, max_new_tokens=2)
    np.testing.assert_array_equal(to_numpy(found.tokens), to_numpy(expected.tokens))
    np.testing.assert_allclose(to_numpy(found.scores), to_numpy(expected.scores), atol=0.02)
