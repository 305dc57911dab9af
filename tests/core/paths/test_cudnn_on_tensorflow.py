"""cuDNN from TensorFlow: the calls that it emits, and all around them through a stand-in."""

import json
import re
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention import backend
from keras_attention.core.paths.kernels import trial
from tests.core.random_calls import draw_padded, normal
from tests.helpers import sweep
from tests.models.tiny import shaken

pytestmark = pytest.mark.tensorflow
TOKENS = [[3, 4, 5, 6], [7, 8], [5], [9, 3, 4], [4] * 9, [8, 7, 6, 5, 4, 3], [3, 3]]


@pytest.fixture
def stand_in(monkeypatch):
    from tests.core.paths import cudnn_for_tensorflow

    cudnn_for_tensorflow.install(monkeypatch.setattr)
    with ka.tuned_for("gpu"):
        yield cudnn_for_tensorflow


@pytest.fixture
def untried(stand_in, monkeypatch):
    """The trial compiles the stand-in again, which only its own tests need."""
    monkeypatch.setattr(trial, "failure", lambda *_: None)
    return stand_in


def step(inputs, **options):
    """The context and its gradients, from float32 through float16."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        context = ka.attend(*(tf.cast(x, tf.float16) for x in inputs), **options)
        context = tf.cast(context, tf.float32)
    return [context, *tape.gradient(context, inputs, tf.cos(3 * tf.round(inputs[0])))]


@sweep("seed", range(8), slow=range(1, 8))
def test_an_eager_call_with_any_padding_equals_dense(seed, untried, paths_run):
    drawn = draw_padded(seed)
    inputs, options = [*map(tf.constant, drawn.inputs)], {"mask": drawn.mask, "score": drawn.score}
    found, expected = (step(inputs, implementation=x, **options) for x in ("auto", "dense"))
    assert paths_run == ["cudnn", "dense"]
    for actual, wanted in zip([found[0], *found], [drawn.expected, *expected], strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-2, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["window", "cross"])
def test_unknown_shapes_take_a_few_static_ones_and_equal_dense(kind, untried):
    def masked(inputs, real, **options):
        mask = ka.masks.Window(5, 0) & ka.masks.Padding(real, real) if kind == "window" else None
        return step(inputs, mask=mask, **options)

    heads = [tf.TensorSpec((None, None, count, 8)) for count in (2, 1, 1)]
    specs = heads, tf.TensorSpec((None, None), tf.bool)
    traced = tf.function(masked, input_signature=specs, autograph=False, jit_compile=True)
    for batch, length in (5, 7), (2, 257):
        queries = length if kind == "window" else 9
        inputs = [
            *map(tf.constant, normal(0, (batch, queries, 2, 8), *[(batch, length, 1, 8)] * 2))
        ]
        real = normal(1, (batch, length))[0] > -0.5
        expected = masked(inputs, real, implementation="dense")
        for actual, wanted in zip(traced(inputs, real), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-2, equal_nan=False)
    assert {shape for *_, shape in untried.traced} == {
        (2, 2, 128, 8),
        (1, 2, 256, 8),
        (1, 2, 512, 8),
    }


@pytest.mark.slow
def test_a_row_past_the_widest_branch_is_refused(untried):
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])

    @tf.function(input_signature=[tf.TensorSpec((1, None, 1, 8), tf.float16)], autograph=False)
    def attend(x):
        return strategy.run(lambda x: ka.attend(x, x, x), [x])

    with pytest.raises(tf.errors.InvalidArgumentError, match="cuDNN takes up to 512 tokens"):
        attend(tf.ones((1, 513, 1, 8), tf.float16))


@pytest.mark.slow
@pytest.mark.parametrize("is_masked", [False, True])
def test_no_keys_at_run_time_give_zeros(is_masked, untried):
    def attend(query, key):
        mask = ka.masks.Padding(key[:, :, 0, 0] > 0) if is_masked else None
        return ka.attend(query, key, key, mask=mask)

    query, key = (tf.ones((1, length, 1, 8), tf.float16) for length in (2, 0))
    specs = [tf.TensorSpec((1, length, 1, 8), tf.float16) for length in (2, None)]
    assert not tf.function(attend, specs, jit_compile=True)(query, key).numpy().any()
    assert untried.traced


@pytest.mark.slow
def test_a_trace_for_xla_still_runs_when_it_is_called_without():
    x = tf.constant(normal(0, (1, 4, 1, 8))[0], tf.bfloat16)
    inner = tf.function(lambda x: ka.attend(x, x, x, implementation="dense"), autograph=False)
    with ka.tuned_for("gpu"):
        found = [tf.function(lambda x: inner(x), jit_compile=jit)(x) for jit in (True, False)]
    assert inner.experimental_get_tracing_count() == 1
    np.testing.assert_allclose(*(tf.cast(x, tf.float32) for x in found), atol=0.02)


def test_work_that_is_placed_on_the_cpu_of_a_gpu_machine_takes_the_cpus_paths(monkeypatch):
    devices = [tf.config.LogicalDevice(f"/device:{x}:0", x) for x in ("CPU", "GPU")]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda: devices)
    with tf.device("/CPU:0"):
        assert backend.device_of(None) == "cpu"


def fitted(name, device):
    """How an epoch on batches of unknown size and length moves the weights."""
    keras.utils.set_random_seed(0)
    strategy = tf.distribute.MirroredStrategy(["CPU:0"]) if name == "mirrored" else None
    rows = tf.ragged.constant(TOKENS)
    batches = tf.data.Dataset.range(len(TOKENS)).map(lambda i: rows[i]).padded_batch(4)
    with (strategy or tf.distribute.get_strategy()).scope(), ka.tuned_for(device):
        options = {"dtype": "mixed_bfloat16", "recompute": name == "recomputed"}
        if name == "seq2seq":
            model = ka.Seq2SeqTransformer(11, 11, 16, 2, 1, **options)
            batches = batches.map(lambda x: ({"encoder_tokens": x[::-1], "decoder_tokens": x}, x))
        else:
            model, batches = (
                ka.LanguageModel(11, 16, 2, 1, **options),
                batches.map(lambda x: (x, x)),
            )
        model.build()
        before = model.get_weights()
        is_eager = device == "cpu" and not strategy
        xla = {"run_eagerly": True} if is_eager else {"jit_compile": not strategy}
        model.compile(keras.optimizers.SGD(0.1), **xla, steps_per_execution=1 if is_eager else 2)
        model.fit(batches, shuffle=False, verbose=0)
    pairs = zip(model.get_weights(), before, strict=True)
    return np.concatenate([(after - first).ravel() for after, first in pairs])


@pytest.mark.slow
@sweep("name", ["seq2seq", "recomputed", "mirrored"], manual=["seq2seq"])
def test_fit_on_unknown_shapes_reaches_cudnn_in_every_layer(name, untried, paths_run, monkeypatch):
    monkeypatch.setattr(backend.kernels, "WIDTHS", [128, 256])
    found = fitted(name, "gpu")
    # Under a strategy, Keras first traces the layer for its shapes alone.
    assert set(paths_run[name == "mirrored" :]) == {"cudnn"}
    assert {shape[2] for *_, shape in untried.traced} == {128, 256}
    expected = fitted(name.replace("mirrored", "language"), "cpu")
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def path_of(layer):
    return ka.attention_paths(layer, np.ones((1, 4, 2)), mask=np.ones((1, 4), bool))[layer.name]


FAULTS = {
    "none": (lambda found, _: found, "the first choice"),
    "an error": (lambda found, _: 1 / 0, "its kernel failed with 'division by zero'"),
    "a wrong output": (lambda found, _: [x * 1.1 for x in found], "its output was off"),
    "a wrong gradient": (
        lambda found, target: [*found[:2], found[2] * 0] if "Backward" in target else found,
        "its gradient for the value was off",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_kernel_that_errs_or_lies_is_caught_before_its_first_use(
    name, stand_in, monkeypatch, recwarn
):
    fault, reason = FAULTS[name]
    monkeypatch.setattr(
        "keras_attention.backend.on_tensorflow_cudnn.custom_call",
        lambda target, *others: fault(stand_in.custom_call(target, *others), target),
    )
    layer = ka.MultiHeadAttention(2, 8, pattern=ka.masks.Window(2, 0), dtype="mixed_bfloat16")
    for _ in range(2):
        path, why = path_of(layer)
        assert path == ("cudnn" if name == "none" else "dense") and reason in why
    assert sum("passed over" in str(x.message) for x in recwarn) == (name != "none")


def test_without_a_card_only_a_trace_for_xla_takes_it(paths_run):
    x = tf.ones((1, 4, 1, 8), tf.bfloat16)
    with ka.tuned_for("gpu"):
        ka.attend(x, x, x)
        for jit_compile in (False, True):
            tf.function(ka.attend, jit_compile=jit_compile).get_concrete_function(x, x, x)
    assert paths_run == ["dense", "dense", "cudnn"]


@pytest.mark.slow
def test_an_export_holds_it_only_with_xla_and_after_a_trial(
    stand_in, monkeypatch, paths_run, tmp_path
):
    layer = ka.MultiHeadAttention(1, 8, dtype="mixed_bfloat16")
    model = shaken(keras.Sequential([keras.Input((4, 2)), layer]))

    def paths(export):
        paths_run.clear()
        export()
        return set(paths_run)

    def ours(**options):
        return paths(lambda: ka.export_saved_model(model, tmp_path, warmup_requests={}, **options))

    assert paths(lambda: model.export(tmp_path / "keras", verbose=False)) == {"dense"}
    assert ours() == ours(device="gpu") == ours(jit_compile=True) == {"dense"}
    assert "cudnn" in ours(device="gpu", jit_compile=True) and [*trial.verdicts.values()] == [None]
    monkeypatch.setattr(backend.kernels, "has_card", lambda x: False)
    assert ours(device="gpu", jit_compile=True) == {"dense"}


# What XLA's `cudnn_custom_call_compiler.cc` reads, with the defaults of its protocol buffer.
READ = {
    "fmha_scale": 0.0,
    "mask_type": "NO_MASK",
    "sliding_window_length": 0,
    "dropout_rate": 0.0,
    "max_seg_per_batch": 0,
    "is_paged_attention": False,
    "is_flash_attention": False,
}


def custom_calls(hlo):
    """For each cuDNN call in an HLO text: its target, operands, results and config."""
    shapes = dict(re.findall(r"%?([\w.\-]+) = (\w+\[\S*)", hlo))
    pattern = r'= \((.*?)\) custom-call\((.*?)\), custom_call_target="(__cudnn.*?)"(.*)'
    for results, operands, target, rest in re.findall(pattern, hlo):
        text = rest.partition("backend_config=")[2]
        config = json.JSONDecoder().raw_decode(text)[0]["cudnn_fmha_backend_config"]
        read = {name: config.get(name, default) for name, default in READ.items()}
        scores = config["intermediate_tensor_shape"]
        lists = {"scores": scores["dimensions"], "layout": scores["layout"]["minor_to_major"]}
        for name in (x for x in config if x.endswith("dot_dimension_numbers")):
            lists |= {(name, part): axes for part, axes in config[name].items()}
        read |= {name: [*map(int, x)] for name, x in lists.items()} | {"": scores["element_type"]}
        names = re.findall(r"([a-zA-Z_][\w.\-]*)(?:, |$)", operands)
        layouts = re.search(r"operand_layout_constraints=\{(.*?\})\}", rest)[1]
        yield target, [shapes[x].partition("{")[0] for x in names], layouts, results, read


@pytest.mark.slow
def test_the_custom_calls_are_those_that_jax_emits(monkeypatch):
    import jax
    from jax._src.cudnn import fused_attention_stablehlo as wrapper

    from keras_attention.backend.on_tensorflow_cudnn import Kernel

    monkeypatch.setattr(wrapper, "check_cudnn_version", lambda: 91200)
    for seed in range(12):
        random = np.random.default_rng(seed)
        batch, groups, group_size = map(int, random.integers(1, 4, 3))
        size, height, width = map(int, random.integers(1, 5, 3) * [8, 128, 128])
        causal, is_padded, left = seed % 3 > 0, seed % 2 == 1, seed if seed % 3 == 2 else None
        width, dtype = height if causal else width, ["bfloat16", "float16"][seed // 6]
        kernel = Kernel(float(random.random()), causal, left)
        shapes = (batch, groups * group_size, height, size), *[(batch, groups, width, size)] * 2
        specs = [(x, dtype) for x in shapes], [((batch,), "int32")] * 2 * is_padded

        def ours(kernel, *inputs):
            heads, lengths = inputs[:3], inputs[3:]
            context, statistics = kernel.forward(heads, lengths)
            return kernel.backward([*heads, statistics, context * 2, context], lengths)

        def theirs(kernel, heads, lengths):
            kinds = ["PADDING"] * bool(lengths) + ["CAUSAL"] * kernel.causal
            context, pull_back = jax.vjp(
                lambda *own: wrapper.dot_product_attention(
                    *(*own, None, None, *lengths),
                    scale=kernel.scale,
                    mask_type=wrapper.MaskType["_".join(kinds) or "NO_MASK"],
                    qkv_layout="BNTH",
                    # As `jax.nn.dot_product_attention` makes it of a left window.
                    sliding_window_length=None if kernel.left is None else kernel.left + 1,
                ),
                *heads,
            )
            return pull_back(context * 2)

        program = tf.function(
            partial(ours, kernel), jit_compile=True, autograph=False
        ).experimental_get_compiler_ir
        found = program(*(tf.TensorSpec(*x) for group in specs for x in group))("hlo")
        traced = jax.jit(partial(theirs, kernel)).trace(
            *([jax.ShapeDtypeStruct(*x) for x in g] for g in specs)
        )
        expected = traced.lower(lowering_platforms=("cuda",)).as_text("hlo")
        found, expected = ([*custom_calls(x)] for x in (found, expected))
        assert len(found) == 2 and found == expected
