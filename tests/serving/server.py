"""Runs requests as TF Serving does: from a session, with XLA disabled and none of our Python.

Usage: python server.py JOBS ANSWERS THREAD_COUNT. JOBS is a pickled dict from a key to `(directory,
signature, inputs)`. ANSWERS maps each key to each thread's answer, or its error message.
"""

import ctypes
import importlib.util
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions


def disable_xla():
    """Call the function that the server calls unless it is given its experimental XLA flags."""
    library = ctypes.CDLL(str(Path(tf.__file__).parent / "libtensorflow_cc.so.2"))
    library._ZN10tensorflow21DisableXlaCompilationEv()


def load(directory):
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], directory)
    return session, graph.signature_def


def run_unchecked(session, signature, feeds):
    """Python's `run` refuses a feed of the wrong shape, but the server's does not."""
    options = CallableOptions(feed=feeds, fetch=[x.name for x in signature.outputs.values()])
    dtypes = [session.graph.get_tensor_by_name(name).dtype.as_numpy_dtype for name in feeds]
    return session._make_callable_from_options(options)(*map(np.asarray, feeds.values(), dtypes))


def predict(session, signature, inputs):
    feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
    specs = {x.name: tf.TensorShape(x.tensor_shape) for x in signature.inputs.values()}
    try:
        if not all(specs[name].is_compatible_with(np.shape(x)) for name, x in feeds.items()):
            return run_unchecked(session, signature, feeds)
        return session.run({name: info.name for name, info in signature.outputs.items()}, feeds)
    except tf.errors.OpError as error:
        return error.message


def main(jobs_path, answers_path, thread_count):
    disable_xla()
    if importlib.util.find_spec("tensorflow_text"):
        importlib.import_module("tensorflow_text")  # The server is built with its ops.
    jobs = pickle.loads(Path(jobs_path).read_bytes())
    loaded = {directory: load(directory) for directory in {job[0] for job in jobs.values()}}
    barrier = threading.Barrier(thread_count)

    def client(number):
        keys, answers = list(jobs), {}
        barrier.wait()
        for key in keys[number:] + keys[:number]:  # So that different shapes are in flight at once.
            directory, name, inputs = jobs[key]
            session, signatures = loaded[directory]
            answers[key] = predict(session, signatures[name], inputs)
        return answers

    with ThreadPoolExecutor(thread_count) as pool:
        clients = list(pool.map(client, range(thread_count)))
    assert "keras_attention" not in sys.modules
    answers = {key: [each[key] for each in clients] for key in jobs}
    Path(answers_path).write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:3], int(sys.argv[3]))
