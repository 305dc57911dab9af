"""Sending requests to `server.py`."""

import pickle
import subprocess
import sys
from pathlib import Path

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
