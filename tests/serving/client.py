"""Sending requests to `server.py`."""

import pickle
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np


def batched(rows, prefix=""):
    """Pad as the server's batcher does: each request with its own first element."""
    width = max(map(len, rows))
    tokens = [row + row[:1] * (width - len(row)) for row in rows]
    return {f"{prefix}tokens": np.int32(tokens), f"{prefix}lengths": np.int32(list(map(len, rows)))}


def serve(jobs, folder, thread_count=8):
    """The answers of one fresh process, as `server.py` describes them."""
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    server = Path(__file__).with_name("server.py")
    subprocess.run(
        [sys.executable, server, "jobs", "answers", str(thread_count)],
        cwd=folder,
        check=True,
        timeout=300,
    )
    return pickle.loads((folder / "answers").read_bytes())


def as_a_pipelines(response, prefix):
    """The outputs with that prefix, as the lists of dicts that a pipeline gives."""
    fields = {
        k.removeprefix(f"{prefix}_"): x for k, x in response.items() if k.startswith(f"{prefix}_")
    }
    counts = fields.pop("count", None)

    def nested(fields):
        if np.ndim(fields["score"]) == 0:
            return {k: x.decode() if isinstance(x, bytes) else x for k, x in fields.items()}
        return [
            nested(dict(zip(fields, x, strict=True))) for x in zip(*fields.values(), strict=True)
        ]

    rows = nested(fields)
    return rows if counts is None else [x[:n] for x, n in zip(rows, counts, strict=True)]


def assert_same_answers(found, expected, tolerance=1e-5):
    found, expected = map(keras.tree.flatten_with_path, (found, expected))
    assert [path for path, _ in found] == [path for path, _ in expected]
    for (path, x), (_, y) in zip(found, expected, strict=True):
        assert abs(x - y) < tolerance if path[-1] == "score" else x == y, (path, x, y)
