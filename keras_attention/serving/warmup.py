"""The requests that TF Serving runs before a version takes traffic."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

FILE = "assets.extra/tf_serving_warmup_requests"
MOST_REQUESTS = 1000  # With more, the server refuses the version.
MOST_ROWS = 16  # A server that batches refuses a request above its `max_batch_size`, as documented.


def write(
    functions: Mapping[str, Any],
    requests: Mapping[str, Sequence[Mapping[str, Any]]] | None,
    path: Path,
    least_size: int,
) -> None:
    """Run each request, since one that fails would stop the version loading, then write them.

    A made-up request has one row, and `least_size` on each other axis whose size is free.
    """
    if requests is None:
        records = _made_up_records(functions, least_size)
    else:
        records = _records(functions, requests)
    if records:
        (path / FILE).parent.mkdir()
        with tf.io.TFRecordWriter(str(path / FILE)) as writer:
            for record in records:
                writer.write(record)


def _records(functions: Mapping[str, Any], requests: Any) -> list[bytes]:
    if not isinstance(requests, Mapping) or not set(requests) <= set(functions):
        raise ValueError(
            f"warmup_requests must be a dict with keys among the signatures, {sorted(functions)}. "
            f"Received {sorted(requests) if isinstance(requests, Mapping) else requests!r}."
        )
    pairs = [(name, request) for name, several in requests.items() for request in several]
    pairs = [(name, part) for name, request in pairs for part in _split(request)]
    if len(pairs) > MOST_REQUESTS:
        raise ValueError(
            f"warmup_requests may hold {MOST_REQUESTS} of up to {MOST_ROWS} rows. "
            f"Received {len(pairs)}."
        )
    return [_record(name, functions[name], request) for name, request in pairs]


def _split(request: Any) -> list[Any]:
    """A request that is not made of columns of one length stays whole, for its error."""
    columns: Any = request.values() if isinstance(request, Mapping) else [None]
    is_column = (isinstance(x, list | tuple) or len(getattr(x, "shape", ())) for x in columns)
    if not all(is_column) or len(counts := set(map(len, columns))) != 1:
        return [request]
    starts = range(0, max(*counts, 1), MOST_ROWS)
    return [{name: x[i : i + MOST_ROWS] for name, x in request.items()} for i in starts]


def _made_up_records(functions: Mapping[str, Any], least_size: int) -> list[bytes]:
    records = []
    for name, function in functions.items():
        request = {key: _made_up(spec, least_size) for key, spec in _specs(function).items()}
        try:
            records.append(_record(name, function, request))
        except ValueError as error:
            warnings.warn(
                f"{name!r} gets no warm-up, since it refused a made-up request. Pass real ones as "
                f"warmup_requests. {error}",
                stacklevel=4,
            )
    return records


def _made_up(spec: tf.TensorSpec, least_size: int) -> np.ndarray:
    """Ones are valid as tokens, lengths and sampling settings alike."""
    shape = [(least_size if axis else 1) if n is None else n for axis, n in enumerate(spec.shape)]
    text = "user" if spec.name == "roles" else "a"
    return np.full(shape, text) if spec.dtype == tf.string else tf.ones(shape, spec.dtype).numpy()


def _specs(function: Any) -> dict[str, tf.TensorSpec]:
    return function.structured_input_signature[1]


def _record(name: str, function: Any, request: Any) -> bytes:
    """Return a request as a serialized `tensorflow.serving.PredictionLog`, once it has run."""
    specs = _specs(function)
    if not isinstance(request, Mapping) or set(request) != set(specs):
        raise ValueError(
            f"warmup_requests[{name!r}] must be a list of dicts with the keys {sorted(specs)}. "
            f"Received the item {request!r}."
        )
    try:
        tensors = {key: tf.constant(np.asarray(request[key]), specs[key].dtype) for key in specs}
        for key, tensor in tensors.items():
            specs[key].shape.assert_is_compatible_with(tensor.shape)
        function(**tensors)
    except (tf.errors.OpError, TypeError, ValueError) as error:
        raise ValueError(f"One of warmup_requests[{name!r}] failed: {error}") from error

    # The message classes are in a package that ties the versions of TensorFlow, gRPC and protobuf.
    message = _field(1, _field(3, name.encode()))  # PredictRequest.model_spec.signature_name
    for key, tensor in tensors.items():
        value = tf.make_tensor_proto(tensor.numpy(), tensor.dtype).SerializeToString()
        message += _field(2, _field(1, key.encode()) + _field(2, value))  # PredictRequest.inputs
    return _field(6, _field(1, message))  # PredictionLog.predict_log.request


def _field(number: int, payload: bytes) -> bytes:
    """Encode a length-delimited protobuf field, whose number is below 16."""
    header, length = bytearray([number << 3 | 2]), len(payload)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload
