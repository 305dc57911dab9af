"""all-MiniLM-L6-v2, exported without XLA."""

import contextlib
import functools
import multiprocessing
import os
import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import tensorflow as tf

import keras_attention as ka
from benchmarks.serving.timing import Figures, in_turns, served


@functools.cache
def _export() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*pooler")
        model = ka.from_huggingface("sentence-transformers/all-MiniLM-L6-v2")
    return served(model, "serving_default", max_rows=512, max_tokens=65536)


def _request(lengths: Any) -> dict[str, np.ndarray]:
    tokens = np.random.default_rng(0).integers(1000, 30000, (len(lengths), max(lengths)), "int32")
    return {"tokens": tokens, "lengths": np.int32(lengths)}


MIXED = np.linspace(8, 128, 32).astype("int32")


def beside_onnx_runtime() -> Figures:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    # Or its idle threads would spin through our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    peer = onnxruntime.InferenceSession(path, options)
    for title, lengths, rounds in (("32 rows of 8 to 128", MIXED, 9), ("One row of 16", [16], 99)):
        request = _request(lengths)
        real = np.arange(max(lengths)) < request["lengths"][:, None]
        feeds = {"input_ids": request["tokens"], "attention_mask": real, "token_type_ids": 0 * real}
        theirs = partial(peer.run, None, {name: x.astype("int64") for name, x in feeds.items()})
        ours = partial(_export(), **request)
        np.testing.assert_allclose(ours()["states"][real], theirs()[0][real], atol=1e-3)
        yield f"{title} tokens: ONNX Runtime, over ours, ms", *in_turns(theirs, ours, rounds=rounds)


def many_rows() -> Figures:
    calls = (partial(_export(), **_request(np.tile(MIXED, count))) for count in (10, 1))
    yield "320 rows, over 32, ms", *in_turns(*calls, rounds=3)


def _refusals() -> tuple[float, float, float]:
    """The slowest refusal and a usual request in milliseconds, and the process's peak in MB."""

    def refused(lengths: list[int]) -> None:
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            _export()(**_request(lengths))
            raise AssertionError("The request was answered.")

    calls = partial(refused, [128] * 50_000), partial(refused, [100_000])
    *slow, usual = in_turns(*calls, partial(_export(), **_request(MIXED)), rounds=1)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return max(slow), usual, int(peak[1]) / 1000


def refusals() -> Figures:
    """In a fresh process, which also makes the export."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        slowest, usual, peak = pool.apply(_refusals)
    yield "Refusing 50,000 rows or 100,000 tokens, over answering 32 rows, ms", slowest, usual
    yield "That process's peak memory, over 2 GB, MB", peak, 2000
