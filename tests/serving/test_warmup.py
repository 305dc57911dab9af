import os
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

import keras_attention as ka

FILE = "assets.extra/tf_serving_warmup_requests"


def records(directory):
    return list(tf.data.TFRecordDataset(os.path.join(directory, FILE)).as_numpy_iterator())


def fields(message, number):
    return [f.data for f in UnknownFieldSet(Empty.FromString(message)) if f.field_number == number]


def parse(record):
    """The signature's name and the inputs, read by protobuf's own decoder."""
    [request] = fields(fields(record, 6)[0], 1)
    empty = tf.make_tensor_proto(0)
    inputs = {
        fields(entry, 1)[0].decode(): tf.make_ndarray(empty.FromString(fields(entry, 2)[0]))
        for entry in fields(request, 2)
    }
    return fields(fields(request, 1)[0], 3)[0].decode(), inputs


def echo():
    x = keras.Input([None], name="x")
    return keras.Model(x, x * 2)


def test_given_requests_are_written_in_order(tmp_path):
    values = [[[1, 2]], np.arange(6000.0).reshape(2, -1)]  # The second one's size takes 3 bytes.
    requests = {"serving_default": [{"x": value} for value in values]}
    found = records(ka.export_saved_model(echo(), tmp_path, warmup_requests=requests))
    for record, value in zip(found, values, strict=True):
        np.testing.assert_array_equal(parse(record)[1]["x"], np.float32(value), strict=True)


@pytest.mark.slow  # `make test` does not install the protos.
def test_the_servers_own_protos_read_a_record(tmp_path):
    logs = pytest.importorskip("tensorflow_serving.apis.prediction_log_pb2")
    options = {
        "preprocess": lambda text: tf.cast(tf.strings.length(text), "float32")[:, None],
        "warmup_requests": {"serving_default": [{"text": ["naïve", ""]}]},
    }
    [record] = records(ka.export_saved_model(echo(), tmp_path, **options))
    expected = logs.PredictionLog()
    expected.predict_log.request.model_spec.signature_name = "serving_default"
    expected.predict_log.request.inputs["text"].CopyFrom(tf.make_tensor_proto(["naïve", ""]))
    assert logs.PredictionLog.FromString(record) == expected


def test_a_made_up_request_that_fails_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="gets no warm-up"):
        directory = ka.export_saved_model(
            echo(), tmp_path, preprocess=lambda text: tf.strings.to_number(text)[:, None]
        )
    assert not os.path.exists(os.path.join(directory, FILE))


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ({"generate": []}, "keys among the signatures"),
        ([{"x": [[1]]}], "must be a dict"),
        ({"serving_default": {"x": [[1]]}}, "must be a list of dicts"),
        ({"serving_default": [{"y": [[1]]}]}, r"the keys \['x'\]"),
        ({"serving_default": [{"x": [1]}]}, "failed"),
        ({"serving_default": [{"x": [[1]]}] * 1001}, "may hold 1000"),
    ],
)
def test_a_request_that_would_stop_the_server_loading_fails_the_export(tmp_path, requests, message):
    with pytest.raises(ValueError, match=message):
        ka.export_saved_model(echo(), tmp_path, warmup_requests=requests)
    assert not os.listdir(tmp_path)


def test_a_request_is_cut_to_the_rows_that_the_documented_batching_allows(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
    most = int(re.search(r"max_batch_size { value: (\d+)", manual)[1])
    x = np.arange(2 * most + 1, dtype="float32")[:, None]
    directory = ka.export_saved_model(
        echo(), tmp_path, warmup_requests={"serving_default": [{"x": x}]}
    )
    found = [parse(record)[1]["x"] for record in records(directory)]
    assert [*map(len, found)] == [most, most, 1]
    np.testing.assert_array_equal(np.concatenate(found), x)


def test_the_documented_batching_splits_no_request():
    """The server would join answers of different widths as if they had one."""
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
    [settings] = re.findall(r"```text\n(max_batch_size.*?)```", manual, re.DOTALL)
    assert "enable_large_batch_splitting { value: false }" in settings.splitlines()
