import gc
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention.decoding import Beam, Sample
from tests.models.tiny import language_model, shaken, translator
from tests.serving.test_warmup import parse, records

X = np.random.default_rng(0).normal(size=(2, 5, 4)).astype("float32")
REQUEST = {"tokens": np.int32([[3, 4, 5], [6, 6, 6]]), "lengths": np.int32([3, 1])}


class Applies(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function, self.built = function, True

    def call(self, x):
        return self.function(x)


def dense():
    return keras.Sequential([keras.Input([None, 4]), keras.layers.Dense(3)])


def new_table():
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [2.0]), -1.0)


def ask(directory, signature="serving_default", **inputs):
    loaded = tf.saved_model.load(directory)
    outputs = loaded.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
    return {name: output.numpy() for name, output in outputs.items()}


def test_a_sequential_model_keeps_its_free_lengths_and_turns_dropout_off(tmp_path):
    attention = ka.MultiHeadAttention(2, 3, attention_dropout_probability=0.5)
    model = keras.Sequential([keras.Input([None, 4]), attention])
    directory = ka.export_saved_model(model, tmp_path)
    for x in (X, X[:1, :2]):
        np.testing.assert_allclose(ask(directory, input=x)["output"], model(x), atol=1e-6)


def test_a_model_that_was_built_by_one_batch_takes_any_other(tmp_path):
    model = keras.Sequential([keras.layers.Dense(3)])
    expected = model(X)[:1]
    answer = ask(ka.export_saved_model(model, tmp_path), input=X[:1])
    np.testing.assert_allclose(answer["output"], expected, atol=1e-6)
    signature = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"]
    assert signature.structured_input_signature[1]["input"].shape[0] is None


def test_inputs_and_outputs_are_named_after_their_keys(tmp_path):
    b, a = keras.Input([4], name="second"), keras.Input([4], name="first")
    by_key = keras.Model({"second": b, "first": a}, {"minus": a - b, "double": a * 2})
    answer = ask(ka.export_saved_model(by_key, tmp_path), first=X[0], second=X[1])
    np.testing.assert_array_equal([answer["minus"], answer["double"]], [X[0] - X[1], X[0] * 2])
    by_place = keras.Model([b, a], [a - b, a * 2])
    answer = ask(ka.export_saved_model(by_place, tmp_path), first=X[0], second=X[1])
    np.testing.assert_array_equal([answer["output_0"], answer["output_1"]], [X[0] - X[1], X[0] * 2])


def test_processing_wraps_any_model_and_keeps_its_state(tmp_path):
    table, shift = new_table(), tf.Variable(10.0)
    directory = ka.export_saved_model(
        Applies(lambda x: x * 3),
        tmp_path,
        input_signature={"name": tf.TensorSpec([None], tf.string), "x": tf.TensorSpec([None])},
        preprocess=lambda request: table[request["name"]] * request["x"],
        postprocess=lambda y: y + shift,
    )
    assert ask(directory, name=["a", "?"], x=[1.0, 5.0])["output"].tolist() == [16, -5]


@pytest.mark.slow
def test_an_encoder_serves_states(tmp_path):
    model = shaken(ka.TokenEncoder(13, 8, 2, 1, token_type_count=2))
    states = ask(ka.export_saved_model(model, tmp_path), **REQUEST)["states"]
    np.testing.assert_allclose(states[1:, :1], model(np.int32([[6]])), atol=1e-5)

    inputs = {"tokens": REQUEST["tokens"], "token_types": np.int32([[0, 1, 1], [1, 0, 1]])}
    specs = dict.fromkeys(inputs, tf.TensorSpec([None, None], tf.int32))
    states = ask(ka.export_saved_model(model, tmp_path, input_signature=specs), **inputs)["states"]
    np.testing.assert_allclose(states, model(inputs), atol=1e-5)


@pytest.mark.slow
def test_encoder_and_decoder_need_the_same_rows(tmp_path):
    directory = ka.export_saved_model(translator(), tmp_path, warmup_requests={})
    request = {f"encoder_{name}": x[:1] for name, x in REQUEST.items()}
    request |= {f"decoder_{name}": x for name, x in REQUEST.items()}
    with pytest.raises(tf.errors.InvalidArgumentError, match="decoder_lengths must have one value"):
        ask(directory, **request)


@pytest.mark.slow
def test_an_export_holds_each_weight_once_no_optimizer_and_a_warm_up_for_each_signature(tmp_path):
    model = ka.LanguageModel(4000, 64, 2, 1, tie_embeddings=True)
    model.build()
    model.compile("adam")
    model.optimizer.build(model.trainable_variables)
    directory = Path(ka.export_saved_model(model, tmp_path, max_new_tokens=3, strategy=Sample()))
    sizes = {path.name: path.stat().st_size for path in directory.rglob("*") if path.is_file()}
    graph_size, weight_size = sizes.pop("saved_model.pb"), 4 * model.count_params()
    assert weight_size <= sum(sizes.values()) <= 1.1 * weight_size
    assert graph_size < weight_size  # So no copy of the embedding hides there.

    # With no seed, each request draws anew.
    served = tf.saved_model.load(str(directory))
    first, second = (served.signatures["generate"](**REQUEST)["tokens"] for _ in range(2))
    assert np.any(first != second)

    requests = dict(map(parse, records(directory)))
    assert set(requests) == {"serving_default", "generate", "sample"}
    for name, inputs in requests.items():
        assert all(len(output) == 1 for output in served.signatures[name](**inputs).values())


@pytest.mark.slow
def test_outputs_are_float32_under_mixed_precision(tmp_path):
    model = ka.TokenEncoder(13, 8, 2, 1, dtype="mixed_bfloat16")
    model.build()
    states = ask(ka.export_saved_model(model, tmp_path), **REQUEST)["states"]
    assert states.dtype == "float32"
    np.testing.assert_allclose(states[0], np.float32(model(REQUEST["tokens"]))[0], atol=0.05)


@pytest.mark.slow
def test_an_xla_export_gives_the_same_answers_and_still_checks_requests(tmp_path):
    model, options = language_model(), {"max_new_tokens": 3, "strategy": Beam(2)}
    served = tf.saved_model.load(
        ka.export_saved_model(model, tmp_path, jit_compile=True, warmup_requests={}, **options)
    )
    expected = model.generate([[3, 4, 5], [6]], jit_compile=False, **options)
    answer = served.signatures["generate"](**REQUEST)
    np.testing.assert_array_equal(answer["tokens"], expected.tokens)
    np.testing.assert_allclose(answer["scores"], expected.scores, atol=1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be in the vocabulary"):
        served.signatures["generate"](**REQUEST | {"tokens": -REQUEST["tokens"]})


def test_versions_count_up_and_are_never_overwritten(tmp_path):
    model, base = dense(), tmp_path / "new" / "mödel"
    assert ka.export_saved_model(model, base) == str(base / "1")
    assert ka.export_saved_model(model, str(base), version=9) == str(base / "9")
    (base / "notes").mkdir()
    assert ka.export_saved_model(model, base) == str(base / "10")
    with pytest.raises(ValueError, match="version must be new"):
        ka.export_saved_model(model, base, version=9)
    assert sorted(os.listdir(base)) == ["1", "10", "9", "notes"]
    assert (base / "1").stat().st_mode == (base / "notes").stat().st_mode  # A server can read it.


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: keras.ops.slice_update(x, [0], x[:1]), "needs XLA"),
        (tf.function(lambda x: x + 1, jit_compile=True), "needs XLA"),
        (lambda x: tf.numpy_function(np.sin, [x], tf.float32), "runs no Python"),
        (tf.reduce_sum, "batch on axis 0"),
    ],
)
def test_what_a_server_could_not_run_is_refused(tmp_path, function, message):
    with pytest.raises(ValueError, match=message):
        ka.export_saved_model(Applies(function), tmp_path, input_signature=[tf.TensorSpec([None])])
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (keras.Sequential, {}, "must be a built Keras model"),
        (lambda: Applies(abs), {}, "needs input_signature"),
        (dense, {"input_signature": [(None, 4)]}, "input_signature must be made of"),
        (dense, {"max_new_tokens": 3}, "needs a model that generates"),
        (dense, {"version": -1}, "version must be an integer"),
        (dense, {"base_path": "gs://bucket/model"}, "must be a local folder"),
        (lambda: Applies(abs), {"preprocess": lambda text: new_table()[text]}, "made outside"),
        (language_model, {"strategy": Beam(2)}, "strategy needs max_new_tokens"),
        (language_model, {"preprocess": lambda text: text}, "preprocess must return integer"),
    ],
)
def test_a_mistake_is_named(tmp_path, make, options, message):
    with pytest.raises(ValueError, match=message):
        ka.export_saved_model(make(), **{"base_path": tmp_path} | options)
    assert not os.listdir(tmp_path)


def test_a_table_is_found_through_other_functions_and_after_gc_freeze(tmp_path):
    holder = {"tables": [new_table()]}
    gc.freeze()  # As servers do before they fork. It hides objects from `gc.get_objects`.

    def look_up(text):
        return holder["tables"][0][text]

    path = ka.export_saved_model(Applies(abs), tmp_path, preprocess=lambda text: look_up(text))
    served = tf.saved_model.load(path).signatures["serving_default"]
    assert served(text=tf.constant(["a", "b"]))["output"].numpy().tolist() == [2, 1]


@pytest.mark.slow
def test_the_servers_device_decides_the_path_and_not_the_values(tmp_path):
    attention = ka.MultiHeadAttention(2, 3, pattern=ka.masks.Causal())
    model = shaken(keras.Sequential([keras.Input([1100, 4]), attention]))
    x = np.random.default_rng(1).normal(size=(2, 1100, 4)).astype("float32")
    with ka.tuned_for("gpu"):
        on_cpu = ka.export_saved_model(model, tmp_path)
    on_gpu = ka.export_saved_model(model, tmp_path, device="gpu")
    graphs = [(Path(folder) / "saved_model.pb").read_bytes() for folder in (on_cpu, on_gpu)]
    assert [b"While" in graph for graph in graphs] == [True, False]
    assert graphs[1].count(b"\x07Softmax") > 1  # One for each strip.
    np.testing.assert_allclose(*(ask(d, input=x)["output"] for d in (on_gpu, on_cpu)), atol=1e-5)

    with pytest.raises(ValueError, match="device must be one of.*'cuda'"):
        ka.export_saved_model(model, tmp_path, device="cuda")
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]


@pytest.mark.slow
def test_an_export_for_a_gpu_reads_and_generates_at_any_length(tmp_path):
    model, strategy = language_model(), Sample(top_p=0.9, seed=1)
    options = {"max_new_tokens": 3, "strategy": strategy, "warmup_requests": {}}
    folder = ka.export_saved_model(model, tmp_path, device="gpu", **options)
    logits = ask(folder, **REQUEST)["logits"]
    np.testing.assert_allclose(logits[:1], model(REQUEST["tokens"][:1]), atol=1e-5)
    np.testing.assert_allclose(logits[1:, :1], model(np.int32([[6]])), atol=1e-5)
    expected = model.generate(
        [[3, 4, 5], [6]], max_new_tokens=3, strategy=strategy, jit_compile=False
    )
    for name, found in ask(folder, "generate", **REQUEST).items():
        np.testing.assert_allclose(found, getattr(expected, name), atol=1e-5)
